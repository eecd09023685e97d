"""The matches of an arena, as arrays."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ddbias_llm.core.learner import Array, Flags, Indices


@dataclass(frozen=True)
class Arena:
    """Each row is a match between two different systems.

    A vote or a label is 0 if the first system wins, 1 if the second does, and in between for a tie or a share.
    """

    system_count: int
    systems: Indices  # [rows, 2]
    votes: Array  # [rows, judges], the audited judge's first; NaN where a judge gave none
    labels: Array  # NaN in most rows
    lengths: Array  # how much longer the second answer is, in any unit; zero where that is not known
    groups: Indices  # Rows of one group may err together.
    label_loadings: Array  # [rows, factors]; the labels err by these times standard normal numbers

    def __len__(self) -> int:
        return len(self.systems)

    @cached_property
    def is_labelled(self) -> Flags:
        return ~np.isnan(self.labels)

    @cached_property
    def has_vote(self) -> Flags:
        return ~np.isnan(self.votes[:, 0])

    @cached_property
    def systems_without_votes(self) -> Indices:
        """The systems that are in some row without a vote."""
        return np.unique(self.systems[~self.has_vote])

    @cached_property
    def sides(self) -> sparse.csr_array:
        """A matrix [rows, systems] with -1 for each row's first system and 1 for its second."""
        signs = np.tile([-1.0, 1.0], len(self))
        row_starts = np.arange(0, len(signs) + 1, 2)
        return sparse.csr_array((signs, self.systems.flatten(), row_starts), shape=(len(self), self.system_count))

    @cached_property
    def leagues(self) -> Indices:
        """A code for each system, which it shares with those that a chain of matches leads to."""
        return connected_components(meetings(self.systems, self.system_count), directed=False)[1]


def meetings(systems: Indices, system_count: int) -> Array:
    """Count the matches between each two systems, in either order. Returns an array [systems, systems]."""
    ordered = np.bincount(systems[:, 0] * system_count + systems[:, 1], minlength=system_count**2)
    counts = ordered.reshape(system_count, system_count).astype(float)
    return counts + counts.T


def weighted_products(left: sparse.csr_array, weights: Array, right: sparse.csr_array) -> Array:
    """Return the sum over rows of each row's weight times the outer product of its two vectors."""
    return (left.T @ (sparse.diags_array(weights) @ right)).toarray()
