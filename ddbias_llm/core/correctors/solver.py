"""`solve`, the limit of the residual prompt: a penalised fit of the residuals, as a sum of named terms."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import numpy as np

from ddbias_llm.core.additive.design import Diagnosis
from ddbias_llm.core.additive.fitting import fit_additive
from ddbias_llm.core.additive.model import AdditiveModel
from ddbias_llm.core.additive.priors import Tuning
from ddbias_llm.core.clean_set import CleanSet
from ddbias_llm.core.correctors.base import Corrector, Explanation, State
from ddbias_llm.core.learner import Array, Flags, Inputs, Output

SUSPECT_TRUST = 0.75  # A label that keeps less of its weight than this is named as suspect.


class Solver(Corrector):
    name = "solve"

    def __init__(self, tuning: Tuning | None = None) -> None:
        self.tuning = tuning or Tuning()

    def fit(self, clean: CleanSet) -> Self:
        fits = [self.fit_problem(clean, problem) for problem in range(len(clean.labels))]
        self.clean = clean
        self._models = [model for model, _ in fits]
        self._diagnosis = Diagnosis(*np.stack([diagnosis for _, diagnosis in fits], axis=1))
        return self

    def fit_problem(self, clean: CleanSet, problem: int) -> tuple[AdditiveModel, Diagnosis]:
        return fit_additive(clean, problem, self.tuning)

    def explain(self, queries: Inputs, first: Output) -> Explanation:
        by_problem = [model.explain(*first.of_problem(number)) for number, model in enumerate(self._models)]
        nothing = np.zeros(first.values.shape[1])
        return Explanation({name: np.stack([terms.get(name, nothing) for terms in by_problem]) for name in self.terms})

    @property
    def terms(self) -> list[str]:
        return list(dict.fromkeys(name for model in self._models for name in model.names))

    def state(self) -> State:
        """Only a batch of one problem can be saved."""
        (model,) = self._models
        return {**model.state(), **{f"diagnosis.{name}": part for name, part in self._diagnosis._asdict().items()}}

    def restore(self, clean: CleanSet, state: State) -> Self:
        self.clean, self._models = clean, [AdditiveModel.restored(state)]
        self._diagnosis = Diagnosis(*(state[f"diagnosis.{name}"] for name in Diagnosis._fields))
        self.explain(clean.inputs, clean.first.take(np.arange(1)))  # terms that do not suit the features fail here
        return self

    @property
    def held_out(self) -> Array:
        return self._diagnosis.held_out

    @property
    def weights(self) -> Mapping[str, Array]:
        none = np.array([model.no_bias for model in self._models])
        return {"none": none, self.name: 1 - none}

    @property
    def suspect(self) -> Flags:
        return self._diagnosis.trust < SUSPECT_TRUST

    @property
    def proxy_effect(self) -> Array:
        return self._diagnosis.proxy_effect

    @property
    def screened(self) -> CleanSet:
        clean = replace(self.clean, labels=self.clean.labels - self.proxy_effect)
        return replace(clean, bounded=self.held_out + self._diagnosis.trust * (clean.residuals - self.held_out))
