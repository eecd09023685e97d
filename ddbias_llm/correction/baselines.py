"""The simple baselines. Each maps the clean examples' first pass and labels [n] to predictions for queries [m].

They give what scikit-learn's estimators give. Those are not used, because their checks take several times as long as
such small fits, and one is made for each held-out group.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from ddbias_llm.learner import Array, Indices

NEIGHBOURS = 8
PENALTIES = np.logspace(-3, 3, 13)  # times the features' total variance
MIN_LABELS_FOR_RIDGE = 3
ROWS_AT_ONCE = 512


class Seen(NamedTuple):
    """What is known of some rows without their labels."""

    values: Array  # [rows], the first pass
    features: Array  # [rows, h]
    lengths: Array  # [rows], in characters
    weights: Array | None = None  # [rows], inverse to their chances of a label; None if equal

    def take(self, rows: Indices) -> "Seen":
        return Seen(
            self.values[rows],
            self.features[rows],
            self.lengths[rows],
            None if self.weights is None else self.weights[rows],
        )


Baseline = Callable[[Seen, Array, Seen], Array]


def median(clean: Seen, labels: Array, queries: Seen) -> Array:
    """Give every query the median label."""
    if clean.weights is None:
        return np.full(len(queries.values), np.median(labels))
    return np.full(len(queries.values), np.quantile(labels, 0.5, weights=clean.weights, method="inverted_cdf"))


def mean(clean: Seen, labels: Array, queries: Seen) -> Array:
    """Give every query the mean label."""
    return np.full(len(queries.values), np.average(labels, weights=clean.weights))


def first_pass(clean: Seen, labels: Array, queries: Seen) -> Array:
    """Leave the first pass as it is."""
    return queries.values


def shift(clean: Seen, labels: Array, queries: Seen) -> Array:
    """Add the mean residual."""
    return queries.values + np.average(labels - clean.values, weights=clean.weights)


def affine(clean: Seen, labels: Array, queries: Seen) -> Array:
    """Fit a straight line from the first pass to the labels."""
    return _least_squares(clean.values[:, None], labels, queries.values[:, None], clean.weights)


def affine_with_length(clean: Seen, labels: Array, queries: Seen) -> Array:
    """Regress the labels on the first pass and the logarithm of the text's length."""
    known, new = (np.column_stack([rows.values, np.log1p(rows.lengths)]) for rows in (clean, queries))
    return _least_squares(known, labels, new, clean.weights)


def isotonic(clean: Seen, labels: Array, queries: Seen) -> Array:
    """Fit the best rising function of the first pass, which is straight between the examples and level beyond them."""
    values, value_of = np.unique(clean.values, return_inverse=True)
    weights = _ones_unless(clean.weights, len(labels))
    counts = np.bincount(value_of, weights)
    mean_labels = np.bincount(value_of, weights * labels) / counts
    return np.interp(queries.values, values, isotonic_regression(mean_labels, weights=counts).x)


def neighbour_mean(clean: Seen, labels: Array, queries: Seen) -> Array:
    """Add the mean residual of the examples whose features are nearest."""
    known = clean.features.astype(float)
    residuals, squared_lengths = labels - clean.values, np.vecdot(known, known)
    weights, corrections = _ones_unless(clean.weights, len(labels)), []
    for part in np.array_split(queries.features, 1 + len(queries.values) // ROWS_AT_ONCE):
        ordering = squared_lengths - 2 * part @ known.T  # the squared distance, less the query's own squared length
        nearest = np.argsort(ordering, kind="stable")[:, :NEIGHBOURS]
        corrections.append(np.average(residuals[nearest], 1, weights[nearest]))
    return queries.values + np.concatenate(corrections)


def ridge(clean: Seen, labels: Array, queries: Seen) -> Array:
    """Regress the labels on the features, without the first pass. The penalty has the least leave-one-out error.

    That error has a closed form for all penalties (Rifkin and Lippert 2007, "Notes on regularized least squares").
    """
    if len(labels) < MIN_LABELS_FOR_RIDGE:
        return median(clean, labels, queries)
    weights = _ones_unless(clean.weights, len(labels))
    centre, mean_label = weights @ clean.features / len(labels), weights @ labels / len(labels)
    roots = np.sqrt(weights)
    features, centred_labels = roots[:, None] * (clean.features - centre), roots * (labels - mean_label)
    variances, components = _principal_components(features)
    penalties = max(variances.sum() / len(labels), 1e-12) * PENALTIES
    kept = variances / (variances + penalties[:, None])  # [penalties, components]
    projections = centred_labels @ components
    leverages = weights / len(labels) + kept @ components.T**2
    left_out_errors = (centred_labels - (kept * projections) @ components.T) / (1 - leverages)
    penalty = penalties[np.argmin((left_out_errors**2).sum(1))]
    coefficients = components @ (projections / (variances + penalty)) @ features
    return mean_label + queries.features @ coefficients - centre @ coefficients


def _principal_components(centred: Array) -> tuple[Array, Array]:
    """Return the squared singular values above zero and their left vectors, by way of the smaller Gram matrix."""
    is_wide = centred.shape[0] <= centred.shape[1]
    values, vectors = np.linalg.eigh(centred @ centred.T if is_wide else centred.T @ centred)
    real = values > 1e-12 * values.max()
    values, vectors = values[real], vectors[:, real]
    return values, vectors if is_wide else centred @ vectors / np.sqrt(values)


def _ones_unless(weights: Array | None, count: int) -> Array:
    """Return a weight for each row, with a mean of 1."""
    return np.ones(count) if weights is None else weights / weights.mean()


def _least_squares(known: Array, labels: Array, new: Array, weights: Array | None) -> Array:
    known, new = known - known[0], new - known[0]  # so that a constant column is exactly zero
    centre, mean_label = np.average(known, 0, weights), np.average(labels, weights=weights)
    roots = np.sqrt(_ones_unless(weights, len(labels)))
    slopes = np.linalg.lstsq(roots[:, None] * (known - centre), roots * (labels - mean_label), rcond=1e-6)[0]
    return mean_label + (new - centre) @ slopes


BASELINES: dict[str, Baseline] = {
    "clean median": median,
    "clean mean": mean,
    "first pass": first_pass,
    "mean shift": shift,
    "affine": affine,
    "affine with length": affine_with_length,
    "isotonic": isotonic,
    "neighbours' mean residual": neighbour_mean,
    "ridge on the labels": ridge,
}
