"""DDbias: predict, learn the residuals of the clean examples, and add the two.

A `Corrector` is a second pass, which learns residuals. `Fit` turns a fitted one into predictions and intervals for
labels. `Blend` weighs several second passes: the solver of `solver.py` and the residual prompt of `prompt.py`.
`Screened` runs the prompt alone, and scales its answers by what they earn on held-out examples.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.special import expit, logit, logsumexp, softmax

from ddbias_llm.correction.clean_set import CleanSet, Reach
from ddbias_llm.correction.intervals import Intervals, MeanEstimate, powered_mean, unseen_error
from ddbias_llm.findings import Diagnostic
from ddbias_llm.learner import Array, Flags, Indices, Inputs, Output
from ddbias_llm.variance import in_random_rows

EVEN_NOISE = 0.5  # the prior probability that one width of interval suits all rows

State = Mapping[str, Any]  # named arrays, and what JSON can hold


class Explanation(NamedTuple):
    """Some queries' residuals, as a sum of named terms that are each an array [batch, m]."""

    terms: Mapping[str, Array]
    shortened: frozenset[Any] = frozenset()  # the inputs that were cut to fit a prompt
    diagnostics: Sequence[Diagnostic] = ()  # what a learner had to say of its answers


class Corrector(ABC):
    """Learns the residuals of a clean set. Arrays are [batch, n] for that set, and [batch, m] for queries."""

    name: ClassVar[str]
    clean: CleanSet

    @abstractmethod
    def fit(self, clean: CleanSet) -> Self:
        """Learn from a clean set, and keep it as `clean`."""

    @abstractmethod
    def explain(self, queries: Inputs, first: Output) -> Explanation:
        """Predict the queries' residuals, term by term. `first` is their first pass, with their features."""

    @property
    def terms(self) -> list[str]:
        """The names of the terms that `explain` gives."""
        return [self.name]

    @property
    @abstractmethod
    def held_out(self) -> Array:
        """Each clean residual as it is predicted without its group, less the `proxy_effect`."""

    def state(self) -> State:
        """Return what `restore` needs besides the clean set."""
        return {}

    def restore(self, clean: CleanSet, state: State) -> Self:
        """Become as it was after `fit`, without asking a learner."""
        return self.fit(clean)

    def prior(self, clean: CleanSet, rival: Array) -> Array:
        """Return its odds [batch] against a `rival`'s held-out residuals, before it is fitted. At 0 it is not tried."""
        return np.ones(len(rival))

    @property
    def weights(self) -> Mapping[str, Array]:
        """The weight [batch] that each kind of second pass has in the correction."""
        return {self.name: np.ones(len(self.clean.labels))}

    @property
    def suspect(self) -> Flags:
        """Whether the other examples contradict each label."""
        return np.zeros(self.clean.labels.shape, dtype=bool)

    @property
    def shortened(self) -> frozenset[Any]:
        """The clean inputs that were cut to fit a prompt while fitting."""
        return frozenset()

    @property
    def diagnostics(self) -> Sequence[Diagnostic]:
        """What a learner had to say of its answers about the clean examples."""
        return ()

    @property
    def proxy_effect(self) -> Array:
        """How far the proxy for a confounder has moved each clean label."""
        return np.zeros(self.clean.labels.shape)

    @property
    def screened(self) -> CleanSet:
        """The clean set without the proxy's effect, and with bounds on its outliers."""
        return self.clean

    def to_own_units(self, values: Array) -> Array:
        """Convert labels or predictions to the units in which it measures errors."""
        return values

    def to_label_units(self, values: Array) -> Array:
        """Undo `to_own_units`."""
        return values


@dataclass(eq=False)
class Converting(Corrector):
    """A second pass whose `inner` corrector sees the rows in another form. It reports whatever that one does."""

    inner: Corrector

    @property
    def terms(self) -> list[str]:
        return self.inner.terms

    @property
    def weights(self) -> Mapping[str, Array]:
        return self.inner.weights

    @property
    def suspect(self) -> Flags:
        return self.inner.suspect

    @property
    def shortened(self) -> frozenset[Any]:
        return self.inner.shortened

    @property
    def diagnostics(self) -> Sequence[Diagnostic]:
        return self.inner.diagnostics


def two_passes(
    first_pass: Callable[[Inputs], Output], corrector: Corrector, inputs: Inputs, labels: Array, queries: Inputs
) -> Array:
    """Run the whole method in one go. A pipeline runs the first line in `fit`, and the second in `predict`.

    >>> from ddbias_llm.correction.solver import Solver
    >>> x = np.linspace(0, 1, 20).reshape(1, 20, 1)
    >>> two_passes(lambda x: Output(2 * x[..., 0], {"hidden": x}), Solver(), x, x[..., 0] + 1, x[:, :1]).round(1)
    array([[1.]])
    """
    fit = Fit(corrector.fit(CleanSet.of(inputs, first_pass(inputs), labels)))
    return fit.predict(queries, first_pass(queries))


@dataclass(frozen=True)
class Fit:
    """Predictions and intervals for labels, from a fitted corrector of their residuals."""

    corrector: Corrector
    even_noise: float = EVEN_NOISE
    has_line: ClassVar[bool] = False  # whether the first pass is itself a line that was fitted to the clean labels

    @property
    def clean(self) -> CleanSet:
        return self.corrector.clean

    def predict(self, queries: Inputs, first: Output) -> Array:
        """Return the corrected predictions [batch, m] for queries that have this first pass."""
        return self.corrected(first, self.corrector.explain(queries, first).terms)

    def corrected(self, first: Output, terms: Mapping[str, Array]) -> Array:
        """Add the terms of a correction to a first pass, and keep the sum within the labels' bounds."""
        return np.clip(first.values + sum(terms.values()), *self.clean.bounds)

    @cached_property
    def held_out(self) -> Array:
        """Each clean example's label as predicted without its group, [batch, n]."""
        predictions = self.clean.first.values + self.corrector.held_out + self.corrector.proxy_effect
        return np.clip(predictions, *self.clean.bounds)

    @property
    def errors(self) -> Array:
        """Each clean label less that prediction, [batch, n]."""
        return self.clean.labels - self.held_out

    def interval(self, first: Output, values: Array, level: float) -> tuple[Array, Array]:
        """Return bounds around predictions [batch, m] that hold a new clean label with probability `level`."""
        centres = self.corrector.to_own_units(values)
        problems = zip(self._intervals, np.stack([first.values, centres], axis=1), strict=True)
        width = np.stack([intervals.half_widths(axes, level) for intervals, axes in problems])
        lower, upper = (self.corrector.to_label_units(centres + side * width) for side in (-1, 1))
        return np.clip(lower, *self.clean.bounds), np.clip(upper, *self.clean.bounds)

    def mean(self, predictions: Array, level: float, common: Flags) -> MeanEstimate:
        """Estimate the mean label of the population that has these predictions, for a batch of one.

        Clean rows with `common` [n] have copies both here and in the population. Those are predicted by a fit that has
        seen them, so their errors must be too, and they count singly.
        """
        clean = self.clean
        groups = clean.groups.copy()
        labels = (clean.labels - self.corrector.proxy_effect)[0]
        held_out = labels - self.errors[0]
        if len(rows := np.flatnonzero(common)):
            held_out[rows] = self.predict(clean.inputs[:, rows], clean.first.take(rows))[0]
            groups[rows] = clean.group_count + np.arange(len(rows))
        step = unseen_error(clean.labels[0], clean.label_range, clean.two_valued[0])
        estimate = powered_mean(predictions, held_out, labels, groups, level, step, clean.weights)
        return MeanEstimate(*(float(value) for value in np.clip(estimate, *clean.bounds)))

    @cached_property
    def reach(self) -> Reach:
        """How far from the clean examples a query may lie before it counts as far."""
        return Reach(self.clean.first, self.clean.groups)

    @cached_property
    def _intervals(self) -> list[Intervals]:
        """Each problem's intervals, whose noise may depend on the first pass or on the prediction."""
        labels, held_out = map(self.corrector.to_own_units, (self.clean.labels, self.held_out))
        errors = labels - held_out
        problems = zip(errors, np.stack([self.clean.first.values, labels - errors], axis=1), strict=True)
        return [Intervals(own_errors, axes, self.even_noise, self.clean.weights) for own_errors, axes in problems]


# Several second passes together.

MIN_WEIGHT = 0.15  # A candidate with less weight than this is not run.


class Blend(Corrector):
    """The `auto` second pass: a solver and other correctors, weighed by their held-out errors.

    A weight is proportional to a prior times the likelihood of those errors under normal noise. This is pseudo-Bayesian
    model averaging (Geisser and Eddy 1979). The `others` learn from labels that the solver has screened for outliers
    and for a proxy's effect.
    """

    _weights: Mapping[str, Array]

    def __init__(self, solver: Corrector, *others: Corrector) -> None:
        self._solver = solver
        self._others = {other.name: other for other in others}

    def fit(self, clean: CleanSet) -> Self:
        self.clean = clean
        solved = self._solver.fit(clean).held_out
        screened = self._solver.screened
        candidates: dict[str, tuple[Array, Array]] = {self._solver.name: (solved, np.ones(len(solved)))}
        for name, other in self._others.items():
            if (prior := other.prior(screened, solved)).any():
                candidates[name] = other.fit(screened).held_out, prior
        self._weights, self._held_out = _blend(candidates, screened.residuals, screened.groups, clean.weights)
        return self

    def explain(self, queries: Inputs, first: Output) -> Explanation:
        terms: dict[str, Array] = {}
        shortened: frozenset[Any] = frozenset()
        diagnostics: list[Diagnostic] = []
        for candidate in [self._solver, *self._used_others()]:
            explanation = candidate.explain(queries, first)
            weight = self._weights.get(candidate.name, np.zeros(1))[:, None]
            terms |= {name: weight * part for name, part in explanation.terms.items()}
            shortened |= explanation.shortened
            diagnostics += explanation.diagnostics
        return Explanation(terms, shortened, diagnostics)

    @property
    def terms(self) -> list[str]:
        """The solver's terms are there also where it has no weight."""
        return [term for candidate in [self._solver, *self._used_others()] for term in candidate.terms]

    def state(self) -> State:
        weights = {f"weights.{name}": weight for name, weight in self._weights.items()}
        return {**self._solver.state(), **weights, "held_out": self._held_out}

    def restore(self, clean: CleanSet, state: State) -> Self:
        self.clean, self._held_out = clean, state["held_out"]
        self._weights = {name.removeprefix("weights."): state[name] for name in state if name.startswith("weights.")}
        self._solver.restore(clean, state)
        for other in self._used_others():
            other.restore(self._solver.screened, state)
        return self

    @property
    def held_out(self) -> Array:
        return self._held_out

    @property
    def weights(self) -> Mapping[str, Array]:
        within = {name: self._weights.get(self._solver.name, 0) * part for name, part in self._solver.weights.items()}
        return {**self._weights, **within}

    @property
    def suspect(self) -> Flags:
        return self._solver.suspect

    @property
    def shortened(self) -> frozenset[Any]:
        return frozenset[Any]().union(*(other.shortened for other in self._others.values()))

    @property
    def diagnostics(self) -> Sequence[Diagnostic]:
        return [one for other in self._others.values() for one in other.diagnostics]

    @property
    def proxy_effect(self) -> Array:
        return self._solver.proxy_effect

    def _used_others(self) -> list[Corrector]:
        return [other for name, other in self._others.items() if np.any(self._weights.get(name, 0))]


def _blend(
    candidates: Mapping[str, tuple[Array, Array]], residuals: Array, groups: Indices, row_weights: Array | None
) -> tuple[dict[str, Array], Array]:
    """Return each candidate's weight [batch], and the blend's held-out predictions [batch, n].

    `candidates` maps a name to its held-out predictions and its prior [batch], zero where it may not be used.
    """
    predictions, prior = (np.stack(part) for part in zip(*candidates.values(), strict=True))
    counts = in_random_rows(row_weights, len(groups))
    errors = counts * (residuals - predictions) ** 2  # [candidates, batch, n]
    total = errors.sum(-1, keepdims=True)
    weights = dict(zip(candidates, _weigh(total, counts.sum(), prior)[..., 0], strict=True))
    # Choosing weights is part of the fit, so each example is scored under weights chosen without its group.
    nested = _weigh(_without_each_group(errors, groups), _without_each_group(counts, groups), prior)[..., groups]
    return weights, (nested * predictions).sum(0)


def _weigh(total_error: Array, count: float | Array, prior: Array) -> Array:
    """Weigh each candidate by its prior and by the likelihood of `count` errors with this sum of squares."""
    with np.errstate(divide="ignore"):
        weights = softmax(np.log(prior)[..., None] - count / 2 * np.log(total_error.clip(min=1e-300)), axis=0)
    weights[weights < MIN_WEIGHT] = 0
    return weights / weights.sum(0)


def _without_each_group(values: Array, groups: Indices) -> Array:
    """Add up values [..., n] over the examples outside each group, which gives an array [..., groups]."""
    by_group = np.apply_along_axis(lambda row: np.bincount(groups, row), -1, values)
    return values.sum(-1, keepdims=True) - by_group


# One second pass alone, as far as it earns its place.

STEPS = np.linspace(0, 1.5, 16)  # A reader may also fall short, as one step of gradient descent does.
SHIFT_VARIANCES = np.array([0.0, 1.0])  # in units of the noise's: the answers are right on average, or they are not
LEAST_CHANCE_OF_BIAS = 0.01  # The solver cannot rule out a bias that its features do not show.


class Screened(Blend):
    """The `prompt` second pass: one other corrector answers, and its answers are scaled by what they earn.

    The solver screens the labels, and its probability of no bias is the prior one here. The rival hypothesis is

        residual = shift + step * held-out answer + normal noise,

    with even priors over the `STEPS` and the `SHIFT_VARIANCES`, and Jeffreys's on the noise. The correction is the
    posterior mean over both hypotheses (Hoeting et al. 1999), so answers that predict nothing add next to nothing.
    """

    _scaling: "Scaling"

    def fit(self, clean: CleanSet) -> Self:
        self.clean = clean
        screened = self._solver.fit(clean).screened
        answers = self._only.fit(screened).held_out
        self._scaling, self._held_out = _scale(answers, screened, self._solver.weights["none"])
        self._weights = {self._only.name: self._scaling.chance_of_bias}
        return self

    def explain(self, queries: Inputs, first: Output) -> Explanation:
        answered = self._only.explain(queries, first)
        nothing = np.zeros(first.values.shape)
        terms = dict.fromkeys(self._solver.terms, nothing)
        terms["shift"] = nothing + self._scaling.shift[:, None]
        terms |= {name: self._scaling.step[:, None] * part for name, part in answered.terms.items()}
        return answered._replace(terms=terms)

    def state(self) -> State:
        return {**super().state(), "scaling.step": self._scaling.step, "scaling.shift": self._scaling.shift}

    def restore(self, clean: CleanSet, state: State) -> Self:
        """A fit that was saved without a scaling adds the answers whole."""
        super().restore(clean, state)
        weight = self._weights[self._only.name]
        self._scaling = Scaling(weight, state.get("scaling.step", weight), state.get("scaling.shift", 0 * weight))
        return self

    @property
    def weights(self) -> Mapping[str, Array]:
        return {**super().weights, "none": 1 - self._scaling.chance_of_bias}

    @property
    def _only(self) -> Corrector:
        (only,) = self._others.values()
        return only


class Scaling(NamedTuple):
    """How answers become a correction, which is `shift + step * answer`. Both already allow for the chance of bias."""

    chance_of_bias: Array
    step: Array
    shift: Array


def _scale(answers: Array, clean: CleanSet, no_bias: Array) -> tuple[Scaling, Array]:
    """Fit the scaling [batch] of held-out `answers` [batch, n], given the prior probability of no bias [batch].

    Also return the answers as they are scaled without their own group.
    """
    residuals = clean.residuals if clean.bounded is None else clean.bounded
    steps = STEPS[:, None] * answers.any(1)  # [steps, batch]; an answer that could not be held out earns nothing
    errors = residuals - steps[..., None] * answers
    moments = in_random_rows(clean.weights, len(clean.groups)) * np.stack([np.ones_like(errors), errors, errors**2])
    prior = np.maximum(1 - no_bias, LEAST_CHANCE_OF_BIAS)[:, None]

    whole = _posterior_scaling(moments.sum(-1, keepdims=True), steps, prior)
    nested = _posterior_scaling(_without_each_group(moments, clean.groups), steps, prior)
    held_out = nested.shift[:, clean.groups] + nested.step[:, clean.groups] * answers
    return Scaling(*(part[:, 0] for part in whole)), held_out


def _posterior_scaling(moments: Array, steps: Array, prior: Array) -> Scaling:
    """Return the scaling [batch, sets] that each set of examples gives, from the `prior` chance of a bias.

    `moments` [3, steps, batch, sets] has the number of the errors that each step leaves, their sum, and their sum of
    squares. The first step is zero.
    """
    count, total, squares = moments
    variances = SHIFT_VARIANCES[:, None, None, None]
    shifts = total * variances / (1 + count * variances)  # [variances, steps, batch, sets]
    unexplained = (squares - shifts * total).clip(min=1e-300)
    log_evidence = -(np.log1p(count * variances) + count * np.log(unexplained)) / 2

    lines = (0, 1)  # the axes of the variances and the steps
    log_factor = logsumexp(log_evidence - log_evidence[0, 0], lines) - np.log(len(SHIFT_VARIANCES) * len(STEPS))
    chance = expit(logit(prior) + log_factor)
    posterior = chance * softmax(log_evidence, lines)
    return Scaling(chance, (posterior * steps[..., None]).sum(lines), (posterior * shifts).sum(lines))
