"""Which of several judges predicts the labels best once each is recalibrated, and whether all together do better.

A judge is recalibrated by a least-squares line from its scores to the labels. The combination is a ridge regression
(Hoerl and Kennard 1970) on all judges' standardised scores. Each labelled row is predicted by a fit without its group,
and two judges are compared on the same rows, by Student's interval for the difference of their absolute errors.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from ddbias_llm.core.labelled_sample import LabelledSample
from ddbias_llm.core.learner import Array

MAX_FOLDS = 20
MIN_GROUPS = 8  # for a comparison
LINE_PENALTY = 0.01  # in rows; it only keeps the slope finite where a fold's scores are all alike
RIDGE_PENALTY = 2.0  # in rows, for each judge, times the share of the labels' variance that the best one leaves
# Held-out errors share their fits, so their spread understates the doubt (Bates, Hastie and Tibshirani 2023).
OVERLAP_FACTOR = 1.15
FALSE_WINS = 0.6  # One of several equal judges is called best with at most this share of 1 - level.
ROUNDING = 1e-9


@dataclass(frozen=True)
class Recalibrated:
    """The held-out absolute errors [rows, judges + 1] of each judge, and last of their combination."""

    row_errors: Array
    sample: LabelledSample

    @property
    def errors(self) -> Array:
        return self.sample.weights @ self.row_errors / self.sample.weights.sum()

    @property
    def leader(self) -> int:
        """The single judge with the least error."""
        return int(np.argmin(self.errors[:-1]))

    def differences(self, level: float) -> Array:
        """Return each error less the leader's, and the ends of its interval, as an array [3, judges + 1]."""
        differences = self.errors - self.errors[self.leader]
        by_row = self.row_errors - self.row_errors[:, [self.leader]]
        standard_errors = OVERLAP_FACTOR * np.array([self.sample.standard_error(column) for column in by_row.T])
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
    """Compare judges by their `scores` [rows, judges], each on any scale. The `labels` are shares of their range.

    A missing score says nothing about its row, and counts as that judge's mean. It takes two groups or more.
    """
    standard = np.column_stack([_standardised(column) for column in scores.T])
    singles = [_held_out(column[:, None], labels, sample, LINE_PENALTY) for column in standard.T]
    least_squared_error = min(np.mean((single - labels) ** 2) for single in singles)
    unexplained = min(least_squared_error / max(labels.var(), ROUNDING), 1)
    penalty = max(RIDGE_PENALTY * len(singles) * unexplained, LINE_PENALTY)
    combined = _held_out(standard, labels, sample, penalty)
    predictions = np.column_stack([*singles, combined]).clip(0, 1)
    return Recalibrated(np.abs(predictions - labels[:, None]), sample)


def _standardised(scores: Array) -> Array:
    known = scores[np.isfinite(scores)]
    if not len(known) or np.ptp(known) == 0:
        return np.zeros(len(scores))
    return np.where(np.isfinite(scores), (scores - known.mean()) / known.std(), 0)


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
