import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

from ddbias_llm.core.clean_set import CleanSet
from ddbias_llm.core.correctors import Blend, Median, ResidualPrompt, Solver
from ddbias_llm.core.correctors import ridge as gaussian
from ddbias_llm.core.correctors.median import held_out_median
from ddbias_llm.core.correctors.ridge import AveragedRidge
from ddbias_llm.core.learner import Output
from ddbias_llm.core.two_passes import Fit, two_passes
from ddbias_llm.features.base import with_features
from ddbias_llm.features.confounded import ConfoundedDirection


def first_pass(queries):
    return Output(3 + np.tanh(queries[..., 0]), {"hidden": queries})


def draws(n, bias, batch=400, noise=0.4):
    rng = np.random.default_rng(n)
    x = rng.normal(size=(batch, n + 50, 8))
    y = first_pass(x).values + bias * np.tanh(x[..., 1]) + noise * rng.normal(size=x.shape[:2])
    return x[:, :n], y[:, :n], x[:, n:], y[:, n:]


def fit(x, y, corrector=None, **options):
    prompt = ResidualPrompt(lambda _, r, q: Output(r.mean(1, keepdims=True) + 0 * q[..., 0]), neighbours=8)
    corrector = corrector or Blend(Solver(), prompt, Median())
    return Fit(corrector.fit(CleanSet.of(x, first_pass(x), y, **options)))


def error(model, queries, truth):
    return np.abs(model.predict(queries, first_pass(queries)) - truth).mean()


def test_one_setting_is_kernel_ridge(monkeypatch):
    monkeypatch.setattr(gaussian, "PENALTIES", np.array([0.7]))
    monkeypatch.setattr(gaussian, "NOISE_PRIOR", 1e-200)
    x, y, _, _ = draws(20, 1, batch=1)
    kernel = x @ x.mT
    expected = KernelRidge(alpha=0.7, kernel="precomputed").fit(kernel[0], y[0]).dual_coef_
    np.testing.assert_allclose(AveragedRidge([kernel], np.arange(20)).fit(y).dual[0, 0], expected)


@pytest.mark.parametrize("groups", [np.arange(12), np.array([0, 1, 0, 2, 3, 3, 3, 4, 1, 5, 0, 6])])
def test_held_out_predictions_equal_refitting_without_the_group(groups):
    x, y, _, _ = draws(12, 1, batch=3)
    y, kernels = y - 3, [x @ x.mT, x[..., :2] @ x[..., :2].mT + 1]
    held_out = AveragedRidge(kernels, groups).fit(y).held_out
    for group in set(groups):
        rest, own = groups != group, groups == group
        dual = AveragedRidge([k[:, rest][:, :, rest] for k in kernels], np.arange(rest.sum())).fit(y[:, rest]).dual
        expected = sum(k[:, own][:, :, rest] @ d[..., None] for k, d in zip(kernels, dual, strict=True))
        np.testing.assert_allclose(held_out[:, own], expected[..., 0], atol=1e-8)


@pytest.mark.parametrize("n", [15, 30, 60])
@pytest.mark.parametrize("bias", [0, 1])
def test_intervals_cover_and_the_correction_is_cheap_without_bias(n, bias):
    x, y, queries, truth = draws(n, bias)
    model = fit(x, y)
    first = first_pass(queries)
    values = model.predict(queries, first)
    lower, upper = model.interval(values, 0.9)
    assert 0.87 <= ((lower <= truth) & (truth <= upper)).mean() <= 0.95
    assert np.abs(values - truth).mean() <= (0.95 if bias else 1.03) * np.abs(first.values - truth).mean()


def test_wrong_labels_are_named_and_weigh_less(monkeypatch):
    x, y, queries, truth = draws(30, 1, noise=0.2)
    y[:, :2] += [3.5, -3.5]
    robust = fit(x, y)
    assert robust.corrector.suspect[:, :2].mean() > 0.75
    assert robust.corrector.suspect[:, 2:].mean() < 0.01
    monkeypatch.setattr("ddbias_llm.core.correctors.solver.OUTLIER_DEVIATIONS", 1e6)
    assert error(robust, queries, truth) < 0.9 * error(fit(x, y), queries, truth)


def test_labels_from_one_end_keep_the_first_pass_slope():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 400, 40))
    y = (first_pass(x).values + 0.6 * rng.normal(size=(100, 400))).clip(1, 5)
    high = np.argsort(y[:, :300] < 3.5, axis=1, kind="stable")[:, :30]
    clean = np.take_along_axis(x, high[..., None], 1), np.take_along_axis(y, high, 1)
    guarded, free = fit(*clean, label_range=(1, 5)), fit(*clean)
    assert guarded.clean.narrow.all()
    assert not fit(x[:, :60], y[:, :60], label_range=(1, 5)).clean.narrow.any()
    assert error(guarded, x[:, 300:], y[:, 300:]) < 0.95 * error(free, x[:, 300:], y[:, 300:])


def test_where_the_model_knows_nothing_auto_falls_back_on_the_median():
    x, _, queries, _ = draws(60, 0, batch=100)
    y, truth = (
        1 + np.random.default_rng(seed).exponential(size=rows.shape[:2]) for seed, rows in enumerate([x, queries])
    )
    median = np.abs(np.median(y, axis=1, keepdims=True) - truth).mean()
    assert error(fit(x, y), queries, truth) < 1.025 * median
    assert error(fit(x, y, Solver()), queries, truth) > 1.04 * median


def test_the_held_out_median_has_not_seen_its_group():
    labels, groups = np.array([[1.0, 2, 9, 9, 4]]), np.array([0, 1, 2, 2, 3])
    assert held_out_median(labels, groups).tolist() == [[6.5, 6.5, 2, 2, 5.5]]


@pytest.mark.parametrize(("telling", "most"), [(True, 0.6), (False, 1.05)])
def test_confounded_labels_help_if_they_tell_and_cost_little_if_not(telling, most):
    rng = np.random.default_rng(0)
    x, direction = rng.normal(size=(40, 365, 40)), rng.normal(size=40) / 6
    y = first_pass(x).values + x @ direction + 0.2 * rng.normal(size=x.shape[:2])
    biased = 20 * (y + 0.3 * np.sign(x[..., 2])) if telling else rng.normal(size=y.shape)
    guide = ConfoundedDirection.learn(first_pass(x[:, 65:]), biased[:, 65:])
    guided, plain = (
        np.abs(two_passes(one, Solver(), x[:, :15], y[:, :15], x[:, 15:65]) - y[:, 15:65]).mean()
        for one in (lambda rows: with_features([guide], rows, first_pass(rows)), first_pass)
    )
    assert guided < most * plain
