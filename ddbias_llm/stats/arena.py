"""Bradley-Terry ratings of systems from a judge's votes on all matches and trusted labels on a few.

`MatchModel` learns how the labels differ from the votes. From it, `correct_ratings` rates the systems, `head_to_head`
sets each against each other, and `WinRateForecast` says how further labels would narrow the intervals.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit, logit

from ddbias_llm.learner import Array, Flags, Indices
from ddbias_llm.stats.arena_posterior import (
    COIN_VARIANCE,
    Beliefs,
    Posterior,
    open_beliefs,
    prior_of,
    sceptical_beliefs,
    tempered_mean,
)
from ddbias_llm.stats.bradley_terry import (
    PRIOR_DEVIATION,
    Arena,
    JudgeFit,
    Ratings,
    damped,
    fit_judge,
    fit_ratings,
    weighted_products,
    win_rate_slopes,
)
from ddbias_llm.variance import (
    clustered_covariance,
    clustered_variance,
    draw_normal,
    group_totals,
    indicators,
    scaled_rows,
)

# Ratings

DRAWS = 4000
LEAST_FREEDOM = 3  # of the Student distribution for the choice of groups
LEAST_SHARE = 0.01  # of its matches that a system is taken to win, and to lose
UNSEEN_UPSET = 0.15  # Each system's wins have this much more variance, for outcomes that its few matches did not show.


@dataclass(frozen=True)
class CorrectedRatings:
    """The ratings that the labels of all rows would give, and how uncertain those are."""

    model: MatchModel  # under the open beliefs, from which the draws come
    expected: Array  # [rows]: labels under the sceptical beliefs, from which the estimates come
    outcomes: Array  # [rows]: the labels where they were given, and else those
    fit: Ratings  # to those outcomes
    draws: Array  # [draws, systems], in logits
    other_questions: bool  # whether the draws allow for those
    coefficient_covariance: Array  # of the model's posterior
    noise_design_effect: float  # of the unlabelled rows
    lasting_covariance: Array  # [systems, systems], of the part of the error in the wins that no label would remove


def correct_ratings(arena: Arena, other_questions: bool, seed: int) -> CorrectedRatings:
    """Estimate the ratings by the labels of the sheet's own rows, or of all `other_questions` like them.

    Each unlabelled row gets its expected label from a `MatchModel`, and Bradley-Terry is fitted to the whole. The
    ratings depend on the outcomes only through each system's wins, and follow them almost in a line. So a draw of the
    ratings is the fit at the posterior's mean plus its response to a draw of the error in the wins, which has three
    parts:

    1. the model's coefficients;
    2. errors that the given labels share, such as their raters' offsets;
    3. the noise of the labels that were not given. For other questions, that is one part of how fully labelled sheets
       differ. The rest shows in the outcomes, and is their cluster-robust variance (Liang and Zeger 1986).
    """
    rng = np.random.default_rng(seed)
    judge = fit_judge(arena)
    expected = _fit_match_model(arena, judge, sceptical_beliefs(judge)).expected
    model = _fit_match_model(arena, judge, open_beliefs(judge))
    outcomes = np.where(arena.is_labelled, arena.labels, expected)
    fit = fit_ratings(arena.systems, outcomes, arena.leagues)

    is_unlabelled = 1.0 * ~arena.is_labelled
    win_slopes = weighted_products(arena.sides, is_unlabelled, model.slopes)
    coefficients = model.posterior.draw(DRAWS, rng)
    win_errors = coefficients @ win_slopes.T

    design_effect = _GroupCouples(arena, np.flatnonzero(is_unlabelled)).design_effect(model.correlation)
    noise = design_effect * weighted_products(arena.sides, is_unlabelled * model.noise_variances, arena.sides)
    lasting = _shared_label_errors(arena, model, win_slopes)
    win_errors += draw_normal(lasting, DRAWS, rng)

    if other_questions:
        sampling = noise + _between_groups(arena, outcomes, fit)
        freedom = max(len(np.unique(arena.groups)) - 1, LEAST_FREEDOM)
        win_errors += draw_normal(sampling, DRAWS, rng) * np.sqrt(freedom / rng.chisquare(freedom, (DRAWS, 1)))
        lasting = lasting + sampling
    else:
        win_errors += draw_normal(noise, DRAWS, rng)

    central_outcomes = np.where(arena.is_labelled, arena.labels, model.expected)
    centre = fit_ratings(arena.systems, central_outcomes, arena.leagues)
    draws = centre.values + (win_errors - win_errors.mean(0)) @ centre.response.T
    covariance = np.cov(coefficients.T)
    return CorrectedRatings(model, expected, outcomes, fit, draws, other_questions, covariance, design_effect, lasting)


def allow_for_unknown(arena: Arena, ratings: CorrectedRatings, is_unknown: Flags, seed: int) -> CorrectedRatings:
    """Widen the draws for the matches for which no label counts. In each, a system wins all of its own or none."""
    if not is_unknown.any():
        return ratings

    def by_system(values: Array) -> Array:
        return np.bincount(arena.systems.ravel(), values.ravel(), arena.system_count).astype(float)

    wins = np.column_stack([1 - ratings.outcomes, ratings.outcomes]).clip(0, 1)
    matches, unknown = by_system(np.ones_like(wins)).clip(min=1), np.column_stack([is_unknown] * 2).astype(float)
    wins_all = np.random.default_rng([seed, 1]).integers(2, size=ratings.draws.shape)
    drawn_wins = by_system(wins * (1 - unknown)) + wins_all * by_system(unknown)
    drawn, expected = (
        logit((won / matches).clip(LEAST_SHARE, 1 - LEAST_SHARE)) for won in (drawn_wins, by_system(wins))
    )
    return replace(ratings, draws=ratings.draws + drawn - expected)


def _shared_label_errors(arena: Arena, model: MatchModel, win_slopes: Array) -> Array:
    """Return the covariance of the wins that the labels' shared errors cause, in their own rows and through the fit."""
    labelled = np.flatnonzero(arena.is_labelled)
    loadings = arena.label_loadings[labelled]
    scores = model.slopes[labelled].T @ (loadings / model.noise_variances[labelled, None])
    moves = arena.sides[labelled].T @ loadings + win_slopes @ model.posterior.mean_covariance @ scores
    return moves @ moves.T


def _between_groups(arena: Arena, outcomes: Array, fit: Ratings) -> Array:
    """Return the covariance of the wins over other sheets of as many groups, as far as the outcomes show it."""
    residuals = outcomes - expit(arena.sides @ fit.values)
    clustered = clustered_covariance(scaled_rows(arena.sides, residuals), arena.groups, len(np.unique(arena.groups)))

    # A few groups can agree by chance, so no system's wins are taken to vary less than those of unrelated rows.
    unrelated = np.bincount(arena.systems.ravel(), np.repeat(residuals**2, 2), arena.system_count)
    shortfall = (unrelated - np.diag(clustered)).clip(min=0)
    return clustered + np.diag(shortfall + UNSEEN_UPSET + 1 / PRIOR_DEVIATION**2)


# Head to head

PAIR_EFFECT = 0.1  # its least deviation, as a share of the noise's
PRIOR_GROUPS = 2  # So many imagined groups, as noisy as a coin, temper a pair's variance over other questions.


class HeadToHead(NamedTuple):
    """The win rates of each pair of systems that met."""

    systems: Indices  # [pairs, 2], the higher-rated first
    votes: Indices
    win_rates: Array  # of the first system
    deviations: Array


def head_to_head(arena: Arena, ratings: CorrectedRatings, other_questions: bool) -> HeadToHead:
    """Estimate each system's win rate against each other one that it met, from the matches between those two.

    It does not go through the ratings, so it can show a system that beats a higher-rated one. The label model gives
    each match its expected label, and each pair of systems gets a normal random effect for what that model misses.
    """
    model, is_labelled = ratings.model, arena.is_labelled
    order = np.argsort(-ratings.fit.values, kind="stable")
    ranks = np.argsort(order)[arena.systems]
    keys, pair, votes = np.unique(ranks.min(1) * len(order) + ranks.max(1), return_inverse=True, return_counts=True)
    signs = np.where(ranks[:, 1] < ranks[:, 0], 1.0, -1.0)  # 1 where a high label favours the higher-rated system

    def signed_sum(chosen: Flags) -> sparse.csr_array:
        """Return the matrix [pairs, rows] that adds up the chosen rows of each pair."""
        return sparse.csr_array((signs * chosen, (pair, np.arange(len(arena)))))

    # The pair's effect, from the residuals of its labelled rows.
    residuals = signs * np.nan_to_num(arena.labels - ratings.expected)
    effect_variance = _effect_variance(residuals[is_labelled], pair[is_labelled], model.noise_variances.mean())
    precisions = is_labelled / model.noise_variances
    remaining_variance = 1 / (1 / effect_variance + np.bincount(pair, precisions))
    effects = remaining_variance * np.bincount(pair, precisions * residuals)

    wins = 0.5 + signs * (ratings.outcomes - 0.5) + ~is_labelled * effects[pair]
    win_rates = (np.bincount(pair, wins) / votes).clip(0, 1)

    unlabelled = np.bincount(pair, ~is_labelled)
    slopes = (signed_sum(~is_labelled) @ model.slopes).toarray()
    noise = ratings.noise_design_effect * np.bincount(pair, ~is_labelled * model.noise_variances)
    shared_errors = signed_sum(is_labelled) @ np.nan_to_num(arena.label_loadings)
    variances = np.sum(slopes @ ratings.coefficient_covariance * slopes, axis=1)
    variances += (signed_sum(~is_labelled) @ (model.expected - ratings.expected)) ** 2
    variances += unlabelled**2 * remaining_variance + noise + np.sum(shared_errors**2, axis=1)
    if other_questions:
        variances += noise + _pair_between_groups(wins - win_rates[pair], pair, arena.groups)

    systems = order[np.column_stack(np.divmod(keys, len(order)))]
    return HeadToHead(systems, votes, win_rates, np.sqrt(variances) / votes)


def _effect_variance(residuals: Array, pair: Indices, noise_variance: float) -> float:
    """Estimate the variance of the pairs' effects as the mean product of two residuals of one pair."""
    sums, sizes = np.bincount(pair, residuals), np.bincount(pair)
    mean_product = (sums @ sums - residuals @ residuals) / (sizes @ (sizes - 1) + PRIOR_COUPLES)
    return max(float(mean_product), PAIR_EFFECT**2 * noise_variance)


def _pair_between_groups(residuals: Array, pair: Indices, groups: Indices) -> Array:
    """Return the cluster-robust variance of each pair's wins."""
    in_pair = indicators(pair)
    group_counts = (group_totals(in_pair, groups) > 0).sum(0)
    rows_per_group = np.bincount(pair) / group_counts
    squares = clustered_variance(scaled_rows(in_pair, residuals), groups)
    squares += PRIOR_GROUPS * COIN_VARIANCE * rows_per_group**2
    return group_counts * squares / (group_counts - 1 + PRIOR_GROUPS)


# Further labels

CHECKPOINTS = 40  # along a queue of rows, between which the deviations are interpolated
PRIOR_ROOM = 9  # The plan's prior has so many times the variance of the mixture.


class WinRateForecast:
    """How further labels would narrow the systems' win rates.

    A linear model's posterior variance depends on which rows are labelled, and not on their labels. So it can be worked
    out in advance, with the noise as it is estimated now. The prior is one normal distribution, wider than the
    intervals' mixture, which leaves room for new labels to show that the judge is worse than it seemed.

    All figures are standard deviations of win rates.
    """

    def __init__(self, arena: Arena, ratings: CorrectedRatings) -> None:
        self._arena, self._ratings = arena, ratings
        self._response = win_rate_slopes(ratings.fit.values, arena.leagues) @ ratings.fit.response
        self._lasting = self._variances(ratings.lasting_covariance)

    def rough_deviations(self, present: Array, systems: Indices, further_labels: Indices) -> Array:
        """Guess some systems' deviations after so many further labels each, from all systems' `present` ones.

        This takes each system alone, which is good enough to decide whose turn it is.
        """
        arena = self._arena
        unlabelled = np.bincount(arena.systems[~arena.is_labelled].ravel(), minlength=arena.system_count)
        lasting = np.fmin(self._lasting, present**2)[systems]
        removable = present[systems] ** 2 - lasting
        narrowing = 1 + further_labels * removable / self._ratings.model.noise_variances.mean()
        return np.sqrt(lasting + removable / narrowing * (1 - further_labels / unlabelled[systems]))

    def widest_along(self, queue: Indices) -> Array:
        """Return the greatest deviation of any system when each row's turn comes. The queue has all unlabelled rows."""
        if not len(queue):
            return np.zeros(0)
        arena, model = self._arena, self._ratings.model
        turns = np.unique(np.geomspace(1, len(queue) + 1, CHECKPOINTS).round().astype(int)) - 1
        parts = np.split(queue, turns[1:-1])

        def sums_over(rows: Indices) -> tuple[Array, Array]:
            """Return the derivatives of these rows' wins by the coefficients, and the covariance of their noise."""
            sides, noise = arena.sides[rows], self._ratings.noise_design_effect * model.noise_variances[rows]
            return (sides.T @ model.slopes[rows]).toarray(), weighted_products(sides, noise, sides)

        win_slopes, noise = sums_over(queue)
        information = model.information + np.diag(1 / (PRIOR_ROOM * model.posterior.prior_variances))
        widest = []
        for rows in parts:
            covariance = win_slopes @ np.linalg.solve(information, win_slopes.T)
            if not self._ratings.other_questions:  # Otherwise the noise is in the lasting part.
                covariance += noise
            widest.append(np.max(self._variances(covariance) + self._lasting))

            # Then label this part. Its share of the queue says how much of the groups' correlation its labels have.
            part_slopes, part_noise = sums_over(rows)
            win_slopes, noise = win_slopes - part_slopes, noise - part_noise
            design_effect = 1 + (self._ratings.noise_design_effect - 1) * turns[len(widest)] / len(queue)
            precisions = 1 / (design_effect * model.noise_variances[rows])
            information = information + weighted_products(model.slopes[rows], precisions, model.slopes[rows])
        widest.append(self._lasting.max())
        deviations = np.sqrt(np.minimum.accumulate(widest).clip(min=0))
        return np.interp(np.arange(len(queue)), turns, deviations)

    def _variances(self, win_covariance: Array) -> Array:
        """Turn a covariance of the systems' wins into the variances of their win rates."""
        return np.sum(self._response @ win_covariance * self._response, axis=1)


# The model of the labels

LEAST_VARIANCE = 0.02  # that is added to chance * (1 - chance)
PRIOR_CORRELATION = 0.25  # of a system's errors within a group
PRIOR_COUPLES = 20  # So many imagined couples of labels have that correlation.

MAX_ROUNDS = 30
TOLERANCE = 5e-3


@dataclass(frozen=True)
class MatchTerms:
    """The model's columns for some rows. The coefficients start with each system's shift, and then the stretch."""

    judge_logits: Array
    judge_surprises: Array
    in_logit: sparse.csr_array  # [rows, coefficients]
    in_label: sparse.csr_array  # the same, for the terms that are added to the chance

    def take(self, rows: Indices | Flags) -> MatchTerms:
        return MatchTerms(self.judge_logits[rows], self.judge_surprises[rows], self.in_logit[rows], self.in_label[rows])

    def chances(self, coefficients: Array) -> Array:
        return expit(self.judge_logits + self.in_logit @ coefficients)

    def expected(self, coefficients: Array) -> Array:
        return self.chances(coefficients) + self.judge_surprises + self.in_label @ coefficients

    def slopes(self, coefficients: Array) -> sparse.csr_array:
        """Return the derivative of each expected label by each coefficient."""
        chances = self.chances(coefficients)
        return scaled_rows(self.in_logit, chances * (1 - chances)) + self.in_label

    def noise_variances(self, coefficients: Array, dispersions: Array, label_dispersion: float) -> Array:
        """Return each label's variance given the votes.

        Two votes whose chances are a gap apart differ with a variance of at least gap * (1 - gap). Ties lessen that by
        the `label_dispersion`.
        """
        chances = self.chances(coefficients)
        gaps = np.abs(chances - expit(self.judge_logits))
        return np.maximum(dispersions * _variance_shapes(chances), label_dispersion * gaps * (1 - gaps))


@dataclass(frozen=True)
class MatchModel:
    """How the labels differ from the judge's votes.

    For a match of the systems a and b:

        chance = logistic(judge's logit + stretch * judge's rating gap + shift of b - shift of a
                          + position + slope * difference in length + weights * further judges' disputes)
        label  = chance + (1 + excess) * judge's surprise + weights * further judges' surprises + noise

    `JudgeFit` defines the logit, the surprises and the disputes. With every coefficient at zero a label is the judge's
    vote, and `prior_of` says how far from that they may be. The surprises are control variates, as in
    prediction-powered inference (Angelopoulos et al. 2023, arXiv:2311.01453): they take noise out of the labels and
    hardly move a rating. In rows without a vote each system has a further, wide shift, since a judge may fail on just
    the bad answers.

    The noise's variance is a dispersion times chance * (1 - chance), which allows for ties and shares
    (quasi-likelihood, Wedderburn 1974). It is greater where the chance is far from the judge's, since the two must then
    often disagree. The model is linearised at its posterior mean.

    Arrays have an entry for each of the arena's rows.
    """

    posterior: Posterior
    expected: Array  # labels, at the posterior's mean
    slopes: sparse.csr_array  # [rows, coefficients], of the expected labels
    noise_variances: Array
    correlation: float  # of the noise in two matches of one system in one group
    information: Array  # [coefficients, coefficients], that the labels give


def _fit_match_model(arena: Arena, judge: JudgeFit, beliefs: Beliefs) -> MatchModel:
    """Fit the model by iteratively reweighted least squares, with the noise estimated anew in each round."""
    terms = _terms(arena, judge)
    prior = prior_of(arena, judge)
    labelled = np.flatnonzero(arena.is_labelled)
    seen, labels, has_vote = terms.take(labelled), arena.labels[labelled], arena.has_vote[labelled]
    couples = _GroupCouples(arena, labelled)
    label_dispersion = tempered_mean((labels - 0.5) ** 2, COIN_VARIANCE) / COIN_VARIANCE

    coefficients = np.zeros(terms.in_logit.shape[1])
    step: Array = np.zeros(len(coefficients))
    step_share = 1.0
    fitted_freedom = 0.0
    for _ in range(MAX_ROUNDS):
        residuals = labels - seen.expected(coefficients)
        shapes = _variance_shapes(seen.chances(coefficients))
        dispersions = _dispersions(residuals**2 / shapes, has_vote, fitted_freedom)
        variances = seen.noise_variances(coefficients, np.where(has_vote, *dispersions), label_dispersion)
        correlation = couples.correlation(residuals / np.sqrt(variances))
        precisions = 1 / (variances * couples.design_effect(correlation))

        slopes = seen.slopes(coefficients)
        information = weighted_products(slopes, precisions, slopes)
        score = slopes.T @ (precisions * residuals) + information @ coefficients
        posterior = Posterior.of(information, score, prior, beliefs)

        fitted_freedom = float(np.sum(posterior.mean_covariance * information))
        earlier_step, step = step, posterior.mean - coefficients
        if step @ earlier_step < 0:  # An outlier raises its own noise, so full steps could swing back and forth.
            step_share /= 2
        coefficients += step_share * damped(step)
        if step_share * np.abs(step).max() < TOLERANCE:
            break

    coefficients = posterior.mean
    return MatchModel(
        posterior=posterior,
        expected=terms.expected(coefficients),
        slopes=terms.slopes(coefficients),
        noise_variances=terms.noise_variances(coefficients, np.where(arena.has_vote, *dispersions), label_dispersion),
        correlation=correlation,
        information=information,
    )


def _terms(arena: Arena, judge: JudgeFit) -> MatchTerms:
    """Lay out the columns in the order of `prior_of`."""
    without_vote = scaled_rows(arena.sides, 1.0 * ~arena.has_vote)
    shared = np.column_stack([arena.sides @ judge.ratings, judge.traits, judge.disputes])
    blocks = [arena.sides, sparse.csr_array(shared), without_vote[:, arena.systems_without_votes]]
    in_logit = sparse.hstack(blocks, format="csr")
    in_label = sparse.csr_array(judge.surprises)
    return MatchTerms(
        judge.logits,
        judge.surprises[:, 0],
        in_logit=sparse.hstack([in_logit, sparse.csr_array(in_label.shape)], format="csr"),
        in_label=sparse.hstack([sparse.csr_array(in_logit.shape), in_label], format="csr"),
    )


def _variance_shapes(chances: Array) -> Array:
    return chances * (1 - chances) + LEAST_VARIANCE


def _dispersions(squares: Array, has_vote: Flags, fitted_freedom: float) -> tuple[float, float]:
    """Estimate the dispersion of the rows with a vote, and of those without, from their standardised squares."""
    unbiased = squares * len(squares) / max(len(squares) - fitted_freedom, 1)
    return tempered_mean(unbiased[has_vote], 1), tempered_mean(unbiased[~has_vote], 1)


class _GroupCouples:
    """The couples among some rows that are in one group and share a system, and whose noise may thus go together."""

    def __init__(self, arena: Arena, rows: Indices) -> None:
        keys = arena.groups[rows, None] * arena.system_count + arena.systems[rows]
        _, self._cells, sizes = np.unique(keys.ravel(), return_inverse=True, return_counts=True)
        self._count = float(sizes @ (sizes - 1))  # in both orders

    def correlation(self, standardised_residuals: Array) -> float:
        """Estimate the correlation of the noise within a couple, tempered by its prior."""
        signed = np.outer(standardised_residuals, [-1, 1]).ravel()
        sums = np.bincount(self._cells, signed)
        products = sums @ sums - signed @ signed
        return float(np.clip((products + PRIOR_COUPLES * PRIOR_CORRELATION) / (self._count + PRIOR_COUPLES), 0, 1))

    def design_effect(self, correlation: float) -> float:
        """Return by what factor the correlation raises the variance of a system's wins in these rows (Kish 1965)."""
        return 1 + correlation * self._count / max(len(self._cells), 1)
