"""The synthetic transformers, and a researcher's own model, as the model of a pipeline."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from ddbias_llm import DDbiasPipeline, InputError, Prompt
from synthetic import (
    LinearSchedule,
    NonlinearSchedule,
    World,
    methods,
    regression_prompts,
    train_linear,
    train_nonlinear,
)

WORLD = World(dimensions=3)

# Among 60 labels with normal noise, one now and then lies far enough out to be remarked on.
pytestmark = pytest.mark.filterwarnings("ignore:The other examples contradict")


def task(world, seed=0):
    """Return 60 clean rows with their labels, and 200 queries with their noise-free answers."""
    rng = np.random.default_rng(seed)
    x, y, truth = (part[0] for part in world.rows(world.functions(1, rng), (1, 260), rng, confounding=0))
    return x[:60], y[:60], x[60:], truth[60:]


class ShortStep:
    """One step of gradient descent that goes a third of the way."""

    def learn(self, x, y, queries):
        return (queries @ x.mT @ y[..., None])[..., 0] / (3 * x.shape[1])


@pytest.fixture(scope="module")
def transformer():
    return train_linear(regression_prompts(WORLD), 1, LinearSchedule(steps=300, batch=400, pool=2000), seed=0)[0]


@pytest.mark.parametrize("options", [{}, {"second_pass": "prompt", "neighbours": "all"}], ids=["default", "prompt"])
def test_the_first_pass_is_the_transformers_own_and_the_second_lowers_its_error(transformer, options):
    before, after = [], []
    for seed in range(5):
        x, y, queries, truth = task(WORLD, seed)
        details = DDbiasPipeline(transformer, **options).fit(x, y).predict_details(queries)
        own = transformer.learn(x[None], y[None], queries[None]).values[0]
        np.testing.assert_allclose(details["first_pass"], own, atol=1e-6)
        before.append(np.mean((own - truth) ** 2))
        after.append(np.mean((details["prediction"] - truth) ** 2))
    assert np.mean(after) < 0.6 * np.mean(before)


class Behind:
    """A transformer whose first pass is always behind one `context`. It reads any other labels as they are shown."""

    def __init__(self, transformer, context, labels):
        self.transformer, self.context, self.labels = transformer, context, labels

    def learn(self, x, y, queries):
        if np.isin(y, self.labels).all():
            x, y = self.context
        return self.transformer.learn(x, y, queries)


def prompts(count=3):
    """Return the confounded rows, the clean rows and the queries of some prompts."""
    rng = np.random.default_rng(0)
    functions = WORLD.functions(count, rng)
    return [WORLD.rows(functions, (count, n), rng, confounding) for n, confounding in [(200, 1), (40, 0), (20, 0)]]


def test_the_experiments_batched_solver_equals_the_pipeline(transformer):
    confounded, clean, queries = prompts()
    batched = methods.solved(transformer.learn, confounded, clean, queries.x)
    for number, expected in enumerate(batched):
        model = Behind(transformer, (confounded.x[[number]], confounded.y[[number]]), clean.y)
        pipe = DDbiasPipeline(model).fit(clean.x[number], clean.y[number])
        np.testing.assert_allclose(pipe.predict(queries.x[number]), expected, atol=1e-4)


def test_the_experiments_batched_prompt_is_the_pipelines_before_it_is_scaled(transformer):
    _, clean, queries = prompts()
    first_pass = methods.one_pass(transformer.learn, clean, queries.x)
    second_pass = methods.ddbias(transformer.learn, clean, queries.x) - first_pass
    for number, expected in enumerate(second_pass):
        model = Behind(transformer, (clean.x[[number]], clean.y[[number]]), clean.y)
        pipe = DDbiasPipeline(model, second_pass="prompt", neighbours="all").fit(clean.x[number], clean.y[number])
        (step,) = pipe.fitted_.coefficients["scaling.step"]
        assert step > 0
        np.testing.assert_allclose(pipe.explain(queries.x[number])["prompt"] / step, expected, atol=1e-4)


@pytest.mark.parametrize("dimensions", [1, 12])
def test_a_model_of_ones_own_is_corrected_in_any_dimension(dimensions):
    rng = np.random.default_rng(0)
    x, queries = rng.normal(size=(2, 60, dimensions))
    y, truth = x.sum(1) + rng.normal(0, 0.3, 60), queries.sum(1)
    pipe = DDbiasPipeline(ShortStep()).fit(x, y)
    details = pipe.predict_details(queries)
    assert np.mean((details["prediction"] - truth) ** 2) < 0.5 * np.mean((details["first_pass"] - truth) ** 2)
    assert pipe.evaluate().verdict == "helps"


def test_the_nonlinear_transformer_is_trained_and_read_in_another_dimension():
    world = World(dimensions=2, family="poly", distribution="correlated")
    model, _ = train_nonlinear(world, 1, "relu", NonlinearSchedule(steps=20, batch=16, width=8, rounds=1))
    x, y, queries, _ = task(world)
    details = DDbiasPipeline(model).fit(x, y).predict_details(queries)
    np.testing.assert_allclose(details["first_pass"], model.learn(x[None], y[None], queries[None]).values[0], atol=1e-5)


def test_tensors_lists_prompts_and_a_single_row_give_the_same(transformer):
    x, y, queries, _ = task(WORLD)
    pipe = DDbiasPipeline(transformer).fit(x, y)
    expected = pipe.predict(queries)
    from_tensors = DDbiasPipeline(transformer).fit(torch.tensor(x), torch.tensor(y)).predict(torch.tensor(queries))
    np.testing.assert_allclose(from_tensors, expected)
    np.testing.assert_allclose(pipe.predict(queries[:1].tolist()), expected[:1], atol=1e-5)
    prompts = [Prompt(list(zip(x, y, strict=True)), query) for query in queries[:3]]
    np.testing.assert_allclose(DDbiasPipeline(transformer).predict(prompts), expected[:3], atol=1e-5)


def test_a_fit_on_arrays_is_saved_and_loaded(transformer, tmp_path):
    x, y, queries, _ = task(WORLD)
    pipe = DDbiasPipeline(transformer).fit(x, y)
    with pytest.warns(UserWarning, match="holds the clean"):
        pipe.save(tmp_path / "fit")
    loaded = DDbiasPipeline.load(tmp_path / "fit", model=transformer)
    np.testing.assert_allclose(loaded.predict(queries), pipe.predict(queries), atol=1e-6)
    with pytest.raises(InputError, match="another model"):
        DDbiasPipeline.load(tmp_path / "fit", model=ShortStep())


@pytest.mark.filterwarnings("ignore:.* holds the clean")
@pytest.mark.parametrize("name", ["arrays", "arrays-scaled-prompt"])
def test_stored_fits_on_arrays_predict_as_they_did(name, tmp_path, retune):
    retune()
    folder = Path(__file__).parents[1] / "fixtures/format-4"
    expected = pd.read_csv(folder / f"{name}.csv")
    queries = np.stack([expected.pop("x1"), expected.pop("x2")], axis=1)
    stored = DDbiasPipeline.load(folder / name, model=ShortStep())
    stored.save(tmp_path)
    for pipe in (stored, DDbiasPipeline.load(tmp_path, model=ShortStep())):
        details = pipe.predict_details(queries, 0.8, flag_far=True, explain=True)
        pd.testing.assert_frame_equal(details, expected, rtol=0, atol=1e-6, check_dtype=False)


def test_what_cannot_be_used_is_refused_with_its_cause(transformer):
    x, y, queries, _ = task(WORLD)
    pipe = DDbiasPipeline(transformer).fit(x, y)
    for row in ("a text", [1, np.nan, 2], 0.5):
        with pytest.raises(InputError, match="Row 1 is no vector"):
            pipe.predict([[1, 2, 3], row])
    with pytest.raises(InputError, match="Some rows have 2 numbers and some 3"):
        pipe.predict(queries[:, :2])
    with pytest.raises(InputError, match="takes rows of 3 numbers, and these have 2"):
        DDbiasPipeline(transformer).fit(x[:, :2], y)
    with pytest.raises(InputError, match="instruction does not apply"):
        DDbiasPipeline(transformer, instruction="Rate it.").fit(x, y)
    with pytest.raises(InputError, match="first_pass='context'"):
        pipe.partial_fit(queries[:5], y[:5])
    with pytest.raises(InputError, match="Call fit"):
        DDbiasPipeline(transformer).predict(queries)
