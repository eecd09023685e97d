"""DDbias: predict, learn the residuals of the clean examples, and add the two."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ddbias_llm.correction.clean_set import CleanSet, Reach
from ddbias_llm.correction.intervals import Intervals, MeanEstimate, powered_mean, unseen_error
from ddbias_llm.learner import Array, Flags, Inputs, Output

# What every second pass can do.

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


EVEN_NOISE = 0.5  # the prior probability that one width of interval suits all rows


def two_passes(
    first_pass: Callable[[Inputs], Output], corrector: Corrector, inputs: Inputs, labels: Array, queries: Inputs
) -> Array:
    """Run the whole method in one go. A pipeline runs the first line in `fit`, and the second in `predict`.

    >>> from ddbias_llm.correction.solver import Solver
    >>> x = np.linspace(0, 1, 20).reshape(1, 20, 1)
    >>> two_passes(lambda x: Output(2 * x[..., 0], {"hidden": x}), Solver(), x, x[..., 0] + 1, x[:, :1]).round(1)
    array([[1.]])
    """
    fit = Fit(corrector.fit(CleanSet.of(inputs, first_pass(inputs), labels)))
    return fit.predict(queries, first_pass(queries))


@dataclass(frozen=True)
class Fit:
    """A fitted corrector, in terms of labels where that speaks of residuals."""

    corrector: Corrector
    even_noise: float = EVEN_NOISE

    @property
    def clean(self) -> CleanSet:
        return self.corrector.clean

    def predict(self, queries: Inputs, first: Output) -> Array:
        return self.corrected(first, self.corrector.explain(queries, first).terms)

    def corrected(self, first: Output, terms: Mapping[str, Array]) -> Array:
        """Add the terms of a correction to a first pass, and keep the sum within the labels' bounds."""
        return np.clip(first.values + sum(terms.values()), *self.clean.bounds)

    @cached_property
    def held_out(self) -> Array:
        """Each clean example's label as predicted without its group, [batch, n]."""
        predictions = self.clean.first.values + self.corrector.held_out + self.corrector.proxy_effect
        return np.clip(predictions, *self.clean.bounds)

    @property
    def errors(self) -> Array:
        """Each clean label less that prediction, [batch, n]."""
        return self.clean.labels - self.held_out

    def interval(self, first: Output, values: Array, level: float) -> tuple[Array, Array]:
        """Return bounds around predictions [batch, m] that hold a new clean label with probability `level`."""
        problems = zip(self._intervals, np.stack([first.values, values], axis=1), strict=True)
        width = np.stack([intervals.half_widths(axes, level) for intervals, axes in problems])
        return np.clip(values - width, *self.clean.bounds), np.clip(values + width, *self.clean.bounds)

    def mean(self, predictions: Array, level: float, common: Flags) -> MeanEstimate:
        """Estimate the mean label of the population that has these predictions, for a batch of one.

        Clean rows with `common` [n] have copies both here and in the population. Those are predicted by a fit that has
        seen them, so their errors must be too, and they count singly.
        """
        clean = self.clean
        groups = clean.groups.copy()
        labels = (clean.labels - self.corrector.proxy_effect)[0]
        held_out = labels - self.errors[0]
        if len(rows := np.flatnonzero(common)):
            held_out[rows] = self.predict(clean.inputs[:, rows], clean.first.take(rows))[0]
            groups[rows] = clean.group_count + np.arange(len(rows))
        step = unseen_error(clean.labels[0], clean.label_range, clean.two_valued[0])
        estimate = powered_mean(predictions, held_out, labels, groups, level, step)
        return MeanEstimate(*(float(value) for value in np.clip(estimate, *clean.bounds)))

    @cached_property
    def reach(self) -> Reach:
        return Reach(self.clean.first, self.clean.groups)

    @cached_property
    def _intervals(self) -> list[Intervals]:
        """Each problem's intervals, whose noise may depend on the first pass or on the prediction."""
        axes = np.stack([self.clean.first.values, self.clean.labels - self.errors], axis=1)
        problems = zip(self.errors, axes, strict=True)
        return [Intervals(errors, problem_axes, self.even_noise) for errors, problem_axes in problems]
