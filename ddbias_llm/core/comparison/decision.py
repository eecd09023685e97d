"""Pass, fail or undecided; and which labels would settle it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from scipy.special import ndtr, stdtrit

from ddbias_llm.core.comparison.boundary import LOOK_EVERY, Boundary
from ddbias_llm.core.comparison.contrast import FIRST_OTHER, LEAST_LABELS, Contrast
from ddbias_llm.core.comparison.estimate import GUESSED_NOISE, Estimate, estimate
from ddbias_llm.core.learner import Array, Flags, Indices

Decision = Literal["pass", "fail", "undecided"]

MOST_UNKNOWN = 0.5  # of a system's differing answers, for the labels to give an estimate
PLANNED_ERRORS = 2.0  # A decision is expected when the judge's difference is so many standard errors from the limit.
RATER_ERRORS = 3.0  # deviations of the raters' offsets, for which the bounds allow
JUDGE_DOUBT = 0.5  # by how many deviations of the noise the judge's difference is taken to be off, for planning
TINY = 1e-9


@dataclass(frozen=True)
class Trial:
    """Figures are shares of the labels' range."""

    contrast: Contrast
    margin: float
    error_rate: float  # of each of the two wrong decisions
    over_questions: bool
    judge_miss: float | None = None  # by how much the judge got other systems' differences wrong, if that is known

    @cached_property
    def interval(self) -> tuple[float, float]:
        """Each end holds in spite of a look after every `LOOK_EVERY` labels."""
        lower, upper = self._with_missing(*self._answered_interval)
        return max(float(lower), -1.0), min(float(upper), 1.0)

    @property
    def difference(self) -> float:
        """The labels' estimate, in which unknown answers have the judge's score; or the judge's while most are."""
        contrast = self.contrast
        if not contrast.weights.any():
            return float(np.clip(0, *self.interval))
        value = contrast.judge_difference
        if self.has_enough_labels:
            value = self._estimate.value + float(self._unknown_weights @ contrast.judged)
        return float(np.clip(np.clip(value, *_bounds(contrast)), *self.interval))

    @property
    def decision(self) -> Decision:
        lower, upper = self.interval
        if lower > -self.margin + TINY or lower == upper == 0:
            return "pass"
        return "fail" if upper < -TINY else "undecided"

    @property
    def has_enough_labels(self) -> bool:
        unknown = self.contrast.total_by_side(np.abs(self._unknown_weights))
        return bool(np.all(unknown <= MOST_UNKNOWN * self._side_weights))

    @property
    def waits_for_missing_answers(self) -> bool:
        """Whether it is undecided, and the missing answers are likely to keep it so whatever is labelled."""
        return self.contrast.missing.share > 0 and self.labels_needed is None

    def need(self, sides: Indices, further_labels: Indices) -> Array:
        """Say how much each side needs a label once a draw has so many of it. That shares a draw by the weights."""
        return self._side_weights[sides] / (further_labels + 0.5)

    @cached_property
    def labels_left(self) -> Indices:
        """How many answers of each side can usefully be drawn, of which the unlabelled ones come first.

        Each draw may go to another rater, who must see both systems. So where one side has no unlabelled answer left,
        its labelled ones are drawn again; and all are, where only the raters' offsets stand in the way.
        """
        unlabelled = self._unlabelled
        if not unlabelled.any():
            return (self._sizes * self._waits_for_raters).astype(int)
        weights = self._side_weights
        in_step = np.round(weights * np.max(unlabelled / weights.clip(min=TINY)))
        return np.minimum(in_step, self._sizes).astype(int)

    @cached_property
    def labels_needed(self) -> int | None:
        """About how many further labels bring a decision, if the difference is what it now seems. None if none do."""
        if self.decision != "undecided":
            return 0
        if not self._unlabelled.any():
            return self._labels_for_raters
        sides = np.repeat(np.arange(FIRST_OTHER), self.labels_left)
        turns = np.concatenate([np.arange(count) for count in self.labels_left])
        sides = sides[np.argsort(-self.need(sides, turns), kind="stable")]
        looks = np.r_[LOOK_EVERY : len(sides) : LOOK_EVERY, len(sides)]
        further = np.cumsum(sides[:, None] == np.arange(FIRST_OTHER), axis=0)[looks - 1]
        is_settled = self._is_likely_settled(np.minimum(further, self._unlabelled))
        return int(looks[is_settled.argmax()]) if is_settled.any() else None

    def _is_likely_settled(self, further: Array) -> Flags:
        """Foresee the looks at which each side has so many `further` labels [looks, sides]."""
        contrast, found = self.contrast, self._estimate
        is_open = ~contrast.is_labelled
        unlabelled = contrast.total_by_stratum(is_open)
        weights = contrast.total_by_stratum(np.abs(contrast.weights) * is_open)
        sides = np.zeros(len(weights), int)
        sides[contrast.sampling.strata[is_open]] = contrast.sides[is_open]

        # A draw is spread evenly over its side's unlabelled answers. Arrays from here on are [looks, strata].
        left = 1 - (further / self._unlabelled.clip(min=1))[:, sides]
        counts = contrast.total_by_stratum(contrast.is_drawn) + (1 - left) * unlabelled
        is_estimated = counts >= LEAST_LABELS
        variances = weights**2 * found.noise * left * (1 / unlabelled.clip(min=1) + left / counts.clip(min=TINY))
        deviations = np.sqrt((variances * is_estimated).sum(1) + self.over_questions * found.question_variance)
        skipped = contrast.total_by_stratum(contrast.is_skipped)
        unknown = np.where(is_estimated, skipped / (skipped + counts).clip(min=1), 1)
        reach = (weights * left * unknown).sum(1) / 2

        labels = self._effective_labels(self._counts + further)
        freedom = found.freedom + further.sum(1)
        below, above = (self._errors_needed(boundary, labels, freedom) for boundary in self._boundaries)
        likely = self._likely_difference
        lower, upper = self._with_missing(likely - reach - below * deviations, likely + reach + above * deviations)
        return (lower > -self.margin) | (upper < 0)

    @cached_property
    def _waits_for_raters(self) -> bool:
        """Whether more is to be gained from knowing the raters' offsets, once every answer has a label."""
        if self.decision != "undecided" or not self.contrast.rater_loadings.any():
            return False
        found = self._estimate
        is_main_doubt = found.rater_variance > self.over_questions * found.question_variance + TINY**2
        return is_main_doubt or self._is_settled_with(np.zeros(1)).item()

    @property
    def _labels_for_raters(self) -> int | None:
        """About how many answers must be labelled again, so that the raters' offsets leave room for a decision."""
        if not self._waits_for_raters:
            return None
        found, total = self._estimate, self._sizes.sum()
        looks = np.r_[LOOK_EVERY:total:LOOK_EVERY, total]
        # Each answer that is labelled again shows the gap between two raters, with the noise of both.
        shown = 2 * found.noise.mean() * self._side_weights.sum() ** 2 / looks
        is_settled = self._is_settled_with(1 / (1 / shown + 1 / max(found.rater_variance, TINY)))
        return int(looks[is_settled.argmax()]) if is_settled.any() else None

    def _is_settled_with(self, rater_variances: Array) -> Flags:
        found = self._estimate
        deviations = np.sqrt(rater_variances + self.over_questions * found.question_variance)
        below, above = self._errors_now(found)
        lower, upper = self._with_missing(found.value - below * deviations, found.value + above * deviations)
        return (lower > -self.margin) | (upper < 0)

    @property
    def _answered_interval(self) -> tuple[float, float]:
        """The interval on the questions that both systems answered."""
        contrast = self.contrast
        if not contrast.weights.any():
            return 0.0, 0.0
        if not contrast.is_skipped.any():
            return self._interval_by(self._estimate)
        worst, best = (estimate(contrast.with_skipped_as(favouring)) for favouring in (False, True))
        return self._interval_by(worst)[0], self._interval_by(best)[1]

    def _interval_by(self, found: Estimate) -> tuple[float, float]:
        below, above = self._errors_now(found)
        of_questions = np.sqrt(self.over_questions * found.question_variance)
        deviation = np.hypot(np.sqrt(found.label_variance), of_questions)
        least, most = _bounds(self.contrast)
        unknown = self._unknown_weights
        low, high = np.clip(found.value + np.array([unknown.clip(max=0).sum(), unknown.clip(min=0).sum()]), least, most)
        lower = max(least - below * of_questions, low - below * deviation)
        upper = min(most + above * of_questions, high + above * deviation)
        return lower, upper

    def _with_missing(self, lower: Array | float, upper: Array | float) -> tuple[Any, Any]:
        """Widen an interval by what the missing answers could be."""
        missing = self.contrast.missing
        answered, by_chance = 1 - missing.share, self.over_questions * PLANNED_ERRORS * missing.deviation
        return answered * lower + missing.least - by_chance, answered * upper + missing.most + by_chance

    def _errors_now(self, found: Estimate) -> list[Array]:
        """Return how many standard errors the interval reaches down and up."""
        freedom = min(found.freedom, found.question_freedom) if self.over_questions else found.freedom
        labels = self._effective_labels(self._counts)
        return [self._errors_needed(boundary, labels, freedom) for boundary in self._boundaries]

    @cached_property
    def _estimate(self) -> Estimate:
        return estimate(self.contrast)

    @property
    def _likely_difference(self) -> float:
        """The labels' estimate and the judge's, each weighted by its precision. This only serves for planning."""
        contrast, found = self.contrast, self._estimate
        noise = contrast.total_by_side(found.noise[contrast.sampling.strata]) / self._sizes.clip(min=1)
        judge_variance = JUDGE_DOUBT**2 * noise @ self._side_weights**2
        if self.judge_miss is not None:
            judge_variance = (self.judge_miss * self._side_weights.sum() / FIRST_OTHER) ** 2
        trust_in_labels = self.has_enough_labels * judge_variance / (judge_variance + found.label_variance + TINY**2)
        return trust_in_labels * self.difference + (1 - trust_in_labels) * contrast.judge_difference

    @cached_property
    def _boundaries(self) -> tuple[Boundary, Boundary]:
        """Those of the interval's lower end and of its upper one."""
        contrast = self.contrast
        scores = contrast.scores[:, 0]
        by_side = (scores[(contrast.sides == side) & ~np.isnan(scores)] for side in range(FIRST_OTHER))
        noise = max(np.mean([own.std(ddof=1) for own in by_side if len(own) > 1] or [0]), GUESSED_NOISE)
        deviation_of_one = noise * self._side_weights.sum()
        most = round(float(self._effective_labels(self._sizes)))

        def boundary(distance: float) -> Boundary:
            expected = (PLANNED_ERRORS * deviation_of_one / max(distance, TINY)) ** 2
            return Boundary.of(expected, most, self.error_rate, is_finite=not self.over_questions)

        return boundary(contrast.judge_difference + self.margin), boundary(-contrast.judge_difference)

    @staticmethod
    def _errors_needed(boundary: Boundary, labels: Array, freedom: Array | float) -> Array:
        return stdtrit(freedom, ndtr(boundary.at(labels)))

    def _effective_labels(self, counts: Array) -> Array:
        """Return how many labels would be as precise as these [..., sides], if they were shared out evenly."""
        is_present = self._sizes > 0
        return is_present.sum() ** 2 / (is_present / counts.clip(min=TINY)).sum(-1).clip(min=TINY)

    @cached_property
    def _counts(self) -> Array:
        """The labels that were drawn on each side, or all of them where no answer is without one."""
        return np.where(self._unlabelled > 0, self.contrast.total_by_side(self.contrast.is_drawn), self._sizes)

    @cached_property
    def _unlabelled(self) -> Array:
        return self.contrast.total_by_side(~self.contrast.is_labelled)

    @cached_property
    def _sizes(self) -> Array:
        return self.contrast.total_by_side(np.ones(len(self.contrast.weights)))

    @cached_property
    def _side_weights(self) -> Array:
        return self.contrast.total_by_side(np.abs(self.contrast.weights))

    @property
    def _unknown_weights(self) -> Array:
        return self.contrast.weights * self.contrast.is_unknown


def _bounds(contrast: Contrast) -> tuple[float, float]:
    """Return the least and the most that the difference on this sheet can be, whatever the missing labels are."""
    known_part = contrast.weights @ np.nan_to_num(contrast.labels) + contrast.constant
    unlabelled = contrast.weights[~contrast.is_labelled]
    from_raters = RATER_ERRORS * np.linalg.norm(contrast.weights @ contrast.rater_loadings)
    least, most = unlabelled.clip(max=0).sum(), unlabelled.clip(min=0).sum()
    return known_part + least - from_raters, known_part + most + from_raters
