"""Draws of a mean, kept within the bounds that a mean of labels cannot leave."""

import numpy as np
from scipy import stats

from ddbias_llm.core.learner import Array

NEAR = 5  # A mean is near a bound within so many deviations.
LEAST_DISTANCE = 1.0  # in deviations, at which a mean is taken to lie from a bound
WIDEST = 0.35  # The deviation of a share can be no more than a half.
NORMAL_SCORES = np.linspace(-4, 4, 65)  # at which the quantiles are computed
TINY = 1e-9


def within_bounds(draws: Array, lowest: Array, highest: Array, grains: Array) -> Array:
    """Give each column of draws a beta distribution between its bounds, with the same order, mean and variance.

    So a mean near a bound gets an interval that reaches further away from the bound than towards it, as Wilson's does.
    A mean moves by its `grains` when one label does, so a draw within half of that of a bound is put on the bound.
    """
    room = (highest - lowest).clip(min=TINY)
    shares = (draws - lowest) / room
    mean, deviation = shares.mean(0), shares.std(0)
    is_near = (np.minimum(mean, 1 - mean) < NEAR * deviation) & (deviation * room > TINY)
    bounded = draws.copy()
    for column in np.flatnonzero(is_near):
        bounded[:, column] = lowest[column] + room[column] * _as_beta(shares[:, column])
    bounded = np.where(bounded > highest - grains / 2, highest, bounded)
    return np.where(bounded < lowest + grains / 2, lowest, bounded)


def _as_beta(shares: Array) -> Array:
    deviation = min(shares.std(), WIDEST)
    margin = LEAST_DISTANCE * deviation
    mean = np.clip(shares.mean(), margin, 1 - margin)
    size = max(mean * (1 - mean) / deviation**2 - 1, 1)
    quantiles = stats.beta.ppf(stats.norm.cdf(NORMAL_SCORES), mean * size, (1 - mean) * size)
    scores = stats.norm.ppf((stats.rankdata(shares) - 0.5) / len(shares))
    return np.interp(scores, NORMAL_SCORES, quantiles)
