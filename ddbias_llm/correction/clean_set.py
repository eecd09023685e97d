"""The clean examples as a second pass sees them: their first pass, features, labels and groups.

This also says how much they cover: whether their labels span only a part of the range, and which queries lie far from
all of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ddbias_llm.errors import InputError
from ddbias_llm.learner import Array, Flags, Indices, Inputs, Output, group_codes

NO_BOUNDS = (-np.inf, np.inf)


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
    limits: tuple[float, float] = NO_BOUNDS  # what was stated of such a range all the same, as that prices exceed zero
    weights: Array | None = None  # [n], inverse to each row's chance of a label, with a mean of 1; None if equal

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        first: Output,
        labels: Array,
        groups: Indices | None = None,
        label_range: tuple[float, float] = NO_BOUNDS,
        proxy: Array | None = None,
        copies: Indices | None = None,
    ) -> "CleanSet":
        """Make a clean set. Without `groups` or `copies`, each row stands alone."""
        labels = np.asarray(labels, dtype=float)
        groups, copies = group_codes(groups, labels.shape[1]), group_codes(copies, labels.shape[1])
        return cls(inputs, first, labels, groups, copies, label_range, _is_narrow(labels, *label_range), proxy)

    def within(self, limits: tuple[float, float]) -> "CleanSet":
        """Give an open range its stated `limits`. No sample spans an endless range, so none counts as narrow there."""
        if not self.open_ended or limits == NO_BOUNDS:
            return self
        return replace(self, limits=limits, narrow=np.zeros_like(self.narrow))

    @property
    def residuals(self) -> Array:
        return self.labels - self.first.values

    @property
    def bounds(self) -> tuple[float, float]:
        """The ends that no label can lie beyond, which are infinite where nobody stated them."""
        return self.limits if self.open_ended else self.label_range

    @property
    def two_valued(self) -> Flags:
        """For each problem, whether every label is at one end of the range or the other."""
        return np.asarray(np.isin(self.labels, self.bounds).all(1) & np.isfinite(self.bounds).all())

    @cached_property
    def one_sided(self) -> Flags:
        """Say for each problem whether its labels are narrow, and look picked from one end of the range."""
        return self.narrow & _look_picked(self.labels, self.first.values, *self.label_range)

    def too_narrow_for(self, first_pass: Array) -> Flags:
        """Say for each problem whether its labels are narrow and queries with this first pass reach beyond its rows."""
        return self.narrow & _reach_beyond(first_pass, self.first.values, *self.label_range)

    @property
    def group_count(self) -> int:
        return int(self.groups.max()) + 1


# Labels that cover only a part of their range: when that is harmless, and when they look picked.

# Honest samples often miss the last sixth of a range at either end. Labels that cover less than this much of the rest
# are narrow. That is no fault in itself, since the rows to predict may be just as narrow.
MIN_LABEL_SPAN = 0.7

# The signs of labels that were picked because they passed a threshold.
EDGE_WIDTH = 0.25  # of the labels' span
MIN_SHARE_AT_EDGE = 0.15
MIN_SHARE_PAST_EDGE = 0.03
MIN_STANDARD_ERRORS = 1.5

# Queries reach beyond the examples if more than this share of them lie outside those, by this share of the range.
MANY_BEYOND = 0.2
MARGIN = 0.05


def _is_narrow(labels: Array, low: float, high: float) -> Flags:
    """Say for each problem whether its labels [batch, n] span little of the range."""
    if not np.isfinite(high - low):
        return np.zeros(len(labels), dtype=bool)
    low, high = low + (high - low) / 6, high - (high - low) / 6
    return np.ptp(np.clip(labels, low, high), axis=1) < MIN_LABEL_SPAN * (high - low)


def _look_picked(labels: Array, first_pass: Array, low: float, high: float) -> Flags:
    """Say for each problem whether its labels look picked from the top of the range, or from the bottom."""
    middle = (low + high) / 2
    return _picked_from_top(labels, first_pass, middle) | _picked_from_top(-labels, -first_pass, -middle)


def _reach_beyond(queries: Array, examples: Array, low: float, high: float) -> Flags:
    """Say for each problem whether many queries have a first pass that lies well outside all the examples'."""
    margin = MARGIN * (high - low)
    below = queries < examples.min(1, keepdims=True) - margin
    above = queries > examples.max(1, keepdims=True) + margin
    return np.mean(below | above, axis=1) > MANY_BEYOND


def _picked_from_top(labels: Array, first_pass: Array, middle: float) -> Flags:
    """Say for each problem whether its labels look picked because they were high.

    Such labels stop at a sharp edge, where a natural tail thins out, and the first pass goes on past that edge. They
    also lie above the first pass on average, since noise that raised a label helped it to be picked.
    """
    edge = labels.min(1, keepdims=True)
    in_upper_half = edge[:, 0] > middle
    at_edge = labels <= edge + EDGE_WIDTH * np.ptp(labels, axis=1, keepdims=True)
    sharp_edge = at_edge.mean(1) > MIN_SHARE_AT_EDGE
    first_pass_goes_on = np.mean(first_pass < edge, axis=1) > MIN_SHARE_PAST_EDGE
    residuals = labels - first_pass
    standard_error = residuals.std(1) / np.sqrt(labels.shape[1])
    above_first_pass = residuals.mean(1) > MIN_STANDARD_ERRORS * standard_error
    return in_upper_half & sharp_edge & first_pass_goes_on & above_first_pass


# Distances to the clean examples, on a learner's features.

# A query is far if its squared distance to the nearest example is over this many times what this share of them have.
FAR = 1.25
USUAL_SHARE = 0.9
ROWS_AT_ONCE = 128
FIRST_TRIED = 32  # clean examples, of which one is near enough to most queries


class Geometry:
    """Squared distances, view by view, in units of the mean one between two clean examples.

    Only the clean set fixes the centre and the unit, so no query's distances depend on the other queries.
    """

    def __init__(self, clean: Output) -> None:
        self._centres = [view.mean(1, keepdims=True) for view in views_of(clean)]
        self._clean = [view - centre for view, centre in zip(views_of(clean), self._centres, strict=True)]
        self._norms = [(view**2).sum(-1)[:, None, :] for view in self._clean]

    def distances(self, output: Output, only_first: int | None = None) -> Array:
        """Return the distances to all n clean examples, or to only the first few, as an array [views, batch, m, n]."""
        distances = []
        for view, centre, clean, norms in zip(views_of(output), self._centres, self._clean, self._norms, strict=True):
            view = view - centre
            products = view @ clean[:, :only_first].mT
            squared = np.vecdot(view, view)[..., None] + norms[..., :only_first] - 2 * products
            unit = 2 * norms.mean(-1, keepdims=True)
            distances.append(np.divide(squared.clip(min=0), unit, out=np.zeros_like(squared), where=unit > 1e-18))
        return np.stack(distances)


class Reach:
    """How far from the clean examples a query may lie: a little further than most of them do from their nearest.

    It goes by the last view, which for a language model says what a text is about.
    """

    def __init__(self, clean: Output, groups: Indices) -> None:
        clean = _last_view(clean)
        self._geometry = Geometry(clean)
        to_nearest = []
        for rows, distances in self._in_parts(clean, np.arange(len(groups))):
            in_its_group = groups[rows, None] == groups
            to_nearest.append(np.where(in_its_group, np.inf, distances).min(-1))
        self._limit: Array | float = np.inf  # One group alone shows nothing of how far texts lie apart.
        if groups.any():
            self._limit = FAR * np.quantile(np.hstack(to_nearest), USUAL_SHARE, axis=-1, keepdims=True)

    def far(self, queries: Output) -> Flags:
        """Say which queries are far from every clean example, as an array [batch, m]."""
        queries = _last_view(queries)
        far = np.ones(queries.values.shape, bool)
        for only_first in (FIRST_TRIED, None):
            undecided = np.flatnonzero(far.any(0))
            if len(undecided):
                to_nearest = [distances.min(-1) for _, distances in self._in_parts(queries, undecided, only_first)]
                far[:, undecided] = np.hstack(to_nearest) > self._limit
        return far

    def _in_parts(
        self, output: Output, rows: Indices, only_first: int | None = None
    ) -> Iterator[tuple[Indices, Array]]:
        """Give a few of the rows at a time, with their distances."""
        for part in np.array_split(rows, 1 + len(rows) // ROWS_AT_ONCE):
            yield part, self._geometry.distances(output.take(part), only_first)[0]


def _last_view(output: Output) -> Output:
    return Output(output.values, dict(list(output.views.items())[-1:]))


def views_of(output: Output) -> list[Array]:
    """Return the blocks of features by which rows are near or far."""
    if not output.views:
        raise InputError("This learner gives no features; use second_pass='prompt' with neighbours='all'.")
    return [np.asarray(view, dtype=float) for view in output.views.values()]
