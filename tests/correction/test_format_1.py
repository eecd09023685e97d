"""The frozen second pass, by which fits of format 1 still predict."""

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

from ddbias_llm.correction import legacy as gaussian
from ddbias_llm.correction.clean_set import CleanSet
from ddbias_llm.correction.legacy import AveragedRidge, KernelSolver, held_out_median, make_blend
from ddbias_llm.correction.two_passes import Fit
from tests.correction.test_statistics import draws, error, first_pass, mean_prompt


def fit(x, y, corrector=None):
    return Fit((corrector or make_blend(mean_prompt())).fit(CleanSet.of(x, first_pass(x), y)))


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


def test_wrong_labels_are_named_and_weigh_less(monkeypatch):
    x, y, queries, truth = draws(30, 1, batch=200, noise=0.2)
    y[:, :2] += [3.5, -3.5]
    robust = fit(x, y)
    assert robust.corrector.suspect[:, :2].mean() > 0.75
    assert robust.corrector.suspect[:, 2:].mean() < 0.01
    monkeypatch.setattr("ddbias_llm.correction.legacy.OUTLIER_DEVIATIONS", 1e6)
    assert error(robust, queries, truth) < 0.9 * error(fit(x, y), queries, truth)


def test_where_the_model_knows_nothing_auto_falls_back_on_the_median():
    x, _, queries, _ = draws(60, 0, batch=100)
    y, truth = (
        1 + np.random.default_rng(seed).exponential(size=rows.shape[:2]) for seed, rows in enumerate([x, queries])
    )
    median = np.abs(np.median(y, axis=1, keepdims=True) - truth).mean()
    assert error(fit(x, y), queries, truth) < 1.025 * median
    assert error(fit(x, y, KernelSolver()), queries, truth) > 1.04 * median


def test_the_held_out_median_has_not_seen_its_group():
    labels, groups = np.array([[1.0, 2, 9, 9, 4]]), np.array([0, 1, 2, 2, 3])
    assert held_out_median(labels, groups).tolist() == [[6.5, 6.5, 2, 2, 5.5]]
