"""`swap`: two texts are judged in both orders, so that exchanging them mirrors every result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from ddbias_llm.core.correctors.base import Corrector
from ddbias_llm.core.correctors.mirrored import Mirrored
from ddbias_llm.core.learner import Array, Flags, Inputs, Output, kind_of
from ddbias_llm.core.two_passes import Fit
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.rows import Row, Rows, digest, text_key
from ddbias_llm.data.schema import Schema
from ddbias_llm.errors import InputError, warn
from ddbias_llm.features.base import Featurizer
from ddbias_llm.methods import Method
from ddbias_llm.models.language_model import LanguageModel
from ddbias_llm.models.prompts.settings import PromptSettings, Resolved

POSITION_BIAS = "position_bias"
_OF_BOTH_SIDES = ("context", "repeats", "category", "number")  # kinds of features that no exchange changes


class Order:
    """Each row is judged as it is given. `Swap` changes each step through these methods."""

    columns: ClassVar[list[str]] = []  # that the results gain

    def model(self, model: LanguageModel) -> LanguageModel:
        return model

    def featurizer(self, featurizer: Featurizer) -> Featurizer:
        return featurizer

    def corrector(self, corrector: Corrector) -> Corrector:
        return corrector

    def fit(self, corrector: Corrector, even_noise: float) -> Fit:
        return Fit(corrector, even_noise)

    def without_twins(self, examples: Examples, method: Method) -> Examples:
        return method.without_twins(examples)


@dataclass(frozen=True)
class Swap(Order):
    columns: ClassVar = [POSITION_BIAS]

    first: int  # among the prompt's fields
    second: int
    prompt: Resolved

    def model(self, model: LanguageModel) -> LanguageModel:
        return _BothOrders(model, self)

    def featurizer(self, featurizer: Featurizer) -> Featurizer:
        return _Difference(featurizer, self)

    def corrector(self, corrector: Corrector) -> Corrector:
        return Mirrored(corrector, self.exchange, self.backward)

    def fit(self, corrector: Corrector, even_noise: float) -> Fit:
        """With one width for all intervals, since a band of the scale would not be mirrored."""
        return Fit(corrector, even_noise=1)

    def without_twins(self, examples: Examples, method: Method) -> Examples:
        """A pair in the other order is a copy too."""
        aligned = replace(examples, rows=self.turned(examples.rows, self.backward(examples.rows.inputs)[0]))
        return replace(aligned.with_copies_together(), rows=examples.rows)

    def exchange(self, inputs: Inputs) -> Inputs:
        return np.frompyfunc(self._exchanged, 1, 1)(inputs)

    def backward(self, inputs: Inputs) -> Flags:
        """As good as a coin, and the opposite for the other order."""
        keys = np.frompyfunc(lambda row: digest(ascii(text_key(row))), 1, 1)
        return (keys(inputs) > keys(self.exchange(inputs))).astype(bool)

    def turned(self, rows: Rows, which: Flags) -> Rows:
        texts = [self._exchanged(row) if turn else row for row, turn in zip(rows.texts, which, strict=True)]
        scores, scale = rows.scores, self.prompt.scale
        if scores is not None:
            scores = scores.mask(np.broadcast_to(which[:, None], scores.shape), scale.low + scale.high - scores)
        return replace(rows, texts=texts, scores=scores)

    def _exchanged(self, row: Row) -> Row:
        values = list(row)
        values[self.first], values[self.second] = row[self.second], row[self.first]
        return tuple(values)


def with_sides(settings: PromptSettings, swap: Any) -> PromptSettings:
    """Where there is no prompt to name a row's fields, they are the two sides."""
    if swap is None:
        return settings
    names = list(swap) if isinstance(swap, Sequence) and not isinstance(swap, str) else []
    if not (len(names) == 2 and all(isinstance(name, str) for name in names) and names[0] != names[1]):
        raise InputError(f"swap={swap!r} must name two different fields, such as ('a', 'b').")
    settings = settings.over(PromptSettings(template="{{{}}}\n\n{{{}}}\n\n".format(*names)))
    if missing := [name for name in names if name not in settings.fields]:
        raise InputError(f"swap names {missing[0]!r}, but the prompt's fields are {list(settings.fields)}.")
    return settings


def make_order(swap: Sequence[str] | None, prompt: Resolved, schema: Schema) -> Order:
    if swap is None:
        return Order()
    numbers = np.array(prompt.scale.numbers)
    if not (prompt.scale.coarse or np.allclose(numbers + numbers[::-1], numbers[0] + numbers[-1])):
        raise InputError("With swap, the choices' values must mirror each other, as 0, 0.5 and 1 do.")
    if schema.covariates:
        warn("A covariate is the same in both orders, so with swap it cannot favour a side and has no effect.")
    return Swap(prompt.wording.fields.index(swap[0]), prompt.wording.fields.index(swap[1]), prompt)


class _BothOrders(LanguageModel):
    def __init__(self, model: LanguageModel, swap: Swap) -> None:
        self._model, self._swap = model, swap
        self.window, self.rounding, self.gives_states = model.window, model.rounding, model.gives_states
        self.residual_learner, self.frugal = model.residual_learner, model.frugal

    def learn(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        return self._averaged(self._model.learn(inputs, labels, np.hstack([queries, self._swap.exchange(queries)])))

    def read(self, rows: Rows) -> Output:
        return self._averaged(self._model.read(Rows.of_texts([*rows.texts, *self._swap.exchange(rows.inputs)[0]])))

    def take_shortened(self) -> set[Row]:
        rows = Rows.of_texts(list(self._model.take_shortened()))
        return {*rows.texts, *self._swap.exchange(rows.inputs)[0]}

    def _averaged(self, both: Output) -> Output:
        given, other = map(both.take, np.split(np.arange(both.values.shape[1]), 2))
        middle = sum(self._swap.prompt.label_range) / 2
        return Output(
            middle + (given.values - other.values) / 2,
            {name: block - other.features[name] for name, block in given.features.items()},
            None if both.confidence is None else np.mean(np.split(both.confidence, 2, axis=1), axis=0),
            {POSITION_BIAS: (given.values + other.values) / 2 - middle},
        )


class _Difference(Featurizer):
    """The features of the first side alone, less those of the second."""

    def __init__(self, featurizer: Featurizer, swap: Swap) -> None:
        self._featurizer, self._swap, self.rounding = featurizer, swap, featurizer.rounding

    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        sides = rows, self._swap.turned(rows, np.ones(len(rows), dtype=bool))
        own, other = (
            self._featurizer(replace(side, texts=list(map(self._alone, side.texts))), first) for side in sides
        )
        return {name: own[name] - other[name] for name in own if kind_of(name) not in _OF_BOTH_SIDES}

    def _alone(self, row: Row) -> Row:
        return tuple(value * (place == self._swap.first) for place, value in enumerate(row))
