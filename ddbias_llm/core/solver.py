"""The limit of the residual prompt: a penalised least-squares fit of the residuals on the learner's features."""

import numpy as np
from scipy.stats import median_abs_deviation

from ddbias_llm.core.gaussian import AveragedRidge
from ddbias_llm.core.geometry import Geometry
from ddbias_llm.core.learner import Array, Flags, Indices, Inputs, Output

WIDTH = 4.0  # of the RBF kernels, in mean squared distances: nearly linear, but bounded far from the clean set
LATER_VIEW_SHARES = (0.0, 0.25, 0.5)
LINE_VARIANCES = (0.3, 10.0)  # of a shift and a slope on the first pass; a wholly free line is costly without bias
OUTLIER_DEVIATIONS = 2.5
SUSPECT_DEVIATIONS = 4.0


class ResidualSolver:
    """A Gaussian process whose kernel adds RBF kernels on the features to a line in the first pass.

    Where `fix_slope` [batch] is set, the line is only a shift. `suspect` [batch, n] marks labels that the other
    examples contradict; like milder outliers, they are pulled in before the final fit.
    """

    def __init__(self, clean: Output, residuals: Array, groups: Indices, *, fix_slope: Flags) -> None:
        self._geometry = Geometry(clean)
        self._centre, spread = clean.values.mean(1, keepdims=True), clean.values.std(1, keepdims=True)
        sloped = ~fix_slope[:, None] & (spread > 1e-9)
        self._per_unit = np.divide(1, spread, out=np.zeros_like(spread), where=sloped)
        self._clean_z = self._standardise(clean)

        parts = self._kernel_parts(clean)
        mixtures = _mixtures(views=len(parts) - 1)
        ridge = AveragedRidge((np.tensordot(mixture, parts, 1) for mixture in mixtures), groups)
        expected = ridge.fit(residuals).held_out
        errors = residuals - expected
        deviation = median_abs_deviation(errors, axis=1, scale="normal")[:, None]
        deviation[(deviation == 0) | (len(groups) < 8)] = np.inf  # too few rows to call any an outlier
        middle = np.median(errors, axis=1, keepdims=True)
        reach = OUTLIER_DEVIATIONS * deviation
        self.winsorised = expected + errors.clip(middle - reach, middle + reach)
        fit = ridge.fit(self.winsorised)
        self.suspect = np.abs(errors - middle) > SUSPECT_DEVIATIONS * deviation
        self.held_out = fit.held_out
        self._dual = np.tensordot(mixtures.T, fit.dual, 1)  # [parts, batch, n]

    def predict(self, queries: Inputs, first: Output, /) -> Array:
        return np.einsum("pbmn,pbn->bm", self._kernel_parts(first), self._dual)

    def _kernel_parts(self, output: Output) -> Array:
        """One kernel for each view, then the line, [parts, batch, m, n]."""
        line = 1 + self._standardise(output)[:, :, None] * self._clean_z[:, None, :]
        similarity = WIDTH * np.exp(-self._geometry.distances(output) / WIDTH)
        return np.concatenate([similarity, line[None]])

    def _standardise(self, output: Output) -> Array:
        return (output.values - self._centre) * self._per_unit


def _mixtures(views: int) -> Array:
    """The weight of each kernel part in each setting, [kernels, parts]."""
    shares = [[1 - share, *[share / (views - 1)] * (views - 1)] for share in LATER_VIEW_SHARES] if views > 1 else [[1]]
    return np.array([[*share, variance] for share in shares for variance in LINE_VARIANCES])
