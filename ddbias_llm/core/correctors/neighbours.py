"""Which clean examples a query is shown."""

import numpy as np

from ddbias_llm.core.geometry import Geometry
from ddbias_llm.core.learner import Array, Indices, Output

LATER_VIEW_SHARE = 0.15  # of a distance, for all views but the first together
TIE = 1e-9  # the share by which equal distances may differ


class Neighbours:
    """Each clean example has a neighbourhood, with itself last. A query takes the one that is nearest on average.

    Its own neighbours would be slightly better, but this way there are at most n contexts, however many queries.
    """

    def __init__(self, clean: Output, groups: Indices, count: int) -> None:
        self._geometry = Geometry(clean)
        between = self._distances(clean)  # [batch, n, n]
        self._around = _nearest_last(between, count)
        self._members = np.zeros_like(between)  # [batch, example, neighbourhood]
        np.put_along_axis(self._members.mT, self._around, 1, axis=-1)

        # Each clean example gets a neighbourhood by the same rule as a query, as if its group were not there.
        in_other_group = groups[:, None] != groups
        barred = np.where(in_other_group, 0, np.inf)
        usable_members = (in_other_group @ self._members).clip(min=1)
        mean_distances = (between * in_other_group) @ self._members / usable_members
        centre = (mean_distances + barred).argmin(-1)
        from_centre = np.take_along_axis(between, centre[..., None], axis=1) + barred
        outside_largest_group = len(groups) - np.bincount(groups).max()
        self.held_out = _nearest_last(from_centre, min(count, outside_largest_group))

    def of(self, queries: Output) -> Indices:
        """Return the examples that each query is shown, as an array [batch, m, count]."""
        distances = self._distances(queries)
        totals = distances @ self._members
        # Neighbourhoods with the same members tie, and the one whose last example is nearest wins.
        is_nearest = totals <= totals.min(-1, keepdims=True) * (1 + TIE)
        centre = np.where(is_nearest, distances, np.inf).argmin(-1)
        return np.take_along_axis(self._around, centre[..., None], axis=1)

    def mean(self, residuals: Array) -> Array:
        """Return the mean residual around each clean example, without its group, as an array [batch, n]."""
        shown = np.take_along_axis(residuals[:, None], self.held_out, axis=-1)
        return shown.sum(-1) / max(shown.shape[-1], 1)

    def _distances(self, output: Output) -> Array:
        first, *later = self._geometry.distances(output)
        return (1 - LATER_VIEW_SHARE) * first + LATER_VIEW_SHARE * np.mean(later, axis=0) if later else first


def _nearest_last(distances: Array, count: int) -> Indices:
    return np.argsort(distances, axis=-1, kind="stable")[..., :count][..., ::-1]
