"""What every source of features can do."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from ddbias_llm.correction.priors import Prior
from ddbias_llm.data.columns import Schema
from ddbias_llm.data.rows import Rows
from ddbias_llm.learner import Array, Output
from ddbias_llm.scorers.backend import ROUNDING

# The settings of the features that need no model.

# The kinds of characters whose share of a text is a measure of its style.
RATED = ("capital", "digit", "line", "question", "exclamation", "comma", "quote", "bracket", "markup", "symbol")
STYLE = ("word variety", "pair variety", "word length", "sentence length", "list items", "finished", *RATED)
SIZES = range(1, 17)  # that a run or a hash may have


@dataclass(frozen=True)
class LightSettings:
    """Saved fits record theirs. What a name stands for must never change; a new measure gets a new name."""

    style: Sequence[str] = STYLE
    grams: Sequence[int] = (3, 4)  # of characters
    bits: int = 10  # of their hashes
    phrases: Sequence[int] = (1, 2, 4)  # of words, by which a text overlaps its context

    def __post_init__(self) -> None:
        sizes = (*self.grams, *self.phrases, self.bits)
        known = set(self.style) <= set(STYLE) and set(sizes) <= set(SIZES)
        if not (known and self.style and self.grams and self.phrases):
            raise ValueError("its light features are not known")


class Featurizer(ABC):
    """Gives rows named blocks of features. The solver makes a term of each block, by default a line on its columns.

    A block is named after its kind, as in "length" or "category: system". `priors` says for each kind how large its
    term may be, and `priors_beside_states` where that differs in a fit that also has a model's hidden states.
    """

    priors: ClassVar[Mapping[str, Prior]] = {}
    priors_beside_states: ClassVar[Mapping[str, Prior]] = {}
    rounding = ROUNDING["float32"]  # how far its features may move between runs

    @classmethod
    def for_fit(cls, schema: Schema, settings: LightSettings) -> Self:
        """Make one for a fit that has these columns and these settings."""
        return cls()

    @abstractmethod
    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        """Return named blocks, each [1, rows, width]. `first` is the rows' first pass, with the features so far."""

    def add_to(self, first: Output, rows: Rows) -> Output:
        """Return the rows' first pass with these features added."""
        return replace(first, features={**first.features, **self(rows, first)})

    @property
    def column_names(self) -> Mapping[str, Sequence[str]]:
        """The names of the leading columns of those blocks whose columns mean something singly."""
        return {}


def with_features(featurizers: Iterable[Featurizer], rows: Rows, first: Output) -> Output:
    for featurizer in featurizers:
        first = featurizer.add_to(first, rows)
    return first
