"""What each label stands for. A label always counts for its own row, and for others only within its pool.

A pool is a set of rows from which some were drawn for labelling, each with the same chance. Pools of different draws
overlap, and a sheet may have gained rows that are in none. So each system's rows are divided into strata, within each
of which the labels that count are a simple random sample. That is post-stratification (Holt and Smith 1979).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Flags, Indices

# How a pool is known: from a draw's record; or by assumption, for a sheet's own column and for a file without a record.
Origin = Literal["record", "column", "file"]

# The half-width of an interval that rests on one label, as a share of the range. It only serves to choose among pools.
DOUBT_OF_ONE_LABEL = 0.55


@dataclass(frozen=True)
class Pool:
    """Positions among a sheet's rows. Those that were `drawn` have a label, and those that were `skipped` got none."""

    members: Indices
    drawn: Indices
    origin: Origin = "record"
    skipped: Indices = field(default_factory=lambda: np.zeros(0, int))

    @classmethod
    def assumed(cls, is_labelled: Flags) -> Self:
        """Take a sheet's own column of labels as a random draw of all its rows."""
        return cls(np.arange(len(is_labelled)), np.flatnonzero(is_labelled), "column")


@dataclass(frozen=True)
class Sampling:
    """Each array has an entry for each row."""

    strata: Indices  # codes from 0, which divide the systems further
    is_drawn: Flags  # whether a row's label stands for the unlabelled rows of its stratum
    is_skipped: Flags  # whether a row was drawn for its stratum, and a rater declined to label it
    is_covered: Flags  # whether any pool that counts has the row
    is_assumed: Flags  # whether some of its stratum's labels are only assumed to be random

    @classmethod
    def of(cls, pools: Sequence[Pool], systems: Indices) -> Self:
        """Divide the rows of each of the `systems`, which may be any codes, by the pools that have them."""
        parts = np.zeros(len(systems), int)
        is_drawn, is_skipped, is_covered, is_assumed = np.zeros((4, len(systems)), bool)
        for rows, own_pools in _by_system(pools, systems):
            for number, (stratum, covering) in enumerate(_divide(rows, own_pools), 1):
                parts[stratum], is_covered[stratum] = number, True
                for pool in covering:
                    drawn = np.intersect1d(pool.drawn, stratum, assume_unique=True)
                    is_drawn[drawn] = True
                    is_skipped[np.intersect1d(pool.skipped, stratum)] = True
                    is_assumed[stratum] |= pool.origin != "record" and len(drawn) > 0
        strata = pd.factorize(systems * (parts.max(initial=0) + 1) + parts)[0]
        return cls(strata, is_drawn, is_skipped & ~is_drawn, is_covered, is_assumed)


def _by_system(pools: Sequence[Pool], systems: Indices) -> Iterator[tuple[Indices, list[Pool]]]:
    """Give each system's rows, and the pools as far as they have any of those."""
    own_pools: dict[int, list[Pool]] = {}
    for pool in pools:
        for system, places in pd.Series(pool.members).groupby(systems[pool.members]).indices.items():
            drawn = np.unique(pool.drawn[systems[pool.drawn] == system])
            own_pools.setdefault(system, []).append(Pool(pool.members[places], drawn, pool.origin, pool.skipped))
    for system, rows in pd.Series(systems).groupby(systems).indices.items():
        yield rows, own_pools.get(system, [])


def _divide(rows: Indices, pools: Sequence[Pool]) -> Iterator[tuple[Indices, list[Pool]]]:
    """Give strata of these rows, each with the pools that have all of it. Rows that no pool has are left over.

    The stratum about which the labels say most comes first. The choice looks at their number and not at their values.
    """
    if not pools:
        return
    has = np.array([np.isin(rows, pool.members) for pool in pools])
    has_drawn = np.array([np.isin(rows, pool.drawn) for pool in pools])
    is_left = has.any(0)
    while is_left.any():
        options = {option.tobytes(): option for option in has & is_left if option.any()}
        best = max((options[key] for key in sorted(options)), key=lambda option: _worth(option, has, has_drawn))
        yield rows[best], [pool for pool, has_all in zip(pools, has[:, best].all(1), strict=True) if has_all]
        is_left &= ~best


def _worth(stratum: Flags, has: Flags, has_drawn: Flags) -> tuple[float, int]:
    """Return how much of the doubt about a stratum's rows its labels remove, and its size to break ties."""
    has_all = has[:, stratum].all(1)
    labels = has_drawn[has_all][:, stratum].any(0).sum()
    size = int(stratum.sum())
    return size * (1 - DOUBT_OF_ONE_LABEL / np.sqrt(labels)) if labels else 0.0, size
