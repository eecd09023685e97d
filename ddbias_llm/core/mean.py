"""A population's mean label from predictions for all of it and clean labels for a few: prediction-powered inference."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from ddbias_llm.core.learner import Array, Indices

TAIL_FACTOR = 3  # a small sample shows only a part of a long tail's skew


class MeanEstimate(NamedTuple):
    mean: float
    lower: float
    upper: float


def standard_error(values: Array, groups: Indices) -> tuple[float, int]:
    """Of the values' mean, where rows of a group may be correlated; and its degrees of freedom."""
    totals = np.bincount(groups, values - values.mean())[np.unique(groups)]
    freedom = len(totals) - 1
    if not freedom:
        return np.inf, 1
    return float(np.sqrt((totals**2).sum() * len(totals) / freedom)) / len(values), freedom


def powered_mean(
    predictions: Array, held_out: Array, labels: Array, groups: Indices, level: float, step: float = 0
) -> MeanEstimate:
    """The labels' mean, plus a share of what the population's `predictions` differ from the labelled rows' `held_out`.

    The share is the one that makes it most precise, and the interval is Student's. Few labels miss rare errors, and it
    allows for that twice. It leans to the side of the errors' long tail. And it is wide enough for errors of one `step`
    of the labels, in as many rows as could go unseen.
    """
    cost = held_out.var() + predictions.var() * len(labels) / len(predictions)
    share = np.clip(np.cov(held_out, labels, ddof=0)[0, 1] / cost, 0, 1) if cost else 1.0
    errors = labels - share * held_out
    spread, freedom = standard_error(errors, groups)
    quantile, count = stats.t.ppf((1 + level) / 2, freedom), freedom + 1
    # The Cornish-Fisher term for a t statistic, on the skew that chance does not explain.
    skew = stats.skew(errors) if errors.std() > 1e-6 * np.abs(errors).max() else 0.0
    tails = (np.array([-skew, skew]) - np.sqrt(6 / count)).clip(min=0) * (2 * quantile**2 + 1) / (6 * np.sqrt(count))
    quantiles = np.maximum(quantile + TAIL_FACTOR * tails - tails[::-1], quantile / 2)
    unseen = step * (1 - ((1 - level) / 2) ** (1 / len(errors)))
    margins = np.hypot(np.maximum(quantiles * spread, unseen), quantile * share * stats.sem(predictions))
    mean = share * predictions.mean() + errors.mean()
    return MeanEstimate(float(mean), float(mean - margins[0]), float(mean + margins[1]))
