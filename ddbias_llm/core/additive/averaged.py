"""Few examples: a Gaussian process for each draw of the prior, averaged by marginal likelihood.

With the noise's deviation as the unit, the model for one draw is

    latent residual = columns @ coefficients + Normal(0, 1 / weight),    coefficients ~ Normal(means, variances).

A censored label's likelihood gets Laplace's approximation, and the noise's deviation is set to its likeliest value.
Removing a group changes the predictions and each draw's evidence in closed form, so the held-out predictions are
nested: not even the draws' weights have seen the rows that they predict. See Rasmussen and Williams (2006), "Gaussian
Processes for Machine Learning", sections 3.4 and 5.4.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from ddbias_llm.core.additive.links import Observations, Parabolas
from ddbias_llm.core.additive.posterior import Evidence, Posterior
from ddbias_llm.core.additive.priors import Draws
from ddbias_llm.core.folds import members_by_size
from ddbias_llm.core.learner import Array, Indices

NEWTON_STEPS = 6
CLOSE_ENOUGH = 0.03  # in deviations of the noise


class _Process(NamedTuple):
    """Each draw's Gaussian process, with the censored labels approximated around their likeliest errors.

    In units of the noise, the observed vector is precision * target - peak. The precision is not known yet, so those
    two are kept as a pair of columns, and everything is solved for both.
    """

    prior_mean: Array  # [draws, n], of the latent residuals
    parabolas: Parabolas  # each part [draws, n]
    covariance: Array  # [draws, n, n]
    observed: Array  # [draws, n, 2]
    solved: Array  # [draws, n, 2], the inverse of the covariance times the observed
    products: Array  # [draws, 2, 2], the observed times the solved
    dual: Array  # [draws, n], the solved pair combined at the likeliest precision


def fit_averaged(columns: Array, seen: Observations, draws: Draws, groups: Indices) -> Posterior:
    """Fit the coefficients of `columns` [n, width]. The rows of one of the `groups` are held out together."""
    process = _fit_process(columns, seen, draws)
    # The part of each draw's log prior and log likelihood that does not depend on the noise's deviation.
    by_row = process.parabolas.height - np.log(process.parabolas.curvature) / 2
    constant = draws.log_weights + by_row.sum(1) - np.linalg.slogdet(process.covariance).logabsdet / 2
    log_joint, noise = _at_likeliest_noise(seen, process.products, constant, seen.is_exact.sum())
    weights = softmax(log_joint)
    coefficients = draws.means + draws.variances * (noise[:, None] * process.dual @ columns)

    held_out, deviation, held_out_evidence = _hold_out(process, seen, constant, by_row, groups)
    evidence = Evidence(float(logsumexp(log_joint)), held_out_evidence)
    return Posterior(seen, weights @ coefficients, held_out, deviation, float(weights @ noise), weights, evidence)


def _fit_process(columns: Array, seen: Observations, draws: Draws) -> _Process:
    """Find each draw's likeliest errors by Newton's method. Without censored labels one step is exact."""
    kernels = (columns * draws.variances[:, None]) @ columns.T
    prior_mean = draws.means @ columns.T
    errors = np.zeros_like(prior_mean)
    for _ in range(NEWTON_STEPS):
        parabolas = seen.approximate(errors)
        covariance = kernels + np.eye(len(columns)) / parabolas.curvature[:, None]
        observed = np.stack([seen.target - prior_mean, parabolas.peak], axis=-1)
        solved = np.linalg.solve(covariance, observed)
        products = observed.mT @ solved
        precision = seen.likeliest_precision(products, seen.is_exact.sum())
        dual = precision[:, None] * solved[..., 0] - solved[..., 1]

        earlier_errors, errors = errors, parabolas.peak + dual / parabolas.curvature
        if np.abs(errors - earlier_errors)[:, ~seen.is_exact].max(initial=0) < CLOSE_ENOUGH:
            break
    return _Process(prior_mean, parabolas, covariance, observed, solved, products, dual)


def _at_likeliest_noise(seen: Observations, products: Array, constant: Array, exact_rows: Array) -> tuple[Array, Array]:
    """Return the log of each draw's prior times its likelihood, and the deviation of the noise at which that holds."""
    precision = seen.likeliest_precision(products, exact_rows)
    misfit = precision**2 * products[..., 0, 0] - 2 * precision * products[..., 0, 1] + products[..., 1, 1]
    return constant + exact_rows * np.log(precision) - misfit / 2, 1 / precision


def _hold_out(
    process: _Process, seen: Observations, constant: Array, by_row: Array, groups: Indices
) -> tuple[Array, Array, Array]:
    """Return each row's prediction without its group, the deviation of its error, and the other rows' evidence."""
    inverse = np.linalg.inv(process.covariance)
    predictions, deviations, evidence = np.zeros((3, len(groups)))
    for rows in members_by_size(groups):  # All groups of one size go together, as an array [groups, size].
        block = inverse[:, rows[:, :, None], rows[:, None]]
        error_covariance = np.linalg.inv(block)  # [draws, groups, size, size]
        errors = error_covariance @ process.solved[:, rows]

        products = process.products[:, None] - process.solved[:, rows].mT @ errors
        others_constant = constant[:, None] - by_row[:, rows].sum(-1) - np.linalg.slogdet(block).logabsdet / 2
        exact_rows = seen.is_exact.sum() - seen.is_exact[rows].sum(-1)
        log_joint, noise = _at_likeliest_noise(seen, products, others_constant, exact_rows)
        evidence[rows] = logsumexp(log_joint, axis=0)[:, None]

        weights, noise = softmax(log_joint, axis=0)[..., None], noise[..., None]
        fitted = process.observed[:, rows] - errors
        means = process.prior_mean[:, rows] + fitted[..., 0] - noise * fitted[..., 1]
        fit_variance = np.einsum("dgii->dgi", error_covariance) - 1 / process.parabolas.curvature[:, rows]
        variances = noise**2 * (1 + fit_variance.clip(min=0))
        predictions[rows] = (weights * means).sum(0)
        deviations[rows] = np.sqrt((weights * (variances + (means - predictions[rows]) ** 2)).sum(0))
    return predictions, deviations, evidence
