"""The `auto` second pass: a solver and other correctors, weighed by their out-of-sample error.

A weight is proportional to a prior times the likelihood of the held-out errors. This is pseudo-Bayesian model averaging
(Geisser and Eddy 1979).
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.special import softmax

from ddbias_llm.correction.clean_set import CleanSet
from ddbias_llm.correction.two_passes import Corrector, Explanation, State
from ddbias_llm.learner import Array, Flags, Indices, Inputs, Output

MIN_WEIGHT = 0.15  # a candidate with less is not run


class Blend(Corrector):
    """The `others` learn from labels that the solver has screened for outliers and a proxy's effect.

    Errors count at the `power` of 2, which suits an expected value, or of 1, which suits a median.
    """

    _weights: Mapping[str, Array]

    def __init__(self, solver: Corrector, *others: Corrector, power: int = 2) -> None:
        self._solver, self._others, self._power = solver, {other.name: other for other in others}, power

    def fit(self, clean: CleanSet) -> Self:
        self.clean = clean
        solved = self._solver.fit(clean).held_out
        screened = self._solver.screened
        candidates: dict[str, tuple[Array, Array]] = {self._solver.name: (solved, np.ones(len(solved)))}
        for name, other in self._others.items():
            if (prior := other.prior(screened, solved)).any():
                candidates[name] = other.fit(screened).held_out, prior
        self._weights, self._held_out = _blend(candidates, screened.residuals, screened.groups, self._power)
        return self

    def explain(self, queries: Inputs, first: Output) -> Explanation:
        terms: dict[str, Array] = {}
        shortened: frozenset[Any] = frozenset()
        for candidate in [self._solver, *self._used_others()]:
            explanation = candidate.explain(queries, first)
            weight = self._weights.get(candidate.name, np.zeros(1))[:, None]
            terms |= {name: weight * part for name, part in explanation.terms.items()}
            shortened |= explanation.shortened
        return Explanation(terms, shortened)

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
    def proxy_effect(self) -> Array:
        return self._solver.proxy_effect

    def _used_others(self) -> list[Corrector]:
        return [other for name, other in self._others.items() if np.any(self._weights.get(name, 0))]


class Screened(Blend):
    """All the weight is on one other corrector, and the solver only screens its labels."""

    def fit(self, clean: CleanSet) -> Self:
        (self._only,) = self._others.values()
        self.clean = clean
        screened = self._solver.fit(clean).screened
        self._weights = self._only.fit(screened).weights
        return self

    @cached_property
    def _held_out(self) -> Array:  # type: ignore[override]
        """This is put off until it is needed, since a residual prompt has to run the model for it."""
        return self._only.held_out


def _blend(
    candidates: Mapping[str, tuple[Array, Array]], residuals: Array, groups: Indices, power: int
) -> tuple[dict[str, Array], Array]:
    """Return each candidate's weight [batch], and the blend's held-out predictions [batch, n].

    `candidates` maps a name to its held-out predictions and its prior [batch], zero where it may not be used. Weights
    are the held-out errors' likelihood: under Laplace noise at the `power` of 1, and under normal noise at 2.
    """
    predictions, prior = (np.stack(part) for part in zip(*candidates.values(), strict=True))
    errors = np.abs(residuals - predictions) ** power  # [candidates, batch, n]
    total = errors.sum(-1, keepdims=True)
    weights = dict(zip(candidates, _weigh(total, len(groups) / power, prior)[..., 0], strict=True))
    # Choosing weights is part of the fit, so each example is scored under weights chosen without its group.
    by_group = np.apply_along_axis(lambda row_errors: np.bincount(groups, row_errors), -1, errors)
    other_rows = len(groups) - np.bincount(groups)
    nested = _weigh(total - by_group, other_rows / power, prior)[..., groups]
    return weights, (nested * predictions).sum(0)


def _weigh(total_error: Array, count: float | Array, prior: Array) -> Array:
    """Weigh the candidates by prior * total_error ** -count, which is their likelihood at the likeliest noise."""
    with np.errstate(divide="ignore"):
        weights = softmax(np.log(prior)[..., None] - count * np.log(total_error.clip(min=1e-300)), axis=0)
    weights[weights < MIN_WEIGHT] = 0
    return weights / weights.sum(0)
