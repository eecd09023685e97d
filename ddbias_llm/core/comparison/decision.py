"""Pass, fail or undecided; and which labels would settle it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import ndtr, stdtrit

from ddbias_llm.core.comparison.boundary import LOOK_EVERY, Boundary
from ddbias_llm.core.comparison.contrast import FIRST_OTHER, Contrast
from ddbias_llm.core.comparison.estimate import GUESSED_NOISE, Estimate, estimate
from ddbias_llm.core.learner import Array, Indices

Decision = Literal["pass", "fail", "undecided"]

LEAST_LABELS = 3  # of a system's own, before they stand for its other answers
PLANNED_ERRORS = 2.0  # A decision is expected when the judge's difference is so many standard errors from the limit.
JUDGE_DOUBT = 0.5  # by how many deviations of the noise the judge's difference is taken to be off, for planning
TINY = 1e-9


@dataclass(frozen=True)
class Trial:
    """Figures are shares of the labels' range."""

    contrast: Contrast
    margin: float
    error_rate: float  # of each of the two wrong decisions
    over_questions: bool
    seed: int = 0
    judge_miss: float | None = None  # by how much the judge got other systems' differences wrong, if that is known

    @cached_property
    def interval(self) -> tuple[float, float]:
        """Each end holds in spite of a look after every `LOOK_EVERY` labels."""
        if not self.contrast.weights.any():
            return 0.0, 0.0
        found = self._estimate
        freedom = min(found.freedom, found.question_freedom) if self.over_questions else found.freedom
        below, above = (self._errors_needed(boundary, self._labels_so_far, freedom) for boundary in self._boundaries)
        of_questions = np.sqrt(self.over_questions * found.question_variance)

        # Whatever the missing labels are, the difference on this sheet lies within certain bounds.
        least, most = self._bounds
        lower, upper = least - below * of_questions, most + above * of_questions
        if self.has_enough_labels:
            deviation = np.hypot(np.sqrt(found.label_variance), of_questions)
            lower = max(lower, self.difference - below * deviation)
            upper = min(upper, self.difference + above * deviation)
        return max(float(lower), -1.0), min(float(upper), 1.0)

    @property
    def difference(self) -> float:
        """The labels' estimate, or the judge's while there are too few."""
        if not self.contrast.weights.any():
            return 0.0
        value = self._estimate.value if self.has_enough_labels else self.contrast.judge_difference
        return float(np.clip(value, *self._bounds))

    @property
    def decision(self) -> Decision:
        lower, upper = self.interval
        if lower > -self.margin + TINY or lower == upper == 0:
            return "pass"
        return "fail" if upper < -TINY else "undecided"

    @cached_property
    def queue(self) -> Indices:
        """The answers that matter and have no label, each from the system that is less certain when its turn comes."""
        contrast = self.contrast
        # One order serves whatever has been labelled, so a second call goes on where the first left off.
        shuffled = np.random.default_rng(self.seed).permutation(np.flatnonzero(contrast.weights))
        open_answers = shuffled[~contrast.is_labelled[shuffled]]
        strata = contrast.strata[open_answers]
        labels_by_then = self._counts[strata] + pd.Series(strata).groupby(strata).cumcount().to_numpy()
        gains = self._stratum_weights[strata] / (labels_by_then + 0.5)
        return open_answers[np.argsort(-gains, kind="stable")]

    @cached_property
    def labels_needed(self) -> int | None:
        """About how many further labels bring a decision, if the difference is what it now seems. None if none do."""
        if self.decision != "undecided":
            return 0
        strata = self.contrast.strata[self.queue]
        further = np.cumsum(strata[:, None] == np.arange(FIRST_OTHER), axis=0)
        counts = self._counts + further
        left = np.bincount(strata, minlength=FIRST_OTHER) - further
        weight_of_one = self._stratum_weights / self._sizes.clip(min=1)
        found = self._estimate
        variances = (weight_of_one**2 * found.noise * left * (1 + left / counts.clip(min=TINY))).sum(1)
        deviations = np.sqrt(variances + self.over_questions * found.question_variance)

        labels = self._effective_labels(counts)
        freedom = found.freedom + further.sum(1)
        below, above = (self._errors_needed(boundary, labels, freedom) for boundary in self._boundaries)
        likely = self._likely_difference
        is_settled = (likely - below * deviations > -self.margin) | (likely + above * deviations < 0)
        if not is_settled.any():
            return None
        return min(LOOK_EVERY * int(np.ceil((is_settled.argmax() + 1) / LOOK_EVERY)), len(strata))

    @cached_property
    def _estimate(self) -> Estimate:
        return estimate(self.contrast)

    @property
    def _likely_difference(self) -> float:
        """The labels' estimate and the judge's, each weighted by its precision. This only serves for planning."""
        found = self._estimate
        judge_variance = JUDGE_DOUBT**2 * found.noise @ self._stratum_weights**2
        if self.judge_miss is not None:
            judge_variance = (self.judge_miss * self._stratum_weights.sum() / FIRST_OTHER) ** 2
        trust_in_labels = self.has_enough_labels * judge_variance / (judge_variance + found.label_variance + TINY**2)
        return trust_in_labels * self.difference + (1 - trust_in_labels) * self.contrast.judge_difference

    @cached_property
    def _boundaries(self) -> tuple[Boundary, Boundary]:
        """Those of the interval's lower end and of its upper one."""
        contrast = self.contrast
        scores = pd.Series(contrast.scores[:, 0])[contrast.weights != 0]
        noise = np.fmax(scores.groupby(contrast.weights[scores.index] > 0).std().mean(), GUESSED_NOISE)
        deviation_of_one = noise * self._stratum_weights.sum()
        most = round(float(self._effective_labels(self._sizes)))

        def boundary(distance: float) -> Boundary:
            expected = (PLANNED_ERRORS * deviation_of_one / max(distance, TINY)) ** 2
            return Boundary.of(expected, most, self.error_rate, is_finite=not self.over_questions)

        return boundary(contrast.judge_difference + self.margin), boundary(-contrast.judge_difference)

    @staticmethod
    def _errors_needed(boundary: Boundary, labels: Array, freedom: Array | float) -> Array:
        return stdtrit(freedom, ndtr(boundary.at(labels)))

    @property
    def _bounds(self) -> tuple[float, float]:
        contrast = self.contrast
        known_part = contrast.weights @ np.nan_to_num(contrast.labels) + contrast.constant
        unknown = contrast.weights[~contrast.is_labelled]
        from_raters = PLANNED_ERRORS * np.linalg.norm(contrast.weights @ contrast.rater_loadings)
        return known_part + unknown.clip(max=0).sum() - from_raters, known_part + unknown.clip(
            min=0
        ).sum() + from_raters

    @property
    def has_enough_labels(self) -> bool:
        return bool(np.all(self._counts >= self._sizes.clip(max=LEAST_LABELS)))

    @property
    def _labels_so_far(self) -> Array:
        return self._effective_labels(self._counts)

    def _effective_labels(self, counts: Array) -> Array:
        """Return how many labels would be as precise as these [..., strata], if they were shared out evenly."""
        is_present = self._sizes > 0
        return is_present.sum() ** 2 / (is_present / counts.clip(min=TINY)).sum(-1).clip(min=TINY)

    @cached_property
    def _counts(self) -> Array:
        return self.contrast.total_by_stratum(self.contrast.is_labelled)

    @cached_property
    def _sizes(self) -> Array:
        return self.contrast.total_by_stratum(np.ones(len(self.contrast.weights)))

    @cached_property
    def _stratum_weights(self) -> Array:
        return self.contrast.total_by_stratum(np.abs(self.contrast.weights))
