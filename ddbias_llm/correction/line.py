"""A first pass that has no units, such as a logit, is put into those of the labels by a straight line.

That line is what "no correction" means there. It is fitted to the clean labels, so it has to be held out with them.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from ddbias_llm.correction.two_passes import Fit
from ddbias_llm.learner import Array, Indices, Output

ROUNDING = 1e-6  # Numbers whose deviation is below this share of their size are constant.
USUAL_SHARES = (0.05, 0.95)  # the quantiles that bound the usual numbers


@dataclass(frozen=True)
class LabelLine:
    """The least-squares line from a scorer's numbers to the labels. Most clean rows had a number in `usual`."""

    intercept: float
    slope: float
    usual: tuple[float, float]

    @classmethod
    def of(cls, numbers: Array, labels: Array, weights: Array | None = None) -> Self:
        return cls(*_least_squares(numbers, labels, weights), usual_ends(numbers))

    def refitted(self, first: Output, labels: Array, weights: Array | None) -> tuple[Self, Output]:
        """Fit the line again, to rows whose first pass this one gave. Also return their new first pass."""
        further = self.of(first.values[0], labels, weights)
        intercept = further.intercept + further.slope * self.intercept
        return replace(self, intercept=intercept, slope=further.slope * self.slope), further(first)

    def __call__(self, first: Output) -> Output:
        """Put a first pass into the labels' units."""
        return replace(first, values=self.intercept + self.slope * first.values)


def usual_ends(numbers: Array) -> tuple[float, float]:
    """Return two different whole numbers between which most of these lie."""
    low, high = np.nanquantile(numbers, USUAL_SHARES)
    return float(np.floor(low)), float(max(np.ceil(high), np.floor(low) + 1))


@dataclass(frozen=True)
class FitOnLine(Fit):
    """A fit whose first pass is a `LabelLine`, which has seen every clean label.

    Each held-out prediction loses all that its own group did to the line. A second pass that fits a shift and a slope
    of its own has undone a part of that already, so the held-out errors are if anything too large.
    """

    has_line: ClassVar[bool] = True

    @cached_property
    def held_out(self) -> Array:
        clean = self.clean
        pulls = clean.first.values - _held_out_line(clean.first.values[0], clean.labels[0], clean.groups, clean.weights)
        return np.clip(super().held_out - pulls, *clean.bounds)


def _held_out_line(numbers: Array, labels: Array, groups: Indices, weights: Array | None) -> Array:
    """Predict each group's labels by the line through the other groups. A single group keeps its numbers."""
    predictions = numbers.astype(float)
    for group in np.unique(groups) if groups.any() else ():
        rest = groups != group
        intercept, slope = _least_squares(numbers[rest], labels[rest], None if weights is None else weights[rest])
        predictions[~rest] = intercept + slope * numbers[~rest]
    return predictions


def _least_squares(numbers: Array, labels: Array, weights: Array | None) -> tuple[float, float]:
    """Return the intercept and the slope. Numbers that do not vary get a level line."""
    centre, mean_label = np.average([numbers, labels], axis=1, weights=weights)
    centred = numbers - centre
    variance, covariance = np.average([centred**2, centred * (labels - mean_label)], axis=1, weights=weights)
    slope = covariance / variance if np.sqrt(variance) > ROUNDING * np.abs(numbers).max() else 0.0
    return float(mean_label - slope * centre), float(slope)
