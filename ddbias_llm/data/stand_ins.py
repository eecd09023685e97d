"""Further judges' scores in place of the first judge's, in the rows where that has none.

A judge on another scale is converted by linear equating (Kolen and Brennan 2014, "Test Equating, Scaling, and
Linking"): on the clean examples that both have scored, its scores get the first judge's mean and deviation. Without
such examples nothing shows its scale or its direction, so it does not stand in.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Array
from ddbias_llm.data.off_scale import is_far_off, is_no_score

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
    """Return a conversion for each column after the first, from the clean examples' scores."""
    first, *others = scores.to_numpy(float).T
    return [_conversion(other, first, *scale) for other in others]


def stand_in_scores(scores: pd.DataFrame, conversions: Sequence[Conversion], ends: tuple[float, float]) -> Array:
    """Return each row's mean over the further judges that can stand in, or NaN where none has a score.

    Their failed calls are known by the `ends` of the first judge's scale. A fit in format 1 or 2 has no conversions.
    """
    others = scores.iloc[:, 1:]
    if conversions:
        columns = zip(others.to_numpy(float).T, conversions, strict=True)
        others = pd.DataFrame(np.transpose([_converted(own, conversion, ends) for own, conversion in columns]))
    return others.mean(axis=1).to_numpy(float)


def _converted(scores: Array, conversion: Conversion, ends: tuple[float, float]) -> Array:
    converted = conversion.intercept + conversion.slope * scores
    is_lost = is_no_score(converted, *ends) if conversion == UNCHANGED else is_far_off(converted, *ends)
    return np.where(is_lost | (conversion == UNKNOWN), np.nan, converted)


def _conversion(other: Array, first: Array, low: float, high: float) -> Conversion:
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
