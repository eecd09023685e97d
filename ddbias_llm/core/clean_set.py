"""What a second pass learns from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ddbias_llm.core.folds import group_codes
from ddbias_llm.core.label_span import is_narrow, look_picked, reach_beyond
from ddbias_llm.core.learner import Array, Flags, Indices, Inputs, Output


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
    open_ended: bool = False  # whether the range is a guess, so that other labels may lie beyond its ends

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
        return cls(inputs, first, labels, groups, copies, label_range, is_narrow(labels, *label_range), proxy)

    @property
    def residuals(self) -> Array:
        return self.labels - self.first.values

    @property
    def bounds(self) -> tuple[float, float]:
        """What no label can lie beyond."""
        return (-np.inf, np.inf) if self.open_ended else self.label_range

    @property
    def two_valued(self) -> Flags:
        """For each problem, whether every label is at one end of the range or the other."""
        return np.asarray(np.isin(self.labels, self.bounds).all(1))

    @cached_property
    def one_sided(self) -> Flags:
        """Say for each problem whether its labels are narrow, and look picked from one end of the range."""
        return self.narrow & look_picked(self.labels, self.first.values, *self.label_range)

    def too_narrow_for(self, first_pass: Array) -> Flags:
        """Say for each problem whether its labels are narrow and queries with this first pass reach beyond its rows."""
        return self.narrow & reach_beyond(first_pass, self.first.values, *self.label_range)

    @property
    def group_count(self) -> int:
        return int(self.groups.max()) + 1
