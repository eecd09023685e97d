"""What a featurizer is, and the settings of the features that need no model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any, ClassVar, Self

import pandas as pd

from ddbias_llm.correction.priors import Prior
from ddbias_llm.data.columns import Schema
from ddbias_llm.data.rows import Rows, as_items
from ddbias_llm.learner import Array, Output

# The kinds of characters whose share of a text is a measure of its style.
RATED = ("capital", "digit", "line", "question", "exclamation", "comma", "quote", "bracket", "markup", "symbol")
STYLE = ("word variety", "pair variety", "word length", "sentence length", "list items", "finished", *RATED)
SIZES = range(1, 17)  # that a run or a hash may have


@dataclass(frozen=True)
class LightSettings:
    """Which light features a fit has. Saved fits record these names, so a changed measure needs a new one."""

    style: Sequence[str] = STYLE
    grams: Sequence[int] = (3, 4)  # of characters
    bits: int = 10  # of their hashes
    phrases: Sequence[int] = (1, 2, 4)  # of words, by which a text overlaps its context

    def __post_init__(self) -> None:
        for name in ("style", "grams", "phrases"):  # A saved fit gives lists, which would equal no tuple.
            object.__setattr__(self, name, tuple(getattr(self, name)))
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

    @classmethod
    def for_fit(cls, schema: Schema, settings: LightSettings) -> Self:
        """Make one for a fit that has these columns and these settings."""
        return cls()

    @abstractmethod
    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        """Return named blocks, each [1, rows, width]. `first` is the rows' first pass, with the features so far."""

    @property
    def column_names(self) -> Mapping[str, Sequence[str]]:
        """The names of the leading columns of those blocks whose columns mean something singly."""
        return {}


# Scores and votes that have no texts. Each row gets a placeholder from which these settings read nothing: all
# placeholders have one length and one style, and are shorter than the runs of characters that measure content.

WITHOUT_TEXTS = LightSettings(grams=(max(SIZES),), bits=min(SIZES))
DIGITS = 7  # of the number in a placeholder


def placeholders(fields: Sequence[str], scores: Any, numbered: bool, after: int = 0) -> pd.DataFrame:
    """Return a placeholder for each field of each scored row.

    Labelled rows are `numbered`, so that none is a copy of another, or of the rows that they come `after`.
    """
    index = scores.index if isinstance(scores, pd.DataFrame) else as_items(scores, "scores").index
    rows = range(after + 1, after + 1 + len(index))
    numbers = pd.Series([f"{row:0{DIGITS}}" for row in rows] if numbered else "0" * DIGITS, index)
    return pd.DataFrame({field: letter + numbers for letter, field in zip(ascii_lowercase, fields, strict=False)})
