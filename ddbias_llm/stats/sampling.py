"""What a few labels say about the rows that have none.

`Sampling` finds the rows that each label stands for, and `LabelledSample` says how totals over the labels could have
come out. `leeway` bounds the rows that no label stands for, and `unseen_square` allows for errors that no label has
shown.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from typing import Literal, Self

import numpy as np
import pandas as pd
from scipy.special import chdtri, ndtr, stdtrit, xlogy

from ddbias_llm.learner import Array, Flags, Indices
from ddbias_llm.variance import ROUNDING, clustered_variance

# Pools and strata


# How a pool is known: from a draw's record; or by assumption, for a sheet's own column and for a file without a record.
Origin = Literal["record", "column", "file"]

# The half-width of an interval that rests on one label, as a share of the range. It only serves to choose among pools.
DOUBT_OF_ONE_LABEL = 0.55
MIN_LABELS_PER_SYSTEM = 2  # With fewer on average, the systems say too little to be strata.
FALSE_BANDING = 0.003  # the chance that labels which were drawn at random are taken to be picked


@dataclass(frozen=True)
class Pool:
    """A set of rows from which some were drawn for labelling, each with the same chance.

    The arrays are positions in the sheet. Rows that were `drawn` have a label, and those that were `skipped` got none.
    """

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
    """What each label stands for. A label always counts for its own row, and for others only within its pool.

    Pools of different draws overlap, and a sheet may have gained rows that are in none. So each system's rows are
    divided into strata, within each of which the labels that count are a simple random sample. That is
    post-stratification (Holt and Smith 1979).

    Labels without a record of their draw are assumed to be random, unless the judge's scores show that they were
    picked. Then their stratum is divided into bands of the score, within each of which they are assumed to be random.
    `find_picked` has the test, and `bands_of` the bands. No label stands for the rows of a stratum in which none was
    drawn.

    Each array has an entry for each row.
    """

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

    def banded_by_answer(self, answers: Indices, questions: Indices) -> Self:
        """Divide the assumed strata by the judge's `answers`, which have no order, if labels were picked by those."""
        tested = np.flatnonzero(self._may_be_picked)
        strata, kinds = pd.factorize(self.strata[tested])[0], pd.factorize(answers[tested])[0]
        if not len(tested) or not is_picked_by_kind(kinds, self.is_drawn[tested], strata, questions[tested]):
            return self
        bands = np.zeros(len(answers), int)
        bands[tested] = 1 + kinds
        return replace(self, strata=pd.factorize(self.strata * (bands.max() + 1) + bands)[0], is_banded=bands > 0)

    def evened(self, scores: Array) -> Self:
        """Weight the labels of assumed strata without bands, so that their `scores` are like the unlabelled rows'."""
        rows = np.flatnonzero(self._may_be_picked & ~self.is_banded & ~np.isnan(scores))
        if not len(rows):
            return self
        factors = self.factors.copy()
        factors[rows] = inverse_chances(scores[rows], self.is_drawn[rows], pd.factorize(self.strata[rows])[0])
        return replace(self, factors=factors)

    def merged_if_thin(self, systems: Indices) -> Self:
        """Merge the systems that have a single stratum, if there are too few labels to keep them apart."""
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


# Labels that were picked by the score

STEEPNESSES = np.geomspace(0.25, 128, 14)  # of the logarithm of a row's chance, over a sign that runs from 0 to 1
TILTS = np.r_[-STEEPNESSES, STEEPNESSES]
MILD_TILTS = np.linspace(-3, 3, 31)
LEANING = 0.025  # the p-value, for each of two signs, below which weights make up for a mild tilt
TESTS = 6  # three signs, each in single strata and in all together
RANDOM_DRAWS = 2000
CLEAR_CUT = 4.0  # the log likelihood ratio from which two bands have clearly different shares of labels


def find_picked(
    scores: Array, is_drawn: Flags, strata: Indices, clusters: Indices, chance: float
) -> tuple[Flags, Flags]:
    """Say for each stratum whether its rows were picked by their scores, and whether by having or lacking one.

    The test sets a random draw against one in which a row's chance grows exponentially with a sign: the rank of its
    score, that rank's distance from the middle, or the lack of a score. It is a likelihood ratio test (Wilks 1938),
    made for each stratum alone and for all together, with Bonferroni's allowance.

    Every stratum has rows that were drawn and rows that were not. Those of one cluster may have been drawn together.
    """
    by_rank, by_distance, by_lack = (
        _follows(sign, is_drawn, strata, clusters, chance / TESTS)
        for sign in (*_signs(scores, strata), np.isnan(scores).astype(float))
    )
    return by_rank | by_distance, by_lack


def is_picked_by_kind(kinds: Indices, is_drawn: Flags, strata: Indices, clusters: Indices) -> bool:
    """Say whether the drawn rows have other shares of the `kinds` than a random draw within the strata would.

    This is a likelihood ratio test. Rare kinds spoil its usual limit, so that comes from random draws.
    """
    rng, count = np.random.default_rng(0), kinds.max() + 1
    expected, random = np.zeros(count), np.zeros((RANDOM_DRAWS, count))
    for rows in pd.Series(strata).groupby(strata).indices.values():
        sizes, drawn = np.bincount(kinds[rows], minlength=count), int(is_drawn[rows].sum())
        expected += drawn * sizes / len(rows)
        random += rng.multivariate_hypergeometric(sizes, drawn, RANDOM_DRAWS)
    counts = np.vstack([np.bincount(kinds[is_drawn], minlength=count), random])
    seen, *by_chance = xlogy(counts, counts / expected).sum(1)
    # At worst the rows of a cluster are of one kind, and then they count as one.
    repeats = pd.Series(clusters[is_drawn]).groupby(clusters[is_drawn]).transform("size").mean()
    return bool(np.mean(np.array(by_chance) >= seen / repeats - ROUNDING) <= FALSE_BANDING)


def bands_of(scores: Array, is_drawn: Flags) -> Indices:
    """Give each row of a picked stratum a code for its band. The rows without a score are band 0.

    The bands come from binary segmentation (Scott and Knott 1974) of the share of rows that have a label.
    """
    has_score = ~np.isnan(scores)
    values, places = np.unique(scores[has_score], return_inverse=True)
    drawn = np.bincount(places, is_drawn[has_score]).astype(float)
    cuts = _clear_cuts(drawn, np.bincount(places)) or _middle_cut(drawn)
    return np.where(has_score, 1 + np.digitize(scores, values[cuts]), 0)


def inverse_chances(scores: Array, is_drawn: Flags, strata: Indices) -> Array:
    """Return a factor for each row's weight that undoes a mild tilt of all strata. It is 1 where none shows.

    This serves a draw that leans too little for bands. The factor is the inverse of a row's fitted chance.
    """
    signs = _signs(scores, strata)
    ratios = np.array(
        [_log_likelihood_ratios(sign, is_drawn, strata, strata.max() + 1, MILD_TILTS).sum(1) for sign in signs]
    )
    if 2 * ratios.max() <= chdtri(1, LEANING):
        return np.ones(len(scores))
    sign, tilt = np.unravel_index(ratios.argmax(), ratios.shape)
    return np.exp(-MILD_TILTS[tilt] * (signs[sign] - signs[sign].mean()))


def _signs(scores: Array, strata: Indices) -> tuple[Array, Array]:
    """Return each score's rank within its stratum and that rank's distance from the middle, both from 0 to 1."""
    by_stratum = pd.Series(scores).groupby(strata)
    ranks = ((by_stratum.rank() - 0.5) / by_stratum.transform("count")).to_numpy()
    return ranks, 2 * np.abs(ranks - 0.5)


def _follows(sign: Array, is_drawn: Flags, strata: Indices, clusters: Indices, chance: float) -> Flags:
    """Say for each stratum whether the draw followed a sign. Rows in which that is NaN are left out."""
    count, has_sign = strata.max() + 1, ~np.isnan(sign)
    sign, is_drawn, strata, clusters = sign[has_sign], is_drawn[has_sign], strata[has_sign], clusters[has_sign]
    if not is_drawn.any() or np.ptp(sign) == 0:
        return np.zeros(count, bool)
    ratios = _log_likelihood_ratios(sign, is_drawn, strata, count, TILTS)

    # At worst the rows of a cluster have equal signs, and then they count as one.
    drawn = pd.DataFrame({"stratum": strata, "cluster": clusters})[is_drawn]
    repeats = drawn.groupby(["stratum", "cluster"]).transform("size").groupby(drawn["stratum"]).mean()
    alone = ratios.max(0) / repeats.reindex(range(count), fill_value=1).to_numpy()
    is_picked = 2 * alone > chdtri(1, chance / count)

    # The others are tested together. Where any were picked, so was each that their tilt explains better than chance.
    together = ratios[:, ~is_picked].sum(1) / drawn.groupby("cluster").transform("size").mean()
    if 2 * together.max() > chdtri(1, chance):
        return is_picked | (ratios[together.argmax()] > 0)
    return is_picked | (is_picked.any() & (ratios[ratios[:, is_picked].sum(1).argmax()] > 0))


def _log_likelihood_ratios(sign: Array, is_drawn: Flags, strata: Indices, count: int, tilts: Array) -> Array:
    """Return the log likelihood ratio of each of the `tilts` against a random draw, as an array [tilts, strata]."""
    sizes = np.bincount(strata, minlength=count).clip(min=1)
    drawn, totals = np.bincount(strata, is_drawn, count), np.bincount(strata, sign * is_drawn, count)
    mean_chances = np.array([np.bincount(strata, np.exp(tilt * sign), count) for tilt in tilts]) / sizes
    ratios = tilts[:, None] * totals - xlogy(drawn, mean_chances)
    undrawn_shares = (sizes - drawn).clip(min=1) / sizes  # the finite population correction
    return np.round(ratios / undrawn_shares, 9)


def _clear_cuts(drawn: Array, sizes: Indices) -> list[int]:
    """Return the places at which new bands start, given the counts of rows at each score in rising order."""
    if len(sizes) < 2:
        return []
    drawn_below, sizes_below = drawn.cumsum()[:-1], sizes.cumsum()[:-1]
    apart = _log_likelihood(drawn_below, sizes_below)
    apart += _log_likelihood(drawn.sum() - drawn_below, sizes.sum() - sizes_below)
    if apart.max() - _log_likelihood(drawn.sum(), sizes.sum()) < CLEAR_CUT:
        return []
    cut = int(apart.argmax()) + 1
    above = _clear_cuts(drawn[cut:], sizes[cut:])
    return [*_clear_cuts(drawn[:cut], sizes[:cut]), cut, *(cut + place for place in above)]


def _middle_cut(drawn: Array) -> list[int]:
    """Return the place that divides the labels most evenly, unless one side would have none."""
    below = drawn.cumsum()[:-1]
    evenness = np.minimum(below, drawn.sum() - below)
    if not evenness.any():
        return []
    best = np.flatnonzero(evenness == evenness.max())
    return [int(best[len(best) // 2]) + 1]


def _log_likelihood(drawn: Array, sizes: Indices) -> Array:
    return xlogy(drawn, drawn / sizes) + xlogy(sizes - drawn, 1 - drawn / sizes)


# The labelled rows as a sample

DRAWS = 1000
MIN_GROUPS_OF_A_STRATUM = 8  # Strata with fewer labelled groups are resampled as one.
MAX_STRATA = 50  # that are resampled apart
MAX_GROUPS = 400  # More are merged at random, which changes no variance and bounds the work.
MIN_GROUPS = 3  # for an interval
LEAST_SHAPE = 0.5


@dataclass(frozen=True)
class LabelledSample:
    """The labelled rows as a sample of a sheet: what each stands for, and how totals over them could have come out.

    Labels are drawn at random within strata, and `Sampling` says for how many rows each of them counts. The doubt about
    a total is that of the Bayesian bootstrap (Rubin 1981): each group of rows gets a random mass from a gamma
    distribution, and each stratum keeps its size. For the sheet's own rows, the draws are moved towards the observed
    total by the finite population correction (Cochran 1977, "Sampling Techniques").
    """

    weights: Array  # how many of the sheet's rows each labelled one stands for
    strata: Indices  # codes from 0, with the small strata merged
    groups: Indices  # codes from 0
    is_finite: bool  # whether the sheet's rows are the whole population

    @classmethod
    def of(cls, labelled: Indices, sampling: Sampling, groups: Indices, is_finite: bool = False) -> Self:
        """Describe the `labelled` positions among all rows, each of which has a stratum and a code in `groups`."""
        group_codes = pd.factorize(groups[labelled])[0]
        if group_codes.max(initial=0) >= MAX_GROUPS:
            group_codes = np.random.default_rng(0).permutation(group_codes.max() + 1)[group_codes] % MAX_GROUPS
        weights = sampling.weights(np.isin(np.arange(len(groups)), labelled))[labelled]
        return cls(weights, _merged(sampling.strata[labelled], group_codes), group_codes, is_finite)

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def group_count(self) -> int:
        return int(self.groups.max(initial=-1)) + 1

    @property
    def doubt(self) -> float:
        """The factor by which a deviation shrinks because the labelled rows are part of a finite population."""
        return self._doubt_of(self.weights)

    def draw_totals(self, values: Array, seed: int) -> Array:
        """Draw the population's total of each column of `values` [rows, columns]. Returns [draws, columns]."""
        masses = _draw_masses(self._shape, self.group_count, seed)
        totals = np.zeros((DRAWS, values.shape[1]))
        for stratum in range(self.strata.max() + 1):
            rows = np.flatnonzero(self.strata == stratum)
            weights, groups = self.weights[rows], self.groups[rows]
            group_sizes = np.bincount(groups, weights, self.group_count)
            group_totals = np.zeros((self.group_count, values.shape[1]))
            np.add.at(group_totals, groups, weights[:, None] * values[rows])
            observed = group_totals.sum(0)
            drawn = masses @ group_totals / (masses @ group_sizes)[:, None] * weights.sum()
            totals += observed + self._doubt_of(weights) * (drawn - observed)
        return totals

    def draw_unseen_masses(self, rows: float, kinds: int, rng: np.random.Generator) -> Array:
        """Draw masses [draws, kinds] for kinds of row that a prior adds, each worth so many labelled `rows`."""
        typical_weight = self.weights @ self.weights / self.weights.sum()
        return self.doubt * typical_weight * rng.gamma(rows * self._shape, size=(DRAWS, kinds)) / self._shape

    def interval(self, draws: Array, level: float) -> Array:
        """Return the lower and upper ends for each column of `draws`, which are NaN if there are too few groups.

        The tails are those of Student's distribution, as in the expanded percentile interval of Hesterberg (2015).
        """
        if self.group_count < MIN_GROUPS and self.doubt > 0:
            return np.full((2, *draws.shape[1:]), np.nan)
        tail = ndtr(stdtrit(max(self.group_count - 1, 1), (1 - level) / 2))
        return np.quantile(draws, [tail, 1 - tail], axis=0)

    def standard_error(self, values: Array) -> float:
        """Return the cluster-robust standard error of the weighted mean of `values`, over other rows like these."""
        shares = self.weights / self.weights.sum()
        influences = shares * (values - shares @ values)
        return float(np.sqrt(clustered_variance(influences, self.groups, self.group_count)))

    @property
    def _shape(self) -> float:
        """The masses' shape. With (m - 2) / m, a mean of m groups has the usual unbiased variance."""
        cells = pd.unique(self.strata * self.group_count + self.groups)
        groups_per_stratum = len(cells) / (self.strata.max() + 1)
        return max(1 - 2 / groups_per_stratum, LEAST_SHAPE)

    def _doubt_of(self, weights: Array) -> float:
        return float(np.sqrt(max(1 - weights.sum() / (weights @ weights), 0))) if self.is_finite else 1.0


@lru_cache(maxsize=2)
def _draw_masses(shape: float, groups: int, seed: int) -> Array:
    """Draw an array [draws, groups]. It is kept, since every judge of a sheet needs the same one."""
    return np.random.default_rng(seed).gamma(shape, size=(DRAWS, groups))


def _merged(strata: Indices, groups: Indices) -> Indices:
    """Number the strata from 0, with one code for all that have few labelled groups."""
    cells = pd.unique(strata * MAX_GROUPS + groups)
    group_counts = np.bincount(cells // MAX_GROUPS)
    largest = np.argsort(-group_counts, kind="stable")[:MAX_STRATA]
    apart = largest[group_counts[largest] >= MIN_GROUPS_OF_A_STRATUM]
    return pd.factorize(np.where(np.isin(strata, apart), strata, -1))[0]


# What the labels do not show

LARGEST_STEP = 0.2  # of the range, that labels are taken to have between their values
PILE_POWER = 4  # of the share of labels at the ends, which says how far a rare label may lie from them
UNSEEN_FLIPS = 1.0  # that the intervals allow for among labels of yes and no


def leeway(influence: Array, least: Array | float, most: Array | float) -> Array:
    """Return the least and the most that unknown values can add to a weighted sum (Manski 1989).

    `influence` [rows] weighs the values, each of which lies between its `least` and its `most`. For several sums it is
    [sums, rows], and the result is [2, sums].
    """
    ends = influence * least, influence * most
    return np.array([np.minimum(*ends).sum(-1), np.maximum(*ends).sum(-1)])


def unseen_square(labels: Array) -> float:
    """Return the sum of the squared errors that an interval allows for, beyond those that the labels show.

    The labels are shares of their range.
    """
    flips = UNSEEN_FLIPS * np.isin(labels, (0, 1)).mean() ** (2 * PILE_POWER)
    return float(max(least_unseen_error(labels) ** 2, flips))


def least_unseen_error(labels: Array) -> float:
    """Return the size of one error that the labels may have missed, which is added to those that they show.

    It is the smallest step between labels. But labels that pile up at one end of the range may hide a rare one at the
    other end, so there it grows to the whole range.
    """
    within = labels.clip(0, 1)
    smallest_step = np.diff(np.unique(np.r_[within, 0, 1])).min() if len(labels) > 1 else LARGEST_STEP
    piled = max(np.mean(within == 0), np.mean(within == 1))
    return float(max(min(smallest_step, LARGEST_STEP), piled**PILE_POWER, LARGEST_STEP / np.sqrt(len(labels))))
