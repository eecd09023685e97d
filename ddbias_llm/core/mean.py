"""A population's mean label from predictions for all of it and clean labels for a few: prediction-powered inference."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from ddbias_llm.core.learner import Array, Indices

# Held-out errors share their training rows, so their mean varies more than their spread suggests.
OVERLAP_FACTOR = 1.1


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


def powered_mean(predictions: Array, errors: Array, groups: Indices, level: float) -> MeanEstimate:
    """The predictions' mean plus that of the clean examples' out-of-sample `errors`, with Student's interval."""
    spread, freedom = standard_error(errors, groups)
    margin = stats.t.ppf((1 + level) / 2, freedom) * np.hypot(OVERLAP_FACTOR * spread, stats.sem(predictions))
    mean = predictions.mean() + errors.mean()
    return MeanEstimate(float(mean), float(mean - margin), float(mean + margin))
