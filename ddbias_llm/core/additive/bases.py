"""From a block of features [rows, width] to the columns in which a term is linear.

Each basis is fixed by the clean examples, on which its columns have a total variance of about one. Its fields are all
that it depends on, and are saved with a fit.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ddbias_llm.core.learner import Array

MAX_ANCHORS = 400
ROWS_AT_ONCE = 128  # whose differences stay in the processor's cache
ROUNDING = 1e-9  # A feature that varies by less than this share of its size is constant.
LEAST_AGREEMENT = 1e-3  # that a pooled feature counts by
LEAST_COMPONENT = 1e-5  # the variance below which a kernel's component is dropped


@dataclass(frozen=True)
class Line:
    """Standardised features, clipped at `limit` deviations and then mixed. A missing one counts as its mean."""

    centre: Array
    per_unit: Array
    limit: float
    mixing: Array  # [width, columns]

    @classmethod
    def of(cls, block: Array, limit: float = np.inf) -> Self:
        known = np.ma.masked_invalid(block.astype(float))
        centre = known.mean(0).filled(0)
        deviation = known.std(0).filled(0)
        varies = deviation > ROUNDING * (1 + np.abs(centre))
        per_unit = np.divide(1, deviation, out=np.zeros_like(deviation), where=varies)
        return cls(centre, per_unit, limit, np.eye(len(centre)) / np.sqrt(max(varies.sum(), 1)))

    @classmethod
    def pooled(cls, block: Array, limit: float) -> Self:
        """Make one column: the features' mean, in which each counts by how far it agrees with the others."""
        line = cls.of(block, limit)
        columns = line(block)
        sum_of_others = columns.sum(1, keepdims=True) - columns
        agreement = (columns * sum_of_others).mean(0).clip(min=0) + LEAST_AGREEMENT
        pooled_deviation = (columns @ agreement).std() or 1
        return replace(line, mixing=line.mixing @ agreement[:, None] / pooled_deviation)

    def __call__(self, block: Array) -> Array:
        standardised = np.nan_to_num((block - self.centre) * self.per_unit)
        return standardised.clip(-self.limit, self.limit) @ self.mixing


@dataclass(frozen=True)
class Levels:
    """A column for each of the commonest values of one feature. Any other value has no effect."""

    levels: Array

    @classmethod
    def of(cls, block: Array, most: int, *, least_rows: int = 1) -> Self:
        levels, counts = np.unique(block[~np.isnan(block)], return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[:most]
        return cls(levels[commonest[counts[commonest] >= least_rows]])

    def __call__(self, block: Array) -> Array:
        return (block == self.levels).astype(float)


@dataclass(frozen=True)
class Smooth:
    """The principal components of an RBF kernel (Schölkopf, Smola and Müller 1998).

    They are exact up to `MAX_ANCHORS` examples. Past that they are Nyström's approximation from so many.
    """

    centre: Array
    anchors: Array  # [anchors, width], less the centre
    reach: float  # the squared distance at which the kernel falls to 1 / e
    mean: Array  # of each anchor's kernel
    projection: Array  # [anchors, columns]

    @classmethod
    def of(cls, block: Array, width: float) -> Self:
        """`width` is in mean squared distances. A wide kernel is nearly linear, but bounded far from the examples."""
        chosen = block[np.linspace(0, len(block) - 1, min(len(block), MAX_ANCHORS)).astype(int)]
        centre = chosen.mean(0, dtype=float)
        anchors = (chosen - centre).astype(np.result_type(block, np.float32))
        reach = max(2 * width * float((anchors.astype(float) ** 2).sum(1).mean()), 1e-12)
        kernel = _rbf(chosen, centre, anchors, reach)
        mean = kernel.mean(0)
        centred = kernel - mean - mean[:, None] + mean.mean()
        values, vectors = np.linalg.eigh(width * centred)
        kept = values > LEAST_COMPONENT * len(values)
        projection = width * vectors[:, kept] / np.sqrt(values[kept])
        return cls(centre, anchors, reach, mean, np.ascontiguousarray(projection))  # as when it is loaded

    def __call__(self, block: Array) -> Array:
        return (_rbf(block, self.centre, self.anchors, self.reach) - self.mean) @ self.projection


Basis = Line | Levels | Smooth


def effect(basis: Basis, block: Array, coefficients: Array) -> Array:
    """Return the columns times their coefficients. A kernel's many columns are never formed."""
    if not len(coefficients):  # The block was the same in all examples.
        return np.zeros(len(block))
    if isinstance(basis, Smooth):
        return replace(basis, projection=basis.projection @ coefficients)(block)
    return basis(block) @ coefficients


def _rbf(block: Array, centre: Array, anchors: Array, reach: float) -> Array:
    """Return the kernel between each row and each anchor."""
    anchors = anchors.astype(float)
    norms = np.vecdot(anchors, anchors)
    parts = []
    for part in np.array_split(block, 1 + len(block) // ROWS_AT_ONCE):
        rows = part - centre
        squared = np.vecdot(rows, rows)[:, None] + norms - 2 * (rows @ anchors.T)
        parts.append(np.exp(squared.clip(min=0) / -reach))
    return np.concatenate(parts)
