"""DDbias: predict, learn the residuals of the clean examples, and add the two."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ddbias_llm.core.clean_set import CleanSet
from ddbias_llm.core.correctors.base import Corrector
from ddbias_llm.core.geometry import Reach
from ddbias_llm.core.intervals import half_width
from ddbias_llm.core.learner import Array, Inputs, Output


def two_passes(
    first_pass: Callable[[Inputs], Output], corrector: Corrector, inputs: Inputs, labels: Array, queries: Inputs
) -> Array:
    """The whole method in one go. A pipeline runs the first line in `fit`, and the second in `predict`.

    >>> from ddbias_llm.core.correctors.solver import Solver
    >>> x = np.linspace(0, 1, 20).reshape(1, 20, 1)
    >>> two_passes(lambda x: Output(2 * x[..., 0], {"hidden": x}), Solver(), x, x[..., 0] + 1, x[:, :1]).round(2)
    array([[1.]])
    """
    fit = Fit(corrector.fit(CleanSet.of(inputs, first_pass(inputs), labels)))
    return fit.predict(queries, first_pass(queries))


@dataclass(frozen=True)
class Fit:
    """A fitted corrector, in terms of labels where that speaks of residuals."""

    corrector: Corrector

    @property
    def clean(self) -> CleanSet:
        return self.corrector.clean

    def predict(self, queries: Inputs, first: Output) -> Array:
        return np.clip(first.values + self.corrector.predict(queries, first), *self.clean.label_range)

    @cached_property
    def errors(self) -> Array:
        """Label minus prediction for each clean example, fitted without its group, [batch, n]."""
        held_out = self.clean.first.values + self.corrector.held_out + self.corrector.proxy_effect
        return self.clean.labels - np.clip(held_out, *self.clean.label_range)

    def interval(self, values: Array, level: float) -> tuple[Array, Array]:
        """Bounds around predictions [batch, m] that hold a new clean label with probability `level`."""
        width = half_width(self.errors, level)[:, None]
        return np.clip(values - width, *self.clean.label_range), np.clip(values + width, *self.clean.label_range)

    @cached_property
    def reach(self) -> Reach:
        return Reach(self.clean.first, self.clean.groups)
