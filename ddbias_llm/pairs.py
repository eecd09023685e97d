"""Pairs of rival texts (`swap`). Each is judged in both orders, so that exchanging the two mirrors every result.

`Swapped` wraps the model, the features and the second pass to that end, and `AsGiven` leaves them as they are.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, cast

import numpy as np

from ddbias_llm.correction.clean_set import CleanSet
from ddbias_llm.correction.two_passes import EVEN_NOISE, Converting, Corrector, Explanation, State
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.rows import Row, Rows, as_inputs, digest, text_key
from ddbias_llm.errors import InputError
from ddbias_llm.features.base import Featurizer
from ddbias_llm.features.vectors import VectorSource
from ddbias_llm.findings import Diagnostic
from ddbias_llm.learner import Array, Flags, Inputs, Output, kind_of
from ddbias_llm.scorers.language_model import LanguageModel
from ddbias_llm.scorers.prompts import PromptSettings, ResolvedPrompt

POSITION_BIAS = "position_bias"
SHARED_KINDS = ("context", "repeats", "category", "number")  # No exchange changes these features.


def with_sides(settings: PromptSettings, swap: Any) -> PromptSettings:
    """Check the argument `swap`. Where there is no prompt to name a row's fields, make them the two sides."""
    if swap is None:
        return settings
    names = list(swap) if isinstance(swap, Sequence) and not isinstance(swap, str) else []
    if not (len(names) == 2 and all(isinstance(name, str) for name in names) and names[0] != names[1]):
        raise InputError(f"swap={swap!r} must name two different fields, such as ('a', 'b').")
    settings = settings.over(PromptSettings(template="{{{}}}\n\n{{{}}}\n\n".format(*names)))
    if missing := [name for name in names if name not in settings.fields]:
        raise InputError(f"swap names {missing[0]!r}, but the prompt's fields are {list(settings.fields)}.")
    return settings


def choose_ordering(swap: Sequence[str] | None, prompt: ResolvedPrompt) -> "AsGiven":
    """Decide whether rows are judged as they are given, or in both orders."""
    if swap is None:
        return AsGiven()
    if prompt.limits:
        raise InputError("With swap, a label is mirrored about the middle of label_range, so both ends must be finite.")
    numbers = np.array(prompt.scale.numbers)
    if not (prompt.scale.coarse or np.allclose(numbers + numbers[::-1], numbers[0] + numbers[-1])):
        raise InputError("With swap, the choices' values must mirror each other, as 0, 0.5 and 1 do.")
    first, second = map(prompt.wording.fields.index, swap)
    return Swapped(Sides(first, second, (prompt.scale.low, prompt.scale.high)), prompt.label_range)


class AsGiven:
    """Each row is judged as it is given. `Swapped` changes each step through these methods."""

    columns: ClassVar[list[str]] = []  # that the results gain
    even_noise: ClassVar[float] = EVEN_NOISE

    def model(self, model: LanguageModel) -> LanguageModel:
        return model

    def embedder(self, embedder: VectorSource) -> VectorSource:
        return embedder

    def featurizer(self, featurizer: Featurizer) -> Featurizer:
        return featurizer

    def corrector(self, corrector: Corrector) -> Corrector:
        return corrector

    def with_copies_together(self, examples: Examples) -> tuple[Examples, list[Diagnostic]]:
        return examples.with_copies_together()


@dataclass(frozen=True)
class Swapped(AsGiven):
    """Each row holds a pair of texts, and is judged in both orders."""

    columns: ClassVar = [POSITION_BIAS]
    even_noise: ClassVar = 1.0  # All intervals have one width, since a band of the scale would not be mirrored.

    sides: "Sides"
    label_range: tuple[float, float]

    def model(self, model: LanguageModel) -> LanguageModel:
        return BothOrders(model, self.sides, self.label_range)

    def embedder(self, embedder: VectorSource) -> VectorSource:
        return EmbeddedDifference(embedder, self.sides)

    def featurizer(self, featurizer: Featurizer) -> Featurizer:
        return Difference(featurizer, self.sides)

    def corrector(self, corrector: Corrector) -> Corrector:
        return Mirrored(corrector, self.sides.exchange, self.sides.are_backward)

    def with_copies_together(self, examples: Examples) -> tuple[Examples, list[Diagnostic]]:
        """Count a pair in the other order as a copy too."""
        backward = self.sides.are_backward(examples.rows.inputs)[0]
        aligned = replace(examples, rows=self.sides.turned(examples.rows, backward))
        grouped, diagnostics = aligned.with_copies_together()
        return replace(grouped, rows=examples.rows), diagnostics


@dataclass(frozen=True)
class Sides:
    """The positions of the two rival texts among a row's fields. A score high on the `scale` favours the second."""

    first: int
    second: int
    scale: tuple[float, float]

    def exchanged(self, row: Row) -> Row:
        """Return one row with its sides exchanged."""
        values = list(row)
        values[self.first], values[self.second] = row[self.second], row[self.first]
        return tuple(values)

    def exchange(self, inputs: Inputs) -> Inputs:
        """Exchange the sides of every row in an array."""
        return np.frompyfunc(self.exchanged, 1, 1)(inputs)

    def are_backward(self, inputs: Inputs) -> Flags:
        """Call one order of each pair backward. That goes by a hash of its texts, so it is as fair as a coin."""
        hashes = np.frompyfunc(lambda row: digest(ascii(text_key(row))), 1, 1)
        return (hashes(inputs) > hashes(self.exchange(inputs))).astype(bool)

    def turned(self, rows: Rows, which: Flags) -> Rows:
        """Exchange the sides of some rows, and mirror their scores."""
        texts = [self.exchanged(row) if turn else row for row, turn in zip(rows.texts, which, strict=True)]
        scores = rows.scores
        if scores is not None:
            scores = scores.mask(np.broadcast_to(which[:, None], scores.shape), sum(self.scale) - scores)
        return replace(rows, texts=texts, scores=scores)

    def each_alone(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return the rows with only their first side, and with only their second side in its place."""
        turned = self.turned(rows, np.ones(len(rows), dtype=bool))
        return self._first_alone(rows), self._first_alone(turned)

    def _first_alone(self, rows: Rows) -> Rows:
        texts = [tuple(value if place == self.first else "" for place, value in enumerate(row)) for row in rows.texts]
        return replace(rows, texts=texts)


class BothOrders(LanguageModel):
    """A model that is asked about each pair in both orders.

    Half the difference of the two answers is its preference, and their mean is its position bias.
    """

    def __init__(self, model: LanguageModel, sides: Sides, label_range: tuple[float, float]) -> None:
        self._model, self._sides, self._middle = model, sides, sum(label_range) / 2
        self.window, self.rounding, self.gives_states = model.window, model.rounding, model.gives_states
        self.residual_learner, self.has_costly_replies = model.residual_learner, model.has_costly_replies
        self.precision = model.precision

    def learn(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        both_orders = np.hstack([queries, self._sides.exchange(queries)])
        both = self._model.learn(inputs, labels, both_orders)
        # What is said of a pair in one order holds for it in the other.
        diagnostics = [
            replace(one, rows=(*one.rows, *map(self._sides.exchanged, _rows_of(one)))) for one in both.diagnostics
        ]
        return replace(self._combined(both), diagnostics=diagnostics)

    def read(self, rows: Rows) -> Output:
        both_orders = Rows([*rows.texts, *map(self._sides.exchanged, rows.texts)], rows.names * 2)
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
            diagnostics=_each_row_once(both.diagnostics),
        )


class EmbeddedDifference:
    """The vector of a pair's first side, less that of its second."""

    def __init__(self, embedder: VectorSource, sides: Sides) -> None:
        self._embedder, self._sides, self.rounding = embedder, sides, embedder.rounding

    def read(self, rows: Rows) -> Output:
        first, second = map(self._embedder.read, self._sides.each_alone(rows))
        features = {name: block - second.features[name] for name, block in first.features.items()}
        return Output(first.values, features, diagnostics=_each_row_once([*first.diagnostics, *second.diagnostics]))


def _each_row_once(diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    """Join the diagnostics of both sides or both orders, so that no pair is counted twice."""
    joined: dict[str, Diagnostic] = {}
    for one in diagnostics:
        earlier = joined.get(one.words, one)
        joined[one.words] = replace(one, rows=tuple(dict.fromkeys(earlier.rows + one.rows)))
    return list(joined.values())


class Difference(Featurizer):
    """The features of a pair's first side, less those of its second. Those that both sides share are left out."""

    def __init__(self, featurizer: Featurizer, sides: Sides) -> None:
        self._featurizer, self._sides = featurizer, sides

    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        of_first, of_second = (self._featurizer(side, first) for side in self._sides.each_alone(rows))
        return {name: of_first[name] - of_second[name] for name in of_first if kind_of(name) not in SHARED_KINDS}

    @property
    def column_names(self) -> Mapping[str, Sequence[str]]:
        return self._featurizer.column_names


@dataclass(eq=False)
class Mirrored(Converting):
    """A second pass whose correction changes its sign when the two sides are exchanged, as its features do.

    The `inner` corrector sees each clean pair once, since both orders would count its label twice. It sees the pairs
    that are `backward` turned round: which those are must follow from a pair's sides alone, and not from its label.
    Then a clean set with the winner always first teaches as much as any.
    """

    exchange: Callable[[Inputs], Inputs]
    backward: Callable[[Inputs], Flags]

    def fit(self, clean: CleanSet) -> Self:
        self.inner.fit(self._turned(clean, self.backward(clean.inputs)))
        return self

    def restore(self, clean: CleanSet, state: State) -> Self:
        self.inner.restore(self._turned(clean, state["backward"]), state)
        return self

    def explain(self, queries: Inputs, first: Output) -> Explanation:
        given = self.inner.explain(queries, first)
        exchanged = self.inner.explain(self.exchange(queries), self._mirrored(first, -np.ones(first.values.shape)))
        terms = {name: (given.terms[name] - exchanged.terms[name]) / 2 for name in given.terms}
        turned_back = [
            replace(one, rows=tuple(self.exchange(as_inputs(_rows_of(one)))[0])) for one in exchanged.diagnostics
        ]
        return Explanation(terms, given.shortened | exchanged.shortened, [*given.diagnostics, *turned_back])

    def state(self) -> State:
        return {**self.inner.state(), "backward": self._signs < 0}

    @property
    def held_out(self) -> Array:
        return self._signs * self.inner.held_out

    @property
    def proxy_effect(self) -> Array:
        return self._signs * self.inner.proxy_effect

    def _turned(self, clean: CleanSet, backward: Flags) -> CleanSet:
        """Return the clean set with its backward pairs turned round, and remember which those are."""
        self._middle = sum(clean.label_range) / 2
        self._signs = np.where(backward, -1.0, 1.0)
        low, high = clean.label_range
        labels = np.where(backward, np.interp(clean.labels, [low, high], [high, low]), clean.labels)
        turned = CleanSet.of(
            np.where(backward, self.exchange(clean.inputs), clean.inputs),
            self._mirrored(clean.first, self._signs),
            labels,
            clean.groups,
            clean.label_range,
            None if clean.proxy is None else self._signs[..., None] * clean.proxy,
            clean.copies,
        )
        self.clean = replace(clean, narrow=turned.narrow)
        return replace(turned, open_ended=clean.open_ended, weights=clean.weights)

    def _mirrored(self, first: Output, signs: Array) -> Output:
        """Mirror the first pass and the features of the rows whose sign is -1."""
        features = {name: block * signs[..., None].astype(block.dtype) for name, block in first.features.items()}
        return Output(self._middle + signs * (first.values - self._middle), features)


def _rows_of(diagnostic: Diagnostic) -> tuple[Row, ...]:
    """A learner's diagnostics name rows by their texts."""
    return cast(tuple[Row, ...], diagnostic.rows)
