"""Totals, means and variances for rows that come in groups, such as the answers to one question.

Rows of one group may be correlated in any way, and different groups are independent. To first order, an estimate's
error is the sum of its rows' influences, each of which is a row's weight times its residual. Its variance is then

    variance = the sum over the groups of (the total of a group's influences)²

This is the cluster-robust variance of Liang and Zeger (1986). Residuals are smaller than the errors that they stand
for, so with few groups it is too small. There are two remedies: a factor of G / (G - 1) for G groups (CR1), and
`undo_leverage` (CR2). Cameron and Miller (2015), "A practitioner's guide to cluster-robust inference", compare them.

Groups are given as codes that count from 0.
"""

import numpy as np
from scipy import sparse

from ddbias_llm.learner import Array, Indices

ROUNDING = 1e-9  # A smaller difference between numbers of about 1 is an error of floating point.
TINY = 1e-12  # A smaller variance or weight counts as none.
LEAST_RESIDUAL_SHARE = 1e-10  # of an error's variance, that a fit is taken to leave in the residual


def relative_weights(weights: Array | None) -> Array | None:
    """Scale the rows' weights to a mean of 1. Equal weights are the same as none."""
    if weights is None or np.ptp(weights) <= ROUNDING * weights.max():
        return None
    shares = weights / weights.max()
    return shares / shares.mean()


def effective_share(weights: Array | None) -> float:
    """Return what a weighted row is worth on average, beside a row of a simple random sample (Kish 1965).

    >>> effective_share(np.array([1.0, 3.0]))
    0.8
    """
    return 1.0 if weights is None else float(weights.mean() ** 2 / np.mean(weights**2))


def in_random_rows(weights: Array | None, count: int) -> Array:
    """Return what each of `count` rows is worth beside a row of a simple random sample."""
    return np.ones(count) if weights is None else weights * effective_share(weights)


def standard_error(values: Array, groups: Indices, weights: Array | None = None) -> tuple[float, int]:
    """Return the cluster-robust standard error of a mean, and its degrees of freedom. With one group it is infinite.

    With `weights` it is that of the weighted mean, and the degrees of freedom go by the groups' effective number.

    >>> standard_error(np.array([1.0, 1.0, 3.0, 3.0]), np.array([0, 0, 1, 1]))
    (1.0, 1)
    """
    group_count = len(np.unique(groups))
    if group_count == 1:
        return np.inf, 1
    if weights is not None:
        shares, codes = weights / weights.sum(), np.unique(groups, return_inverse=True)[1]
        group_shares = np.bincount(codes, shares)
        # A heavy group draws the mean to itself, and so hides a part of its own error.
        influences = shares * (values - shares @ values) / np.sqrt(1 - group_shares[codes]).clip(min=TINY)
        return float(np.sqrt(clustered_variance(influences, codes))), max(round(1 / (group_shares**2).sum()) - 1, 1)
    variance = clustered_variance(values - values.mean(), groups, group_count)
    return float(np.sqrt(variance)) / len(values), group_count - 1


def clustered_variance(influences: Array | sparse.csr_array, groups: Indices, group_count: int = 1) -> Array:
    """Return each estimate's variance from `influences` [rows] or [rows, estimates]. A `group_count` makes it CR1."""
    return (group_totals(influences, groups) ** 2).sum(0) * _small_sample_factor(group_count)


def clustered_covariance(influences: sparse.csr_array, groups: Indices, group_count: int = 1) -> Array:
    """Return the estimates' covariance matrix from `influences` [rows, estimates]. A `group_count` makes it CR1."""
    totals = indicators(groups).T @ influences
    return (totals.T @ totals).toarray() * _small_sample_factor(group_count)


def _small_sample_factor(group_count: int) -> float:
    return group_count / max(group_count - 1, 1)


def undo_leverage(weights: Array, basis: Array, groups: Indices) -> Array:
    """Enlarge the rows' `weights` [rows, estimates] by as much as least squares shrinks each group's residuals.

    This is the CR2 correction of Bell and McCaffrey (2002). `basis` is an orthonormal basis of the design's columns.
    """
    enlarged = weights.copy()
    for rows in np.split(np.argsort(groups), np.bincount(groups).cumsum()[:-1]):
        axes, singular_values, _ = np.linalg.svd(basis[rows], full_matrices=False)
        growth = (1 - singular_values**2).clip(LEAST_RESIDUAL_SHARE) ** -0.5 - 1
        enlarged[rows] += axes * growth @ (axes.T @ weights[rows])
    return enlarged


def draw_normal(covariance: Array, count: int, rng: np.random.Generator) -> Array:
    """Draw an array [count, variables] from a centred normal distribution, whose covariance may be singular."""
    variances, axes = np.linalg.eigh(covariance)
    variances[variances < TINY * variances.max()] = 0
    return rng.standard_normal((count, len(variances))) * np.sqrt(variances) @ axes.T


def standardised(values: Array) -> Array:
    """Give each column a mean of 0 and a deviation of 1. What is missing, or never varies, becomes 0."""
    known = np.ma.masked_invalid(values)
    deviations = np.ma.masked_less(known.std(0), TINY)
    return np.ma.filled((known - known.mean(0)) / deviations, 0)


# Totals and means by group


def group_totals(values: Array | sparse.csr_array, groups: Indices) -> Array:
    """Add up `values` [rows] or [rows, columns] within each group. A sparse matrix gives a sparse one."""
    return np.bincount(groups, values).astype(float) if values.ndim == 1 else indicators(groups).T @ values


def centred(values: Array, groups: Indices) -> Array:
    """Take from each value the mean of the known values of its group."""
    counts = np.bincount(groups, np.isfinite(values))
    return values - (np.bincount(groups, np.nan_to_num(values)) / counts.clip(1))[groups]


def indicators(groups: Indices) -> sparse.csr_array:
    """Return a matrix [rows, groups] that has a 1 at each row's group."""
    shape = len(groups), groups.max(initial=-1) + 1
    return sparse.csr_array((np.ones(len(groups)), (np.arange(len(groups)), groups)), shape=shape)


def averaging(groups: Indices) -> sparse.csr_array:
    """Return a matrix [groups, rows] that averages the rows of each group."""
    sizes = np.bincount(groups)
    return sparse.csr_array((1 / sizes[groups], (groups, np.arange(len(groups)))), shape=(len(sizes), len(groups)))


def scaled_rows(matrix: sparse.csr_array, factors: Array) -> sparse.csr_array:
    """Multiply each row of a sparse matrix by its factor."""
    return sparse.csr_array(sparse.diags_array(factors) @ matrix)
