"""Paired comparisons of two sets of predictions, and the verdict on a correction."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.core.mean import standard_error
from ddbias_llm.evaluation.sensitivity import Sensitivity, sensitivity

Verdict = Literal["helps", "does not help", "cannot tell"]

LEVEL = 0.9  # by default, so that "helps" is a one-sided test at 5%
MIN_LABELS = 8
MIN_USEFUL_GAIN = 0.1  # of the first pass's error
# Held-out predictions share their training rows, so the plain paired interval is too narrow; and where the fit chose
# no correction it has no width at all. Both allowances were calibrated on CEBaB's dev split.
OVERLAP_FACTOR = 1.25
FIT_ALLOWANCE = 1.0  # times the rival's error, over the number of labels


class Gain(NamedTuple):
    """By how much the mean error is below a rival's."""

    mean: float
    lower: float
    upper: float


@dataclass(frozen=True)
class Comparison:
    """`cross_fitted` predictions are of the clean examples themselves, each held out in turn.

    Errors count at the `power` of 1, or of 2 for probabilities: their absolute error rewards false certainty.
    """

    ours: Array
    rival: Array
    groups: Indices
    cross_fitted: bool
    power: int = 1
    level: float = LEVEL  # of the interval on the gain

    def gain(self, labels: Array) -> Gain:
        rival_errors = np.abs(labels - self.rival) ** self.power
        gains = rival_errors - np.abs(labels - self.ours) ** self.power
        spread, freedom = standard_error(gains, self.groups)
        if self.cross_fitted:
            spread = np.hypot(OVERLAP_FACTOR * spread, FIT_ALLOWANCE * rival_errors.mean() / (freedom + 1))
        margin = stats.t.ppf((1 + self.level) / 2, freedom) * spread
        return Gain(float(gains.mean()), float(gains.mean() - margin), float(gains.mean() + margin))

    def verdict(self, labels: Array) -> Verdict:
        if len(np.unique(self.groups)) < MIN_LABELS:
            return "cannot tell"
        gain = self.gain(labels)
        if gain.lower > 0:
            return "helps"
        useful = MIN_USEFUL_GAIN * (np.abs(labels - self.rival) ** self.power).mean()
        return "does not help" if gain.upper <= useful else "cannot tell"

    def sensitivity(self, labels: Array) -> Sensitivity | None:
        verdict = self.verdict(labels)
        if verdict == "cannot tell":
            return None
        favoured, other = (self.ours, self.rival) if verdict == "helps" else (self.rival, self.ours)
        ends = None if self.power == 1 else (labels.min(), labels.max())
        return sensitivity(labels, favoured, other, lambda moved: self.verdict(moved) == verdict, ends)
