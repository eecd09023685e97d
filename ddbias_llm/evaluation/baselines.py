"""The simple rivals. Each maps the clean examples' first pass and labels [n] to predictions for queries [m]."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import RidgeCV
from sklearn.neighbors import KNeighborsRegressor

from ddbias_llm.core.learner import Array, Indices, Output
from ddbias_llm.data.rows import Rows

NEIGHBOURS = 8


class Seen(NamedTuple):
    """What is known of some rows without their labels."""

    values: Array  # [rows], the first pass
    features: Array  # [rows, h]
    lengths: Array  # [rows], in characters

    @classmethod
    def of(cls, output: Output, rows: Rows) -> "Seen":
        """From a batch of one."""
        return cls(output.values[0], output.vectors[0], np.array([len(text) for text in rows.joined]))

    def take(self, rows: Indices) -> "Seen":
        return Seen(*(part[rows] for part in self))


Baseline = Callable[[Seen, Array, Seen], Array]


def median(clean: Seen, labels: Array, queries: Seen) -> Array:
    return np.full(len(queries.values), np.median(labels))


def mean(clean: Seen, labels: Array, queries: Seen) -> Array:
    return np.full(len(queries.values), labels.mean())


def first_pass(clean: Seen, labels: Array, queries: Seen) -> Array:
    return queries.values


def shift(clean: Seen, labels: Array, queries: Seen) -> Array:
    return queries.values + np.mean(labels - clean.values)


def affine(clean: Seen, labels: Array, queries: Seen) -> Array:
    return _least_squares(clean.values[:, None], labels, queries.values[:, None])


def affine_with_length(clean: Seen, labels: Array, queries: Seen) -> Array:
    known, new = (np.column_stack([rows.values, np.log1p(rows.lengths)]) for rows in (clean, queries))
    return _least_squares(known, labels, new)


def isotonic(clean: Seen, labels: Array, queries: Seen) -> Array:
    return IsotonicRegression(out_of_bounds="clip").fit(clean.values, labels).predict(queries.values)


def neighbour_mean(clean: Seen, labels: Array, queries: Seen) -> Array:
    nearest = KNeighborsRegressor(min(NEIGHBOURS, len(labels)), algorithm="brute")
    return queries.values + nearest.fit(clean.features, labels - clean.values).predict(queries.features)


def ridge(clean: Seen, labels: Array, queries: Seen) -> Array:
    """On the labels, with no use of the first pass; the penalty is chosen by leave-one-out error."""
    if len(labels) < 3:
        return median(clean, labels, queries)
    features = clean.features.astype(float)
    penalties = max(features.var(0).sum(), 1e-12) * np.logspace(-3, 3, 13)
    return RidgeCV(penalties).fit(features, labels).predict(queries.features)


def _least_squares(known: Array, labels: Array, new: Array) -> Array:
    """scikit-learn's checks take longer than such a fit, and one is made for each held-out group."""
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
