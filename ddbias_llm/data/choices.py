"""Answers that are words, such as yes and no, each with a value."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from string import capwords
from typing import Any

from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.vocabulary import word_key
from ddbias_llm.errors import InputError

MAX_CHOICES, MAX_CHOICE_CHARACTERS = 100, 100

_CASES = (str, str.lower, str.capitalize, capwords, str.upper)


@dataclass(frozen=True)
class Choices(AnswerSpace):
    """Several words may have one value.

    >>> grades = Choices.of(["poor", "fair", "very good"])
    >>> grades.write(1.8), grades.read("FAIR"), grades.spellings(0)
    ('very good', 1.0, ['poor', 'Poor', 'POOR'])
    """

    cue = "Answer:"

    low: float
    high: float
    values: tuple[tuple[str, float], ...]

    @classmethod
    def of(cls, given: Any) -> "Choices":
        """From a list, whose words count 0, 1, 2 and so on, or from a dict of their values."""
        if isinstance(given, str | bytes | Set | Iterator) or not isinstance(given, Iterable):
            raise InputError(f"choices={given!r} must be a list such as ['no', 'yes'], or a dict of words and values.")
        pairs = list(given.items()) if isinstance(given, Mapping) else [(word, n) for n, word in enumerate(given)]
        if len(pairs) > MAX_CHOICES:
            raise InputError(f"There are {len(pairs):,} choices; the limit is {MAX_CHOICES}.")
        for word, value in pairs:
            if word is None or not 0 < len(str(word).strip()) <= MAX_CHOICE_CHARACTERS or "\n" in str(word):
                raise InputError(
                    f"The choice {word!r:.40} must be one line of 1 to {MAX_CHOICE_CHARACTERS} characters."
                )
            if not (isinstance(value, Real) and math.isfinite(value)):
                raise InputError(f"The value of the choice {word!r} is {value!r}, and must be a finite number.")
        values = tuple((str(word).strip(), float(value)) for word, value in pairs)
        if len({word_key(word) for word, _ in values}) < len(values):
            raise InputError(f"choices={given!r} has a word twice; letter case does not tell two apart.")
        if len(numbers := {value for _, value in values}) < 2:
            raise InputError(f"choices={given!r} needs at least two words with different values.")
        return cls(min(numbers), max(numbers), values)

    @cached_property
    def numbers(self) -> tuple[float, ...]:
        return tuple(sorted({value for _, value in self.values}))

    @property
    def request(self) -> str:
        return f"Rate this text as {self._listed}."

    @property
    def rule(self) -> str:
        return f"Answer with {self._listed}, and nothing else."

    def arguments(self) -> dict[str, Any]:
        return {"choices": dict(self.values)}

    def reader(self, pattern: str | None = None) -> ReplyReader:
        """It takes no numeral for a value: to a model that is asked for A or B, 1 means the first."""
        return ReplyReader(self.low, self.high, self.values, pattern, numerals=False)

    def spellings(self, number: float) -> list[str]:
        words = [word for word, value in self.values if value == number]
        return list(dict.fromkeys(case(word) for word in words for case in _CASES))

    def write(self, value: float) -> str:
        return min(self.values, key=lambda choice: abs(choice[1] - value))[0]

    def read(self, text: str) -> float | None:
        return self._by_word.get(text.casefold())

    def unbroken(self, text: str) -> bool:
        return bool(re.fullmatch(r"\w+", text))

    def completed(self, opening: str, written: str) -> float | None:
        values = {value for word, value in self._by_word.items() if word.startswith(opening.casefold())}
        return values.pop() if len(values) == 1 and len(opening) > 1 else None  # "I" opens much besides "impolite"

    @cached_property
    def _by_word(self) -> dict[str, float]:
        return {word.casefold(): value for word, value in self.values}

    @property
    def _listed(self) -> str:
        *others, last = (word for word, _ in self.values)
        return f"{', '.join(others)} or {last}"
