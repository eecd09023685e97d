"""Whether a candidate is at most a margin worse than a baseline, from labels that come in a few at a time.

A `Contrast` says which answers matter and which labels stand for them. `estimate` estimates the difference, a
`Boundary` allows for repeated looks, and a `Trial` puts them together.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import ndtr, stdtrit

from ddbias_llm.learner import Array, Flags, Indices
from ddbias_llm.stats.contrast import FIRST_OTHER, LEAST_LABELS, Contrast
from ddbias_llm.stats.sampling import leeway, unseen_square
from ddbias_llm.variance import ROUNDING, TINY, centred, clustered_variance

# The decision

Decision = Literal["pass", "fail", "undecided"]

MOST_UNKNOWN = 0.5  # of a system's differing answers, for the labels to give an estimate
PLANNED_ERRORS = 2.0  # A decision is expected when the judge's difference is so many standard errors from the limit.
RATER_ERRORS = 3.0  # deviations of the raters' offsets, for which the bounds allow
JUDGE_DOUBT = 0.5  # by how many deviations of the noise the judge's difference is taken to be off, for planning


@dataclass(frozen=True)
class Trial:
    """A sequential test of non-inferiority, with a forecast of the labels that would settle it.

    The candidate passes when the interval of the difference lies above minus the `margin`. Otherwise it fails when the
    interval lies below zero. The interval is a repeated confidence interval (Jennison and Turnbull 2000), and holds all
    that is possible for the answers that are missing or unknown. Figures are shares of the labels' range.
    """

    contrast: Contrast
    margin: float
    error_rate: float  # of each of the two wrong decisions
    over_questions: bool
    judge_miss: float | None = None  # by how much the judge got other systems' differences wrong, if that is known

    @cached_property
    def interval(self) -> tuple[float, float]:
        """The interval of the difference. Each end holds in spite of a look after every `LOOK_EVERY` labels."""
        lower, upper = self._with_missing(*self._answered_interval)
        return max(float(lower), -1.0), min(float(upper), 1.0)

    @property
    def difference(self) -> float:
        """The labels' estimate, with the judge's scores for unknown answers. While most are unknown, the judge's."""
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
        if lower > -self.margin + ROUNDING or lower == upper == 0:
            return "pass"
        return "fail" if upper < -ROUNDING else "undecided"

    @property
    def has_enough_labels(self) -> bool:
        """Whether labels stand for at least half of each system's differing answers."""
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
        in_step = np.round(weights * np.max(unlabelled / weights.clip(min=ROUNDING)))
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
        variances = weights**2 * found.noise * left * (1 / unlabelled.clip(min=1) + left / counts.clip(min=ROUNDING))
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
        is_main_doubt = found.rater_variance > self.over_questions * found.question_variance + ROUNDING**2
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
        is_settled = self._is_settled_with(1 / (1 / shown + 1 / max(found.rater_variance, ROUNDING)))
        return int(looks[is_settled.argmax()]) if is_settled.any() else None

    def _is_settled_with(self, rater_variances: Array) -> Flags:
        """Say for each of these variances of the raters' offsets whether it would leave room for a decision."""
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

    def _interval_by(self, found: ContrastEstimate) -> tuple[float, float]:
        """Return the interval around an estimate, within what the labels' range allows."""
        below, above = self._errors_now(found)
        of_questions = np.sqrt(self.over_questions * found.question_variance)
        deviation = np.hypot(np.sqrt(found.label_variance), of_questions)
        least, most = _bounds(self.contrast)
        low, high = np.clip(found.value + leeway(self._unknown_weights, 0, 1), least, most)
        lower = max(least - below * of_questions, low - below * deviation)
        upper = min(most + above * of_questions, high + above * deviation)
        return lower, upper

    def _with_missing(self, lower: Array | float, upper: Array | float) -> tuple[Any, Any]:
        """Widen an interval by what the missing answers could be."""
        missing = self.contrast.missing
        answered, by_chance = 1 - missing.share, self.over_questions * PLANNED_ERRORS * missing.deviation
        return answered * lower + missing.least - by_chance, answered * upper + missing.most + by_chance

    def _errors_now(self, found: ContrastEstimate) -> list[Array]:
        """Return how many standard errors the interval reaches down and up."""
        freedom = min(found.freedom, found.question_freedom) if self.over_questions else found.freedom
        labels = self._effective_labels(self._counts)
        return [self._errors_needed(boundary, labels, freedom) for boundary in self._boundaries]

    @cached_property
    def _estimate(self) -> ContrastEstimate:
        return estimate(self.contrast)

    @property
    def _likely_difference(self) -> float:
        """The labels' estimate and the judge's, each weighted by its precision. This only serves for planning."""
        contrast, found = self.contrast, self._estimate
        noise = contrast.total_by_side(found.noise[contrast.sampling.strata]) / self._sizes.clip(min=1)
        judge_variance = JUDGE_DOUBT**2 * noise @ self._side_weights**2
        if self.judge_miss is not None:
            judge_variance = (self.judge_miss * self._side_weights.sum() / FIRST_OTHER) ** 2
        trust_in_labels = (
            self.has_enough_labels * judge_variance / (judge_variance + found.label_variance + ROUNDING**2)
        )
        return trust_in_labels * self.difference + (1 - trust_in_labels) * contrast.judge_difference

    @cached_property
    def _boundaries(self) -> tuple[Boundary, Boundary]:
        """The boundaries for the interval's lower end and for its upper one."""
        contrast = self.contrast
        scores = contrast.scores[:, 0]
        by_side = (scores[(contrast.sides == side) & ~np.isnan(scores)] for side in range(FIRST_OTHER))
        noise = max(np.mean([own.std(ddof=1) for own in by_side if len(own) > 1] or [0]), GUESSED_NOISE)
        deviation_of_one = noise * self._side_weights.sum()
        most = round(float(self._effective_labels(self._sizes)))

        def boundary(distance: float) -> Boundary:
            expected = (PLANNED_ERRORS * deviation_of_one / max(distance, ROUNDING)) ** 2
            return Boundary.of(expected, most, self.error_rate, is_finite=not self.over_questions)

        return boundary(contrast.judge_difference + self.margin), boundary(-contrast.judge_difference)

    @staticmethod
    def _errors_needed(boundary: Boundary, labels: Array, freedom: Array | float) -> Array:
        return stdtrit(freedom, ndtr(boundary.at(labels)))

    def _effective_labels(self, counts: Array) -> Array:
        """Return how many labels would be as precise as these [..., sides], if they were shared out evenly."""
        is_present = self._sizes > 0
        return is_present.sum() ** 2 / (is_present / counts.clip(min=ROUNDING)).sum(-1).clip(min=ROUNDING)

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
    from_raters = RATER_ERRORS * np.linalg.norm(contrast.weights @ contrast.rater_loadings)
    least, most = leeway(contrast.weights[~contrast.is_labelled], 0, 1)
    return known_part + least - from_raters, known_part + most + from_raters


# The estimate

# The priors' deviations, in deviations of the noise. Those of slopes are for a standardised column.
LEVEL = 30.0
UNSCORED = 2.0
SCORE_SLOPE = 0.5
JUDGE_SLOPE = 0.25  # shared by the judges
LENGTH_SLOPE = 0.15
EXPECTED_SLOPE = 0.5  # of the label on the judges' mean score, before any label is seen

BORROWED_FREEDOM = 10  # Labels that stand for no others count as at most so many for the noise.
POOLED_FREEDOM = 4  # A stratum's variance starts as the pooled one, as if so many of its labels had shown that.
FAILURES = 4  # times the variance that the judge explains; one failure has twice that
RATER_ROUNDS = 2
GUESSED_NOISE = 0.2  # of the range, for planning while there are no labels


class ContrastEstimate(NamedTuple):
    """A contrast's value, with its variances and their degrees of freedom."""

    value: float  # without the unknown answers
    label_variance: float  # because not every answer has a label
    question_variance: float  # because other questions could have been asked
    rater_variance: float  # the part of the first that is due to the raters' offsets alone
    freedom: float
    question_freedom: float
    noise: Array  # the variance of one label, for each stratum


def estimate(contrast: Contrast) -> ContrastEstimate:
    """Estimate a contrast and its variance, in a way that no bias of the judge can spoil.

        label = its stratum's level + the judges' scores . slopes + length . slope + the rater's offset + noise

    Each stratum's level comes from the labels that were drawn in it, so the scores only lessen the noise, as in a
    regression estimator (Särndal, Swensson and Wretman 1992). All labels show the slopes and the size of the noise.
    Labelled answers count as they are, and those for which too few labels stand are left to the caller.
    """
    known, weights = contrast.is_labelled, contrast.weights * ~contrast.is_unknown
    centre, design = _design(contrast)
    rater_columns = slice(design.shape[1], None)
    responses = (contrast.labels - centre)[known]

    # The raters' loadings are in the labels' units, so the noise must be known before they can be given their prior.
    variance = GUESSED_NOISE**2
    for _ in range(RATER_ROUNDS if contrast.rater_loadings.size else 1):
        columns = np.column_stack([design, contrast.rater_loadings / np.sqrt(variance)])
        rows = columns[known]

        # This is a ridge regression, since the columns' priors are standard normal.
        gram = rows.T @ rows
        covariance = np.linalg.inv(gram + np.eye(len(gram)))
        coefficients = covariance @ (rows.T @ responses)
        squares = (responses - rows @ coefficients) ** 2
        variance, noise, freedom = _noise(contrast, squares, float(np.sum(covariance * gram)))

    by_raters = columns[:, rater_columns] @ coefficients[rater_columns]
    expected = np.where(known, contrast.labels - by_raters, centre + columns @ coefficients)
    unknown_weights = weights * ~known
    slopes = unknown_weights @ columns
    slopes[rater_columns] = -weights @ columns[:, rater_columns]
    from_noise = unknown_weights @ unknown_weights
    label_variance = variance * (slopes @ covariance @ slopes + from_noise)
    on_raters = slopes[rater_columns]
    rater_variance = variance * on_raters @ covariance[rater_columns, rater_columns] @ on_raters

    value = float(weights @ expected + contrast.constant)
    question_variance = _question_variance(contrast, expected) + variance * float(np.sum(contrast.weights[~known] ** 2))

    # A few questions can agree by chance, so each system gets one more that is as noisy as a label.
    questions = _question_count(contrast)
    question_variance += variance * float(contrast.weights @ contrast.weights) / questions
    variances = float(label_variance), float(question_variance), float(rater_variance)
    return ContrastEstimate(value, *variances, freedom, max(questions - 1, 1), noise)


def _levels(contrast: Contrast) -> Indices:
    """Give a code to the answers that share a level. Labels that stand for no others have one apart from the rest."""
    stands_alone = contrast.is_labelled & ~contrast.is_drawn
    return pd.factorize(np.where(stands_alone, -1 - contrast.sides, contrast.sampling.strata))[0]


def _design(contrast: Contrast) -> tuple[Array, Array]:
    """Return each answer's label by the prior, and the columns, each times its prior's deviation."""
    strata = _levels(contrast)
    in_stratum = np.eye(strata.max(initial=0) + 1)[strata]
    is_unscored = np.isnan(contrast.scores[:, 0])
    given = (*contrast.scores.T, contrast.lengths)
    within = np.nan_to_num(np.column_stack([centred(column, strata) for column in given]))
    deviations = np.sqrt(np.mean(within**2, axis=0))
    standardised = within / deviations.clip(min=np.sqrt(TINY))
    judges, lengths = standardised[:, :-1], standardised[:, -1]

    judges = judges * np.where(judges[:, 0] @ judges < 0, -1, 1)  # A further judge may score the other way round.
    panel = judges.mean(1)
    columns = [
        LEVEL * in_stratum,
        UNSCORED * (in_stratum * is_unscored[:, None])[:, is_unscored @ in_stratum > 0],
        SCORE_SLOPE * panel,
        JUDGE_SLOPE * judges / np.sqrt(judges.shape[1]),
        LENGTH_SLOPE * lengths,
    ]
    return 0.5 + EXPECTED_SLOPE * deviations[0] * panel, np.column_stack(columns)


def _noise(contrast: Contrast, squares: Array, parameters: float) -> tuple[float, Array, float]:
    """Return the noise's variance as it bears on the contrast, that of each stratum, and the degrees of freedom."""
    known = contrast.is_labelled
    own = _bearing(contrast)[known]
    counts = contrast.total_by_stratum(contrast.is_drawn)
    freedom_of_each = max(1 - parameters / max(known.sum(), 1), 0)
    if freedom_of_each * known.sum() < 1:
        return GUESSED_NOISE**2, np.full(len(counts), GUESSED_NOISE**2), 1.0
    other_freedom = float(freedom_of_each * np.sum(1 - own))
    borrowed = min(1, BORROWED_FREEDOM / max(other_freedom, TINY))
    freedom = freedom_of_each * own.sum() + borrowed * other_freedom
    unseen = _unseen_square(contrast, squares)
    pooled = (squares @ (own + borrowed * (1 - own)) + unseen) / (freedom + 1)

    own_squares = np.bincount(contrast.sampling.strata[known], squares * contrast.is_drawn[known], len(counts))
    noise = (own_squares + POOLED_FREEDOM * pooled) / (freedom_of_each * counts + POOLED_FREEDOM)
    importance = contrast.total_by_stratum(contrast.weights * ~known * ~contrast.is_unknown) ** 2 / (counts + 1) + TINY
    return max(float(np.average(noise, weights=importance)), pooled), noise, freedom + 1


def _bearing(contrast: Contrast) -> Array:
    """Return how far each label counts in full for the noise, from 0 to 1, by the weight that it stands for.

    Otherwise many even labels of earlier answers would make a few labels of new answers look certain.
    """
    is_estimated = ~contrast.is_labelled & ~contrast.is_unknown
    if not is_estimated.any():
        return 1.0 * (contrast.weights != 0)
    of_strata = contrast.total_by_stratum(np.abs(contrast.weights) * is_estimated)
    of_one_label = of_strata / contrast.total_by_stratum(contrast.is_drawn).clip(min=1)
    return contrast.is_drawn * of_one_label[contrast.sampling.strata] / of_one_label.max()


def _unseen_square(contrast: Contrast, squares: Array) -> float:
    """Return the square of one large error, since an early look may have missed a few that decide the matter.

    A judge that has followed the labels closely may now and then score an answer as if it were any other.
    """
    labels = contrast.labels[contrast.is_labelled]
    explained = np.mean(centred(labels, _levels(contrast)[contrast.is_labelled]) ** 2) - squares.mean()
    return max(unseen_square(labels), FAILURES * explained)


def _question_count(contrast: Contrast) -> int:
    """Count the questions of the system that has fewer."""
    if contrast.is_paired:
        return int(np.count_nonzero(contrast.question_weights))
    return min(len(np.unique(contrast.questions[sign * contrast.weights > 0])) for sign in (-1, 1)) or 1


def _question_variance(contrast: Contrast, expected: Array) -> float:
    """Return the variance over sets of questions, which is robust to clusters (Liang and Zeger 1986)."""
    weights, questions, question_weights = contrast.weights, contrast.questions, contrast.question_weights
    if contrast.is_paired:
        # A question's influence is what its answers add, less its share of the whole difference.
        influences = np.r_[weights * expected, -question_weights * (weights @ expected)]
        questions = np.r_[questions, np.arange(len(question_weights))]
    else:
        totals = pd.DataFrame({"value": weights * expected, "weight": weights}).groupby(weights > 0).transform("sum")
        means = totals["value"] / totals["weight"].replace(0, 1)
        influences = weights * (expected - means.to_numpy())
    count = int(np.count_nonzero(question_weights))
    labels = contrast.labels[contrast.is_labelled]
    unseen = unseen_square(labels) if len(labels) else 0
    return float(clustered_variance(influences, questions, count) + unseen / count**2)


# Repeated looks

LOOK_EVERY = 10  # labels
EVEN_LOOKS = 40  # After so many looks, the further ones are summed up by as many again, ever further apart.
RISE = 0.4  # standard errors, for each factor of e by which the labels differ from the expected number
WALKS = 20_000
SPARE = 0.8  # of the allowed errors is spent, since labels are not normal


@dataclass(frozen=True)
class Boundary:
    """How many standard errors make a one-sided test hold although it is repeated after every few labels.

    This is a group sequential boundary (Jennison and Turnbull 2000). It is lowest at the number of labels at which a
    decision is expected, and rises on either side. That number comes from the judge's scores alone, so a judge that is
    wrong costs labels, but never raises the chance of an error. The boundary's height is found on simulated random
    walks.
    """

    height: float
    expected_labels: float

    @classmethod
    def of(cls, expected_labels: float, most_labels: int, error_rate: float, is_finite: bool) -> Self:
        """Find the boundary for an `error_rate`.

        `is_finite` says that the `most_labels` leave no doubt, as when only a sheet's own rows matter.
        """
        expected = int(np.clip(expected_labels, min(LOOK_EVERY, most_labels), most_labels))
        return cls(_height(max(expected, 1), max(most_labels, 1), error_rate, is_finite), max(expected, 1))

    def at(self, labels: Array | float) -> Array:
        """Return the number of standard errors that a look at so many labels needs."""
        return self.height + _rise(np.maximum(labels, 1), self.expected_labels)


def _rise(labels: Array, expected_labels: float) -> Array:
    return RISE * np.abs(np.log(labels / expected_labels))


@lru_cache(1024)
def _height(expected_labels: int, most_labels: int, error_rate: float, is_finite: bool) -> float:
    """Return the height at which the allowed share of random walks cross the boundary at some look."""
    even = LOOK_EVERY * np.arange(1, EVEN_LOOKS + 1)
    further = np.geomspace(even[-1], max(most_labels, even[-1]), EVEN_LOOKS)
    looks = np.unique(np.r_[even, further, most_labels].clip(max=most_labels))
    information = 1 / (1 / looks - is_finite / (most_labels + 1))
    steps = _normal_steps()[:, : len(looks)] * np.sqrt(np.diff(information, prepend=0))
    scores = steps.cumsum(1) / np.sqrt(information)
    return float(np.quantile((scores - _rise(looks, expected_labels)).max(1), 1 - SPARE * error_rate))


@lru_cache(1)
def _normal_steps() -> Array:
    return np.random.default_rng(0).standard_normal((WALKS, 2 * EVEN_LOOKS + 1))
