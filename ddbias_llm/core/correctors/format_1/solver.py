"""A penalised least-squares fit of the residuals on the learner's features, with outliers pulled in."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from scipy.stats import median_abs_deviation

from ddbias_llm.core.clean_set import CleanSet
from ddbias_llm.core.correctors.base import Corrector, Explanation, State
from ddbias_llm.core.correctors.format_1.ridge import AveragedRidge
from ddbias_llm.core.geometry import Geometry
from ddbias_llm.core.learner import Array, Flags, Inputs, Output

# The kernels' settings were chosen on CEBaB's dev split.
WIDTH = 4.0  # of the RBF kernels, in mean squared distances: nearly linear, but bounded far from the clean set
LATER_VIEW_SHARES = (0.0, 0.3)
LINE_VARIANCES = (0.1, 3.0)  # of a shift and a slope on the first pass; a wholly free line is costly without bias
CONFOUNDED_VARIANCE = 1.0
PROXY_VARIANCES = (0.3, 10.0)
MANY_EXAMPLES = 500  # past this, a setting costs much and choosing among them gains little
MIN_EXAMPLES_FOR_OUTLIERS = 8
OUTLIER_DEVIATIONS = 2.5
SUSPECT_DEVIATIONS = 4.0


class _Solution(NamedTuple):
    """Arrays are [batch, n] unless noted. The proxy's `effect` is already out of `held_out` and `winsorised`."""

    dual: Array  # [kernels, batch, n]
    held_out: Array
    winsorised: Array  # the residuals with outliers pulled in, to which `dual` is fitted
    suspect: Flags
    effect: Array


class KernelSolver(Corrector):
    """A Gaussian process on the residuals, averaged over kernels and penalties.

    A proxy enters as a linear covariate that is zero for every query.
    """

    name = "solve"

    def fit(self, clean: CleanSet) -> Self:
        self.clean, self._kernels = clean, _Kernels(clean.first, clean.narrow)
        matrices, residuals, proxy = self._kernels.of(clean.first), clean.residuals, clean.proxy
        if proxy is not None:
            centred = proxy - proxy.mean(1, keepdims=True)
            matrices = (one + variance * centred @ centred.mT for one in matrices for variance in PROXY_VARIANCES)
        ridge = AveragedRidge(matrices, clean.groups)
        winsorised, suspect = _winsorise(residuals, ridge.fit(residuals).held_out)
        dual, held_out = ridge.fit(winsorised)
        effect = np.zeros_like(residuals)
        if proxy is not None:
            by_variance = dual.reshape(-1, len(PROXY_VARIANCES), *residuals.shape)
            slopes = centred.mT @ np.tensordot(PROXY_VARIANCES, by_variance.sum(0), 1)[..., None]
            dual, effect = by_variance.sum(1), (proxy @ slopes)[..., 0]
        self._solution = _Solution(dual, held_out - effect, winsorised - effect, suspect, effect)
        return self

    def explain(self, queries: Inputs, first: Output) -> Explanation:
        pairs = zip(self._kernels.of(first), self._solution.dual, strict=True)
        total = sum(np.einsum("bmn,bn->bm", kernel, dual) for kernel, dual in pairs)
        return Explanation({self.name: total - self.proxy_effect.mean(1, keepdims=True)})

    def state(self) -> State:
        return {f"solution.{name}": part for name, part in self._solution._asdict().items()}

    def restore(self, clean: CleanSet, state: State) -> Self:
        self.clean, self._kernels = clean, _Kernels(clean.first, clean.narrow)
        self._solution = _Solution(*(state[f"solution.{name}"] for name in _Solution._fields))
        return self

    @property
    def screened(self) -> CleanSet:
        return replace(self.clean, labels=self.clean.labels - self.proxy_effect, bounded=self._solution.winsorised)

    @property
    def held_out(self) -> Array:
        return self._solution.held_out

    @property
    def suspect(self) -> Flags:
        return self._solution.suspect

    @property
    def proxy_effect(self) -> Array:
        return self._solution.effect


class _Kernels:
    """Each adds a line in the first pass to an RBF kernel on the features, plain or squared.

    Squaring the kernel matrix favours the few directions in which the clean examples differ most, which is where a
    bias that the model has learned tends to lie. Where `fix_slope` [batch] is set, the line is only a shift.
    What confounded labels predict, if it is among the features, gets a slope too.
    """

    def __init__(self, clean: Output, fix_slope: Flags) -> None:
        few = clean.values.shape[1] <= MANY_EXAMPLES
        self._shares = (LATER_VIEW_SHARES if few else LATER_VIEW_SHARES[-1:]) if len(clean.views) > 1 else (0.0,)
        self._variances = LINE_VARIANCES if few else LINE_VARIANCES[-1:]
        lines = self._lines(clean)
        self._centre, spread = lines.mean(-1, keepdims=True), lines.std(-1, keepdims=True)
        self._per_unit = np.divide(1, spread, out=np.zeros_like(spread), where=~fix_slope[:, None] & (spread > 1e-9))
        self._clean_z = (lines - self._centre) * self._per_unit

        self._geometry = Geometry(clean)
        self._means, self._squaring = [], []
        for similarity in self._similarities(clean):
            self._means.append(similarity.mean(1, keepdims=True))
            centred = similarity - self._means[-1]
            same_trace = np.einsum("bii->b", centred) / np.einsum("bij,bij->b", centred, centred).clip(min=1e-12)
            self._squaring.append(centred * same_trace[:, None, None])

    def of(self, output: Output) -> Iterator[Array]:
        """Each kernel between `output` and the clean examples, [batch, m, n]."""
        z = (self._lines(output) - self._centre) * self._per_unit
        slope, *others = z[..., None] * self._clean_z[:, :, None, :]
        lines = [variance * (1 + slope) + CONFOUNDED_VARIANCE * sum(others) for variance in self._variances]
        for similarity, mean, squaring in zip(self._similarities(output), self._means, self._squaring, strict=True):
            centred = similarity - mean
            for kernel in (centred, centred @ squaring):
                yield from (kernel + line for line in lines)

    def _similarities(self, output: Output) -> Iterator[Array]:
        """For each mixture of the views, less each row's mean."""
        first, *later = WIDTH * np.exp(-self._geometry.distances(output) / WIDTH)
        for share in self._shares:
            mixed = (1 - share) * first + share * np.mean(later, axis=0) if share else first
            yield mixed - mixed.mean(-1, keepdims=True)

    def _lines(self, output: Output) -> Array:
        """[1 or 2, batch, m]"""
        if "confounded" not in output.features:
            return output.values[None]
        return np.stack([output.values, output.features["confounded"][..., 0]])


def _winsorise(residuals: Array, expected: Array) -> tuple[Array, Flags]:
    errors = residuals - expected
    deviation = median_abs_deviation(errors, axis=1, scale="normal")[:, None]
    deviation[(deviation == 0) | (errors.shape[1] < MIN_EXAMPLES_FOR_OUTLIERS)] = np.inf
    middle, reach = np.median(errors, axis=1, keepdims=True), OUTLIER_DEVIATIONS * deviation
    suspect = np.abs(errors - middle) > SUSPECT_DEVIATIONS * deviation
    return expected + errors.clip(middle - reach, middle + reach), suspect
