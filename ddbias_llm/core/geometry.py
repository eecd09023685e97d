"""Distances to the clean examples, on a learner's features."""

from collections.abc import Iterator

import numpy as np

from ddbias_llm.core.learner import Array, Flags, Indices, Output
from ddbias_llm.errors import InputError

FAR = 1.25  # in squared distance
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

    def distances(self, output: Output, first: int | None = None) -> Array:
        """[views, batch, m, n], or to only so many `first` clean examples."""
        distances = []
        for view, centre, clean, norms in zip(views_of(output), self._centres, self._clean, self._norms, strict=True):
            view = view - centre
            squared = np.vecdot(view, view)[..., None] + norms[..., :first] - 2 * (view @ clean[:, :first].mT)
            unit = 2 * norms.mean(-1, keepdims=True)
            distances.append(np.divide(squared.clip(min=0), unit, out=np.zeros_like(squared), where=unit > 1e-18))
        return np.stack(distances)


class Reach:
    """How far from the clean examples a query may lie: a little further than most of them do from their nearest.

    It goes by the last view, which for a language model says what a text is about.
    """

    def __init__(self, clean: Output, groups: Indices) -> None:
        self._geometry = Geometry(clean := _last_view(clean))
        parts = self._parts(clean, np.arange(len(groups)))
        apart = np.hstack([np.where(groups[rows, None] == groups, np.inf, part).min(-1) for rows, part in parts])
        self._limit = FAR * np.quantile(apart, 0.9, axis=-1, keepdims=True) if groups.any() else np.inf

    def far(self, queries: Output) -> Flags:
        """[batch, m]"""
        far, queries = np.ones(queries.values.shape, bool), _last_view(queries)
        for first in (FIRST_TRIED, None):
            if len(rows := np.flatnonzero(far.any(0))):
                far[:, rows] = np.hstack([part.min(-1) for _, part in self._parts(queries, rows, first)]) > self._limit
        return far

    def _parts(self, output: Output, rows: Indices, first: int | None = None) -> Iterator[tuple[Indices, Array]]:
        """Some of the rows, and their distances."""
        for part in np.array_split(rows, 1 + len(rows) // ROWS_AT_ONCE):
            yield part, self._geometry.distances(output.take(part), first)[0]


def _last_view(output: Output) -> Output:
    return Output(output.values, dict(list(output.views.items())[-1:]))


def views_of(output: Output) -> list[Array]:
    if not output.views:
        raise InputError("This learner gives no features; use second_pass='prompt' with neighbours='all'.")
    return [np.asarray(view, dtype=float) for view in output.views.values()]
