"""The score from which rows should pass, so that the passed rows have a wanted precision or recall.

The cutoff that only just reaches an aim on some labels misses it on other rows about half of the time. So the aim must
be reached by the lower end of a score interval (Wilson 1927), at the effective number of labels (Kish 1965).
"""

from typing import Literal, NamedTuple

import numpy as np
from scipy.special import ndtri

from ddbias_llm.core.agreement import NO_ROWS, Estimate
from ddbias_llm.core.labelled_sample import LabelledSample
from ddbias_llm.core.learner import Array

Aim = Literal["precision", "recall"]
# Whether the aim is reached by the interval's lower end, only by the labels' own figure, or by no cutoff.
Reach = Literal["shown", "seen", "missed"]
ROUNDING = 1e-9


class Cutoff(NamedTuple):
    value: float  # Rows with this score or more pass.
    precision: Estimate
    recall: Estimate
    reach: Reach


def choose_cutoff(
    scores: Array,
    labels: Array,
    sample: LabelledSample,
    aim: Aim,
    wanted: float,
    level: float,
    unknown: Array = NO_ROWS,
) -> Cutoff:
    """Choose among the labelled rows' scores. The `labels` are from 0 to 1, and some are above 0.

    Of the cutoffs that are shown to reach the aim, that with the best other measure is taken. Failing those, it is the
    one that comes nearest to showing it, or to reaching it at all. `unknown` has the scores of the rows for which
    no label counts, and the intervals allow for any labels there.
    """
    candidates, places = np.unique(scores, return_inverse=True)

    def of_passed(values: Array) -> Array:
        return np.bincount(places, values)[::-1].cumsum()[::-1]

    weights = sample.weights
    passed, rightly_passed = of_passed(weights), of_passed(weights * labels)
    good = rightly_passed[0]
    quantile = ndtri((1 + level) / 2) * sample.doubt * _group_factor(labels, sample)
    precision = _with_interval(rightly_passed / passed, passed**2 / of_passed(weights**2), quantile)
    recall = _with_interval(rightly_passed / good, good**2 / (weights**2 @ labels), quantile)

    unknown_failed = np.searchsorted(np.sort(unknown), candidates)
    unknown_passed = len(unknown) - unknown_failed
    precision[1] *= passed / (passed + unknown_passed)
    precision[2] += (1 - precision[2]) * unknown_passed / (passed + unknown_passed)
    recall[1] *= good / (good + unknown_failed)
    recall[2] += (1 - recall[2]) * unknown_passed / (good + unknown_passed)

    (seen, lower, _), (other, _, _) = (precision, recall) if aim == "precision" else (recall, precision)
    is_shown, is_seen = lower >= wanted - ROUNDING, seen >= wanted - ROUNDING
    reach: Reach = "shown" if is_shown.any() else "seen" if is_seen.any() else "missed"
    # The last key decides first.
    keys = {"shown": (lower, other, is_shown), "seen": (other, lower, is_seen), "missed": (other, seen)}
    best = np.lexsort(keys[reach])[-1]
    return Cutoff(
        float(candidates[best]), Estimate(*precision[:, best].tolist()), Estimate(*recall[:, best].tolist()), reach
    )


def _group_factor(labels: Array, sample: LabelledSample) -> float:
    """Return by how much the labels' likeness within groups widens an interval."""
    shares = sample.weights / sample.weights.sum()
    if_unrelated = np.linalg.norm(shares * (labels - shares @ labels))
    return max(float(sample.standard_error(labels) / if_unrelated), 1) if if_unrelated > ROUNDING else 1


def _with_interval(rates: Array, counts: Array | float, quantile: float) -> Array:
    """Return the rates and the ends of Wilson's intervals, as an array [3, rates]."""
    rates = rates.clip(0, 1)
    added = quantile**2 / counts
    centres = (rates + added / 2) / (1 + added)
    margins = np.sqrt(added * rates * (1 - rates) + added**2 / 4) / (1 + added)
    return np.array([rates, centres - margins, centres + margins]).clip(0, 1)
