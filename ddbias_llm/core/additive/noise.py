"""Noise that grows with the first pass, as that of prices and demand does.

The model is deviation ∝ level ** power, the power-of-the-mean variance function of Carroll and Ruppert (1988). Left
out, the few large and noisy rows would pass for a slope.
"""

import numpy as np

from ddbias_llm.core.additive.links import Observations
from ddbias_llm.core.learner import Array

POWERS = np.array([0, 0.5, 1])  # for even noise, counts and amounts
LOG_PRIORS = np.array([0, -2, -2])
LEAST_LEVEL = 0.1  # of the mean level, so that no row is taken to be free of noise
MAX_CENSORED_SHARE = 0.1  # Where more labels lie at an end, the link already lets the noise shrink towards it.


def noise_weights(seen: Observations, held_out: Array, levels: Array) -> Array:
    """Return one over each observation's variance under the likeliest power, with a geometric mean of 1.

    `held_out` has the latent residuals as predicted without their groups, and `levels` the first pass's height above
    the bottom of the range.
    """
    exact = seen.is_exact
    levels = levels.clip(min=0)
    if np.mean(~exact) > MAX_CENSORED_SHARE or not 0 < levels.mean() < np.inf:
        return np.ones(len(levels))
    log_levels = np.log(levels + LEAST_LEVEL * levels.mean())
    weights = np.exp(-2 * np.outer(POWERS, log_levels - log_levels[exact].mean()))  # [powers, observations]
    squared_errors = seen.weight * (seen.target - held_out) ** 2
    variances = (weights * squared_errors)[:, exact].mean(1)
    log_likelihoods = -exact.sum() / 2 * np.log(variances.clip(min=np.finfo(float).tiny))
    return weights[np.argmax(LOG_PRIORS + log_likelihoods)]
