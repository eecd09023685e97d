import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

from ddbias_llm.correction.model import Censored, Probit
from ddbias_llm.correction.posterior import fit_averaged, fit_point
from ddbias_llm.correction.priors import Draws, draw_priors
from ddbias_llm.fitted import default_tuning
from tests.correction.test_statistics import draws, error, first_pass, fit
from tests.judged import rmse

GROUPINGS = {
    "single": np.arange(40),
    "uneven": np.unique(np.sqrt(np.arange(40) * 4).astype(int), return_inverse=True)[1],
}
LINKS = {"exact": Censored(-np.inf, np.inf), "censored": Censored(-1.2, 1.2), "two-valued": Probit(0, 1, 0.03)}


def problem(n, kind):
    """Columns, what the labels say, and draws of the prior, for a shift, a slope and five features."""
    rng, link = np.random.default_rng(n), LINKS[kind]
    start, features = rng.normal(0, 0.7, n), rng.normal(size=(n, 5)) / np.sqrt(5)
    latent = 0.8 * start + 0.3 + features @ [1, -0.6, 0.3, 0, 0]
    if kind == "two-valued":
        seen = link.observe(1.0 * (latent + rng.normal(size=n) > 0), link.expected(start, 1))
    else:
        seen = link.observe((latent + rng.normal(0, 0.4, n)).clip(link.low, link.high), start)
    blocks = [np.ones((n, 1)), start[:, None] / start.std(), features]
    return np.hstack(blocks), seen, draw_priors(["shift", "slope", "style"], blocks, default_tuning(), start.std())


def only(seen, rows):
    return seen._replace(target=seen.target[rows], censoring=seen.censoring[rows], weight=seen.weight[rows])


def test_one_draw_without_censoring_is_kernel_ridge():
    columns, seen, prior = problem(20, "exact")
    variances = np.linspace(0.2, 3, 7)
    one = Draws(np.zeros((1, 7)), variances[None], np.zeros(1), variances, prior.term_of_column)
    kernel = columns * variances @ columns.T
    expected = KernelRidge(alpha=1, kernel="precomputed").fit(kernel, seen.target).predict(kernel)
    np.testing.assert_allclose(columns @ fit_averaged(columns, seen, one, np.arange(20)).coefficients, expected)


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize(("kind", "tolerance"), [("exact", 1e-8), ("censored", 0.05), ("two-valued", 0.08)])
def test_held_out_predictions_equal_refitting_without_the_group(kind, tolerance, grouping):
    (columns, seen, prior), groups = problem(40, kind), GROUPINGS[grouping]
    assert seen.censoring.any() == (kind != "exact")
    held_out = fit_averaged(columns, seen, prior, groups).held_out
    for group in np.unique(groups)[-12:]:
        rest, own = groups != group, groups == group
        refit = fit_averaged(columns[rest], only(seen, rest), prior, np.arange(rest.sum()))
        np.testing.assert_allclose(held_out[own], columns[own] @ refit.coefficients, atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", LINKS)
def test_on_many_examples_one_estimate_is_close_to_the_average(kind):
    columns, seen, prior = problem(150, kind)
    point, averaged = (method(columns, seen, prior, np.arange(150)) for method in (fit_point, fit_averaged))
    fitted = columns @ averaged.coefficients
    assert rmse(columns @ point.coefficients, fitted) < 0.3 * rmse(0, fitted)
    assert rmse(point.held_out, averaged.held_out) < 0.4 * rmse(0, fitted)
    assert point.noise == pytest.approx(averaged.noise, rel=0.1)


def test_wrong_labels_are_named_and_their_harm_is_bounded():
    x, y, queries, truth = draws(30, 1, batch=10, noise=0.2)
    slips = np.r_[1, -1, np.zeros(28)]
    right, wrong, absurd = (fit(x, y + size * slips) for size in (0, 3.5, 35))
    assert right.corrector.suspect.mean() < 0.01
    for model in (wrong, absurd):
        assert model.corrector.suspect[:, :2].mean() > 0.75
        assert model.corrector.suspect[:, 2:].mean() < 0.01
    assert error(wrong, queries, truth) < 1.6 * error(right, queries, truth)
    assert error(absurd, queries, truth) < np.abs(first_pass(queries).values - truth).mean()


def test_the_weight_of_no_bias_follows_the_evidence():
    fair, biased = (fit(*draws(40, bias, batch=10)[:2]).corrector.weights for bias in (0, 2))
    assert np.median(fair["none"]) > 0.5 and biased["none"].max() < 0.01
    np.testing.assert_allclose(sum(fair.values()), 1)


def test_a_first_pass_that_knows_nothing_gives_way_to_the_labels_mean():
    x, y, queries, _ = draws(60, 0, batch=5)
    labels = 2 + np.random.default_rng(0).normal(0, 0.3, y.shape)
    assert rmse(fit(x, labels).predict(queries, first_pass(queries)), 2) < 0.12
