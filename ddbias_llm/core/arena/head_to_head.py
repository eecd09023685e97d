"""The win rate of each system against each other one that it met, from the matches between those two.

It does not go through the ratings, so it can show a system that beats a higher-rated one. The label model gives each
match its expected label, and each pair of systems gets a normal random effect for what that model misses.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ddbias_llm.core.arena.matches import Arena
from ddbias_llm.core.arena.priors import COIN_VARIANCE
from ddbias_llm.core.arena.ratings import CorrectedRatings
from ddbias_llm.core.learner import Array, Flags, Indices

PAIR_EFFECT = 0.1  # its least deviation, as a share of the noise's
PRIOR_COUPLES = 20  # So many imagined couples of labels show no effect of their pair.
PRIOR_GROUPS = 2  # So many imagined groups, as noisy as a coin, temper a pair's variance over other questions.


class HeadToHead(NamedTuple):
    """Arrays have an entry for each pair of systems that met."""

    systems: Indices  # [pairs, 2], the higher-rated first
    votes: Indices
    win_rates: Array  # of the first system
    deviations: Array


def head_to_head(arena: Arena, ratings: CorrectedRatings, other_questions: bool) -> HeadToHead:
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
        variances += noise + _between_groups(wins - win_rates[pair], pair, arena.groups)

    systems = order[np.column_stack(np.divmod(keys, len(order)))]
    return HeadToHead(systems, votes, win_rates, np.sqrt(variances) / votes)


def _effect_variance(residuals: Array, pair: Indices, noise_variance: float) -> float:
    """Estimate the variance of the pairs' effects as the mean product of two residuals of one pair."""
    sums, sizes = np.bincount(pair, residuals), np.bincount(pair)
    mean_product = (sums @ sums - residuals @ residuals) / (sizes @ (sizes - 1) + PRIOR_COUPLES)
    return max(float(mean_product), PAIR_EFFECT**2 * noise_variance)


def _between_groups(residuals: Array, pair: Indices, groups: Indices) -> Array:
    """Return the cluster-robust variance of each pair's wins."""
    by_group = sparse.csr_array((residuals, (pair, groups)))
    group_counts = np.diff(by_group.indptr)
    rows_per_group = np.bincount(pair) / group_counts
    squares = by_group.power(2).sum(axis=1) + PRIOR_GROUPS * COIN_VARIANCE * rows_per_group**2
    return group_counts * squares / (group_counts - 1 + PRIOR_GROUPS)
