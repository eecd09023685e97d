"""Many examples: they settle each term's variance, so one estimate does, and the cost grows linearly with them."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from sklearn.model_selection import GroupKFold

from ddbias_llm.core.additive.averaged import Posterior
from ddbias_llm.core.additive.links import Observations
from ddbias_llm.core.additive.priors import Draws
from ddbias_llm.core.learner import Array, Indices

STEPS = 6
FOLDS = 10


def fit_point(columns: Array, seen: Observations, draws: Draws, groups: Indices) -> Posterior:
    """Each step is one of Newton's on the coefficients, and one of MacKay's on the variances."""
    exact, errors, sizes = seen.side == 0, np.zeros(len(columns)), np.ones(draws.owners.max() + 1)
    settled = _gram(columns[exact], seen.weight[exact])
    for _ in range(STEPS):
        variances = draws.typical * sizes[draws.owners]
        _, curvature, peak = seen.approximate(errors)
        matrix = settled + _gram(columns[~exact], curvature[~exact]) + np.diag(1 / variances)
        sides, inverse = np.stack([seen.target, peak], axis=1), np.linalg.inv(matrix)
        moments = columns.T @ (curvature[:, None] * sides)
        solved = inverse @ moments
        forms = (curvature * sides.T) @ sides - moments.T @ solved
        precision = seen.precision(forms[0, 0], forms[0, 1], exact.sum())
        coefficients = solved @ [precision, -1]
        errors = precision * seen.target - columns @ coefficients
        # The prior counts as one more coefficient of its median size.
        used = np.bincount(draws.owners, 1 - inverse.diagonal() / variances)
        sizes = (np.bincount(draws.owners, coefficients**2 / draws.typical) + 1) / (used + 1)

    held_out, variance = np.zeros(len(columns)), np.ones(len(columns))
    if (count := min(FOLDS, groups.max() + 1)) > 1:
        pulls = curvature * (sides @ [precision, -1])
        for _, held in GroupKFold(count).split(groups, groups=groups):
            own = columns[held]
            factor = cho_factor(matrix - _gram(own, curvature[held]))
            held_out[held] = own @ cho_solve(factor, moments @ [precision, -1] - own.T @ pulls[held])
            variance[held] += np.einsum("ij,ji->i", own, cho_solve(factor, own.T))
    noise = float(1 / precision)
    return Posterior(seen, noise * coefficients, noise * held_out, noise * np.sqrt(variance), noise, np.zeros(0), None)


def _gram(columns: Array, weights: Array) -> Array:
    weighted = columns * np.sqrt(weights)[:, None]
    return weighted.T @ weighted
