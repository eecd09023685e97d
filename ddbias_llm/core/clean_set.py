"""What a second pass learns from."""

from dataclasses import dataclass

import numpy as np

from ddbias_llm.core.folds import group_codes
from ddbias_llm.core.learner import Array, Flags, Indices, Inputs, Output

# Honest samples often miss the last sixth of a range at either end. Labels that cover less than this much of the rest
# are narrow. That is no fault in itself, since the rows to predict may be just as narrow.
MIN_LABEL_SPAN = 0.7
# Values reach beyond some others if more than this share of them lie outside those by this share of the range.
MANY_BEYOND = 0.2
MARGIN = 0.05


@dataclass(frozen=True)
class CleanSet:
    """A batch of independent problems, each with n clean examples and their first pass."""

    inputs: Inputs
    first: Output
    labels: Array  # [batch, n]
    groups: Indices  # [n], numbered from zero; the rows of a group are held out together
    copies: Indices  # [n], equal for rows that differ in their labels at most
    label_range: tuple[float, float]
    narrow: Flags  # [batch], whether the labels come from only one part of the range
    proxy: Array | None = None  # [batch, n, p], for the confounder; predictions are for a proxy of zero
    bounded: Array | None = None  # the residuals with outliers pulled in, once a solver has looked for those

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        first: Output,
        labels: Array,
        groups: Indices | None = None,
        label_range: tuple[float, float] = (-np.inf, np.inf),
        proxy: Array | None = None,
        copies: Indices | None = None,
    ) -> "CleanSet":
        labels = np.asarray(labels, dtype=float)
        groups, copies = group_codes(groups, labels.shape[1]), group_codes(copies, labels.shape[1])
        return cls(inputs, first, labels, groups, copies, label_range, _spans_too_little(labels, *label_range), proxy)

    @property
    def residuals(self) -> Array:
        return self.labels - self.first.values

    @property
    def two_valued(self) -> Flags:
        """[batch], whether every label is at one end of the range or the other."""
        return np.asarray(np.isin(self.labels, self.label_range).all(1))

    @property
    def one_sided(self) -> Flags:
        """Say for each problem whether its labels look picked from one end of the range.

        They do if they are narrow, lie all in one half of it, and the first pass puts many of their rows elsewhere.
        """
        middle = sum(self.label_range) / 2
        in_one_half = (self.labels > middle).all(1) | (self.labels < middle).all(1)
        return self.narrow & in_one_half & self._reaches_beyond(self.first.values, self.labels)

    def too_narrow_for(self, first_pass: Array) -> Flags:
        """Say for each problem whether its labels are narrow and queries with this first pass reach beyond its rows."""
        return self.narrow & self._reaches_beyond(first_pass, self.first.values)

    def _reaches_beyond(self, values: Array, known: Array) -> Flags:
        low, high = self.label_range
        margin = MARGIN * (high - low)
        beyond = (values < known.min(1, keepdims=True) - margin) | (values > known.max(1, keepdims=True) + margin)
        return beyond.mean(1) > MANY_BEYOND

    @property
    def group_count(self) -> int:
        return int(self.groups.max()) + 1


def _spans_too_little(labels: Array, low: float, high: float) -> Flags:
    if not np.isfinite(high - low):
        return np.zeros(len(labels), dtype=bool)
    low, high = low + (high - low) / 6, high - (high - low) / 6
    return np.ptp(np.clip(labels, low, high), axis=1) < MIN_LABEL_SPAN * (high - low)
