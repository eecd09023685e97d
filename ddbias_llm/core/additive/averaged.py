"""Few examples: a Gaussian process for each draw of the prior, averaged by marginal likelihood.

Censored labels get Laplace's approximation, and the noise is profiled out. Removing a group changes each draw's
evidence in closed form, so the held-out predictions are nested: not even the weights have seen the rows they predict.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from ddbias_llm.core.additive.links import Observations
from ddbias_llm.core.additive.priors import Draws
from ddbias_llm.core.folds import members_by_size
from ddbias_llm.core.learner import Array, Indices

NEWTON_STEPS = 6
CLOSE_ENOUGH = 0.03  # in deviations of the noise


class Evidence(NamedTuple):
    """The log of the labels' marginal likelihood, up to a constant that depends on the observations alone."""

    whole: float
    held_out: Array  # [n], of the labels outside each one's group


class Posterior(NamedTuple):
    seen: Observations  # to which it was fitted
    coefficients: Array  # [columns]
    held_out: Array  # [n], each latent residual as predicted without its group
    deviation: Array  # [n], of the error of that
    noise: float  # the part of it that more examples would not remove
    weights: Array  # [draws], or empty where one estimate stands for them
    evidence: Evidence | None  # where there are such weights


def fit_averaged(columns: Array, seen: Observations, draws: Draws, groups: Indices) -> Posterior:
    n, exact = len(columns), seen.side == 0
    kernels = (columns * draws.variances[:, None]) @ columns.T  # [draws, n, n]
    expected = draws.means @ columns.T
    targets, errors = seen.target - expected, np.zeros_like(expected)
    for _ in range(NEWTON_STEPS):
        height, curvature, peak = seen.approximate(errors)
        covariance, sides = kernels + np.eye(n) / curvature[:, None], np.stack([targets, peak], axis=-1)
        solved = np.linalg.solve(covariance, sides)  # [draws, n, 2]
        forms = sides.mT @ solved
        precision = seen.precision(forms[:, 0, 0], forms[:, 0, 1], exact.sum())
        dual = precision[:, None] * solved[..., 0] - solved[..., 1]
        errors, before = peak + dual / curvature, errors
        if np.abs(errors - before)[:, ~exact].max(initial=0) < CLOSE_ENOUGH:
            break

    def evidence(forms: Array, rest: Array, exact_rows: Array) -> tuple[Array, Array]:
        """Return the log of each draw's prior times its likelihood, and its noise's deviation."""
        h = seen.precision(forms[..., 0, 0], forms[..., 0, 1], exact_rows)
        misfit = h**2 * forms[..., 0, 0] - 2 * h * forms[..., 0, 1] + forms[..., 1, 1]
        return rest + exact_rows * np.log(h) - misfit / 2, 1 / h

    inverse, by_row = np.linalg.inv(covariance), height - np.log(curvature) / 2
    rest = draws.log_weights + by_row.sum(1) - np.linalg.slogdet(covariance).logabsdet / 2
    log_joint, noise = evidence(forms, rest, exact.sum())
    draw_weights, whole_evidence = softmax(log_joint), float(logsumexp(log_joint))
    coefficients = draw_weights @ (draws.means + draws.variances * (noise[:, None] * dual @ columns))
    mean_noise = float(draw_weights @ noise)

    held_out, deviation, held_out_evidence = np.zeros((3, n))
    for rows in members_by_size(groups):  # [groups, size]
        block = inverse[:, rows[:, :, None], rows[:, None]]
        spread = np.linalg.inv(block)  # of the group's errors, [draws, groups, size, size]
        missed = spread @ solved[:, rows]
        log_joint, noise = evidence(
            forms[:, None] - solved[:, rows].mT @ missed,
            rest[:, None] - by_row[:, rows].sum(-1) - np.linalg.slogdet(block).logabsdet / 2,
            exact.sum() - exact[rows].sum(-1),
        )
        held_out_evidence[rows] = logsumexp(log_joint, axis=0)[:, None]
        weights = softmax(log_joint, axis=0)[..., None]
        noise, fitted = noise[..., None], sides[:, rows] - missed
        means = expected[:, rows] + fitted[..., 0] - noise * fitted[..., 1]
        variances = noise**2 * (1 + (np.einsum("dgii->dgi", spread) - 1 / curvature[:, rows]).clip(min=0))
        held_out[rows] = (weights * means).sum(0)
        deviation[rows] = np.sqrt((weights * (variances + (means - held_out[rows]) ** 2)).sum(0))
    return Posterior(
        seen, coefficients, held_out, deviation, mean_noise, draw_weights, Evidence(whole_evidence, held_out_evidence)
    )
