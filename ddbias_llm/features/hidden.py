"""A language model's hidden states."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ddbias_llm.core.learner import Array, Output
from ddbias_llm.data.rows import Rows
from ddbias_llm.features.base import Featurizer
from ddbias_llm.models.language_model import LanguageModel


@dataclass
class HiddenStates(Featurizer):
    """They cost a pass of their own only where the first pass did not bring them."""

    model: LanguageModel

    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        return self._read(rows, first).views

    def add_to(self, first: Output, rows: Rows) -> Output:
        read = self._read(rows, first)
        return replace(first, features={**first.features, **read.views}, shortened=first.shortened | read.shortened)

    def _read(self, rows: Rows, first: Output) -> Output:
        return self.model.read(rows) if self.model.gives_states and not first.views else first
