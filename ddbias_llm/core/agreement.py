"""How well scores agree with labels, with intervals. Both are given as shares of the labels' range.

Every measure is a function of a few weighted totals, which `LabelledSample` draws. A bootstrap knows only the errors
that it has seen, and few labels miss rare ones. So a prior adds rows that were not seen:

- For two-valued labels, half a row in each cell of the confusion table. A rate's interval is then that of Jeffreys
  (Brown, Cai and DasGupta 2001, "Interval estimation for a binomial proportion").
- For other labels, one row in half of the draws, as in a mid-p interval (Lancaster 1961). Its score is one of the
  judge's and its label one of those seen, but the two are unrelated. Where they happen to be equal, the label is
  drawn from the whole range instead, since the row stands for an error.

Rows for which no label counts may hold anything. The draws take turns at four extremes for them: all labels are the
lowest, the highest, as the judge says, or as far from that as can be. A measure that these move far has no figure.
"""

from typing import NamedTuple

import numpy as np

from ddbias_llm.core.labelled_sample import DRAWS, LabelledSample
from ddbias_llm.core.learner import Array, Indices

MEASURES = ("offset", "error", "correlation")
TWO_VALUED_MEASURES = ("tpr", "tnr", "accuracy", "kappa")
MIDDLE = 0.5  # A score above it stands for the higher label.
JEFFREYS_ROWS = 0.5
UNSEEN_CHANCE = 0.5
PRIOR_STREAM = 2  # keeps the prior's random numbers apart from the bootstrap's
ROUNDING = 1e-10
MIN_CORRELATED_ROWS = 3
MOST_LEEWAY = 0.25  # of the range of a measure that still gets a figure
FROM_MINUS_ONE = ("correlation", "kappa")
NO_ROWS = np.zeros(0)


class Estimate(NamedTuple):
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

    With `two_valued`, a label between 0 and 1 is the share of a row's raters who passed it, and counts so.
    `unknown` has the scores of the rows for which no label counts.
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
    """Draw what each measure may be in the population. Each entry is an array [draws]."""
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
    sizes = np.bincount(codes)
    freedom = len(labels) - len(sizes)
    if freedom < MIN_CORRELATED_ROWS:
        return np.nan
    score_parts, label_parts = (values - (np.bincount(codes, values) / sizes)[codes] for values in (scores, labels))
    score_variation, label_variation = score_parts @ score_parts, label_parts @ label_parts
    if label_variation < ROUNDING:
        return np.nan
    explained = (score_parts @ label_parts) ** 2 / score_variation if score_variation > ROUNDING else 0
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
    varies = np.minimum(score_variance, label_variance) > ROUNDING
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
    return part / np.where(whole > ROUNDING, whole, np.nan)
