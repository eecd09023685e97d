"""DDbias on toy learners, thousands of problems at a time."""

from functools import partial

import numpy as np
import pytest
import torch

from ddbias_llm.correction.clean_set import CleanSet
from ddbias_llm.correction.prompt import ResidualPrompt
from ddbias_llm.correction.two_passes import Fit, two_passes
from ddbias_llm.errors import InputError
from ddbias_llm.fitted import make_second_pass
from ddbias_llm.learner import Output, cross_fit


def gradient_step(inputs, labels, queries):
    """Half a step of gradient descent on the context, on tensors."""
    weights = 0.5 * (torch.as_tensor(labels)[:, None] @ inputs) / max(labels.shape[1], 1)
    return Output((queries @ weights.mT)[..., 0].numpy(), {"hidden": queries.numpy()})


def fixed(queries):
    """A first pass that takes the first feature for the answer."""
    return Output(queries[..., 0], {"hidden": queries})


def context_mean(inputs, labels, queries):
    return Output(np.broadcast_to(labels.mean(1, keepdims=True), queries.shape[:2]))


def auto(learner, neighbours):
    return make_second_pass("auto", ResidualPrompt(learner, neighbours=neighbours))


def prompt(learner, **options):
    return make_second_pass("prompt", ResidualPrompt(learner, **options))


def in_sample(learner, residual_learner, x, y, queries, **options):
    x, corrector = torch.tensor(x), ResidualPrompt(residual_learner, in_sample=True, **options)
    return two_passes(partial(learner, x, y), corrector, x, y, torch.tensor(queries))


def linear_problems(batch, n, m=20, d=3, noise=0.0):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(batch, n + m, d))
    y = (x @ rng.normal(size=(batch, d, 1)))[..., 0] + noise * rng.normal(size=(batch, n + m))
    return x[:, :n], y[:, :n], x[:, n:], y[:, n:]


@pytest.mark.parametrize("passes", [1, 4])
def test_passes_are_steps_of_gradient_descent(passes):
    x, y, queries, _ = linear_problems(2000, 20)
    calls = []

    def learner(*arguments):
        calls.append(1)
        return gradient_step(*arguments)

    predicted = in_sample(learner, learner, x, y, queries, passes=passes)
    weights = np.zeros((2000, 3, 1))
    for _ in range(passes + 1):
        weights += 0.5 * x.mT @ (y[..., None] - x @ weights) / 20
    np.testing.assert_allclose(predicted, (queries @ weights)[..., 0], atol=1e-10)
    assert len(calls) == 2 * passes + 1  # whatever the batch


def test_sign_balancing_cancels_a_taste_for_some_answers():
    x, y, queries, _ = linear_problems(5, 20)

    def partisan(*arguments):
        return Output(context_mean(*arguments).values + 7)

    def predict(learner, balance):
        return two_passes(fixed, ResidualPrompt(learner, balance_signs=balance), x, y, queries)

    np.testing.assert_allclose(predict(partisan, True), predict(context_mean, False))
    np.testing.assert_allclose(predict(partisan, False), predict(context_mean, False) + 7)


def test_a_chosen_step_tames_a_learner_that_overshoots():
    x, y, queries, truth = linear_problems(200, 40)

    def error(choose_step):
        def overshooting(*arguments):
            return Output(6 * gradient_step(*arguments).values)

        predicted = in_sample(gradient_step, overshooting, x, y, queries, passes=4, choose_step=choose_step)
        return np.mean((predicted - truth) ** 2)

    assert error(True) < 0.05 < 10 < error(False)


@pytest.mark.parametrize(
    ("in_context", "options"),
    [(True, {}), (False, {"neighbours": 4}), (False, {"neighbours": "all"}), (False, {"neighbours": 4, "passes": 2})],
)
def test_no_prompt_shows_the_group_that_it_predicts(in_context, options):
    x, y, _, _ = linear_problems(2, 24)
    groups = np.arange(24) // 3
    x = np.concatenate([x, np.broadcast_to(groups[None, :, None], (2, 24, 1)) * 1e-3], -1)
    shown = []

    def spy(inputs, labels, queries):
        shown.append(inputs.shape[1])
        assert not (inputs[:, :, None, -1] == queries[:, None, :, -1]).any()
        return fixed(queries)

    first = cross_fit(spy, x, y, groups, seed=0) if in_context else fixed(x)
    assert np.isfinite(Fit(prompt(spy, **options).fit(CleanSet.of(x, first, y, groups))).errors).all()
    assert max(shown) > 0


def test_neighbours_come_nearest_last():
    x = np.array([0.0, 1, 3, 7, 15, 31]).reshape(1, 6, 1)
    seen = []

    def spy(inputs, labels, queries):
        seen.append(inputs[0, :, 0].tolist())
        return context_mean(inputs, labels, queries)

    two_passes(fixed, ResidualPrompt(spy, neighbours=3), x, x[..., 0], np.array([[[6.0]]]))
    assert seen == [[1, 3, 7]]


@pytest.mark.parametrize("second_pass", ["solve", "prompt", "auto"])
def test_problems_of_a_batch_do_not_affect_each_other(second_pass):
    x, y, queries, _ = linear_problems(6, 20, noise=0.5)

    def predict(part):
        corrector = make_second_pass(second_pass, ResidualPrompt(context_mean, neighbours=4, balance_signs=True))
        return two_passes(fixed, corrector, x[part], y[part], queries[part])

    np.testing.assert_allclose(predict(slice(None))[2], predict(slice(2, 3))[0], atol=1e-9)


def test_auto_leaves_the_prompt_unasked_where_solve_suffices():
    x, y, queries, truth = linear_problems(1, 60, noise=0.1)
    model = auto(lambda *_: pytest.fail("the prompt was run"), neighbours=8)
    predicted = two_passes(fixed, model, x, y, queries)
    assert model.weights["solve"] == pytest.approx(1)
    assert np.abs(predicted - truth).mean() < 0.18


def test_auto_takes_the_prompt_where_it_is_better():
    x = np.linspace(0, 1, 120).reshape(1, 120, 1)

    def bias(inputs):
        return np.sin(25 * inputs[..., 0])

    model, y = auto(lambda _, __, queries: Output(bias(queries)), neighbours=2), x[..., 0] + bias(x)
    assert model.fit(CleanSet.of(x, fixed(x), y)).weights["prompt"] == 1
    assert model.fit(CleanSet.of(x, fixed(x), y, proxy=np.cos(300 * x))).weights.get("prompt", 0) == 0


def test_a_learner_without_features_is_told_what_it_can_do():
    x, y, _, _ = linear_problems(1, 10)
    with pytest.raises(InputError, match="neighbours='all'"):
        auto(context_mean, neighbours=8).fit(CleanSet.of(x, Output(x[..., 0]), y))
