"""Bradley-Terry ratings that are corrected by labels, on arrays."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from scipy.special import expit, factorial, softmax
from scipy.stats import multivariate_normal
from sklearn.linear_model import LogisticRegression

from ddbias_llm.stats.arena import correct_ratings
from ddbias_llm.stats.arena_posterior import Beliefs, MixturePrior, Posterior
from ddbias_llm.stats.bradley_terry import ELO_PER_LOGIT, PRIOR_DEVIATION, Arena, fit_ratings, win_rates

TRUTH = np.linspace(-0.8, 0.8, 6)


def simulate(
    seed, labels, rows=1500, ratings=TRUTH, agreement=0.6, bias=0.0, length_bias=0.0, position_bias=0.0, favours=0
):
    """Returns an arena and all its true labels. The worse a system is, the longer are its answers."""
    rng = np.random.default_rng(seed)
    count = len(ratings)
    first = rng.integers(count, size=rows)
    second = (first + rng.integers(1, count, rows)) % count
    gaps = ratings[second] - ratings[first]
    lengths = rng.normal(-gaps, 1)
    shifts = rng.normal(0, bias, count) + favours
    judged_gaps = gaps + shifts[second] - shifts[first] + length_bias * lengths + position_bias

    luck = rng.random(rows)
    truth = 1.0 * (luck < expit(gaps))
    votes = 1.0 * (np.where(rng.random(rows) < agreement, luck, rng.random(rows)) < expit(judged_gaps))
    given = np.where(np.arange(rows) < labels, truth, np.nan)
    systems = np.column_stack([first, second])
    return Arena(count, systems, votes[:, None], given, lengths, np.arange(rows), np.zeros((rows, 0))), truth


def plain(arena, outcomes):
    return fit_ratings(arena.systems, outcomes, arena.leagues).values


def corrected(arena, other_questions=False):
    return correct_ratings(arena, other_questions, seed=0)


def elo_error(ratings, truth):
    return ELO_PER_LOGIT * np.sqrt(np.mean((np.array(ratings) - truth) ** 2))


def test_plain_ratings_are_a_logistic_regression_with_ties_as_halves():
    arena, truth = simulate(0, labels=0, rows=300)
    outcomes = (truth + arena.votes[:, 0]) / 2
    sides = arena.sides.toarray()
    oracle = LogisticRegression(C=PRIOR_DEVIATION**2, fit_intercept=False, tol=1e-10)
    oracle.fit(np.vstack([sides, sides]), np.repeat([1, 0], 300), sample_weight=np.r_[outcomes, 1 - outcomes])
    np.testing.assert_allclose(plain(arena, outcomes), oracle.coef_[0], atol=1e-5)


def test_a_win_rate_is_against_the_rest_of_the_league():
    rates = win_rates(np.log([1, 3, 9, 1, 4, 1]), leagues=np.array([0, 0, 0, 1, 1, 2]))
    np.testing.assert_allclose(rates, [0.175, 0.5, 0.825, 0.2, 0.8, np.nan])


def test_a_fully_labelled_sheet_is_certain_of_itself_alone():
    arena, truth = simulate(1, labels=1500)
    assert np.abs(corrected(arena).draws - plain(arena, truth)).max() < 1e-6
    assert corrected(arena, other_questions=True).draws.std(0).min() > 0.05


def test_a_judge_that_is_always_right_is_left_alone():
    arena, truth = simulate(2, labels=100, agreement=1)
    ratings = corrected(arena)
    assert elo_error(ratings.fit.values, plain(arena, truth)) < 0.5
    assert ELO_PER_LOGIT * ratings.draws.std(0).max() < 12


@pytest.mark.parametrize("other_questions", [False, True])
def test_intervals_cover_with_a_biased_judge(other_questions):
    covered = []
    for seed in range(40):
        arena, truth = simulate(seed, labels=300, bias=0.3)
        target = TRUTH if other_questions else plain(arena, truth)
        lower, upper = np.quantile(corrected(arena, other_questions).draws, [0.05, 0.95], axis=0)
        covered.append((lower <= target) & (target <= upper))
    assert 0.86 <= np.mean(covered) <= 0.98


def test_a_favoured_system_is_covered_and_the_others_are_not_widened_for_it():
    covered, widths = [], []
    for seed in range(40):
        ratings = np.random.default_rng(seed).normal(0, 80 / ELO_PER_LOGIT, 10)
        arena, truth = simulate(seed, labels=100, ratings=ratings, favours=np.eye(10)[0] * 300 / ELO_PER_LOGIT)
        lower, upper = np.quantile(corrected(arena).draws - plain(arena, truth), [0.05, 0.95], axis=0)
        covered.append((lower <= 0) & (upper >= 0))
        widths.append(upper - lower)
    assert np.mean(covered, axis=0)[0] >= 0.8
    assert 0.87 <= np.mean(covered) <= 0.96
    assert np.mean(widths, axis=0)[1:].max() < 0.7 * np.mean(widths, axis=0)[0]


def test_a_system_that_is_truly_far_ahead_keeps_its_lead():
    errors = []
    for seed in range(10):
        arena, truth = simulate(seed, labels=60, ratings=np.r_[400 / ELO_PER_LOGIT, TRUTH / 2])
        errors.append(corrected(arena).fit.values[0] - plain(arena, truth)[0])
    assert abs(ELO_PER_LOGIT * np.mean(errors)) < 30


def test_the_posterior_is_that_of_a_regression_under_each_prior_and_set_of_outliers():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(12, 5))  # The first four columns are systems.
    outcomes = design @ [1.5, -1, 0, 0, 0.3] + rng.normal(size=12)
    prior = MixturePrior(
        rng.uniform(0.02, 0.4, (2, 5)), outlier_means=rng.normal(size=4), outlier_variances=np.full(4, 1.5)
    )
    beliefs = Beliefs(np.array([0.7, 0.3]), outlier_odds=np.full(4, 0.1))

    log_weights, means, squares = [], [], []
    sets = [members for size in range(4) for members in combinations(range(4), size)]
    for variances, chance in zip(prior.variances, beliefs.grid_chances, strict=True):
        for members in sets:
            is_outlier = np.isin(np.arange(5), members)
            centre, spread = is_outlier * np.r_[prior.outlier_means, 0], np.diag(variances + 1.5 * is_outlier)
            marginal = multivariate_normal(design @ centre, design @ spread @ design.T + np.eye(12))
            gain = spread @ design.T @ np.linalg.inv(marginal.cov)
            log_weights.append(
                np.log(chance * 0.1 ** len(members) * factorial(len(members))) + marginal.logpdf(outcomes)
            )
            means.append(centre + gain @ (outcomes - marginal.mean))
            squares.append(spread - gain @ design @ spread + np.outer(means[-1], means[-1]))

    posterior = Posterior.of(design.T @ design, design.T @ outcomes, prior, beliefs)
    weights, draws = softmax(log_weights), posterior.draw(100_000, rng)
    np.testing.assert_allclose(posterior.mean, weights @ means)
    np.testing.assert_allclose(draws.T @ draws / len(draws), np.tensordot(weights, squares, 1), atol=0.015)


def test_knowing_the_lengths_removes_a_length_bias():
    with_lengths, without = [], []
    for seed in range(10):
        arena, truth = simulate(seed, labels=60, length_bias=1, position_bias=0.5)
        with_lengths.append(corrected(arena).fit.values - plain(arena, truth))
        without.append(corrected(replace(arena, lengths=0 * arena.lengths)).fit.values - plain(arena, truth))
    assert elo_error(with_lengths, 0) < 0.7 * elo_error(without, 0)


def test_a_better_further_judge_helps():
    arena, truth = simulate(3, labels=150, agreement=0.2, bias=0.6)
    both = replace(arena, votes=np.column_stack([arena.votes, truth]))
    target = plain(arena, truth)
    assert elo_error(corrected(both).fit.values, target) < 0.5 * elo_error(corrected(arena).fit.values, target)


def test_a_system_that_wins_everything_has_a_finite_and_wide_interval():
    arena, _ = simulate(4, labels=30, rows=90, ratings=np.array([0, 0, 50.0]))
    lower, upper = np.quantile(corrected(arena, other_questions=True).draws[:, 2], [0.05, 0.95])
    assert 1 < lower < upper - 1 < 8


def test_a_system_without_labels_gets_the_widest_interval():
    arena, _ = simulate(5, labels=600, bias=0.4)
    labels = np.where((arena.systems == 2).any(1), np.nan, arena.labels)
    deviations = corrected(replace(arena, labels=labels)).draws.std(0)
    assert deviations[2] > 1.5 * np.delete(deviations, 2).max()


def test_copies_within_a_group_add_no_certainty():
    arena, _ = simulate(6, labels=200, rows=200)
    columns = ("systems", "votes", "labels", "lengths", "groups", "label_loadings")
    copied = replace(arena, **{name: np.repeat(getattr(arena, name), 4, axis=0) for name in columns})
    deviations = [corrected(one, other_questions=True).draws.std(0) for one in (arena, copied)]
    np.testing.assert_allclose(*deviations, rtol=0.1)


def test_an_error_that_labels_share_widens_the_interval():
    arena, _ = simulate(7, labels=600)
    loadings = 0.2 * arena.is_labelled * arena.sides[:, [0]].toarray()[:, 0]
    doubtful = corrected(replace(arena, label_loadings=loadings[:, None]))
    assert doubtful.draws[:, 0].std() > 2 * corrected(arena).draws[:, 0].std()
