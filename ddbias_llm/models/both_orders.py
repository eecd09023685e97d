"""A model that is asked about each pair in both orders."""

import numpy as np

from ddbias_llm.core.learner import Array, Inputs, Output
from ddbias_llm.data.rows import Rows
from ddbias_llm.data.sides import Sides
from ddbias_llm.models.language_model import LanguageModel

POSITION_BIAS = "position_bias"


class BothOrders(LanguageModel):
    """Half the difference of the two answers is its preference, and their mean is its position bias."""

    def __init__(self, model: LanguageModel, sides: Sides, label_range: tuple[float, float]) -> None:
        self._model, self._sides, self._middle = model, sides, sum(label_range) / 2
        self.window, self.rounding, self.gives_states = model.window, model.rounding, model.gives_states
        self.residual_learner, self.has_costly_replies = model.residual_learner, model.has_costly_replies
        self.precision = model.precision

    def learn(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        both_orders = np.hstack([queries, self._sides.exchange(queries)])
        return self._combined(self._model.learn(inputs, labels, both_orders))

    def read(self, rows: Rows) -> Output:
        both_orders = Rows.of_texts([*rows.texts, *map(self._sides.exchanged, rows.texts)])
        return self._combined(self._model.read(both_orders))

    def _combined(self, both: Output) -> Output:
        """Combine the first half of an output, in the given order, with its second half, in the other."""
        given, other = map(both.take, np.split(np.arange(both.values.shape[1]), 2))
        return Output(
            values=self._middle + (given.values - other.values) / 2,
            features={name: block - other.features[name] for name, block in given.features.items()},
            confidence=None if both.confidence is None else np.mean(np.split(both.confidence, 2, axis=1), axis=0),
            notes={POSITION_BIAS: (given.values + other.values) / 2 - self._middle},
            shortened=both.shortened.union(map(self._sides.exchanged, both.shortened)),
        )
