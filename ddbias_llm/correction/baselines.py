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

    def take(self, rows: Indices) -> "Seen":
        return Seen(*(part[rows] for part in self))


Baseline = Callable[[Seen, Array, Seen], Array]


def median(clean: Seen, labels: Array, queries: Seen) -> Array:
    """Give every query the median label."""
    return np.full(len(queries.values), np.median(labels))


def mean(clean: Seen, labels: Array, queries: Seen) -> Array:
    """Give every query the mean label."""
    return np.full(len(queries.values), labels.mean())


def first_pass(clean: Seen, labels: Array, queries: Seen) -> Array:
    """Leave the first pass as it is."""
    return queries.values


def shift(clean: Seen, labels: Array, queries: Seen) -> Array:
    """Add the mean residual."""
    return queries.values + np.mean(labels - clean.values)


def affine(clean: Seen, labels: Array, queries: Seen) -> Array:
    """Fit a straight line from the first pass to the labels."""
    return _least_squares(clean.values[:, None], labels, queries.values[:, None])


def affine_with_length(clean: Seen, labels: Array, queries: Seen) -> Array:
    """Regress the labels on the first pass and the logarithm of the text's length."""
    known, new = (np.column_stack([rows.values, np.log1p(rows.lengths)]) for rows in (clean, queries))
    return _least_squares(known, labels, new)


def isotonic(clean: Seen, labels: Array, queries: Seen) -> Array:
    """Fit the best rising function of the first pass, which is straight between the examples and level beyond them."""
    values, value_of, counts = np.unique(clean.values, return_inverse=True, return_counts=True)
    mean_labels = np.bincount(value_of, labels) / counts
    return np.interp(queries.values, values, isotonic_regression(mean_labels, weights=counts).x)


def neighbour_mean(clean: Seen, labels: Array, queries: Seen) -> Array:
    """Add the mean residual of the examples whose features are nearest."""
    known = clean.features.astype(float)
    residuals, squared_lengths = labels - clean.values, np.vecdot(known, known)
    corrections = []
    for part in np.array_split(queries.features, 1 + len(queries.values) // ROWS_AT_ONCE):
        ordering = squared_lengths - 2 * part @ known.T  # the squared distance, less the query's own squared length
        corrections.append(residuals[np.argsort(ordering, kind="stable")[:, :NEIGHBOURS]].mean(1))
    return queries.values + np.concatenate(corrections)


def ridge(clean: Seen, labels: Array, queries: Seen) -> Array:
    """Regress the labels on the features, without the first pass. The penalty has the least leave-one-out error.

    That error has a closed form for all penalties (Rifkin and Lippert 2007, "Notes on regularized least squares").
    """
    if len(labels) < MIN_LABELS_FOR_RIDGE:
        return median(clean, labels, queries)
    centre = clean.features.mean(0, dtype=float)
    features, centred_labels = clean.features - centre, labels - labels.mean()
    variances, components = _principal_components(features)
    penalties = max(variances.sum() / len(labels), 1e-12) * PENALTIES
    kept = variances / (variances + penalties[:, None])  # [penalties, components]
    projections = centred_labels @ components
    leverages = 1 / len(labels) + kept @ components.T**2
    left_out_errors = (centred_labels - (kept * projections) @ components.T) / (1 - leverages)
    penalty = penalties[np.argmin((left_out_errors**2).sum(1))]
    coefficients = components @ (projections / (variances + penalty)) @ features
    return labels.mean() + queries.features @ coefficients - centre @ coefficients


def _principal_components(centred: Array) -> tuple[Array, Array]:
    """Return the squared singular values above zero and their left vectors, by way of the smaller Gram matrix."""
    is_wide = centred.shape[0] <= centred.shape[1]
    values, vectors = np.linalg.eigh(centred @ centred.T if is_wide else centred.T @ centred)
    real = values > 1e-12 * values.max()
    values, vectors = values[real], vectors[:, real]
    return values, vectors if is_wide else centred @ vectors / np.sqrt(values)


def _least_squares(known: Array, labels: Array, new: Array) -> Array:
    known, new = known - known[0], new - known[0]  # so that a constant column is exactly zero
    centre = known.mean(0)
    return labels.mean() + (new - centre) @ np.linalg.lstsq(known - centre, labels - labels.mean(), rcond=1e-6)[0]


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
