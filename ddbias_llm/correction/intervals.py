"""Intervals from held-out errors: `Intervals` for single predictions, and `powered_mean` for a population's mean."""

import math
from numbers import Real
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import gammaln, softmax

from ddbias_llm.errors import InputError
from ddbias_llm.learner import Array, Indices
from ddbias_llm.variance import ROUNDING, effective_share, in_random_rows, standard_error

# Saved fits depend on these two.
QUANTILES = 24  # into which an axis is cut
PRIOR_ROWS = 2  # A band's noise starts as the common one, as if so many errors had shown it.


def check_level(level: float) -> None:
    """Refuse a level of confidence that is no number between 0 and 1."""
    if not (isinstance(level, Real) and 0 < level < 1):
        raise InputError(f"level={level!r} must lie between 0 and 1, such as 0.9.")


def examples_needed(level: float) -> int:
    """Return the fewest clean examples that give a bounded interval.

    >>> examples_needed(0.9), examples_needed(0.99)
    (9, 99)
    """
    check_level(level)
    return max(1, math.ceil(level / (1 - level) - ROUNDING))  # The quotient may be a hair over a whole number.


def conformal_position(ranks: Array, level: float) -> int:
    """Return which of some sorted scores a new one stays within, with probability `level`. `ranks` may be weighted."""
    return min(int(np.searchsorted(ranks, (ranks[-1] + 1) * level - ROUNDING)), len(ranks) - 1)


class _Noise(NamedTuple):
    """The posterior of the noise. Each part is an array [bands, cases], and logs are of a ratio to the common noise."""

    weights: Array  # What they lack of 1 is the weight of even noise.
    log_inside: Array
    log_outside: Array


class Intervals:
    """Prediction intervals from out-of-sample errors: the jackknife, with the conformal rank.

    A half-width is the ⌈(n + 1) * level⌉-th smallest of the held-out errors, each divided by the noise at its place,
    times the noise at the query. This is the locally weighted form in Lei et al. (2018), "Distribution-free predictive
    inference for regression". The noise is Laplace's, and is either even or different within one band of values. Its
    scale has a conjugate prior, so each of those cases can be weighed by its evidence.

    A band is a range of one of the `axes` [axes, n], such as the first pass. `even_noise` is the prior probability that
    no band differs.

    With `weights`, the rank is that of Tibshirani et al. (2019), "Conformal prediction under covariate shift". A
    query's own weight is not known, and is taken to be the population's mean one.
    """

    def __init__(self, errors: Array, axes: Array, even_noise: float, weights: Array | None = None) -> None:
        shares = np.arange(1, QUANTILES) / QUANTILES
        self._cuts = [np.unique(np.quantile(axis, shares, method="lower")) for axis in axes]
        self._bands = np.array(  # Each is an axis, its first bin, and the bin after its last.
            [
                (axis, start, stop)
                for axis, cuts in enumerate(self._cuts)
                for stop in range(len(cuts) + 1)
                for start in range(stop)
            ]
        )
        self._even_noise = even_noise

        worth = in_random_rows(weights, len(errors))
        sizes = worth * np.abs(errors) / (np.average(np.abs(errors), weights=weights) or 1)
        inside = self._inside(axes)
        counts, totals = inside @ worth[:, None], inside @ sizes[:, None]
        self._noise = self._weigh_bands(counts, totals, worth.sum(), sizes.sum())

        # Each error is measured against the noise that the others show.
        others = self._weigh_bands(
            counts - inside * worth, totals - inside * sizes, worth.sum() - worth, sizes.sum() - sizes
        )
        log_noise = (others.weights * np.where(inside, others.log_inside, others.log_outside)).sum(0)
        scores = np.abs(errors) / np.exp(log_noise)
        order = np.argsort(scores)
        self._scores, self._ranks = scores[order], np.cumsum(worth[order])

    def half_widths(self, axes: Array, level: float) -> Array:
        """Return the half-width for each query, which is infinite where the errors are too few."""
        if len(self._scores) < examples_needed(level):
            return np.full(axes.shape[1], np.inf)
        weights, log_inside, log_outside = self._noise
        log_noise = (weights * (log_inside - log_outside)).T @ self._inside(axes) + (weights * log_outside).sum()
        return np.exp(log_noise[0]) * self._scores[conformal_position(self._ranks, level)]

    def _inside(self, axes: Array) -> Array:
        """Return 1 where a row is in a band and 0 elsewhere, as an array [bands, rows]."""
        bins = np.stack([np.searchsorted(cuts, values) for cuts, values in zip(self._cuts, axes, strict=True)])
        axis, start, stop = self._bands.T
        return 1.0 * ((start[:, None] <= bins[axis]) & (bins[axis] < stop[:, None]))

    def _weigh_bands(self, counts: Array, totals: Array, all_count: Array, all_total: Array) -> _Noise:
        """Weigh the bands, given the number of errors and the total of their sizes within each, and over all rows."""
        inside_evidence, log_inside = _laplace_fit(counts, totals)
        outside_evidence, log_outside = _laplace_fit(all_count - counts, all_total - totals)
        even_evidence, log_common = _laplace_fit(all_count, all_total)
        log_factors = inside_evidence + outside_evidence - even_evidence

        # A band from the lowest value up is a step, and the few of those are together as likely as all the others.
        is_step = self._bands[:, 1] == 0
        band_priors = (1 - self._even_noise) / 2 / np.where(is_step, is_step.sum(), (~is_step).sum())
        with np.errstate(divide="ignore"):
            log_priors = np.log(np.r_[self._even_noise, band_priors])
        weights = softmax(log_priors[:, None] + np.vstack([np.zeros(log_factors.shape[1]), log_factors]), axis=0)
        return _Noise(weights[1:], log_inside - log_common, log_outside - log_common)


def _laplace_fit(count: Array, total: Array) -> tuple[Array, Array]:
    """Return the log evidence of so many errors with this total size, and the log of their mean size."""
    count, total = count + PRIOR_ROWS, total + PRIOR_ROWS
    prior_constant = PRIOR_ROWS * np.log(PRIOR_ROWS) - gammaln(PRIOR_ROWS)
    return prior_constant + gammaln(count) - count * np.log(total), np.log(total / count)


# A population's mean

TAIL_FACTOR = 3  # A small sample shows only a part of a long tail's skew.
LEAST_VARIATION = 1e-6  # Errors that vary by less than this share of their size have no skew.
CROWDED_TOP = 0.5  # Where more than this share of the labels are full marks, the rest may lie far below.
FALL_FROM_TOP = 0.5  # How far is allowed for, as a share of the range.


class MeanEstimate(NamedTuple):
    """A mean with the ends of its interval."""

    mean: float
    lower: float
    upper: float


def unseen_error(labels: Array, label_range: tuple[float, float], two_valued: bool) -> float:
    """Return the size of the rare errors that an interval should allow for, although no label has shown one.

    That is one step between labels. But where most answers get full marks, a small sample often has none of the few
    that fail badly, and the steps among the others say nothing of those. Labels that are all equal show no step at all.
    """
    low, high = label_range
    if two_valued:
        return high - low
    far_fall = FALL_FROM_TOP * (high - low) if np.isfinite(high - low) else 0.0
    step = min(np.diff(np.unique(labels)), default=far_fall)
    is_top_crowded = np.mean(labels >= high) > CROWDED_TOP and np.isfinite(low)
    return float(max(step, far_fall) if is_top_crowded else step)


def powered_mean(
    predictions: Array,
    held_out: Array,
    labels: Array,
    groups: Indices,
    level: float,
    step: float = 0,
    weights: Array | None = None,
) -> MeanEstimate:
    """Estimate a population's mean label from its `predictions`, and from the labelled rows' `held_out` ones.

        mean = share * mean(predictions) + mean(labels - share * held-out predictions)

    This is prediction-powered inference with power tuning: Angelopoulos, Duchi and Zrnic (2023), "PPI++".

    The share is the one that makes the mean most precise, and the interval is Student's. Few labels miss rare errors,
    and the interval allows for that in two ways. It leans to the side of the errors' long tail, and it is wide enough
    for errors of one `step` of the labels in as many rows as could go unseen. With `weights`, the means over
    the labelled rows are weighted ones (Hájek 1971).
    """
    count = len(labels) * effective_share(weights)
    variance_of_held_out, covariance = np.cov(held_out, labels, ddof=0, aweights=weights)[0]
    variance_of_predictions = variance_of_held_out + predictions.var() * count / len(predictions)
    share = np.clip(covariance / variance_of_predictions, 0, 1) if variance_of_predictions else 1.0
    errors = labels - share * held_out
    mean = share * predictions.mean() + np.average(errors, weights=weights)

    spread, freedom = standard_error(errors, groups, weights)
    quantile = stats.t.ppf((1 + level) / 2, freedom)
    unseen_share = 1 - ((1 - level) / 2) ** (1 / count)  # the exact binomial bound for none in so many
    influences = errors if weights is None else weights * (errors - np.average(errors, weights=weights))
    from_labels = np.maximum(_leaning_quantiles(influences, quantile, freedom + 1) * spread, step * unseen_share)
    below, above = np.hypot(from_labels, quantile * share * stats.sem(predictions))
    return MeanEstimate(float(mean), float(mean - below), float(mean + above))


def _leaning_quantiles(errors: Array, quantile: float, count: int) -> Array:
    """Return the quantile for below and for above, by the Cornish-Fisher term of a t statistic (Johnson 1978).

    Only the skew that chance does not explain counts.
    """
    skew = stats.skew(errors) if errors.std() > LEAST_VARIATION * np.abs(errors).max() else 0.0
    skew_to_each_side = (np.array([-skew, skew]) - np.sqrt(6 / count)).clip(min=0)
    shifts = skew_to_each_side * (2 * quantile**2 + 1) / (6 * np.sqrt(count))
    return np.maximum(quantile + TAIL_FACTOR * shifts - shifts[::-1], quantile / 2)
