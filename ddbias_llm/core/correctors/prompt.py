"""The residual prompt: the learner is shown residuals in place of labels."""

from functools import cached_property

import numpy as np

from ddbias_llm.core.correctors.neighbours import Neighbours
from ddbias_llm.core.folds import cross_fit
from ddbias_llm.core.learner import Array, Indices, Inputs, Learner, Output


class ResidualPrompt:
    """One or more passes, each fitted to what the earlier ones left. `DDbias` describes the options."""

    def __init__(
        self,
        learner: Learner,
        inputs: Inputs,
        residuals: Array,
        groups: Indices,
        *,
        neighbours: Neighbours | None,
        passes: int,
        balance_signs: bool,
        choose_step: bool,
        in_sample: bool,
        folds: int,
        seed: int,
    ) -> None:
        self._learner, self._balance_signs = learner, balance_signs
        self._inputs, self._groups, self._neighbours = inputs, groups, neighbours
        self._folds, self._seed = folds, seed
        self._targets: list[Array] = []
        self.steps: list[Array] = []
        self._held_out: dict[int, Array] = {}
        for index in range(passes):
            self._targets.append(residuals)
            step: Array = np.ones((len(residuals), 1))
            if choose_step or index + 1 < passes:
                fitted = self._ask(inputs, residuals, inputs).values if in_sample else self._held_out_of(index)
                step = _best_step(fitted, residuals) if choose_step else step
                residuals = residuals - step * fitted
            self.steps.append(step)

    @cached_property
    def held_out(self) -> Array:
        return np.sum([step * self._held_out_of(index) for index, step in enumerate(self.steps)], axis=0)

    def predict(self, queries: Inputs, first: Output, /) -> Array:
        shown = self._neighbours.of(first) if self._neighbours else None
        total = np.zeros(first.values.shape)
        for residuals, step in zip(self._targets, self.steps, strict=True):
            if not step.any():
                continue
            if shown is None:
                total += step * self._ask(self._inputs, residuals, queries).values
            else:
                total += step * self._ask_each(shown, residuals, queries)
        return total

    def _held_out_of(self, index: int) -> Array:
        if index not in self._held_out:
            inputs, residuals = self._inputs, self._targets[index]
            if self._neighbours:
                values = self._ask_each(self._neighbours.held_out, residuals, inputs)
            else:
                values = cross_fit(self._ask, inputs, residuals, self._groups, self._folds, self._seed).values
            self._held_out[index] = values
        return self._held_out[index]

    def _ask_each(self, shown: Indices, residuals: Array, queries: Inputs) -> Array:
        """One prompt for each query, with the examples `shown` [batch, m, count]."""
        batch, m, count = shown.shape
        problem, query = np.divmod(np.arange(batch * m)[:, None], m)
        rows = shown.reshape(batch * m, count).copy()  # torch cannot index with a reversed view
        output = self._ask(self._inputs[problem, rows], residuals[problem, rows], queries[problem, query])
        return output.values.reshape(batch, m)

    def _ask(self, inputs: Inputs, residuals: Array, queries: Inputs) -> Output:
        if not residuals.shape[1]:
            return Output(np.zeros(queries.shape[:2]))
        values = self._learner(inputs, residuals, queries).values
        if self._balance_signs:
            values = (values - self._learner(inputs, -residuals, queries).values) / 2
        return Output(values)


def _best_step(fitted: Array, residuals: Array) -> Array:
    """The least-squares multiple of a pass's answers, between none and all of them, [batch, 1]."""
    power = (fitted**2).sum(1, keepdims=True)
    return np.clip((fitted * residuals).sum(1, keepdims=True) / np.maximum(power, 1e-300), 0, 1)
