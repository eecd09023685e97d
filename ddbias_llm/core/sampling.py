"""What each label stands for. A label always counts for its own row, and for others only within its pool.

A pool is a set of rows from which some were drawn for labelling, each with the same chance. Pools of different draws
overlap, and a sheet may have gained rows that are in none. So each system's rows are divided into strata, within each
of which the labels that count are a simple random sample. That is post-stratification (Holt and Smith 1979).

Labels without a record of their draw are assumed to be random, unless the judge's scores show that they were picked.
Then their stratum is divided into bands of the score, within each of which they are assumed to be random. `picking.py`
has the test and the bands. No label stands for the rows of a stratum in which none was drawn.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Literal, Self

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Array, Flags, Indices
from ddbias_llm.core.picking import bands_of, find_picked, inverse_chances

# How a pool is known: from a draw's record; or by assumption, for a sheet's own column and for a file without a record.
Origin = Literal["record", "column", "file"]

# The half-width of an interval that rests on one label, as a share of the range. It only serves to choose among pools.
DOUBT_OF_ONE_LABEL = 0.55
MIN_LABELS_PER_SYSTEM = 2  # With fewer on average, the systems say too little to be strata.
FALSE_BANDING = 0.003  # the chance that labels which were drawn at random are taken to be picked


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
    is_banded: Flags  # whether its stratum is a band of the score
    factors: Array  # by which a drawn label weighs more than the others of its stratum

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
        return cls(
            strata,
            is_drawn,
            is_skipped & ~is_drawn,
            is_covered,
            is_assumed,
            np.zeros(len(systems), bool),
            np.ones(len(systems)),
        )

    def banded(self, scores: Array, chance: float = FALSE_BANDING, questions: Indices | None = None) -> Self:
        """Divide the assumed strata whose labels were picked by the `scores`, which are NaN where there is none.

        Random labels are taken for picked ones with about that `chance`, also if whole `questions` were drawn.
        """
        tested = np.flatnonzero(self._may_be_picked)
        if not len(tested):
            return self
        strata = pd.factorize(self.strata[tested])[0]
        clusters = tested if questions is None else questions[tested]
        by_score, by_lack = find_picked(scores[tested], self.is_drawn[tested], strata, clusters, chance)
        bands, is_banded = np.zeros(len(scores), int), self.is_banded.copy()
        for stratum, places in pd.Series(strata).groupby(strata).indices.items():
            if by_score[stratum] or by_lack[stratum]:
                rows = tested[places]
                bands[rows] = (
                    bands_of(scores[rows], self.is_drawn[rows]) if by_score[stratum] else np.isnan(scores[rows])
                )
                is_banded[rows] = True
        return replace(self, strata=pd.factorize(self.strata * (bands.max() + 1) + bands)[0], is_banded=is_banded)

    def evened(self, scores: Array) -> Self:
        """Weigh the labels of the assumed strata that are no bands so that their `scores` are like the others'."""
        rows = np.flatnonzero(self._may_be_picked & ~self.is_banded & ~np.isnan(scores))
        if not len(rows):
            return self
        factors = self.factors.copy()
        factors[rows] = inverse_chances(scores[rows], self.is_drawn[rows], pd.factorize(self.strata[rows])[0])
        return replace(self, factors=factors)

    def merged_if_thin(self, systems: Indices) -> Self:
        """Make one stratum of the systems that are one each, if there are too few labels to keep them apart."""
        if self.is_drawn.sum() >= MIN_LABELS_PER_SYSTEM * len(np.unique(systems)):
            return self
        is_merged = self.is_covered & ~self.is_part_of(systems)
        return replace(self, strata=pd.factorize(np.where(is_merged, -1, self.strata))[0])

    def is_part_of(self, systems: Indices) -> Flags:
        """Mark the rows of the systems that have several strata."""
        return pd.Series(self.strata).groupby(systems).transform("nunique").to_numpy() > 1

    def among(self, rows: Indices | Flags) -> Self:
        """Keep only some rows, which must have been chosen without a look at which have labels."""
        return replace(self, **{each.name: getattr(self, each.name)[rows] for each in fields(self)})

    def weights(self, is_labelled: Flags) -> Array:
        """Return how many rows each row's label counts for: its own, and its share of its stratum's unlabelled ones."""
        factors = self.factors * (self.is_drawn & is_labelled)
        totals = self._count(factors)
        return is_labelled + factors * self._count(~is_labelled) / np.where(totals > 0, totals, 1)

    def is_unknown(self, is_labelled: Flags) -> Flags:
        """Mark the rows for which no label counts. The `weights` add up to the number of the others."""
        return ~is_labelled & (self._count(self.is_drawn & is_labelled) == 0)

    @property
    def _may_be_picked(self) -> Flags:
        drawn, sizes = self._count(self.is_drawn), np.bincount(self.strata)[self.strata]
        return self.is_assumed & (drawn > 0) & (drawn < sizes)

    def _count(self, flags: Flags | Array) -> Array:
        """Count for each row the flagged rows of its stratum, or add up their values."""
        return np.bincount(self.strata, flags).astype(float)[self.strata]


def leeway(influence: Array, least: Array, most: Array) -> Array:
    """Return by how much some weighted sums could be lower and higher, as an array [2, sums].

    `influence` [rows, sums] weighs the rows for which no label counts. Each may be off by its `least` to its `most`.
    """
    ends = influence * least[:, None], influence * most[:, None]
    return np.array([np.minimum(*ends).sum(0), np.maximum(*ends).sum(0)])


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
        yield rows[best], [pools[number] for number in np.flatnonzero(has[:, best].all(1)).tolist()]
        is_left &= ~best


def _worth(stratum: Flags, has: Flags, has_drawn: Flags) -> tuple[float, int]:
    """Return how much of the doubt about a stratum's rows its labels remove, and its size to break ties."""
    has_all = has[:, stratum].all(1)
    labels = has_drawn[has_all][:, stratum].any(0).sum()
    size = int(stratum.sum())
    return size * (1 - DOUBT_OF_ONE_LABEL / np.sqrt(labels)) if labels else 0.0, size
