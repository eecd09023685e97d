import numpy as np
import pytest

from ddbias_llm.correction.clean_set import CleanSet
from ddbias_llm.correction.prompt import ResidualPrompt
from ddbias_llm.correction.solver import Solver
from ddbias_llm.correction.two_passes import Fit, two_passes
from ddbias_llm.features.vectors import ConfoundedDirection
from ddbias_llm.fitted import make_second_pass
from ddbias_llm.learner import Output


def first_pass(queries):
    return Output(3 + np.tanh(queries[..., 0]), {"hidden": queries})


def draws(n, bias, batch, noise=0.4):
    rng = np.random.default_rng(n)
    x = rng.normal(size=(batch, n + 200, 8))
    y = first_pass(x).values + bias * np.tanh(x[..., 1]) + noise * rng.normal(size=x.shape[:2])
    return x[:, :n], y[:, :n], x[:, n:], y[:, n:]


def mean_prompt():
    return ResidualPrompt(lambda _, r, q: Output(r.mean(1, keepdims=True) + 0 * q[..., 0]), neighbours=8)


def fit(x, y, **options):
    return Fit(make_second_pass("auto", mean_prompt()).fit(CleanSet.of(x, first_pass(x), y, **options)))


def error(model, queries, truth):
    return np.abs(model.predict(queries, first_pass(queries)) - truth).mean()


@pytest.mark.parametrize("n", [15, 30, 60])
@pytest.mark.parametrize("bias", [0, 1])
def test_intervals_cover_and_the_correction_is_cheap_without_bias(n, bias):
    x, y, queries, truth = draws(n, bias, batch=1200 // n)
    model = fit(x, y)
    first = first_pass(queries)
    values = model.predict(queries, first)
    lower, upper = model.interval(first, values, 0.9)
    assert 0.87 <= ((lower <= truth) & (truth <= upper)).mean() <= 0.95
    assert np.abs(values - truth).mean() <= (0.95 if bias else 1.03) * np.abs(first.values - truth).mean()


def test_labels_from_one_end_keep_the_first_pass_slope():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(25, 400, 40))
    y = (first_pass(x).values + 0.6 * rng.normal(size=(25, 400))).clip(1, 5)
    high = np.argsort(y[:, :300] < 3.5, axis=1, kind="stable")[:, :30]
    clean = np.take_along_axis(x, high[..., None], 1), np.take_along_axis(y, high, 1)
    guarded, free = fit(*clean, label_range=(1, 5)), fit(*clean)
    assert guarded.clean.narrow.all()
    assert not CleanSet.of(None, first_pass(x[:, :60]), y[:, :60], label_range=(1, 5)).narrow.any()
    assert error(guarded, x[:, 300:], y[:, 300:]) < 0.95 * error(free, x[:, 300:], y[:, 300:])


@pytest.mark.parametrize(("telling", "most"), [(True, 0.6), (False, 1.05)])
def test_confounded_labels_help_if_they_tell_and_cost_little_if_not(telling, most):
    rng = np.random.default_rng(0)
    x, direction = rng.normal(size=(40, 365, 40)), rng.normal(size=40) / 6
    y = first_pass(x).values + x @ direction + 0.2 * rng.normal(size=x.shape[:2])
    biased = 20 * (y + 0.3 * np.sign(x[..., 2])) if telling else rng.normal(size=y.shape)
    guide = ConfoundedDirection.learn(first_pass(x[:, 65:]), biased[:, 65:])

    def with_guide(rows):
        first = first_pass(rows)
        return Output(first.values, {**first.features, **guide(rows, first)})

    guided, plain = (
        np.abs(two_passes(one, Solver(), x[:, :15], y[:, :15], x[:, 15:65]) - y[:, 15:65]).mean()
        for one in (with_guide, first_pass)
    )
    assert guided < most * plain
