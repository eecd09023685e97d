"""A pipeline's source of first passes and features: a language model, an embedder, or both."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ddbias_llm.core.learner import Array, Inputs, Learner, Output
from ddbias_llm.data.rows import as_inputs
from ddbias_llm.models.language_model import NumberLearner
from ddbias_llm.models.prompts.settings import Resolved
from ddbias_llm.models.prompts.wording import Row

Embed = Callable[[Sequence[Row]], Array]


class Reader:
    """A learner. `embed` replaces the model's features; with it, a `scored` task needs no first pass at all."""

    def __init__(
        self, prompt: Resolved, numbers: NumberLearner | None, embed: Embed | None, scored: bool, rounding: float
    ) -> None:
        self.prompt, self.numbers, self.scored, self._embed = prompt, numbers, scored, embed
        self.residuals = numbers.for_residuals() if numbers else None
        self.rounding = rounding  # how far its features may move between runs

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
                rows |= learner.prompts.shortened
                learner.prompts.shortened.clear()
        return rows


def read_alone(learner: Learner, rows: Sequence[Row]) -> Output:
    """Behind no examples, as a batch of one."""
    return learner(as_inputs([]), np.zeros((1, 0)), as_inputs(rows))
