"""No correction, as a candidate in a blend."""

from typing import Self

import numpy as np

from ddbias_llm.core.clean_set import CleanSet
from ddbias_llm.core.correctors.base import Corrector, Explanation
from ddbias_llm.core.learner import Array, Inputs, Output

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
