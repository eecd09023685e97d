"""The simple baselines for classes. Each maps the clean examples and their labels [n] to probabilities for queries.

Labels are positions among the classes, and a first pass and a result are arrays [rows, classes].
"""

import warnings
from collections.abc import Callable

import numpy as np
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from ddbias_llm.correction.baselines import Seen
from ddbias_llm.correction.classes import chance_of_being_right, log_ratios, softened
from ddbias_llm.correction.model import Line
from ddbias_llm.learner import Array, Indices

# This suits a logistic regression on blocks of features that each have a total variance of one.
INVERSE_PENALTY = 3.0


def label_shares(clean: Seen, labels: Indices, queries: Seen) -> Array:
    """Give every query the classes' shares among the labels."""
    counts = np.bincount(labels, clean.weights, minlength=clean.values.shape[1])
    return np.tile(counts / counts.sum(), (len(queries.values), 1))


def first_pass(clean: Seen, labels: Indices, queries: Seen) -> Array:
    """Leave the first pass as it is. A bare answer has the probability with which the labels bear such answers out."""
    return softened(queries.values, chance_of_being_right(clean.values, labels, clean.weights))


def batch_calibration(clean: Seen, labels: Indices, queries: Seen) -> Array:
    """Take each class's mean log probability over all rows away, as in Zhou et al. (2024), "Batch Calibration"."""
    known, new = (log_ratios(first_pass(clean, labels, rows)) for rows in (clean, queries))
    return softmax(new - np.vstack([known, new]).mean(0), axis=1)


def logistic_on_first_pass(clean: Seen, labels: Indices, queries: Seen) -> Array:
    """Fit a logistic regression on the first pass's log probabilities."""
    return _logistic([_scaled(log_ratios(clean.values), log_ratios(queries.values))], clean, labels)


def logistic_on_vectors(clean: Seen, labels: Indices, queries: Seen) -> Array:
    """Fit a logistic regression on the vectors together with those log probabilities."""
    blocks = [_scaled(log_ratios(clean.values), log_ratios(queries.values)), _scaled(clean.features, queries.features)]
    return _logistic(blocks, clean, labels)


def _scaled(known: Array, new: Array) -> tuple[Array, Array]:
    line = Line.in_one_unit(known)
    return (known - line.centre) * line.per_unit, (new - line.centre) * line.per_unit


def _logistic(blocks: list[tuple[Array, Array]], clean: Seen, labels: Indices) -> Array:
    known, new = map(np.hstack, zip(*blocks, strict=True))
    probabilities, seen = np.zeros((len(new), clean.values.shape[1])), np.unique(labels)
    if len(seen) == 1:
        probabilities[:, seen] = 1
        return probabilities
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")  # Few labels among many classes are usual.
        model = LogisticRegression(C=INVERSE_PENALTY).fit(known, labels, sample_weight=clean.weights)
    probabilities[:, seen] = model.predict_proba(new)
    return probabilities


CLASS_BASELINES: dict[str, Callable[[Seen, Indices, Seen], Array]] = {
    "label shares": label_shares,
    "first pass": first_pass,
    "batch calibration": batch_calibration,
    "logistic on the first pass": logistic_on_first_pass,
    "logistic on the vectors": logistic_on_vectors,
}
