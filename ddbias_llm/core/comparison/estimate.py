"""A contrast's value and its standard error, in a way that no bias of the judge can spoil.

    label = its stratum's level + the judges' scores . slopes + length . slope + the rater's offset + noise

Each stratum's level comes from the labels that were drawn in it, so the scores only lessen the noise, as in a
regression estimator (Särndal, Swensson and Wretman 1992). All labels show the slopes and the size of the noise.
Labelled answers count as they are, and those for which too few labels stand are left to the caller.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.core.comparison.contrast import Contrast
from ddbias_llm.core.leaderboard.noise import unseen_square
from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.core.rater_checks import centred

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
TINY = 1e-12


class Estimate(NamedTuple):
    value: float  # without the unknown answers
    label_variance: float  # because not every answer has a label
    question_variance: float  # because other questions could have been asked
    rater_variance: float  # the part of the first that is due to the raters' offsets alone
    freedom: float
    question_freedom: float
    noise: Array  # the variance of one label, for each stratum


def estimate(contrast: Contrast) -> Estimate:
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
    return Estimate(value, *variances, freedom, max(questions - 1, 1), noise)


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
    weights, question_weights = contrast.weights, contrast.question_weights
    if contrast.is_paired:
        influences = contrast.in_question.T @ (weights * expected) - question_weights * (weights @ expected)
    else:
        totals = pd.DataFrame({"value": weights * expected, "weight": weights}).groupby(weights > 0).transform("sum")
        means = totals["value"] / totals["weight"].replace(0, 1)
        influences = contrast.in_question.T @ (weights * (expected - means.to_numpy()))
    count = np.count_nonzero(question_weights)
    labels = contrast.labels[contrast.is_labelled]
    unseen = unseen_square(labels) if len(labels) else 0
    return float(influences @ influences * count / max(count - 1, 1) + unseen / count**2)
