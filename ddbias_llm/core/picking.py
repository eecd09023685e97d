"""Whether labelled rows were picked by the judge's score, and the bands of the score within which they look random.

The test sets a random draw against one in which a row's chance grows exponentially with a sign: the rank of its score,
that rank's distance from the middle, or the lack of a score. It is a likelihood ratio test (Wilks 1938), made for each
stratum alone and for all together, with Bonferroni's allowance. The bands come from binary segmentation (Scott and
Knott 1974) of the share of rows that have a label.

A draw may also lean too little for bands. Its labels are then weighted by the inverse of their fitted chances.
"""

import numpy as np
import pandas as pd
from scipy.special import chdtri, xlogy

from ddbias_llm.core.learner import Array, Flags, Indices

STEEPNESSES = np.geomspace(0.25, 128, 14)  # of the logarithm of a row's chance, over a sign that runs from 0 to 1
TILTS = np.r_[-STEEPNESSES, STEEPNESSES]
MILD_TILTS = np.linspace(-3, 3, 31)
LEANING = 0.025  # the p-value, for each of two signs, below which weights make up for a mild tilt
TESTS = 6  # three signs, each in single strata and in all together
CLEAR_CUT = 4.0  # the log likelihood ratio from which two bands have clearly different shares of labels


def find_picked(
    scores: Array, is_drawn: Flags, strata: Indices, clusters: Indices, chance: float
) -> tuple[Flags, Flags]:
    """Say for each stratum whether its rows were picked by their scores, and whether by having or lacking one.

    Every stratum has rows that were drawn and rows that were not. Those of one cluster may have been drawn together.
    """
    by_rank, by_distance, by_lack = (
        _follows(sign, is_drawn, strata, clusters, chance / TESTS)
        for sign in (*_signs(scores, strata), np.isnan(scores).astype(float))
    )
    return by_rank | by_distance, by_lack


def bands_of(scores: Array, is_drawn: Flags) -> Indices:
    """Give each row of a picked stratum a code for its band. The rows without a score are band 0."""
    has_score = ~np.isnan(scores)
    values, places = np.unique(scores[has_score], return_inverse=True)
    drawn = np.bincount(places, is_drawn[has_score]).astype(float)
    cuts = _clear_cuts(drawn, np.bincount(places)) or _middle_cut(drawn)
    return np.where(has_score, 1 + np.digitize(scores, values[cuts]), 0)


def inverse_chances(scores: Array, is_drawn: Flags, strata: Indices) -> Array:
    """Return a factor for each row's weight that undoes a mild tilt of all strata. It is 1 where none shows."""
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
    """Return those of each of the `tilts` against a random draw, as an array [tilts, strata]."""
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
