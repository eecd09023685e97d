"""Noticing that a judge's scores are on another scale than the one that was named."""

import numpy as np

from ddbias_llm.core.learner import Array

NEARLY_ALL = 0.9
MIN_SCORES = 5


def is_off_scale(scores: Array, low: float, high: float) -> bool:
    """Say whether nearly all scores are off the scale, or some are off it and nearly all others at that same end."""
    scores = scores[~np.isnan(scores)]
    if len(scores) < MIN_SCORES:
        return False
    below, above = scores < low, scores > high
    mostly_off = np.mean(below | above) >= NEARLY_ALL
    mostly_low = below.any() and np.mean(scores <= low) >= NEARLY_ALL
    mostly_high = above.any() and np.mean(scores >= high) >= NEARLY_ALL
    return bool(mostly_off or mostly_low or mostly_high)


def off_scale_warning(low: float, high: float) -> str:
    return (
        f"Nearly all scores are off the scale of {low:g} to {high:g}, or at its end. If they are in other units than "
        "the labels, the judge's error and the gain from correcting it mean nothing. Give the scores' own range as "
        "scale (--scale), and the labels' as label_range (--label-range)."
    )
