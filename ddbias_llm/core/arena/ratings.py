"""The ratings that the labels of all rows would give, and how uncertain those are.

Each unlabelled row gets its expected label from `label_model.py`, and Bradley-Terry is fitted to the whole. The ratings
depend on the outcomes only through each system's wins, and follow them almost in a line. So a draw of the ratings is
the fit at the posterior's mean plus its response to a draw of the error in the wins, which has three parts:

1. the model's coefficients;
2. errors that the given labels share, such as their raters' offsets;
3. the noise of the labels that were not given. For other questions, that is one part of how fully labelled sheets
   differ. The rest shows in the outcomes, and is their cluster-robust variance (Liang and Zeger 1986).
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.special import expit, logit

from ddbias_llm.core.arena.bradley_terry import PRIOR_DEVIATION, Ratings, fit_ratings
from ddbias_llm.core.arena.judge import fit_judge
from ddbias_llm.core.arena.label_model import GroupCouples, LabelModel, fit_label_model
from ddbias_llm.core.arena.matches import Arena, weighted_products
from ddbias_llm.core.arena.priors import open_beliefs, sceptical_beliefs
from ddbias_llm.core.learner import Array, Flags

DRAWS = 4000
LEAST_FREEDOM = 3  # of the Student distribution for the choice of groups
LEAST_SHARE = 0.01  # of its matches that a system is taken to win, and to lose
UNSEEN_UPSET = 0.15  # Each system's wins have this much more variance, for outcomes that its few matches did not show.


@dataclass(frozen=True)
class CorrectedRatings:
    model: LabelModel  # under the open beliefs, from which the draws come
    expected: Array  # [rows]: labels under the sceptical beliefs, from which the estimates come
    outcomes: Array  # [rows]: the labels where they were given, and else those
    fit: Ratings  # to those outcomes
    draws: Array  # [draws, systems], in logits
    other_questions: bool  # whether the draws allow for those
    coefficient_covariance: Array  # of the model's posterior
    noise_design_effect: float  # of the unlabelled rows
    lasting_covariance: Array  # [systems, systems], of the part of the error in the wins that no label would remove


def correct_ratings(arena: Arena, other_questions: bool, seed: int) -> CorrectedRatings:
    """Estimate the ratings by the labels of the sheet's own rows, or of all `other_questions` like them."""
    rng = np.random.default_rng(seed)
    judge = fit_judge(arena)
    expected = fit_label_model(arena, judge, sceptical_beliefs(judge)).expected
    model = fit_label_model(arena, judge, open_beliefs(judge))
    outcomes = np.where(arena.is_labelled, arena.labels, expected)
    fit = fit_ratings(arena.systems, outcomes, arena.leagues)

    is_unlabelled = 1.0 * ~arena.is_labelled
    win_slopes = weighted_products(arena.sides, is_unlabelled, model.slopes)
    coefficients = model.posterior.draw(DRAWS, rng)
    win_errors = coefficients @ win_slopes.T

    design_effect = GroupCouples(arena, np.flatnonzero(is_unlabelled)).design_effect(model.correlation)
    noise = design_effect * weighted_products(arena.sides, is_unlabelled * model.noise_variances, arena.sides)
    lasting = _shared_label_errors(arena, model, win_slopes)
    win_errors += _normal_draws(lasting, rng)

    if other_questions:
        sampling = noise + _between_groups(arena, outcomes, fit)
        freedom = max(len(np.unique(arena.groups)) - 1, LEAST_FREEDOM)
        win_errors += _normal_draws(sampling, rng) * np.sqrt(freedom / rng.chisquare(freedom, (DRAWS, 1)))
        lasting = lasting + sampling
    else:
        win_errors += _normal_draws(noise, rng)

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


def _shared_label_errors(arena: Arena, model: LabelModel, win_slopes: Array) -> Array:
    """Return the covariance of the wins that the labels' shared errors cause, in their own rows and through the fit."""
    labelled = np.flatnonzero(arena.is_labelled)
    loadings = arena.label_loadings[labelled]
    scores = model.slopes[labelled].T @ (loadings / model.noise_variances[labelled, None])
    moves = arena.sides[labelled].T @ loadings + win_slopes @ model.posterior.mean_covariance @ scores
    return moves @ moves.T


def _between_groups(arena: Arena, outcomes: Array, fit: Ratings) -> Array:
    """Return the covariance of the wins over other sheets of as many groups, as far as the outcomes show it."""
    residuals = outcomes - expit(arena.sides @ fit.values)
    groups = np.unique(arena.groups, return_inverse=True)[1]
    by_group = sparse.csr_array((residuals, (groups, np.arange(len(arena))))) @ arena.sides
    group_count = by_group.shape[0]
    clustered = (by_group.T @ by_group).toarray() * group_count / max(group_count - 1, 1)

    # A few groups can agree by chance, so no system's wins are taken to vary less than those of unrelated rows.
    unrelated = np.bincount(arena.systems.ravel(), np.repeat(residuals**2, 2), arena.system_count)
    shortfall = (unrelated - np.diag(clustered)).clip(min=0)
    return clustered + np.diag(shortfall + UNSEEN_UPSET + 1 / PRIOR_DEVIATION**2)


def _normal_draws(covariance: Array, rng: np.random.Generator) -> Array:
    """Draw around zero with a covariance that may be singular."""
    variances, axes = np.linalg.eigh(covariance)
    return rng.standard_normal((DRAWS, len(variances))) @ (axes * np.sqrt(variances.clip(min=0))).T
