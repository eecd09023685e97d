"""Labels that cover only a part of their range: when that is harmless, and when they look picked."""

import numpy as np

from ddbias_llm.core.learner import Array, Flags

# Honest samples often miss the last sixth of a range at either end. Labels that cover less than this much of the rest
# are narrow. That is no fault in itself, since the rows to predict may be just as narrow.
MIN_LABEL_SPAN = 0.7

# The signs of labels that were picked because they passed a threshold.
EDGE_WIDTH = 0.25  # of the labels' span
MIN_SHARE_AT_EDGE = 0.15
MIN_SHARE_PAST_EDGE = 0.03
MIN_STANDARD_ERRORS = 1.5

# Queries reach beyond the examples if more than this share of them lie outside those, by this share of the range.
MANY_BEYOND = 0.2
MARGIN = 0.05


def is_narrow(labels: Array, low: float, high: float) -> Flags:
    """Say for each problem whether its labels [batch, n] span little of the range."""
    if not np.isfinite(high - low):
        return np.zeros(len(labels), dtype=bool)
    low, high = low + (high - low) / 6, high - (high - low) / 6
    return np.ptp(np.clip(labels, low, high), axis=1) < MIN_LABEL_SPAN * (high - low)


def look_picked(labels: Array, first_pass: Array, low: float, high: float) -> Flags:
    """Say for each problem whether its labels look picked from the top of the range, or from the bottom."""
    middle = (low + high) / 2
    return _picked_from_top(labels, first_pass, middle) | _picked_from_top(-labels, -first_pass, -middle)


def reach_beyond(queries: Array, examples: Array, low: float, high: float) -> Flags:
    """Say for each problem whether many queries have a first pass that lies well outside all the examples'."""
    margin = MARGIN * (high - low)
    below = queries < examples.min(1, keepdims=True) - margin
    above = queries > examples.max(1, keepdims=True) + margin
    return np.mean(below | above, axis=1) > MANY_BEYOND


def _picked_from_top(labels: Array, first_pass: Array, middle: float) -> Flags:
    """Picked labels stop at a sharp edge, where a natural tail thins out, and the first pass goes on past that edge.

    They also lie above the first pass on average, since noise that raised a label helped it to be picked.
    """
    edge = labels.min(1, keepdims=True)
    in_upper_half = edge[:, 0] > middle
    at_edge = labels <= edge + EDGE_WIDTH * np.ptp(labels, axis=1, keepdims=True)
    sharp_edge = at_edge.mean(1) > MIN_SHARE_AT_EDGE
    first_pass_goes_on = np.mean(first_pass < edge, axis=1) > MIN_SHARE_PAST_EDGE
    residuals = labels - first_pass
    standard_error = residuals.std(1) / np.sqrt(labels.shape[1])
    above_first_pass = residuals.mean(1) > MIN_STANDARD_ERRORS * standard_error
    return in_upper_half & sharp_edge & first_pass_goes_on & above_first_pass
