"""Prediction intervals from out-of-sample errors: the jackknife, with the conformal rank."""

import math
from numbers import Real

import numpy as np

from ddbias_llm.core.learner import Array
from ddbias_llm.errors import InputError

_SLACK = 1e-9  # 0.9 * 10 is a hair over 9 in floating point


def examples_needed(level: float) -> int:
    """The fewest clean examples that give a bounded interval.

    >>> examples_needed(0.9), examples_needed(0.99)
    (9, 99)
    """
    if not (isinstance(level, Real) and 0 < level < 1):
        raise InputError(f"level={level!r} must lie between 0 and 1, such as 0.9.")
    return max(1, math.ceil(level / (1 - level) - _SLACK))


def half_width(errors: Array, level: float) -> Array:
    """[batch, n] -> [batch], infinite where the errors are too few."""
    n = errors.shape[1]
    if n < examples_needed(level):
        return np.full(len(errors), np.inf)
    return np.sort(np.abs(errors), axis=1)[:, min(math.ceil((n + 1) * level - _SLACK), n) - 1]
