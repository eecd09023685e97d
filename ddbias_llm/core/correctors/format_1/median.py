"""The labels' median in place of the first pass, for a model that knows nothing of the task."""

from typing import Self

import numpy as np

from ddbias_llm.core.clean_set import CleanSet
from ddbias_llm.core.correctors.base import Corrector, Explanation
from ddbias_llm.core.learner import Array, Indices, Inputs, Output

PRIOR = 0.5
MIN_GROUPS = 40  # on fewer, noisy labels let it win by chance


class Median(Corrector):
    name = "median"

    def fit(self, clean: CleanSet) -> Self:
        self.clean = clean
        return self

    def explain(self, queries: Inputs, first: Output) -> Explanation:
        return Explanation({self.name: np.median(self.clean.labels, axis=1, keepdims=True) - first.values})

    @property
    def held_out(self) -> Array:
        return held_out_median(self.clean.labels, self.clean.groups) - self.clean.first.values

    def prior(self, clean: CleanSet, rival: Array) -> Array:
        """Labels from one part of the scale are close to their median, whatever the model knows."""
        return np.where(~clean.narrow & (clean.group_count >= MIN_GROUPS), PRIOR, 0)


def held_out_median(labels: Array, groups: Indices) -> Array:
    """Of the labels outside each example's group, [batch, n]. There must be two groups or more."""
    return np.stack([np.median(labels[:, groups != group], axis=1) for group in range(groups.max() + 1)], 1)[:, groups]
