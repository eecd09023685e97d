"""A judge's scores against their scale: numbers that are no scores, and converting further judges to the first."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.learner import Array, Flags

NEARLY_ALL = 0.9
MIN_SCORES = 5  # Fewer scores than this show nothing about their scale.
MANY_OFF = 0.2
MAX_FAILURE_CODES = 3  # that a harness may have for failed calls
# These distances from the scale are shares of its span.
FAR_OFF = 0.5
ROUNDING = 1e-9


def is_no_score(numbers: Array, low: float, high: float) -> Flags:
    """Mark the codes, such as the 0 or -1 that a harness writes for a failed call, and what lies far off the scale.

    A number with decimals may lie a little beyond the scale, as an estimate can.

    >>> is_no_score(np.array([0, 0.9, 1, 5.2, 6, 7.5]), 1, 5).tolist()
    [True, False, False, False, True, True]
    """
    is_code = (_distance_outside(numbers, low, high) > ROUNDING) & (numbers % 1 == 0)
    return is_code | is_far_off(numbers, low, high)


def is_far_off(numbers: Array, low: float, high: float) -> Flags:
    """Mark the numbers that lie outside the scale by half its span or more."""
    return _distance_outside(numbers, low, high) >= FAR_OFF


def is_mostly_off(scores: Array, low: float, high: float) -> bool:
    """Say whether nearly all scores are off the scale."""
    scores = scores[~np.isnan(scores)]
    return len(scores) >= MIN_SCORES and bool(np.mean((scores < low) | (scores > high)) >= NEARLY_ALL)


def is_off_scale(scores: Array, low: float, high: float) -> bool:
    """Say whether nearly all scores are off the scale, or some are off it and nearly all others at that same end."""
    scores = scores[~np.isnan(scores)]
    if len(scores) < MIN_SCORES:
        return False
    below, above = scores < low, scores > high
    mostly_low = below.any() and np.mean(scores <= low) >= NEARLY_ALL
    mostly_high = above.any() and np.mean(scores >= high) >= NEARLY_ALL
    return bool(is_mostly_off(scores, low, high) or mostly_low or mostly_high)


def have_other_units(scores: Array, low: float, high: float) -> bool:
    """Say whether scores are plainly on another scale: many lie off this one, with more values than codes would have.

    >>> have_other_units(np.array([-6.1, -3.2, -1.5, 2.2, 4.0, 8.3]), 1, 5), have_other_units(np.r_[[-1] * 9, 3], 1, 5)
    (True, False)
    """
    scores = scores[~np.isnan(scores)]
    is_off = (scores < low) | (scores > high) if is_mostly_off(scores, low, high) else is_no_score(scores, low, high)
    return len(np.unique(scores[is_off])) > MAX_FAILURE_CODES and bool(is_off.mean() >= MANY_OFF)


def off_scale_warning(low: float, high: float) -> str:
    return (
        f"Nearly all scores are off the scale of {low:g} to {high:g}, or at its end. If they are in other units than "
        "the labels, the judge's error and the gain from correcting it mean nothing. Give the scores' own range as "
        "scale (--scale), and the labels' as label_range (--label-range)."
    )


def _distance_outside(numbers: Array, low: float, high: float) -> Array:
    """Return how far each number lies outside the scale, as a share of its span."""
    return np.fmax(low - numbers, numbers - high) / (high - low)


# Further judges stand in for the first in the rows where it has no score.

STAND_IN = "stand_in"  # The name of the note that is 1 where a first pass came from the further judges.
MIN_SHARED_ROWS = 3
# A judge is on the first one's scale if their means lie within a deviation, and their deviations within this factor.
MAX_SPREAD_RATIO = 1.5
REVERSED = -0.5  # A judge whose correlation with the first is below this counts the other way round, as a penalty does.


class Conversion(NamedTuple):
    """A line from a further judge's scores to the first judge's."""

    intercept: float
    slope: float


UNCHANGED = Conversion(0.0, 1.0)
UNKNOWN = Conversion(0.0, 0.0)  # Such a judge cannot stand in.


def find_conversions(scores: pd.DataFrame, scale: tuple[float, float]) -> list[Conversion]:
    """Return a conversion for each column after the first, from the clean examples' scores.

    A judge on another scale is converted by linear equating (Kolen and Brennan 2014, "Test Equating, Scaling, and
    Linking"): on the clean examples that both have scored, its scores get the first judge's mean and deviation. Without
    such examples nothing shows its scale or its direction, so it does not stand in.
    """
    first, *others = scores.to_numpy(float).T
    return [_find_conversion(other, first, *scale) for other in others]


def stand_in_scores(scores: pd.DataFrame, conversions: Sequence[Conversion], ends: tuple[float, float]) -> Array:
    """Return each row's mean over the further judges that can stand in, or NaN where none has a score.

    Their failed calls are known by the `ends` of the first judge's scale. Without `conversions`, none is changed.
    """
    others = scores.iloc[:, 1:]
    if conversions:
        columns = zip(others.to_numpy(float).T, conversions, strict=True)
        others = pd.DataFrame(np.transpose([_converted(one, conversion, ends) for one, conversion in columns]))
    return others.mean(axis=1).to_numpy(float)


def _converted(scores: Array, conversion: Conversion, ends: tuple[float, float]) -> Array:
    """Return a further judge's scores on the first judge's scale, with NaN for those that cannot stand in."""
    converted = conversion.intercept + conversion.slope * scores
    is_lost = is_no_score(converted, *ends) if conversion == UNCHANGED else is_far_off(converted, *ends)
    return np.where(is_lost | (conversion == UNKNOWN), np.nan, converted)


def _find_conversion(other: Array, first: Array, low: float, high: float) -> Conversion:
    could_be_on_scale = not is_far_off(other, low, high).any()
    shared = ~np.isnan(other) & ~np.isnan(first) & ~is_no_score(first, low, high)
    other, first = other[shared], first[shared]
    if len(other) < MIN_SHARED_ROWS or np.ptp(other) == 0 or np.ptp(first) == 0:
        return UNKNOWN

    slope = first.std() / other.std()
    alike_spread = 1 / MAX_SPREAD_RATIO < slope < MAX_SPREAD_RATIO
    alike_mean = abs(other.mean() - first.mean()) < first.std()
    if np.corrcoef(other, first)[0, 1] < REVERSED:
        slope = -slope
    elif could_be_on_scale and alike_spread and alike_mean:
        return UNCHANGED
    return Conversion(float(first.mean() - slope * other.mean()), float(slope))
