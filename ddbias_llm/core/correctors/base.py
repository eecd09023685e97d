"""What every second pass can do."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from ddbias_llm.core.clean_set import CleanSet
from ddbias_llm.core.learner import Array, Flags, Inputs, Output

State = Mapping[str, Any]  # named arrays, and what JSON can hold


class Corrector(ABC):
    """Learns the residuals of a clean set. Arrays are [batch, n] for that set, and [batch, m] for queries."""

    name: ClassVar[str]
    clean: CleanSet

    @abstractmethod
    def fit(self, clean: CleanSet) -> Self: ...

    @abstractmethod
    def explain(self, queries: Inputs, first: Output) -> Mapping[str, Array]:
        """The queries' residuals, in named parts."""

    def predict(self, queries: Inputs, first: Output) -> Array:
        """Their sum."""
        return sum(self.explain(queries, first).values(), np.zeros(first.values.shape))

    @property
    def terms(self) -> list[str]:
        """The names of those parts."""
        return [self.name]

    @property
    @abstractmethod
    def held_out(self) -> Array:
        """Each clean residual as predicted without its group, less the `proxy_effect`."""

    def state(self) -> State:
        """What `restore` needs besides the clean set."""
        return {}

    def restore(self, clean: CleanSet, state: State) -> Self:
        """As it was after `fit`, without asking a learner."""
        return self.fit(clean)

    def prior(self, clean: CleanSet, rival: Array) -> Array:
        """Its odds against a `rival`'s held-out residuals before it is fitted, [batch]. At zero it is not tried."""
        return np.ones(len(rival))

    @property
    def weights(self) -> Mapping[str, Array]:
        """Of each kind in the correction, [batch]."""
        return {self.name: np.ones(len(self.clean.labels))}

    @property
    def suspect(self) -> Flags:
        """Labels that the other examples contradict."""
        return np.zeros(self.clean.labels.shape, dtype=bool)

    @property
    def proxy_effect(self) -> Array:
        return np.zeros(self.clean.labels.shape)

    @property
    def screened(self) -> CleanSet:
        """The clean set without the proxy's effect, and with bounds on its outliers."""
        return self.clean
