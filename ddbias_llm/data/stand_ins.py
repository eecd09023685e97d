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
from ddbias_llm.data.off_scale import is_no_score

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


def stand_in_scores(scores: pd.DataFrame, conversions: Sequence[Conversion]) -> Array:
    """Return each row's mean over the further judges that can stand in, or NaN where none has a score."""
    others = scores.iloc[:, 1:]
    intercepts, slopes = np.transpose(conversions or [UNCHANGED] * others.shape[1]).reshape(2, -1)
    converted = intercepts + slopes * others
    return converted.loc[:, slopes != UNKNOWN.slope].mean(axis=1).to_numpy(float)


def _conversion(other: Array, first: Array, low: float, high: float) -> Conversion:
    margin = (high - low) / 2
    could_be_on_scale = not np.any((other <= low - margin) | (other >= high + margin))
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
