"""Which clean examples a query is shown."""

import numpy as np

from ddbias_llm.core.geometry import Geometry
from ddbias_llm.core.learner import Array, Indices, Output


class Neighbours:
    """A query takes the neighbourhood of its nearest clean example, ordered with the nearest last.

    Its own neighbours would be slightly better, but this way there are at most n contexts, however many queries.
    """

    def __init__(self, clean: Output, groups: Indices, count: int) -> None:
        self._geometry = Geometry(clean)
        between = self._geometry.distances(clean).mean(0)  # [batch, n, n]
        self._around = _nearest_last(between, count)
        # The same rule for each clean example, as if its group were not there.
        barred = np.where(groups[:, None] == groups, np.inf, 0)
        centre = (between + barred).argmin(-1)
        around_centre = np.take_along_axis(between, centre[..., None], axis=1) + barred
        self.held_out = _nearest_last(around_centre, min(count, len(groups) - np.bincount(groups).max()))

    def of(self, queries: Output) -> Indices:
        """[batch, m, count]"""
        centre = self._geometry.distances(queries).mean(0).argmin(-1)
        return np.take_along_axis(self._around, centre[..., None], axis=1)

    def mean(self, residuals: Array) -> Array:
        """The mean residual around each clean example, without its group, [batch, n]."""
        shown = np.take_along_axis(residuals[:, None], self.held_out, axis=-1)
        return shown.sum(-1) / max(shown.shape[-1], 1)


def _nearest_last(distances: Array, count: int) -> Indices:
    return np.argsort(distances, axis=-1, kind="stable")[..., :count][..., ::-1]
