"""Each class's share of a population, from probabilities for all its rows and labels for a few.

    share = reliance * mean(probabilities) + mean(the labels' indicators - reliance * held-out probabilities)

This is prediction-powered inference with power tuning: Angelopoulos, Duchi and Zrnic (2023), "PPI++". All classes have
the same reliance, so their shares add up to one.

A symmetric interval is too short for a rare class, and has no width for one that no label has. So the interval is
Wilson's (1927), for the number of plain labels that would be as precise.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri, stdtrit

from ddbias_llm.learner import Array, Indices
from ddbias_llm.variance import TINY, clustered_variance, effective_share


class Shares(NamedTuple):
    """Each class's share with the ends of its interval, as arrays [classes]."""

    share: Array
    lower: Array
    upper: Array


def powered_shares(
    probabilities: Array, held_out: Array, labels: Indices, groups: Indices, level: float, weights: Array | None = None
) -> Shares:
    """Estimate the shares from a population's `probabilities` [rows, classes], none of which is NaN.

    The labelled rows are a sample like that population, apart from their `weights` [n]. They have `held_out`
    probabilities [n, classes], and `labels` [n] that are positions among the classes. Rows of one of the `groups` [n]
    may be correlated.
    """
    weights = np.ones(len(labels)) if weights is None else weights
    outcomes = np.eye(held_out.shape[1])[labels]
    variance_of_mean = probabilities.var(0) / len(probabilities)
    reliance = best_reliance(held_out, outcomes, weights, variance_of_mean.sum())
    sample = LabelledErrors.of(held_out, outcomes, groups, weights, reliance)
    variance = clustered_variance(sample.influences, sample.groups) + reliance**2 * variance_of_mean
    return sample.shares(probabilities.mean(0), variance, level)


def best_reliance(held_out: Array, outcomes: Array, weights: Array, variance_of_mean: float = 0) -> float:
    """Return the weight on the probabilities, from 0 to 1, that makes the shares most precise.

    `variance_of_mean` is that of the population's mean probabilities, added up over the classes.
    """
    parts = weights / weights.sum()
    deviations = held_out - parts @ held_out
    variance = (parts @ deviations**2).sum() + variance_of_mean * len(weights) * effective_share(weights)
    return float(np.clip((parts @ (deviations * outcomes)).sum() / variance, 0, 1)) if variance > TINY else 0.0


class LabelledErrors(NamedTuple):
    """What the labelled rows show of the probabilities' errors."""

    reliance: float
    mean: Array  # [classes], of the labels' indicators less `reliance` times the held-out probabilities
    influences: Array  # [n, classes], each row's part in the error of that mean
    groups: Indices  # [n], as codes from 0
    group_count: float  # the effective one
    size: float  # the effective number of rows
    predicted: Array  # [classes], the mean of the held-out probabilities

    @classmethod
    def of(cls, held_out: Array, outcomes: Array, groups: Indices, weights: Array, reliance: float) -> Self:
        """Compare the `held_out` probabilities with the `outcomes` [n, classes], which are 1 at each row's label."""
        parts, codes = weights / weights.sum(), np.unique(groups, return_inverse=True)[1]
        errors = outcomes - reliance * held_out
        mean, group_parts = parts @ errors, np.bincount(codes, parts)
        # A group draws the mean to itself, and so hides a part of its own error.
        influences = (parts / np.sqrt((1 - group_parts[codes]).clip(min=TINY)))[:, None] * (errors - mean)
        counts = 1 / float(group_parts @ group_parts), 1 / float(parts @ parts)
        return cls(reliance, mean, influences, codes, *counts, parts @ held_out)

    def shares(self, predicted: Array, variance: Array, level: float, unlabelled: float = 1) -> Shares:
        """Return the shares, given the population's mean probabilities and the estimates' `variance` [classes].

        Where the intervals are for a finite population, `unlabelled` is the part of it that has no label.
        """
        estimate = (self.reliance * predicted + self.mean).clip(0, 1)
        share = estimate / estimate.sum()
        if unlabelled <= TINY:
            return Shares(share, share, share)
        if self.groups.max() == 0:  # One group shows nothing of how far the others may differ.
            return Shares(predicted, np.zeros_like(share), np.ones_like(share))
        squared, widening = ndtri((1 + level) / 2) ** 2, self._widening(level)
        binomial = (estimate * (1 - estimate)).clip(min=TINY)
        trials = np.maximum(binomial / (widening * variance).clip(min=TINY**2), self.group_count / unlabelled)
        added = squared / trials
        centres = (estimate + added / 2) / (1 + added)
        margins = np.sqrt(squared * widening * variance + added**2 / 4) / (1 + added)

        # Few labels miss rare errors, both among the rows that are predicted to have the class and among the others.
        def unseen(of_rows: Array, of_labelled: Array) -> Array:
            return of_rows * squared / (self.size * of_labelled / unlabelled + squared)

        overcounted = np.maximum(unseen(estimate, estimate), self.reliance * unseen(predicted, self.predicted))
        lower = np.minimum(centres - margins, estimate - overcounted)
        upper = np.maximum(centres + margins, estimate + unseen(1 - estimate, 1 - estimate))
        return Shares(share, np.minimum(lower, share).clip(0, 1), upper.clip(0, 1))

    def _widening(self, level: float) -> float:
        """Return the factor on a variance that allows for few groups.

        Wilson's interval needs no allowance for few rows. Without groups and probabilities, this gives exactly his.
        """
        of_groups, of_rows = stdtrit(np.maximum([self.group_count - 1, self.size - 1], 1), (1 + level) / 2)
        return float((of_groups / of_rows) ** 2 * (1 - 1 / self.size))
