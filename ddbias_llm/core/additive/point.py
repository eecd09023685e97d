"""Many examples: they settle each term's variance, so one estimate does, and the cost grows linearly with them.

With the noise's deviation as the unit, the model is

    latent residual = columns @ coefficients + Normal(0, 1 / weight),    coefficients ~ Normal(0, the term's variance).

Each step is one of Newton's on the coefficients, and one of MacKay's (1992, "Bayesian interpolation") on the variances.
"""

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from sklearn.model_selection import GroupKFold

from ddbias_llm.core.additive.links import Observations
from ddbias_llm.core.additive.posterior import Posterior
from ddbias_llm.core.additive.priors import Draws
from ddbias_llm.core.learner import Array, Indices

STEPS = 6
FOLDS = 10


def fit_point(columns: Array, seen: Observations, draws: Draws, groups: Indices) -> Posterior:
    """Fit the coefficients of `columns` [n, width]. Of the `draws`, only the median variances are used."""
    exact = seen.is_exact
    gram_of_exact = _gram(columns[exact], seen.weight[exact])  # No step changes these rows' part.
    errors = np.zeros(len(columns))
    multiples = np.ones(draws.term_of_column.max() + 1)  # of each term's median variance
    for _ in range(STEPS):
        variances = draws.median_variances * multiples[draws.term_of_column]
        _, curvature, peak = seen.approximate(errors)
        hessian = gram_of_exact + _gram(columns[~exact], curvature[~exact]) + np.diag(1 / variances)
        covariance = np.linalg.inv(hessian)

        # The observed vector is precision * target - peak. Both parts are solved for, to find the precision.
        observed = np.stack([seen.target, peak], axis=1)
        moments = columns.T @ (curvature[:, None] * observed)
        solved = covariance @ moments
        products = (curvature * observed.T) @ observed - moments.T @ solved
        precision = seen.likeliest_precision(products, exact.sum())
        coefficients = solved @ [precision, -1]
        errors = precision * seen.target - columns @ coefficients

        # The prior counts as one more coefficient of its median size.
        effective_counts = np.bincount(draws.term_of_column, 1 - covariance.diagonal() / variances)
        squares = np.bincount(draws.term_of_column, coefficients**2 / draws.median_variances)
        multiples = (squares + 1) / (effective_counts + 1)

    held_out, variance = _hold_out(columns, curvature, observed @ [precision, -1], hessian, groups)
    noise = float(1 / precision)
    return Posterior(seen, noise * coefficients, noise * held_out, noise * np.sqrt(variance), noise, np.zeros(0), None)


def _hold_out(columns: Array, weights: Array, observed: Array, hessian: Array, groups: Indices) -> tuple[Array, Array]:
    """Return each row's prediction without its fold, and the variance of that one's error. The variances stay fixed."""
    predictions, variance = np.zeros(len(columns)), np.ones(len(columns))
    folds = min(FOLDS, groups.max() + 1)
    if folds == 1:
        return predictions, variance
    weighted = weights * observed
    moments = columns.T @ weighted
    for _, held in GroupKFold(folds).split(groups, groups=groups):
        held_columns = columns[held]
        factor = cho_factor(hessian - _gram(held_columns, weights[held]))
        coefficients = cho_solve(factor, moments - held_columns.T @ weighted[held])
        predictions[held] = held_columns @ coefficients
        variance[held] += np.einsum("ij,ji->i", held_columns, cho_solve(factor, held_columns.T))
    return predictions, variance


def _gram(columns: Array, weights: Array) -> Array:
    weighted = columns * np.sqrt(weights)[:, None]
    return weighted.T @ weighted
