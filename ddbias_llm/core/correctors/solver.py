"""The limit of the residual prompt: a penalised least-squares fit of the residuals on the learner's features."""

from typing import NamedTuple

import numpy as np
from scipy.stats import median_abs_deviation

from ddbias_llm.core.correctors.ridge import AveragedRidge
from ddbias_llm.core.kernels import Kernels
from ddbias_llm.core.learner import Array, Flags, Indices, Output

PROXY_VARIANCES = (0.3, 10.0)
MIN_EXAMPLES_FOR_OUTLIERS = 8
OUTLIER_DEVIATIONS = 2.5
SUSPECT_DEVIATIONS = 4.0


class Solution(NamedTuple):
    """Arrays are [batch, n] unless noted. The proxy's `effect` is already out of `held_out` and `winsorised`."""

    dual: Array  # [kernels, batch, n]
    held_out: Array  # each residual as predicted without its group
    winsorised: Array  # the residuals with outliers pulled in, to which `dual` is fitted
    suspect: Flags  # labels that the other examples contradict
    effect: Array

    def predict(self, kernels: Kernels, first: Output) -> Array:
        pairs = zip(kernels.of(first), self.dual, strict=True)
        return sum(np.einsum("bmn,bn->bm", kernel, dual) for kernel, dual in pairs) - self.effect.mean(1, keepdims=True)


def solve(kernels: Kernels, clean: Output, residuals: Array, groups: Indices, proxy: Array | None = None) -> Solution:
    """A Gaussian process on the residuals, averaged over kernels and penalties.

    A `proxy` [batch, n, p] enters as a linear covariate that is zero for every query.
    """
    matrices = kernels.of(clean)
    if proxy is not None:
        centred = proxy - proxy.mean(1, keepdims=True)
        matrices = (matrix + variance * centred @ centred.mT for matrix in matrices for variance in PROXY_VARIANCES)
    ridge = AveragedRidge(matrices, groups)
    winsorised, suspect = _winsorise(residuals, ridge.fit(residuals).held_out)
    dual, held_out = ridge.fit(winsorised)
    effect = np.zeros_like(residuals)
    if proxy is not None:
        by_variance = dual.reshape(-1, len(PROXY_VARIANCES), *residuals.shape)
        slopes = centred.mT @ np.tensordot(PROXY_VARIANCES, by_variance.sum(0), 1)[..., None]
        dual, effect = by_variance.sum(1), (proxy @ slopes)[..., 0]
    return Solution(dual, held_out - effect, winsorised - effect, suspect, effect)


def _winsorise(residuals: Array, expected: Array) -> tuple[Array, Flags]:
    errors = residuals - expected
    deviation = median_abs_deviation(errors, axis=1, scale="normal")[:, None]
    deviation[(deviation == 0) | (errors.shape[1] < MIN_EXAMPLES_FOR_OUTLIERS)] = np.inf
    middle, reach = np.median(errors, axis=1, keepdims=True), OUTLIER_DEVIATIONS * deviation
    suspect = np.abs(errors - middle) > SUSPECT_DEVIATIONS * deviation
    return expected + errors.clip(middle - reach, middle + reach), suspect
