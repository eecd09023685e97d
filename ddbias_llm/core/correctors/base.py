"""What every second pass can do."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ddbias_llm.core.clean_set import CleanSet
from ddbias_llm.core.learner import Array, Flags, Inputs, Output

State = Mapping[str, Any]  # named arrays, and what JSON can hold


class Explanation(NamedTuple):
    """Some queries' residuals, as a sum of named terms that are each an array [batch, m]."""

    terms: Mapping[str, Array]
    shortened: frozenset[Any] = frozenset()  # the inputs that were cut to fit a prompt


class Corrector(ABC):
    """Learns the residuals of a clean set. Arrays are [batch, n] for that set, and [batch, m] for queries."""

    name: ClassVar[str]
    clean: CleanSet

    @abstractmethod
    def fit(self, clean: CleanSet) -> Self: ...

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
    def proxy_effect(self) -> Array:
        """How far the proxy for a confounder has moved each clean label."""
        return np.zeros(self.clean.labels.shape)

    @property
    def screened(self) -> CleanSet:
        """The clean set without the proxy's effect, and with bounds on its outliers."""
        return self.clean
