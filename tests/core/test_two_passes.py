"""DDbias on toy learners, thousands of problems at a time."""

import numpy as np
import pytest
import torch

from ddbias_llm.core import DDbias, Output
from ddbias_llm.errors import InputError


def gradient_step(inputs, labels, queries):
    """Half a step of gradient descent on the context, on tensors."""
    weights = 0.5 * (torch.as_tensor(labels)[:, None] @ inputs) / max(labels.shape[1], 1)
    return Output((queries @ weights.mT)[..., 0].numpy(), features=queries.numpy())


def fixed(inputs, labels, queries):
    """A first pass that takes the first feature for the answer."""
    return Output(queries[..., 0], features=queries)


def context_mean(inputs, labels, queries):
    return Output(np.broadcast_to(labels.mean(1, keepdims=True), queries.shape[:2]))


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

    model = DDbias(learner, first_pass="in_sample", second_pass="prompt", passes=passes).fit(torch.tensor(x), y)
    predicted = model.predict(torch.tensor(queries)).values
    weights = np.zeros((2000, 3, 1))
    for _ in range(passes + 1):
        weights += 0.5 * x.mT @ (y[..., None] - x @ weights) / 20
    np.testing.assert_allclose(predicted, (queries @ weights)[..., 0], atol=1e-10)
    assert len(calls) == 2 * passes + 1  # whatever the batch


def test_sign_balancing_cancels_a_taste_for_some_answers():
    x, y, queries, _ = linear_problems(5, 20)

    def partial(*arguments):
        return Output(context_mean(*arguments).values + 7)

    def predict(learner, balance):
        return DDbias(fixed, learner, second_pass="prompt", balance_signs=balance).fit(x, y).predict(queries).values

    np.testing.assert_allclose(predict(partial, True), predict(context_mean, False))
    np.testing.assert_allclose(predict(partial, False), predict(context_mean, False) + 7)


def test_a_chosen_step_tames_a_learner_that_overshoots():
    x, y, queries, truth = linear_problems(200, 40)

    def error(choose_step):
        def overshooting(*arguments):
            return Output(6 * gradient_step(*arguments).values)

        options = {"first_pass": "in_sample", "second_pass": "prompt", "passes": 4, "choose_step": choose_step}
        model = DDbias(gradient_step, overshooting, **options).fit(torch.tensor(x), y)
        return np.mean((model.predict(torch.tensor(queries)).values - truth) ** 2)

    assert error(True) < 0.05 < 10 < error(False)


@pytest.mark.parametrize(
    "options", [{"first_pass": "context"}, {"neighbours": 4}, {"neighbours": "all"}, {"neighbours": 4, "passes": 2}]
)
def test_no_prompt_shows_the_group_that_it_predicts(options):
    x, y, _, _ = linear_problems(2, 24)
    groups = np.arange(24) // 3
    x = np.concatenate([x, np.broadcast_to(groups[None, :, None], (2, 24, 1)) * 1e-3], -1)
    shown = []

    def spy(inputs, labels, queries):
        shown.append(inputs.shape[1])
        assert not (inputs[:, :, None, -1] == queries[:, None, :, -1]).any()
        return fixed(inputs, labels, queries)

    assert np.isfinite(DDbias(spy, second_pass="prompt", **options).fit(x, y, groups).errors_).all()
    assert max(shown) > 0


def test_neighbours_come_nearest_last():
    x = np.array([0.0, 1, 3, 7, 15, 31]).reshape(1, 6, 1)
    seen = []

    def spy(inputs, labels, queries):
        seen.append(inputs[0, :, 0].tolist())
        return context_mean(inputs, labels, queries)

    DDbias(fixed, spy, second_pass="prompt", neighbours=3).fit(x, x[..., 0]).predict(np.array([[[6.0]]]))
    assert seen == [[1, 3, 7]]


@pytest.mark.parametrize("second_pass", ["solve", "prompt", "auto"])
def test_problems_of_a_batch_do_not_affect_each_other(second_pass):
    x, y, queries, _ = linear_problems(6, 20, noise=0.5)

    def predict(part):
        model = DDbias(fixed, context_mean, second_pass=second_pass, neighbours=4).fit(x[part], y[part])
        return model.predict(queries[part]).values

    np.testing.assert_allclose(predict(slice(None))[2], predict(slice(2, 3))[0], atol=1e-9)


def test_auto_leaves_the_prompt_unasked_where_solve_suffices():
    x, y, queries, truth = linear_problems(1, 60, noise=0.1)
    model = DDbias(fixed, lambda *_: pytest.fail("the prompt was run"), neighbours=8).fit(x, y)
    assert model.weights_["solve"] == 1
    assert np.abs(model.predict(queries).values - truth).mean() < 0.15


def test_auto_takes_the_prompt_where_it_is_better():
    x = np.linspace(0, 1, 120).reshape(1, 120, 1)

    def bias(inputs):
        return np.sin(25 * inputs[..., 0])

    model = DDbias(fixed, lambda _, __, queries: Output(bias(queries)), neighbours=2).fit(x, x[..., 0] + bias(x))
    assert model.weights_["prompt"] == 1
    assert model.fit(x, x[..., 0] + bias(x), proxy=np.cos(300 * x)).weights_["prompt"] == 0


def test_a_learner_without_features_is_told_what_it_can_do():
    x, y, _, _ = linear_problems(1, 10)
    with pytest.raises(InputError, match="neighbours='all'"):
        DDbias(lambda _, __, queries: Output(queries[..., 0])).fit(x, y)
