"""Numbers off the scale: those that are no scores, and scores on another scale than the one that was named."""

import numpy as np

from ddbias_llm.core.learner import Array, Flags

NEARLY_ALL = 0.9
MIN_SCORES = 5
MOST_BEYOND = 0.5  # of the scale's span
ROUNDING = 1e-9  # of that span


def is_no_score(numbers: Array, low: float, high: float) -> Flags:
    """Mark the codes, such as the 0 or -1 that a harness writes for a failed call, and what lies far off the scale.

    A number with decimals may lie a little beyond the scale, as an estimate can.

    >>> is_no_score(np.array([0, 0.9, 1, 5.2, 6, 7.5]), 1, 5).tolist()
    [True, False, False, False, True, True]
    """
    is_code = (_beyond(numbers, low, high) > ROUNDING) & (numbers % 1 == 0)
    return is_code | is_far_off(numbers, low, high)


def is_far_off(numbers: Array, low: float, high: float) -> Flags:
    return _beyond(numbers, low, high) >= MOST_BEYOND


def is_mostly_off(scores: Array, low: float, high: float) -> bool:
    """Say whether nearly all scores are off the scale."""
    scores = scores[~np.isnan(scores)]
    return len(scores) >= MIN_SCORES and bool(np.mean((scores < low) | (scores > high)) >= NEARLY_ALL)


def is_off_scale(scores: Array, low: float, high: float) -> bool:
    """Say whether nearly all scores are off the scale, or some are off it and nearly all others at that same end."""
    scores = scores[~np.isnan(scores)]
    if len(scores) < MIN_SCORES:
        return False
    below, above = scores < low, scores > high
    mostly_low = below.any() and np.mean(scores <= low) >= NEARLY_ALL
    mostly_high = above.any() and np.mean(scores >= high) >= NEARLY_ALL
    return bool(is_mostly_off(scores, low, high) or mostly_low or mostly_high)


def off_scale_warning(low: float, high: float) -> str:
    return (
        f"Nearly all scores are off the scale of {low:g} to {high:g}, or at its end. If they are in other units than "
        "the labels, the judge's error and the gain from correcting it mean nothing. Give the scores' own range as "
        "scale (--scale), and the labels' as label_range (--label-range)."
    )


def _beyond(numbers: Array, low: float, high: float) -> Array:
    """Return how far each number lies outside the scale, as a share of its span."""
    return np.fmax(low - numbers, numbers - high) / (high - low)
