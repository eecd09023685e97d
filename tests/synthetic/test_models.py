import numpy as np
import pytest
import torch

from synthetic import methods
from synthetic.experiments.pretraining_bias import gradients
from synthetic.generators import InstrumentedPrompts, World, mixed
from synthetic.lab import Trial
from synthetic.linear import LinearTransformer, constructed, gram_of, literal_forward
from synthetic.nonlinear import NonlinearTransformer
from synthetic.training import LinearSchedule, context_use, regression_prompts, train_linear

SCHEDULE = LinearSchedule(steps=600, batch=500, pool=4000)


def random_linear(layers):
    torch.manual_seed(0)
    return LinearTransformer(*0.2 * torch.randn(2, layers, 6, 6, dtype=torch.float64))


def least_squares_bias(rows):
    return np.linalg.lstsq(rows.x.reshape(-1, 5) - rows.x.mean((0, 1)), (rows.y - rows.truth).ravel())[0]


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_the_gram_form_is_the_literal_formula(layers):
    model, trial = random_linear(layers), Trial(World(), 8)
    x, y, _ = trial.rows(20, 1)
    literal = literal_forward(model, *map(torch.tensor, (x, y, trial.queries.x[:, 0])))
    np.testing.assert_allclose(model.learn(x, y, trial.queries.x).values[:, 0], literal.detach(), atol=1e-10)


def test_lemma_1():
    trial = Trial(World(strength=2), 500)
    x, y, truth = trial.rows(20, 1)
    one_step = 0.5 * np.einsum("bnd,bn,bmd->bm", x, truth, trial.queries.x) / 20
    assert np.abs(constructed(trial.function.weights).learn(x, y, trial.queries.x).values - one_step).max() < 1e-10


def test_equation_86_against_its_closed_form_at_one_layer():
    model, trial = random_linear(1), Trial(World(), 50)
    context, queries = trial.rows(20, 1), trial.rows(3, 1)
    error = model.learn(context.x, context.y, queries.x).values - queries.y
    gram = gram_of(torch.tensor(context.x), torch.tensor(context.y)).numpy()
    expected = -2 * np.einsum("bm,bmj,bst->jst", error, queries.x, gram) / error.size
    np.testing.assert_allclose(gradients(model, context, queries)[0], expected, atol=1e-10)


@pytest.mark.parametrize("distribution", ["isotropic", "correlated", "gamma"])
def test_generators_confound_by_the_stated_amount(distribution):
    world = World(distribution=distribution)
    trial = Trial(world, 20_000)
    for confounding, share in [(1, 1), (0, 0), (0.3, 0.3), (mixed(20, 0.5), 0.5)]:
        rows = trial.rows(20, confounding)
        np.testing.assert_allclose(least_squares_bias(rows), share * world.omitted_variable_bias, atol=0.02)
        assert np.var(rows.y - rows.truth) == pytest.approx(0.5, rel=0.06)


def test_links_and_zero_sum():
    assert np.abs(least_squares_bias(Trial(World(link="square"), 20_000).rows(20, 1))).max() < 0.01
    assert np.linalg.norm(least_squares_bias(Trial(World(link="mixed"), 20_000).rows(20, 1))) > 0.15
    assert World(zero_sum=True).r.sum() == pytest.approx(0)
    assert np.linalg.norm(World(zero_sum=True).r) == pytest.approx(np.linalg.norm(World().r))


@pytest.mark.parametrize("family", ["poly", "mlp", "softmax"])
def test_families_are_nonlinear_and_fresh_for_each_prompt(family):
    function, x = Trial(World(family=family), 2).function, np.ones((2, 1, 5))
    assert np.abs(function(x) + function(-x) - 2 * function(0 * x)).min() > 1e-3
    assert function(x)[0] != function(x)[1]


def test_only_valid_instruments_identify_the_weights():
    prompts = InstrumentedPrompts(20, np.random.default_rng(0))
    _, queries = prompts.rows(20, confounding=0)

    def error(invalid):
        predictions = methods.two_stage_least_squares(*prompts.rows(20_000, invalid=invalid), queries.x)
        return methods.score(predictions, queries, prompts.direction)["error"]

    assert error(0) < 0.003 < 0.02 < error(0.1)


@pytest.mark.parametrize("distribution", ["isotropic", "correlated"])
@pytest.mark.parametrize("seed", range(3))
def test_one_layer_avoids_its_local_minimum(distribution, seed):
    assert train_linear(regression_prompts(World(seed, 2, distribution)), 1, SCHEDULE, seed)[1] < 1.03


@pytest.mark.parametrize("layers", [1, 3])
def test_a_trained_model_is_biased_and_ddbias_mends_it(layers):
    world = World()
    learner = train_linear(regression_prompts(world), layers, SCHEDULE, 0)[0].double().learn
    trial = Trial(world, 5000)
    queries, clean = trial.queries, trial.rows(60, 0)
    biased, corrected, further, ridge = (
        methods.score(values, queries, world.direction)
        for values in (
            methods.one_pass(learner, trial.rows(20, 1), queries.x),
            methods.ddbias(learner, clean, queries.x),
            methods.five_passes(learner, clean, queries.x),
            methods.ridge(clean, queries.x, world.sigma),
        )
    )
    assert biased["bias"] == pytest.approx(
        world.omitted_variable_bias @ world.direction, rel=0.1 if layers == 3 else 0.3
    )
    assert abs(corrected["bias"]) < 0.1 * biased["bias"]
    assert corrected["error"] < 0.4 * biased["error"]
    assert further["error"] < 1.3 * ridge["error"]


def test_nonlinear_queries_do_not_see_each_other_and_an_untrained_model_uses_no_context():
    torch.manual_seed(0)
    model, trial = NonlinearTransformer(5, 2, "elu", 16, unit=2.0), Trial(World(family="mlp"), 4)
    x, y, _ = trial.rows(20, 1)
    together, alone = (model.learn(x, y, trial.queries.x[:, :m]).values for m in (20, 1))
    np.testing.assert_allclose(together[:, :1], alone, atol=1e-5)
    assert abs(context_use(model, trial.world)) < 0.05
