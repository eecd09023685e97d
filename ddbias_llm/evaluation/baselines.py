"""The simple rivals. Each maps the clean examples' first pass and labels [n] to predictions for queries [m]."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.neighbors import KNeighborsRegressor

from ddbias_llm.core.learner import Array, Indices, Output

NEIGHBOURS = 8


class Seen(NamedTuple):
    """What a model made of some rows."""

    values: Array  # [rows]
    features: Array  # [rows, h]

    @classmethod
    def of(cls, output: Output) -> "Seen":
        """From a batch of one."""
        return cls(output.values[0], output.vectors[0])

    def take(self, rows: Indices) -> "Seen":
        return Seen(self.values[rows], self.features[rows])


Baseline = Callable[[Seen, Array, Seen], Array]


def median(clean: Seen, labels: Array, queries: Seen) -> Array:
    return np.full(len(queries.values), np.median(labels))


def first_pass(clean: Seen, labels: Array, queries: Seen) -> Array:
    return queries.values


def shift(clean: Seen, labels: Array, queries: Seen) -> Array:
    return queries.values + np.mean(labels - clean.values)


def affine(clean: Seen, labels: Array, queries: Seen) -> Array:
    return LinearRegression().fit(clean.values[:, None], labels).predict(queries.values[:, None])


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


BASELINES: dict[str, Baseline] = {
    "clean median": median,
    "first pass": first_pass,
    "mean shift": shift,
    "affine": affine,
    "isotonic": isotonic,
    "neighbours' mean residual": neighbour_mean,
    "ridge on the labels": ridge,
}
