"""Whether a model's residuals depend on its features: a permutation HSIC test.

The test shows whether model and sample disagree. Under a biased model, clean examples fail it and confounded ones pass;
so it is evidence of bias, and no proof that a set is clean.
"""

import numpy as np

from ddbias_llm.core.learner import Array, Indices

PERMUTATIONS = 999


def hsic_p_value(distances: Array, residuals: Array, groups: Indices, seed: int = 0) -> float:
    """`distances` [n, n] are squared, with a mean of about one. Each group counts once, by its mean.

    The kernel on the residuals is linear and the diagonal is left out, so that unequal variances do not pass for bias.
    In small samples they still can under permutation, so the p-value is at least that of flipping signs.
    """
    members = np.unique(groups)[:, None] == groups
    averaging = members / members.sum(1, keepdims=True)
    kernel, means = averaging @ np.exp(-distances) @ averaging.T, averaging @ residuals
    kernel = kernel - kernel.mean(0) - kernel.mean(1, keepdims=True) + kernel.mean()
    np.fill_diagonal(kernel, 0)
    rng, copies = np.random.default_rng(seed), np.tile(means - means.mean(), (PERMUTATIONS, 1))
    observed, p_values = copies[0] @ kernel @ copies[0], []
    for resampled in (rng.permuted(copies, axis=1), copies * rng.choice([-1, 1], copies.shape)):
        statistics = ((resampled @ kernel) * resampled).sum(1)
        p_values.append((1 + np.sum(statistics >= observed - 1e-12 * abs(observed))) / (1 + PERMUTATIONS))
    return float(max(p_values))
