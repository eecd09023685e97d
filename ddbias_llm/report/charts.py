"""Where the marks of a chart go, in percent of its size. templates/marks.html draws them as inline SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from ddbias_llm.learner import Array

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


class Series(NamedTuple):
    """Some dots, or a line through them, or both. The style sheet gives each `role` its look."""

    role: Literal["before", "after", "ideal", "points", "effect", "move"]
    x: Sequence[float] | Array
    y: Sequence[float] | Array
    has_dots: bool = True
    has_line: bool = False

    def as_line(self) -> "Series":
        return self._replace(has_dots=False, has_line=True)


class Chart(NamedTuple):
    """Series on two axes. Without an `x_name`, the axis across has no ticks, and the page names its places."""

    across: Axis
    up: Axis
    series: Sequence[Series]
    x_name: str = ""
    y_name: str = ""

    @classmethod
    def around(cls, *series: Series, x_name: str = "", y_name: str = "", from_zero: bool = False) -> Self:
        """Make a chart whose axes hold all the series, and if asked a height of zero."""
        places = np.concatenate([one.x for one in series])
        heights = np.concatenate([one.y for one in series])
        if from_zero:
            heights = np.append(heights, 0)
        return cls(Axis.around(places), Axis.around(heights), series, x_name, y_name)

    def from_top(self, heights: Any) -> Any:
        """Return the places of some heights, which count from the top in SVG."""
        return np.round(100 - self.up(heights), 1)

    def places(self, series: Series) -> list[list[float]]:
        """Return the place of each of a series' points."""
        return np.column_stack([self.across(np.asarray(series.x)), self.from_top(np.asarray(series.y))]).tolist()
