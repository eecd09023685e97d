"""A language model's hidden states."""

from collections.abc import Mapping
from dataclasses import dataclass

from ddbias_llm.core.learner import Array, Output
from ddbias_llm.data.rows import Rows
from ddbias_llm.features.base import Featurizer
from ddbias_llm.models.language_model import LanguageModel


@dataclass
class HiddenStates(Featurizer):
    """They cost a pass of their own only where the first pass did not bring them."""

    model: LanguageModel

    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        return first.views or (self.model.read(rows).views if self.model.gives_states else {})
