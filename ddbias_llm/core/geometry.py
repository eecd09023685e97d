"""Distances to the clean examples, on a learner's features."""

from collections.abc import Iterator

import numpy as np

from ddbias_llm.core.learner import Array, Flags, Indices, Output
from ddbias_llm.errors import InputError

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
    if not output.views:
        raise InputError("This learner gives no features; use second_pass='prompt' with neighbours='all'.")
    return [np.asarray(view, dtype=float) for view in output.views.values()]
