"""A population's mean label from predictions for all of it and clean labels for a few: prediction-powered inference."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from ddbias_llm.core.learner import Array, Indices

# Held-out errors share their training rows, so their mean varies more than their spread suggests.
OVERLAP_FACTOR = 1.1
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


def powered_mean(predictions: Array, errors: Array, groups: Indices, level: float, step: float = 0) -> MeanEstimate:
    """The predictions' mean plus that of the clean examples' out-of-sample `errors`, with Student's interval.

    Few labels miss rare errors, and the interval allows for that twice. It reaches further on the side of the errors'
    long tail. And it is wide enough for errors of one `step` of the labels, in as many rows as could go unseen.
    """
    spread, freedom = standard_error(errors, groups)
    quantile, count = stats.t.ppf((1 + level) / 2, freedom), freedom + 1
    # The Cornish-Fisher term for a t statistic, on the skew that chance does not explain.
    skew = stats.skew(errors) if errors.std() > 1e-6 * np.abs(errors).max() else 0.0
    tails = (np.array([-skew, skew]) - np.sqrt(6 / count)).clip(min=0)
    quantiles = quantile + TAIL_FACTOR * tails * (2 * quantile**2 + 1) / (6 * np.sqrt(count))
    unseen = step * (1 - ((1 - level) / 2) ** (1 / len(errors)))
    margins = np.hypot(np.maximum(quantiles * OVERLAP_FACTOR * spread, unseen), quantile * stats.sem(predictions))
    mean = predictions.mean() + errors.mean()
    return MeanEstimate(float(mean), float(mean - margins[0]), float(mean + margins[1]))
