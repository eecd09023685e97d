"""A population's mean label, from predictions for all of it and clean labels for a few.

    mean = share * mean(predictions) + mean(labels - share * held-out predictions)

This is prediction-powered inference with power tuning: Angelopoulos, Duchi and Zrnic (2023), "PPI++".
"""

from typing import NamedTuple

import numpy as np
from scipy import stats

from ddbias_llm.core.learner import Array, Indices

TAIL_FACTOR = 3  # A small sample shows only a part of a long tail's skew.
ROUNDING = 1e-6  # Errors that vary by less than this share of their size have no skew.
CROWDED_TOP = 0.5  # Where more than this share of the labels are full marks, the rest may lie far below.
FALL_FROM_TOP = 0.5  # How far is allowed for, as a share of the range.


class MeanEstimate(NamedTuple):
    mean: float
    lower: float
    upper: float


def standard_error(values: Array, groups: Indices) -> tuple[float, int]:
    """Return the standard error of a mean where rows of a group may be correlated, and its degrees of freedom."""
    totals = np.bincount(groups, values - values.mean())[np.unique(groups)]
    freedom = len(totals) - 1
    if not freedom:
        return np.inf, 1
    return float(np.sqrt((totals**2).sum() * len(totals) / freedom)) / len(values), freedom


def unseen_error(labels: Array, label_range: tuple[float, float], two_valued: bool) -> float:
    """Return the size of the rare errors that an interval should allow for, although no label has shown one.

    That is one step between labels. But where most answers get full marks, a small sample often has none of the few
    that fail badly, and the steps among the others say nothing of those. Labels that are all equal show no step at all.
    """
    low, high = label_range
    if two_valued:
        return high - low
    far_fall = FALL_FROM_TOP * (high - low) if np.isfinite(high - low) else 0.0
    step = min(np.diff(np.unique(labels)), default=far_fall)
    is_top_crowded = np.mean(labels >= high) > CROWDED_TOP and np.isfinite(low)
    return float(max(step, far_fall) if is_top_crowded else step)


def powered_mean(
    predictions: Array, held_out: Array, labels: Array, groups: Indices, level: float, step: float = 0
) -> MeanEstimate:
    """Estimate the mean from the population's `predictions`, and the labelled rows' `held_out` ones.

    The share is the one that makes it most precise, and the interval is Student's. Few labels miss rare errors, and it
    allows for that twice. It leans to the side of the errors' long tail. And it is wide enough for errors of one `step`
    of the labels, in as many rows as could go unseen.
    """
    variance_of_predictions = held_out.var() + predictions.var() * len(labels) / len(predictions)
    covariance = np.cov(held_out, labels, ddof=0)[0, 1]
    share = np.clip(covariance / variance_of_predictions, 0, 1) if variance_of_predictions else 1.0
    errors = labels - share * held_out
    mean = share * predictions.mean() + errors.mean()

    spread, freedom = standard_error(errors, groups)
    quantile = stats.t.ppf((1 + level) / 2, freedom)
    unseen_share = 1 - ((1 - level) / 2) ** (1 / len(errors))  # the exact binomial bound for none in so many
    from_labels = np.maximum(_leaning_quantiles(errors, quantile, freedom + 1) * spread, step * unseen_share)
    below, above = np.hypot(from_labels, quantile * share * stats.sem(predictions))
    return MeanEstimate(float(mean), float(mean - below), float(mean + above))


def _leaning_quantiles(errors: Array, quantile: float, count: int) -> Array:
    """Return the quantile for below and for above, by the Cornish-Fisher term of a t statistic (Johnson 1978).

    Only the skew that chance does not explain counts.
    """
    skew = stats.skew(errors) if errors.std() > ROUNDING * np.abs(errors).max() else 0.0
    skew_to_each_side = (np.array([-skew, skew]) - np.sqrt(6 / count)).clip(min=0)
    shifts = skew_to_each_side * (2 * quantile**2 + 1) / (6 * np.sqrt(count))
    return np.maximum(quantile + TAIL_FACTOR * shifts - shifts[::-1], quantile / 2)
