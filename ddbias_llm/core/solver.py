"""The limit of the residual prompt: a penalised least-squares fit of the residuals on the learner's features."""

import numpy as np
from scipy.stats import median_abs_deviation

from ddbias_llm.core.gaussian import AveragedRidge
from ddbias_llm.core.kernels import Kernels
from ddbias_llm.core.learner import Array, Flags, Indices, Inputs, Output

PROXY_VARIANCES = (0.3, 10.0)
MIN_EXAMPLES_FOR_OUTLIERS = 8
OUTLIER_DEVIATIONS = 2.5
SUSPECT_DEVIATIONS = 4.0


class ResidualSolver:
    """A Gaussian process on the residuals, averaged over `Kernels` and penalties.

    `suspect` [batch, n] marks labels that the other examples contradict; like milder outliers, they are pulled in
    before the final fit, which is to `winsorised`.

    A `proxy` [batch, n, p] enters as a linear covariate that is zero for every query. Its `effect` on each clean
    example is taken out of `winsorised` and `held_out`.
    """

    def __init__(
        self, clean: Output, residuals: Array, groups: Indices, *, fix_slope: Flags, proxy: Array | None = None
    ) -> None:
        self._kernels = Kernels(clean, fix_slope)
        kernels = self._kernels.of(clean)
        if proxy is not None:
            centred = proxy - proxy.mean(1, keepdims=True)
            kernels = (kernel + variance * centred @ centred.mT for kernel in kernels for variance in PROXY_VARIANCES)
        ridge = AveragedRidge(kernels, groups)
        self.winsorised, self.suspect = _winsorise(residuals, ridge.fit(residuals).held_out)
        dual, self.held_out = ridge.fit(self.winsorised)
        # [kernels, proxy variances, batch, n]
        dual = dual.reshape(-1, 1 if proxy is None else len(PROXY_VARIANCES), *residuals.shape)
        self._dual = dual.sum(1)

        self.effect, self._offset = np.zeros_like(residuals), np.zeros((len(residuals), 1))
        if proxy is not None:
            slopes = centred.mT @ np.tensordot(PROXY_VARIANCES, dual.sum(0), 1)[..., None]
            self.effect = (proxy @ slopes)[..., 0]
            self._offset = -self.effect.mean(1, keepdims=True)
            self.winsorised, self.held_out = self.winsorised - self.effect, self.held_out - self.effect

    def predict(self, queries: Inputs, first: Output, /) -> Array:
        pairs = zip(self._kernels.of(first), self._dual, strict=True)
        return self._offset + sum(np.einsum("bmn,bn->bm", kernel, dual) for kernel, dual in pairs)


def _winsorise(residuals: Array, expected: Array) -> tuple[Array, Flags]:
    errors = residuals - expected
    deviation = median_abs_deviation(errors, axis=1, scale="normal")[:, None]
    deviation[(deviation == 0) | (errors.shape[1] < MIN_EXAMPLES_FOR_OUTLIERS)] = np.inf
    middle, reach = np.median(errors, axis=1, keepdims=True), OUTLIER_DEVIATIONS * deviation
    suspect = np.abs(errors - middle) > SUSPECT_DEVIATIONS * deviation
    return expected + errors.clip(middle - reach, middle + reach), suspect
