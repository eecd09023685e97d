import numpy as np
import pytest
from ppi_py import ppi_mean_ci, ppi_ols_ci

from ddbias_llm.correction.intervals import powered_mean
from ddbias_llm.stats.regression import powered_regression
from ddbias_llm.stats.sampling import Pool, Sampling


def population(rng, rows=3000):
    """The predictions have the wrong slope."""
    x, known = rng.normal(size=(2, rows))
    labels = 1 + 2 * x + known + rng.normal(0, 0.5, rows)
    return np.c_[np.ones(rows), x], 1.5 * x + known, labels


def regress(design, predictions, labels, known, groups=None, strata=None):
    groups = np.arange(len(known)) if groups is None else groups
    strata = np.zeros(len(labels), int) if strata is None else strata
    is_labelled = np.isin(np.arange(len(labels)), known)
    weights = Sampling.of([Pool.assumed(is_labelled)], strata).weights(is_labelled)[known]
    return np.array(powered_regression(design, predictions, known, labels[known], groups, weights, 0.9))


def test_with_many_labels_both_agree_with_ppi_py():
    design, predictions, labels = population(np.random.default_rng(0), 100_000)
    known, others = np.arange(1000), slice(1000, None)
    ours = powered_mean(predictions[others], predictions[known], labels[known], known, 0.9)
    theirs = np.ravel(ppi_mean_ci(labels[known], predictions[known], predictions[others], alpha=0.1))
    assert ours[1:] == pytest.approx(theirs, abs=0.03 * np.ptp(theirs))
    predictions += design @ [1, 0.5]  # ppi_py's regression loses precision where the predictions' coefficients are off
    given = design[known], labels[known], predictions[known], design[others], predictions[others]
    theirs = np.array(ppi_ols_ci(*given, alpha=0.1))
    assert regress(design, predictions, labels, known)[1:] == pytest.approx(theirs, abs=0.05 * np.ptp(theirs[:, 1]))


@pytest.mark.parametrize("size", [15, 60])
def test_a_slope_is_covered_with_few_labels(size):
    rng = np.random.default_rng(size)
    design, predictions, labels = population(rng)
    truth = np.linalg.lstsq(design, labels)[0][1]
    draws = [regress(design, predictions, labels, rng.choice(3000, size, replace=False))[:, 1] for _ in range(400)]
    assert 0.86 <= np.mean([lower <= truth <= upper for _, lower, upper in draws]) <= 0.95


def test_useless_predictions_cost_nothing():
    rng = np.random.default_rng(0)
    labels, noise = rng.normal(size=60), 3 * rng.normal(size=3060)
    estimate = powered_mean(noise[60:], noise[:60], labels, np.arange(60), 0.9)
    assert estimate.upper - estimate.lower < 1.03 * 2 * 1.671 * labels.std(ddof=1) / np.sqrt(60)


def test_a_column_that_no_labelled_row_has_gets_infinite_bounds():
    design, predictions, labels = population(np.random.default_rng(0))
    _, lower, upper = regress(np.c_[design, np.arange(3000) > 2000], predictions, labels, np.arange(40))
    assert np.isfinite(upper - lower).tolist() == [True, True, False]


def test_systems_with_equal_labels_and_unequal_rows_are_weighted():
    strata, rng = (np.arange(3000) >= 300) * 1, np.random.default_rng(0)
    labels = 2.0 * strata + rng.normal(0, 0.1, 3000)
    mean = regress(np.ones((3000, 1)), np.zeros(3000), labels, np.arange(280, 320), strata=strata)[0, 0]
    assert mean == pytest.approx(1.8, abs=0.06)
