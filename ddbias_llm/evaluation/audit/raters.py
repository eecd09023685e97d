"""How well several raters agree, which is the floor of any error that is measured against them."""

from dataclasses import dataclass

import numpy as np

from ddbias_llm.core.learner import Array


@dataclass(frozen=True)
class Agreement:
    rows: int  # that have several ratings
    difference: float  # the mean absolute one between two ratings of a row
    floor: float  # the mean absolute error that even a perfect judge would have against the averaged labels

    def sentence(self, places: int) -> str:
        return (
            f"Two raters of one row differ by {self.difference:.{places}f} on average, in {self.rows:,} rows. So the "
            f"labels are noisy, and {self.floor:.{places}f} is about the floor of any judge's mean error against them."
        )


def agreement_of(ratings: Array) -> Agreement | None:
    """From `ratings` [rows, raters], NaN where there is none."""
    counts = np.isfinite(ratings).sum(1)
    if not len(shared := ratings[counts > 1]):
        return None
    a, b = np.triu_indices(ratings.shape[1], 1)
    difference = float(np.nanmean(np.abs(shared[:, a] - shared[:, b]), axis=1).mean())
    # A difference has the noise of two ratings, and a mean of k has that of one over the root of k.
    return Agreement(len(shared), difference, float(np.mean(difference / np.sqrt(2 * counts[counts > 0]))))
