"""A pipeline's source of first passes and features: a language model, an embedder, or both."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ddbias_llm.core.learner import Array, Inputs, Output
from ddbias_llm.lm.settings import Resolved
from ddbias_llm.lm.wording import Row

if TYPE_CHECKING:
    from ddbias_llm.lm.learner import NumberLearner

Embed = Callable[[Sequence[Row]], Array]


class Reader:
    """A learner. `embed` replaces the model's features; with it, a `scored` task needs no first pass at all."""

    def __init__(self, prompt: Resolved, numbers: "NumberLearner | None", embed: Embed | None, scored: bool) -> None:
        self.prompt, self.numbers, self.scored, self._embed = prompt, numbers, scored, embed
        self.residuals = numbers.for_residuals() if numbers else None

    def __call__(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        output = Output(np.zeros(queries.shape))
        if self.numbers and not (self.scored and self._embed):
            output = self.numbers(inputs, labels, queries)
        if self._embed and not labels.shape[1]:
            return replace(output, features=self._embed(list(queries.ravel())).reshape(*queries.shape, -1), views=())
        return output

    def take_shortened(self) -> set[Row]:
        """The rows that were cut to fit since the last call."""
        rows: set[Row] = set()
        for learner in (self.numbers, self.residuals and self.residuals.reader):
            if learner:
                rows |= learner.encoder.shortened
                learner.encoder.shortened.clear()
        return rows
