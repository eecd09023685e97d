"""Which rows people should label next.

The draw is random within each stratum, as an audit's intervals assume. What callers choose is only how the labels are
shared among the strata, by saying how much a stratum needs one more.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Array, Flags, Indices
from ddbias_llm.errors import check_count, warn

Need = Callable[[Indices, Indices], Array]  # It takes some strata, and how many further labels each has by then.


@dataclass(frozen=True)
class Queue:
    """Rows in the order in which to label them."""

    rows: Indices
    needs: Array  # that each row meets when its turn comes, which fall along the queue
    seed: int

    def draw(self, k: int) -> Indices:
        """Return the first `k` rows, shuffled so that their order says nothing of their systems."""
        check_count("k", k)
        if len(self.rows) < k:
            warn(f"Only {len(self.rows):,} rows are left to label, of the {k:,} asked for.")
        return np.random.default_rng([self.seed, k]).permutation(self.rows[:k])

    def count_above(self, need: float) -> int:
        """Count the rows that must be labelled before no stratum has a greater need than this."""
        return int((self.needs > need).sum())


def make_queue(strata: Indices, is_candidate: Flags, need: Need, seed: int) -> Queue:
    """Queue the candidate rows. `strata` [rows, sides] has each row's strata, of which the neediest counts."""
    rng = np.random.default_rng(seed)
    rows = rng.permutation(np.flatnonzero(is_candidate))
    memberships = strata[rows].ravel()
    earlier_in_stratum = pd.Series(memberships).groupby(memberships).cumcount().to_numpy()
    needs = need(memberships, earlier_in_stratum).reshape(len(rows), strata.shape[1]).max(1)
    tie_breaks = rng.random(len(rows))
    order = np.lexsort((tie_breaks, -needs))
    return Queue(rows[order], needs[order], seed)


def queue_evenly(strata: Indices, is_labelled: Flags, seed: int, is_eligible: Flags | bool = True) -> Queue:
    """Queue the unlabelled rows so that each is of the stratum that then has the fewest labels."""
    labels_so_far = np.bincount(strata, weights=is_labelled).astype(float)

    def need(stratum: Indices, further_labels: Indices) -> Array:
        return -(labels_so_far[stratum] + further_labels)

    return make_queue(strata[:, None], is_eligible & ~is_labelled, need, seed)
