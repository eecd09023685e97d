"""The second pass of release 0.1, for the fits and runs that it saved. What it computes must never change."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import softmax
from scipy.stats import median_abs_deviation

from ddbias_llm.correction.clean_set import CleanSet, Geometry
from ddbias_llm.correction.model import AdditiveModel, free_slope, kept_slope
from ddbias_llm.correction.priors import NUISANCES, Draws, draw_priors
from ddbias_llm.correction.solver import Design, Diagnosis, Solver
from ddbias_llm.correction.two_passes import Blend, Corrector, Explanation, State
from ddbias_llm.learner import Array, Flags, Indices, Inputs, Output, members_by_size

# The labels' median in place of the first pass, for a model that knows nothing of the task.

MEDIAN_PRIOR = 0.5
MIN_GROUPS = 40  # on fewer, noisy labels let it win by chance


class Median(Corrector):
    name = "median"

    def fit(self, clean: CleanSet) -> Self:
        self.clean = clean
        return self

    def explain(self, queries: Inputs, first: Output) -> Explanation:
        return Explanation({self.name: np.median(self.clean.labels, axis=1, keepdims=True) - first.values})

    @property
    def held_out(self) -> Array:
        return held_out_median(self.clean.labels, self.clean.groups) - self.clean.first.values

    def prior(self, clean: CleanSet, rival: Array) -> Array:
        """Labels from one part of the scale are close to their median, whatever the model knows."""
        return np.where(~clean.narrow & (clean.group_count >= MIN_GROUPS), MEDIAN_PRIOR, 0)


def held_out_median(labels: Array, groups: Indices) -> Array:
    """Of the labels outside each example's group, [batch, n]. There must be two groups or more."""
    return np.stack([np.median(labels[:, groups != group], axis=1) for group in range(groups.max() + 1)], 1)[:, groups]


# No correction, as a candidate in a blend.

PRIOR = 0.1


class NoCorrection(Corrector):
    name = "none"

    def fit(self, clean: CleanSet) -> Self:
        self.clean = clean
        return self

    def explain(self, queries: Inputs, first: Output) -> Explanation:
        return Explanation({self.name: np.zeros(first.values.shape)})

    @property
    def held_out(self) -> Array:
        return np.zeros(self.clean.labels.shape)

    def prior(self, clean: CleanSet, rival: Array) -> Array:
        return np.full(len(rival), PRIOR)


# Kernel ridge regressions averaged by marginal likelihood, with exact leave-group-out predictions.
#
# A setting is a kernel K and a penalty λ, under which y ~ N(0, s²(K + λI)) with the scale s integrated out. One more
# setting says that y is noise. Removing a group changes each setting's evidence in closed form, so the held-out
# predictions are nested: not even the averaging weights have seen the rows that they predict.

PENALTIES = np.array([0.003, 0.03, 0.1, 0.3, 1, 3])
NOISE_PRIOR = 0.3


class Averaged(NamedTuple):
    dual: Array  # [kernels, batch, n]; a prediction is the sum over kernels of k(query, clean) @ dual
    held_out: Array  # [batch, n]


class AveragedRidge:
    def __init__(self, kernels: Iterable[Array], groups: Indices) -> None:
        """Each kernel is [batch, n, n]."""
        self._members = members_by_size(groups)
        self._vectors, spectra = [], []
        for kernel in kernels:
            values, vectors = np.linalg.eigh(kernel)
            self._vectors.append(vectors)
            spectra.append(values.clip(min=0)[:, None] + PENALTIES[:, None])
        self._spectra = np.stack(spectra)  # [kernels, batch, penalties, n], the eigenvalues of K + λI
        self._blocks = [self._precision_blocks(rows) for rows in self._members]

    def fit(self, targets: Array) -> Averaged:
        n = targets.shape[1]
        pairs = zip(self._vectors, self._spectra, strict=True)
        alpha = np.stack([(targets[:, None] @ vectors / spectrum) @ vectors.mT for vectors, spectrum in pairs])
        misfit = (alpha * targets[:, None]).sum(-1, keepdims=True)  # [kernels, batch, penalties, 1]
        log_det = np.log(self._spectra).sum(-1, keepdims=True)
        power = (targets**2).sum(1, keepdims=True)

        held_out = np.zeros_like(targets)
        for rows, block in zip(self._members, self._blocks, strict=True):
            errors = np.linalg.solve(block, alpha[..., rows, None])[..., 0]  # [kernels, batch, penalties, groups, size]
            weights = _posterior(
                misfit - (errors * alpha[..., rows]).sum(-1),
                log_det + np.linalg.slogdet(block).logabsdet,
                power - (targets[:, rows] ** 2).sum(-1),
                n - rows.shape[1],
            )
            held_out[:, rows] = (weights[..., None] * (targets[:, None, rows] - errors)).sum((0, 2))
        return Averaged((_posterior(misfit, log_det, power, n) * alpha).sum(2), held_out)

    def _precision_blocks(self, rows: Indices) -> Array:
        """The groups' diagonal blocks of (K + λI)⁻¹, [kernels, batch, penalties, groups, size, size]."""
        blocks = []
        for vectors, spectrum in zip(self._vectors, self._spectra, strict=True):
            own = vectors[:, rows]  # [batch, groups, size, n]
            scaled = (own / values[:, None, None] for values in spectrum.swapaxes(0, 1))
            blocks.append(np.stack([left @ own.mT for left in scaled], axis=1))
        return np.stack(blocks)


def _posterior(misfit: Array, log_det: Array, power: Array, n: int) -> Array:
    """Weights [kernels, batch, penalties, cases]. What they leave of 1 is on noise, which predicts zero."""
    kernels, batch, penalties, cases = misfit.shape
    evidence = -(n * np.log(misfit.clip(min=1e-300)) + log_det) / 2 + np.log((1 - NOISE_PRIOR) / kernels / penalties)
    noise = -n * np.log(power.clip(min=1e-300)) / 2 + np.log(NOISE_PRIOR)
    flat = np.concatenate([evidence.swapaxes(0, 1).reshape(batch, -1, cases), noise[:, None]], axis=1)
    return softmax(flat, axis=1)[:, :-1].reshape(batch, kernels, penalties, cases).swapaxes(0, 1)


# A penalised least-squares fit of the residuals on the learner's features, with outliers pulled in.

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


def make_blend(*prompts: Corrector) -> Blend:
    return Blend(KernelSolver(), *prompts, Median(), NoCorrection(), power=1)


# The solver of method 2, for the unfinished runs that began with it. What it computes must never change.
#
# It averages "no bias" with the other draws inside the link, so the link still bends a first pass that has no bias.

ENDS = {"floor": -1, "ceiling": 1}  # The direction in which a first pass at an end may lie beyond it.
BEYOND_ENDS = 2.5  # in deviations of the residuals
DRAWS_FOR_EACH_UNBIASED_ONE = 8


class LatentSolver(Solver):
    def fit_problem(self, clean: CleanSet, problem: int) -> tuple[AdditiveModel, Diagnosis]:
        design = Design.of(clean, problem, self.tuning, kept_slope if clean.narrow[problem] else free_slope)
        biased = draw_priors(design.kinds, design.columns, self.tuning, design.spread)
        posterior, trust = design.fit_robustly(_with_unbiased_draws(biased, design))
        model, diagnosis = design.conclude(posterior, trust)
        return replace(model, no_bias=float(posterior.weights[self.tuning.draws :].sum())), diagnosis


def _with_unbiased_draws(biased: Draws, design: Design) -> Draws:
    """Use the first draws again with the nuisances alone. In half of them, a score at an end is sure of its label."""
    tuning = design.tuning
    count = tuning.draws // DRAWS_FOR_EACH_UNBIASED_ONE
    variances = biased.variances[:count] * biased.of_kinds(design.kinds, NUISANCES)
    directions = np.array([ENDS.get(kind, 0) for kind in design.kinds], float)[biased.term_of_column]
    means = np.outer(np.arange(count, dtype=float) % 2, BEYOND_ENDS * design.seen.target.std() * directions)
    # Without hidden states, its probability of no bias is the same for any number of examples.
    belief = replace(tuning, least_no_bias=tuning.no_bias).belief(design.kinds, design.columns)
    return biased.mixed_with(means, variances, belief.no_bias)
