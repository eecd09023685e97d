"""Prediction intervals from out-of-sample errors: the jackknife, with the conformal rank."""

import math
from numbers import Real

import numpy as np
from scipy.special import gammaln, softmax

from ddbias_llm.core.learner import Array
from ddbias_llm.errors import InputError

# Saved fits depend on these two.
CUTS = 24
PRIOR_ROWS = 2  # a band's noise is the common one, as if so many errors had shown it

_SLACK = 1e-9  # 0.9 * 10 is a hair over 9 in floating point


def check_level(level: float) -> None:
    if not (isinstance(level, Real) and 0 < level < 1):
        raise InputError(f"level={level!r} must lie between 0 and 1, such as 0.9.")


def examples_needed(level: float) -> int:
    """The fewest clean examples that give a bounded interval.

    >>> examples_needed(0.9), examples_needed(0.99)
    (9, 99)
    """
    check_level(level)
    return max(1, math.ceil(level / (1 - level) - _SLACK))


class Intervals:
    """Half-widths that follow the noise, where the errors show it to be different in some band.

    A band is a range of one of the `axes` [axes, n], such as the first pass. Each band, and the case that there is
    none, is weighed by its evidence under Laplace noise; `even_noise` is the prior probability of the latter.
    """

    def __init__(self, errors: Array, axes: Array, even_noise: float) -> None:
        self._cuts = [np.unique(np.quantile(axis, np.arange(1, CUTS) / CUTS, method="lower")) for axis in axes]
        self._prior = even_noise
        self._bands = [(k, i, j) for k, cuts in enumerate(self._cuts) for j in range(len(cuts) + 1) for i in range(j)]
        sizes, inside = np.abs(errors) / (np.abs(errors).mean() or 1), self._inside(axes)
        counts, totals = inside.sum(1, keepdims=True), inside @ sizes[:, None]
        self._weights, self._within, self._without = self._noise(counts, totals, len(sizes), sizes.sum())
        # Each error is measured against the noise that the others show.
        weights, *noises = self._noise(counts - inside, totals - inside * sizes, len(sizes) - 1, sizes.sum() - sizes)
        self._scores = np.sort(np.abs(errors) / np.exp((weights * np.where(inside, *noises)).sum(0)))

    def half_widths(self, axes: Array, level: float) -> Array:
        """[m], infinite where the errors are too few."""
        n = len(self._scores)
        if n < examples_needed(level):
            return np.full(axes.shape[1], np.inf)
        log_noise = (self._weights * (self._within - self._without)).T @ self._inside(axes)
        log_noise += (self._weights * self._without).sum()
        return np.exp(log_noise[0]) * self._scores[min(math.ceil((n + 1) * level - _SLACK), n) - 1]

    def _inside(self, axes: Array) -> Array:
        """[bands, m]"""
        bins = np.stack([np.searchsorted(cuts, axis) for cuts, axis in zip(self._cuts, axes, strict=True)])
        axis, first, last = np.array(self._bands).T
        return 1.0 * ((first[:, None] <= bins[axis]) & (bins[axis] < last[:, None]))

    def _noise(self, counts: Array, totals: Array, count: int, total: Array) -> tuple[Array, Array, Array]:
        """Each band's weight, and the log of the noise within and without it over the common noise, [bands, cases]."""

        def fit(rows: Array | int, sizes: Array) -> tuple[Array, Array]:
            rows, sizes = rows + PRIOR_ROWS, sizes + PRIOR_ROWS
            constant = PRIOR_ROWS * np.log(PRIOR_ROWS) - gammaln(PRIOR_ROWS)
            return constant + gammaln(rows) - rows * np.log(sizes), np.log(sizes / rows)

        (inner, within), (outer, without) = fit(counts, totals), fit(count - counts, total - totals)
        even, common = fit(count, total)
        # A band from the lowest value up is a step, and the few of those are together as likely as all the others.
        steps = np.array([first == 0 for _, first, _ in self._bands])
        prior = np.r_[self._prior, (1 - self._prior) / 2 / np.where(steps, steps.sum(), (~steps).sum())]
        with np.errstate(divide="ignore"):
            weights = softmax(np.log(prior)[:, None] + np.vstack([0 * inner[0], inner + outer - even]), axis=0)
        return weights[1:], within - common, without - common
