"""The settings of the features that need no model."""

from collections.abc import Sequence
from dataclasses import dataclass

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
