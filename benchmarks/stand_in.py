"""A stand-in for the reader of residual prompts, for studies of more draws than a language model could answer."""

import numpy as np

from ddbias_llm.learner import Array, Inputs, Output
from ddbias_llm.scorers.language_model import LanguageModel


def mean_of_shown(inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
    """Answer with the mean of the residuals that the prompt shows, which is about what small models do."""
    return Output(np.broadcast_to(labels.mean(1, keepdims=True), queries.shape))


class OnlyReader(LanguageModel):
    """A model for a pipeline whose first pass is given as scores. It has no states, and reads residual prompts."""

    residual_learner = staticmethod(mean_of_shown)

    def learn(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        return Output(np.zeros(queries.shape))
