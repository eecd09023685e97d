"""How well a judge's scores agree with the labels, which are shares of their range.

`measure_agreement` gives a scorecard's measures, `choose_cutoff` the score from which rows should pass, and
`recalibrate` compares several judges. `measure_classes` gives the scorecard for classes that have no order.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
from scipy.special import ndtri, stdtrit

from ddbias_llm.learner import Array, Indices
from ddbias_llm.stats.sampling import DRAWS, LabelledSample, unseen_square
from ddbias_llm.variance import ROUNDING, centred, standardised

# Measures of agreement


MEASURES = ("offset", "error", "correlation")
TWO_VALUED_MEASURES = ("tpr", "tnr", "accuracy", "kappa")
MIDDLE = 0.5  # A score above it stands for the higher label.
JEFFREYS_ROWS = 0.5
UNSEEN_CHANCE = 0.5
PRIOR_STREAM = 2  # keeps the prior's random numbers apart from the bootstrap's
LEAST_DIVISOR = 1e-10  # A measure that would be divided by less has no figure.
MIN_CORRELATED_ROWS = 3
MOST_LEEWAY = 0.25  # of the range of a measure that still gets a figure
FROM_MINUS_ONE = ("correlation", "kappa")
NO_ROWS = np.zeros(0)


class Estimate(NamedTuple):
    """A figure with the ends of its interval. What is not known is NaN."""

    value: float = np.nan
    lower: float = np.nan
    upper: float = np.nan


class _Moments(NamedTuple):
    """What each row adds to the totals; or those totals, over the number of rows."""

    rows: Array
    score: Array
    label: Array
    score_squared: Array
    label_squared: Array
    product: Array
    error: Array
    passed: Array
    rightly_passed: Array


def measure_agreement(
    scores: Array,
    labels: Array,
    sample: LabelledSample,
    two_valued: bool,
    level: float,
    seed: int,
    unknown: Array = NO_ROWS,
) -> dict[str, Estimate]:
    """Estimate each measure over the rows that have a score. What the labels cannot show is NaN.

    With `two_valued`, a label between 0 and 1 is the share of a row's raters who passed it, and counts so. `unknown`
    has the scores of the rows for which no label counts. A measure that those rows could move far has no figure.
    `draw_measures` has the model behind the intervals.
    """
    names = MEASURES + TWO_VALUED_MEASURES if two_valued else MEASURES
    scored_count = np.isfinite(scores).sum()
    if not scored_count:
        return dict.fromkeys(names, Estimate())
    totals = sample.weights @ _moments(scores, labels)
    values = _measures(totals)
    if scored_count < MIN_CORRELATED_ROWS:
        values["correlation"] = np.array(np.nan)
    for name, extremes in _measures(totals + _extreme_totals(unknown, two_valued)).items():
        if np.fmax.reduce(extremes) - np.fmin.reduce(extremes) > MOST_LEEWAY * (2 if name in FROM_MINUS_ONE else 1):
            values[name] = np.array(np.nan)
    draws = draw_measures(scores, labels, sample, two_valued, seed, unknown)
    return {name: estimate_of(float(values[name]), draws[name], sample, level) for name in names}


def draw_measures(
    scores: Array, labels: Array, sample: LabelledSample, two_valued: bool, seed: int, unknown: Array = NO_ROWS
) -> dict[str, Array]:
    """Draw what each measure may be in the population. Each entry is an array [draws].

    Every measure is a function of a few weighted totals, which `LabelledSample` draws. A bootstrap knows only the
    errors that it has seen, and few labels miss rare ones. So a prior adds rows that were not seen:

    - For two-valued labels, half a row in each cell of the confusion table. A rate's interval is then that of Jeffreys
      (Brown, Cai and DasGupta 2001, "Interval estimation for a binomial proportion").
    - For other labels, one row in half of the draws, as in a mid-p interval (Lancaster 1961). Its score is one of the
      judge's and its label one of those seen, but the two are unrelated. Where they happen to be equal, the label is
      drawn from the whole range instead, since the row stands for an error.

    Rows for which no label counts may hold anything. The draws take turns at four extremes for them: all labels are the
    lowest, the highest, as the judge says, or as far from that as can be.
    """
    rng = np.random.default_rng([seed, PRIOR_STREAM])
    totals = sample.draw_totals(_moments(scores, labels), seed)
    totals += np.resize(_extreme_totals(unknown, two_valued), totals.shape)
    if two_valued:
        cells = _moments(np.repeat(_unseen_verdicts(scores), 2), np.tile([0.0, 1.0], 2))
        return _measures(totals + sample.draw_unseen_masses(JEFFREYS_ROWS, len(cells), rng) @ cells)
    unseen_scores, unseen_labels = rng.choice(scores[np.isfinite(scores)], DRAWS), rng.choice(labels, DRAWS)
    is_added = rng.random((DRAWS, 1)) < UNSEEN_CHANCE
    masses = is_added * sample.draw_unseen_masses(1, 1, rng)
    unseen_labels = np.where(np.isclose(unseen_scores, unseen_labels), rng.random(DRAWS), unseen_labels)
    return _measures(totals + masses * _moments(unseen_scores, unseen_labels))


def estimate_of(value: float, draws: Array, sample: LabelledSample, level: float) -> Estimate:
    """Put an interval from the draws around a value. It reaches the value, also where that is an extreme."""
    draws = draws[np.isfinite(draws)]
    if np.isnan(value) or not len(draws):
        return Estimate(value)
    lower, upper = sample.interval(draws, level)
    return Estimate(value, float(np.minimum(lower, value)), float(np.maximum(upper, value)))


def label_multiplier(scores: Array, labels: Array, systems: Indices, labelled_share: float) -> float:
    """Estimate how many labels one label is worth for a system's mean, if all rows' scores are used with it.

    That is 1 / (1 - r² (1 - labelled_share)), the gain of the regression estimator (Cochran 1977, chapter 7). The
    correlation r is the one within systems, and its square is adjusted for the number of labels.
    """
    codes = np.unique(systems, return_inverse=True)[1]
    freedom = len(labels) - len(np.unique(codes))
    if freedom < MIN_CORRELATED_ROWS:
        return np.nan
    score_parts, label_parts = centred(scores, codes), centred(labels, codes)
    score_variation, label_variation = score_parts @ score_parts, label_parts @ label_parts
    if label_variation < LEAST_DIVISOR:
        return np.nan
    explained = (score_parts @ label_parts) ** 2 / score_variation if score_variation > LEAST_DIVISOR else 0
    # So few labels cannot show that a judge is perfect, so as much is left unexplained as one row in them would.
    unexplained = np.clip((1 - explained / label_variation) * freedom / (freedom - 1), 1 / freedom, 1)
    return float(1 / (1 - (1 - unexplained) * (1 - labelled_share)))


def _extreme_totals(scores: Array, two_valued: bool) -> Array:
    """Return what rows with these scores add to the totals at each of the four extremes, as an array [4, moments]."""
    passed = (scores > MIDDLE).astype(float)
    extremes = np.zeros(len(scores)), np.ones(len(scores)), passed if two_valued else scores.clip(0, 1), 1 - passed
    return np.array([_moments(scores, labels).sum(0) for labels in extremes])


def _unseen_verdicts(scores: Array) -> list[float]:
    """Return the scores of the prior's failed and passed rows: halfway from the judge's mean ones to 0 and to 1."""
    sides = scores[scores <= MIDDLE], scores[scores > MIDDLE]
    return [(side.mean() + end) / 2 if len(side) else float(end) for end, side in enumerate(sides)]


def _moments(scores: Array, labels: Array) -> Array:
    """Return an array [rows, moments], in which a row without a score adds nothing."""
    passed = (scores > MIDDLE).astype(float)
    moments = _Moments(
        rows=np.ones(len(scores)),
        score=scores,
        label=labels,
        score_squared=scores**2,
        label_squared=labels**2,
        product=scores * labels,
        error=np.abs(scores - labels),
        passed=passed,
        rightly_passed=passed * labels,
    )
    return np.where(np.isfinite(scores)[:, None], np.column_stack(moments), 0)


def _measures(totals: Array) -> dict[str, Array]:
    """Turn totals [..., moments] into each measure."""
    mean = _Moments(*_ratio(totals.T, totals.T[0]))
    score_variance = mean.score_squared - mean.score**2
    label_variance = mean.label_squared - mean.label**2
    varies = np.minimum(score_variance, label_variance) > LEAST_DIVISOR
    deviations = np.sqrt(np.where(varies, score_variance * label_variance, 0))
    rightly_failed = 1 - mean.label - mean.passed + mean.rightly_passed
    accuracy = mean.rightly_passed + rightly_failed
    by_chance = mean.passed * mean.label + (1 - mean.passed) * (1 - mean.label)
    return {
        "offset": mean.score - mean.label,
        "error": mean.error,
        "correlation": _ratio(mean.product - mean.score * mean.label, deviations).clip(-1, 1),
        "tpr": _ratio(mean.rightly_passed, mean.label).clip(0, 1),
        "tnr": _ratio(rightly_failed, 1 - mean.label).clip(0, 1),
        "accuracy": accuracy.clip(0, 1),
        "kappa": _ratio(accuracy - by_chance, 1 - by_chance).clip(-1, 1),
    }


def _ratio(part: Array, whole: Array) -> Array:
    return part / np.where(whole > LEAST_DIVISOR, whole, np.nan)


# Agreement on classes

BY_CLASS, OVERALL = ("precision", "recall", "f1"), ("accuracy", "kappa")


class ClassAgreement(NamedTuple):
    """A judge's measures for each class, and over all of them."""

    by_class: list[dict[str, Estimate]]
    overall: dict[str, Estimate]

    @classmethod
    def unknown(cls, classes: int) -> Self:
        return cls([dict.fromkeys(BY_CLASS, Estimate())] * classes, dict.fromkeys(OVERALL, Estimate()))


def measure_classes(
    answers: Indices, labels: Indices, sample: LabelledSample, unknown: Indices, level: float, seed: int
) -> ClassAgreement:
    """Estimate how well a judge's `answers` agree with the `labels`, both of which are positions among the classes.

    `unknown` [classes] counts the answers in the rows for which no label counts. The intervals are made as in
    `draw_measures`: the prior adds half a row of each kind that a measure counts, and the draws take turns at all
    unknown rows being right and all being wrong.
    """
    said, labelled = (positions[:, None] == np.arange(len(unknown)) for positions in (answers, labels))
    cells = 1.0 * np.hstack([said & labelled, said & ~labelled, ~said & labelled])
    totals = (sample.weights @ cells).reshape(3, -1)  # the hits, the false alarms and the misses
    draws = sample.draw_totals(cells, seed).reshape(DRAWS, 3, -1)
    rng, none = np.random.default_rng([seed, PRIOR_STREAM]), np.zeros(len(unknown))
    prior = sample.draw_unseen_masses(JEFFREYS_ROWS, cells.shape[1], rng).reshape(draws.shape)

    def estimates(measures: Callable[[Array], Array], wrong: Array, prior: Array) -> Iterator[Estimate]:
        extremes = np.array([[unknown, none, none], [none, unknown, wrong]])
        is_open = np.abs(np.subtract(*measures(totals + extremes))) > MOST_LEEWAY
        values = np.where(is_open, np.nan, measures(totals)).ravel()
        drawn = measures(draws + prior + np.resize(extremes, draws.shape)).reshape(DRAWS, -1)
        return (estimate_of(float(value), column, sample, level) for value, column in zip(values, drawn.T, strict=True))

    # For one class, the worst is that every other unknown row has it. Over all, the prior is shared by the classes.
    of_classes = estimates(_class_measures, unknown.sum() - unknown, prior)
    spread = np.full(len(unknown), 1 / len(unknown))
    overall = estimates(_overall_measures, unknown.sum() * spread, prior[:, [0, 1, 1], :1] * spread)
    by_class = [{name: next(of_classes) for name in BY_CLASS} for _ in unknown]
    return ClassAgreement(by_class, dict(zip(OVERALL, overall, strict=True)))


def _class_measures(totals: Array) -> Array:
    """Turn totals [..., 3, classes] into the measures `BY_CLASS`, as an array [..., classes, measures]."""
    hits, false_alarms, misses = np.moveaxis(totals, -2, 0)
    errors = false_alarms, misses, (false_alarms + misses) / 2
    return np.stack([_ratio(hits, hits + wrong) for wrong in errors], axis=-1).clip(0, 1)


def _overall_measures(totals: Array) -> Array:
    """Turn the same totals into the measures `OVERALL`, as an array [..., measures]."""
    hits, false_alarms, misses = np.moveaxis(totals, -2, 0)
    rows = (hits + false_alarms).sum(-1)
    accuracy, by_chance = hits.sum(-1) / rows, ((hits + false_alarms) * (hits + misses)).sum(-1) / rows**2
    return np.stack([accuracy.clip(0, 1), _ratio(accuracy - by_chance, 1 - by_chance).clip(-1, 1)], axis=-1)


# A cutoff for passing rows

Aim = Literal["precision", "recall"]
# Whether the aim is reached by the interval's lower end, only by the labels' own figure, or by no cutoff.
Attainment = Literal["shown", "seen", "missed"]


class Cutoff(NamedTuple):
    """A score from which rows pass, and how well it does on the labels."""

    value: float  # Rows with this score or more pass.
    precision: Estimate
    recall: Estimate
    reach: Attainment


def choose_cutoff(
    scores: Array,
    labels: Array,
    sample: LabelledSample,
    aim: Aim,
    wanted: float,
    level: float,
    unknown: Array = NO_ROWS,
) -> Cutoff:
    """Choose the score from which rows should pass, so that they have the `wanted` precision or recall.

    The cutoff that only just reaches an aim on some labels misses it on other rows about half of the time. So the aim
    must be reached by the lower end of a score interval (Wilson 1927), at the effective number of labels (Kish 1965).

    The candidates are the labelled rows' scores, and some of the `labels` must be above 0. Of the cutoffs that are
    shown to reach the aim, that with the best other measure is taken. Failing those, it is the one that comes nearest
    to showing it, or to reaching it at all. `unknown` has the scores of the rows for which no label counts, and the
    intervals allow for any labels there.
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
    reach: Attainment = "shown" if is_shown.any() else "seen" if is_seen.any() else "missed"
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


# Several judges

MAX_FOLDS = 20
MIN_GROUPS = 8  # for a comparison
LINE_PENALTY = 0.01  # in rows; it only keeps the slope finite where a fold's scores are all alike
RIDGE_PENALTY = 2.0  # in rows, for each judge, times the share of the labels' variance that the best one leaves
# Held-out errors share their fits, so their spread understates the doubt (Bates, Hastie and Tibshirani 2023).
OVERLAP_FACTOR = 1.15
FALSE_WINS = 0.6  # One of several equal judges is called best with at most this share of 1 - level.


@dataclass(frozen=True)
class Recalibrated:
    """The held-out absolute errors [rows, judges + 1] of each judge, and last of their combination."""

    row_errors: Array
    sample: LabelledSample
    unseen_error: float  # the size of one error that the labels may have missed

    @property
    def errors(self) -> Array:
        return self.sample.weights @ self.row_errors / self.sample.weights.sum()

    @property
    def leader(self) -> int:
        """The single judge with the least error."""
        return int(np.argmin(self.errors[:-1]))

    def differences(self, level: float) -> Array:
        """Return each error less the leader's, and the ends of its interval, as an array [3, judges + 1].

        A judge that is tied with the leader on every label may still differ elsewhere. Its standard error is then what
        one unseen error in the most influential row would do.
        """
        differences = self.errors - self.errors[self.leader]
        by_row = self.row_errors - self.row_errors[:, [self.leader]]
        standard_errors = OVERLAP_FACTOR * np.array([self.sample.standard_error(column) for column in by_row.T])

        is_tied = standard_errors < ROUNDING
        is_tied[-1] |= is_tied[:-1].all()  # The combination of such judges repeats them.
        is_tied[self.leader] = False
        largest_share = self.sample.weights.max() / self.sample.weights.sum()
        standard_errors[is_tied] = standard_errors[is_tied].clip(min=self.unseen_error * largest_share)

        groups = self.sample.group_count
        quantile = stdtrit(groups - 1, (1 + level) / 2) if groups >= MIN_GROUPS else np.nan
        margins = quantile * standard_errors
        return np.array([differences, differences - margins, differences + margins])

    def best(self, level: float) -> int | None:
        """Return the leader if it beats every other judge. Any could have led, so Bonferroni's limit applies."""
        judges = self.row_errors.shape[1] - 1
        chance_of_each = FALSE_WINS * (1 - level) / judges
        _, lower, _ = self.differences(1 - 2 * chance_of_each)
        rivals = np.delete(lower[:-1], self.leader)
        return self.leader if (rivals > ROUNDING).all() else None


def recalibrate(scores: Array, labels: Array, sample: LabelledSample) -> Recalibrated:
    """Find how well each judge predicts the labels once it is recalibrated, and how well all do together.

    A judge is recalibrated by a least-squares line from its scores to the labels. The combination is a ridge regression
    (Hoerl and Kennard 1970) on all judges' standardised scores. Each labelled row is predicted by a fit without its
    group, and two judges are compared on the same rows, by Student's interval for the difference of their absolute
    errors.

    The `scores` [rows, judges] may each be on any scale. A missing score says nothing about its row, and counts as that
    judge's mean. It takes two groups or more.
    """
    standard = standardised(scores)
    singles = [_held_out(column[:, None], labels, sample, LINE_PENALTY) for column in standard.T]
    least_squared_error = min(np.mean((single - labels) ** 2) for single in singles)
    unexplained = min(least_squared_error / max(labels.var(), ROUNDING), 1)
    penalty = max(RIDGE_PENALTY * len(singles) * unexplained, LINE_PENALTY)
    combined = _held_out(standard, labels, sample, penalty)
    predictions = np.column_stack([*singles, combined]).clip(0, 1)
    return Recalibrated(np.abs(predictions - labels[:, None]), sample, float(np.sqrt(unseen_square(labels))))


def _held_out(features: Array, labels: Array, sample: LabelledSample, penalty: float) -> Array:
    """Predict each fold's labels by a weighted ridge regression on the other folds, with a free intercept."""
    design = np.column_stack([np.ones(len(labels)), features])
    weighted = design * (sample.weights / sample.weights.mean())[:, None]
    gram = weighted.T @ design + penalty * np.diag([0, *np.ones(features.shape[1])])
    moments = weighted.T @ labels
    folds = sample.groups % MAX_FOLDS
    predictions = np.zeros(len(labels))
    for fold in range(folds.max() + 1):
        held = np.flatnonzero(folds == fold)
        part = weighted[held].T
        coefficients = np.linalg.solve(gram - part @ design[held], moments - part @ labels[held])
        predictions[held] = design[held] @ coefficients
    return predictions
