"""An axis of a chart in a report."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

MARGIN = 0.06  # of an axis, on either side
MAX_TICK_STEPS = 4.9  # that an axis spans, so that it has at most five ticks
ROUND_STEPS = np.array([1, 2, 5, 10])


@dataclass(frozen=True)
class Axis:
    """A range of values. Call it with a value to get its place, in percent of the axis.

    >>> axis = Axis.around([1.2, None, 4.6])
    >>> axis.ticks, float(axis(2.9))
    ([1.0, 2.0, 3.0, 4.0], 50.0)
    """

    low: float
    high: float

    @classmethod
    def around(cls, values: Any, least: float = 0) -> Self:
        """Make an axis that spans the `values` with a margin, and is no shorter than `least`."""
        values = np.asarray(values, float)
        low, high = np.nanmin(values), np.nanmax(values)
        margin = max(MARGIN * (high - low), (least - (high - low)) / 2)
        if margin <= 1e-9 * max(abs(high), 1):  # The values are all equal.
            margin = 0.5
        return cls(float(low - margin), float(high + margin))

    def __call__(self, values: Any) -> Any:
        return np.round(100 * (values - self.low) / (self.high - self.low), 1)

    @property
    def ticks(self) -> list[float]:
        """Two to five round values."""
        least_step = (self.high - self.low) / MAX_TICK_STEPS
        steps = 10 ** np.floor(np.log10(least_step)) * ROUND_STEPS
        step = steps[steps >= least_step][0]
        counts = np.arange(np.ceil(self.low / step), np.floor(self.high / step) + 1)
        return [round(float(step * count), 12) for count in counts]
