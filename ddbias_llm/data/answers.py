"""The answers that a model may give: the numbers of a `Scale`, the words of `Choices`, or the names of `Classes`."""

import difflib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Integral, Real
from string import capwords
from typing import Any, ClassVar

import numpy as np

from ddbias_llm.data.replies import ClassReader, ReplyReader, distinct_texts, without_zero_decimals
from ddbias_llm.data.statements import name_key, word_key
from ddbias_llm.errors import InputError
from ddbias_llm.learner import Array, Indices

MAX_EXACT_NUMBERS = 201  # A scale with more numbers than this is coarse.
MAX_ROUND_STEPS = 25  # A coarse scale is weighed at no more evenly spaced numbers than about this many.
MAX_DIGITS = 12
MAX_CHOICES = 100
MAX_CHOICE_CHARACTERS = 100
MAX_CLASSES = 1000

_NUMBER = re.compile(r"-?(0|[1-9]\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?", re.ASCII)
_PART_OF_NUMBER = re.compile(r"-?(\d[\d,]*)?(\.\d*)?", re.ASCII)
_LETTER_CASES = (str, str.lower, str.capitalize, capwords, str.upper)


class AnswerSpace(ABC):
    """The legal answers to a prompt. Each has a value from `low` to `high`, and one or more spellings."""

    cue: ClassVar[str]  # An answer follows this, where the user gives no template.
    low: float
    high: float

    @property
    @abstractmethod
    def numbers(self) -> Sequence[float]:
        """The values whose probabilities are weighed, in rising order."""

    @property
    def coarse(self) -> bool:
        """Whether there are too many answers to weigh each, so that `numbers` stand in for the rest."""
        return False

    @property
    @abstractmethod
    def request(self) -> str:
        """The instruction that a prompt has where the user gives none."""

    @property
    @abstractmethod
    def rule(self) -> str:
        """The sentence that tells a chat model to write the answer alone."""

    @property
    def listing(self) -> str:
        """The paragraph that tells a model the answers, where an instruction cannot be expected to."""
        return ""

    @property
    def is_described(self) -> bool:
        """Whether the user wrote a part of the `listing`, so that even a template needs it."""
        return False

    @property
    def width(self) -> int:
        """How many `outputs` a first pass has for each row."""
        return 1

    def outputs(self, values: Array, probabilities: Array | None) -> Array:
        """Return a first pass [rows, width] from the expected answers, and any distributions over `numbers`."""
        return values[:, None]

    @abstractmethod
    def arguments(self) -> dict[str, Any]:
        """Return the arguments of a pipeline that give these answers, in JSON's types."""

    @abstractmethod
    def reader(self, pattern: str | None = None) -> ReplyReader:
        """Return a reader that finds these answers in a model's replies."""

    @abstractmethod
    def spellings(self, number: float) -> list[str]:
        """List the ways to write one of the `numbers`, the usual one first."""

    @abstractmethod
    def write(self, value: float) -> str:
        """Return the answer nearest to `value`, as a prompt shows it."""

    @abstractmethod
    def read(self, text: str) -> float | None:
        """Return the value of a text that is an answer and nothing more, or else None."""

    @abstractmethod
    def unbroken(self, text: str) -> bool:
        """Say whether a text is still a single number or word, which further tokens might make into an answer."""

    @abstractmethod
    def completed(self, opening: str, written: str) -> list[float]:
        """List the likeliest answers that start with `opening`, for a model that in fact wrote `written`."""

    def begins(self, text: str) -> bool:
        """Say whether a longer spelling of one of the `numbers` begins with this text."""
        return text in self._openings

    @cached_property
    def _openings(self) -> frozenset[str]:
        spellings = [text for number in self.numbers for text in self.spellings(number)]
        return frozenset(text[:end] for text in spellings for end in range(len(text)))


@dataclass(frozen=True)
class Scale(AnswerSpace):
    """Evenly spaced numbers from `low` to `high`.

    >>> Scale.of((1, 5), step=0.5).write(3.4)
    '3.5'
    """

    cue = "Rating:"

    low: float
    high: float
    step: float

    @classmethod
    def of(cls, ends: Any, step: float | None = None) -> "Scale":
        """Check a user's scale.

        Without a `step`, it has as many decimals as its ends, or one more if no number would lie between them.
        """
        low, high = check_range("scale", ends)
        span = _decimal(high) - _decimal(low)
        if step is None:
            unit = Decimal(10) ** -max(_decimal_places(low), _decimal_places(high))
            step = float(unit if span >= 2 * unit else unit / 10)
        if not (isinstance(step, Real) and 0 < float(step) <= span + Decimal("1e-12")):
            raise InputError(f"step={step!r} must be above zero and no wider than scale=({low:g}, {high:g}).")
        if len(str(int(max(abs(low), abs(high))))) + max(_decimal_places(low), _decimal_places(step)) > MAX_DIGITS:
            raise InputError(
                f"scale=({low}, {high}) with step={step} needs over {MAX_DIGITS} digits; round or rescale."
            )
        if span % _decimal(step):
            raise InputError(f"step={step:g} does not lead from {low:g} to {high:g}; choose one that divides the span.")
        return cls(low, high, float(step))

    @property
    def steps(self) -> int:
        return round((self.high - self.low) / self.step)

    @property
    def coarse(self) -> bool:
        return self.steps >= MAX_EXACT_NUMBERS

    @cached_property
    def places(self) -> int:
        """The number of decimals that an answer may have."""
        return max(_decimal_places(self.low), _decimal_places(self.step))

    @cached_property
    def numbers(self) -> tuple[float, ...]:
        """Every number of the scale, or only its ends and round numbers if it is coarse."""
        if not self.coarse:
            return tuple(self._at_step(index) for index in range(self.steps + 1))
        unit = 10.0 ** math.ceil(math.log10((self.high - self.low) / MAX_ROUND_STEPS))
        evenly_spaced = [unit * k for k in range(math.floor(self.low / unit), math.ceil(self.high / unit) + 1)]
        with_one_digit = [digit * 10.0**power for digit in range(-9, 10) for power in range(MAX_DIGITS)]
        inside = {round(x, self.places) + 0.0 for x in evenly_spaced + with_one_digit if self.low < x < self.high}
        return tuple(sorted(inside | {self.low, self.high}))

    @property
    def request(self) -> str:
        return f"Rate this text from {self.low:.12g} to {self.high:.12g}."

    @property
    def rule(self) -> str:
        return f"Answer with one number from {self.write(self.low)} to {self.write(self.high)}, and no words."

    def arguments(self) -> dict[str, Any]:
        return {"scale": (self.low, self.high), "step": self.step}

    def reader(self, pattern: str | None = None) -> ReplyReader:
        return ReplyReader(self.low, self.high, pattern=pattern)

    def spellings(self, number: float) -> list[str]:
        """List the ways to write `number`, the shortest first: 4 and 4.0 on a scale of halves, or 12000 and 12,000."""
        places = range(_decimal_places(number), self.places + 1)
        return list(dict.fromkeys(f"{number:{comma}.{n}f}" for n in places for comma in ("", ",")))

    def write(self, value: float) -> str:
        index = min(max(round((value - self.low) / self.step), 0), self.steps)
        return self.spellings(self._at_step(index))[0]

    def read(self, text: str) -> float | None:
        """Return the value of a number within the scale, even if it lies between two steps."""
        number = float(text.replace(",", "")) if _NUMBER.fullmatch(text) else math.nan
        return number if self.low <= number <= self.high else None

    def unbroken(self, text: str) -> bool:
        return bool(_PART_OF_NUMBER.fullmatch(text))

    def completed(self, opening: str, written: str) -> list[float]:
        """End `opening` as the written number ends, unless another count of digits brings it nearer to that number.

        >>> [Scale.of((0, 100)).completed(opening, "95") for opening in "81"]
        [[85.0], [100.0]]
        """
        number = match[0] if (match := _NUMBER.match(written)) else ""
        same_ending = opening + number[len(opening) :]
        shortened = (self.read(same_ending[:end]) for end in range(len(same_ending), len(opening) - 1, -1))
        guesses = [next((value for value in shortened if value is not None), None)]
        if opening.lstrip("-").isdigit() and number:
            digits = len(number.partition(".")[0])
            other_lengths = [length for length in range(len(opening), MAX_DIGITS) if length != digits]
            guesses += [self.read(opening.ljust(length, "0")) for length in other_lengths]
        target = float(number.replace(",", "") or 0)
        on_scale = [guess for guess in guesses if guess is not None]
        return sorted(on_scale, key=lambda guess: abs(guess - target))[:1]

    def _at_step(self, index: int) -> float:
        return round(self.low + index * self.step, self.places) + 0.0  # Adding zero turns -0.0 into 0.0.


@dataclass(frozen=True)
class Choices(AnswerSpace):
    """Answers that are words, such as yes and no, each with a value. Several words may have the same value.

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
        """Check a user's choices: a list, whose words count 0, 1, 2 and so on, or a dict of words and values."""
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
        """Return a reader that takes no numeral for a value, since to a model asked for A or B, 1 means the first."""
        return ReplyReader(self.low, self.high, self.values, pattern, numerals=False)

    def spellings(self, number: float) -> list[str]:
        words = [word for word, value in self.values if value == number]
        return list(dict.fromkeys(case(word) for word in words for case in _LETTER_CASES))

    def write(self, value: float) -> str:
        return min(self.values, key=lambda choice: abs(choice[1] - value))[0]

    def read(self, text: str) -> float | None:
        return self._by_word.get(text.casefold())

    def unbroken(self, text: str) -> bool:
        return bool(re.fullmatch(r"\w+", text))

    def completed(self, opening: str, written: str) -> list[float]:
        values = {value for word, value in self._by_word.items() if word.startswith(opening.casefold())}
        # A single letter shows too little: "I" begins much besides "impolite".
        return list(values) if len(values) == 1 and len(opening) > 1 else []

    @cached_property
    def _by_word(self) -> dict[str, float]:
        return {word.casefold(): value for word, value in self.values}

    @property
    def _listed(self) -> str:
        *others, last = (word for word, _ in self.values)
        return f"{', '.join(others)} or {last}"


@dataclass(frozen=True)
class Classes(AnswerSpace):
    """Answers that have no order, such as topics. A class's value is its position among the sorted `names`.

    >>> topics = Classes.of(["other", "card_lost", "bug"])
    >>> topics.names, topics.positions(["Card lost", "bug"]).tolist()
    (('bug', 'card_lost', 'other'), [1, 0])
    """

    cue = "Class:"  # After "Answer:", a small model would rather write a sentence.

    low: float
    high: float
    listed: tuple[Any, ...]  # the names in the user's order, which is that of the prompt
    descriptions: tuple[str, ...]  # in the same order, and empty for a class that has none

    @classmethod
    def of(cls, given: Any) -> "Classes":
        """Check a user's classes: a list of names, or a dict of names and their descriptions for the prompt.

        The names are all strings, all whole numbers or all booleans. A list may also hold [name, description] pairs.
        """
        if isinstance(given, Classes):
            return given
        if isinstance(given, str | bytes | Iterator) or not isinstance(given, Iterable):
            raise InputError(
                f"classes={given!r:.80} must be a list such as ['billing', 'bug'], or a dict of names and descriptions."
            )
        entries = list(given.items() if isinstance(given, Mapping) else given)
        if len(entries) > MAX_CLASSES:
            raise InputError(f"There are {len(entries):,} classes; the limit is {MAX_CLASSES:,}.")
        if len(entries) < 2:
            raise InputError(f"classes={entries!r:.80} needs at least two names.")
        if isinstance(given, Set):  # Its order, and so the prompt, would differ from run to run.
            entries.sort(key=str)
        pairs = [entry if isinstance(entry, list | tuple) and len(entry) == 2 else (entry, None) for entry in entries]
        names = tuple(_class_name(name) for name, _ in pairs)
        if odd := [name for name in names if type(name) is not type(names[0])]:
            raise InputError(
                f"The classes {names[0]!r} and {odd[0]!r} differ in type; use only strings, whole numbers or booleans."
            )
        first_with_key: dict[str, int] = {}
        for index, name in enumerate(names):
            if (first := first_with_key.setdefault(name_key(str(name)), index)) != index:
                raise InputError(
                    f"The classes {names[first]!r} and {name!r} are the same; case and spacing do not tell two apart."
                )
        for name, description in pairs:
            if not isinstance(description, str | None):
                raise InputError(f"The description of the class {name!r} is {description!r:.40}, and must be a text.")
        return cls(0.0, len(names) - 1.0, names, tuple(" ".join((text or "").split()) for _, text in pairs))

    @cached_property
    def names(self) -> tuple[Any, ...]:
        """The names in sorted order, which is that of every array's columns."""
        return tuple(sorted(self.listed))

    @cached_property
    def numbers(self) -> tuple[float, ...]:
        return tuple(map(float, range(len(self.listed))))

    @property
    def as_listed(self) -> list[int]:
        """The position of each class among the `names`, in the user's order."""
        return [int(self._by_key[name_key(str(name))]) for name in self.listed]

    @property
    def request(self) -> str:
        return "Which class does this text belong to?"

    @property
    def rule(self) -> str:
        return "Answer with the name of one class, and nothing else."

    @property
    def listing(self) -> str:
        names = [str(name).strip() for name in self.listed]
        if not (self.is_described or any("," in name for name in names)):
            return f"Classes: {', '.join(names)}\n\n"
        lines = [
            f"- {name}: {text}" if text else f"- {name}" for name, text in zip(names, self.descriptions, strict=True)
        ]
        return "\n".join(["Classes:", *lines, "\n"])

    @property
    def is_described(self) -> bool:
        return any(self.descriptions)

    @property
    def width(self) -> int:
        return len(self.listed)

    def outputs(self, values: Array, probabilities: Array | None) -> Array:
        """Return each class's probability. Without any, an answer has all of it, and a row with no answer is NaN."""
        if probabilities is not None:
            return probabilities
        return np.where(np.isnan(values[:, None]), np.nan, values[:, None] == np.arange(self.width))

    def arguments(self) -> dict[str, Any]:
        """Return the classes in the user's order. Described ones are pairs, since JSON's keys are unordered strings."""
        if not self.is_described:
            return {"classes": list(self.listed)}
        return {"classes": [list(pair) for pair in zip(self.listed, self.descriptions, strict=True)]}

    def reader(self, pattern: str | None = None) -> ReplyReader:
        return ClassReader(self.low, self.high, tuple(zip(map(str, self.names), self.numbers, strict=True)), pattern)

    def positions(self, labels: Any, row_names: Iterable[Any] | None = None) -> Indices:
        """Return the position of each label among the `names`, and refuse a label that is missing or is no class."""
        codes, texts = distinct_texts(labels)
        found = [self.read(text) for text in texts]
        positions = np.array([*(-1 if value is None else value for value in found), -1], dtype=int)[codes]
        if not len(wrong := np.flatnonzero(positions < 0)):
            return positions
        first = int(wrong[0])
        row = first if row_names is None else list(row_names)[first]
        others = f" {len(wrong):,} of the {len(codes):,} labels are no class." if len(wrong) > 1 else ""
        if codes[first] < 0:
            raise InputError(f"The label in row {row} is missing.{others}")
        label = texts[codes[first]]
        raise InputError(
            f"The label {label!r:.80} in row {row} is no class; the nearest is {self.nearest(label)!r}.{others}"
        )

    def nearest(self, text: str) -> Any:
        """Return the name that is spelled most like a text."""
        (key,) = difflib.get_close_matches(name_key(text[:MAX_CHOICE_CHARACTERS]), self._by_key, n=1, cutoff=0)
        return self.names[int(self._by_key[key])]

    def spellings(self, number: float) -> list[str]:
        return list(dict.fromkeys(self.styles(number)))

    def styles(self, number: float) -> list[str]:
        """Write a name in each of the same styles, the likeliest first. Several may give the same text."""
        name = self.write(number)
        in_words = re.sub(r"(?<=[^\W\d])[_-](?=\w)", " ", name)
        return [name, name.capitalize(), name.lower(), in_words, *(case(in_words) for case in _LETTER_CASES[1:])]

    def write(self, value: float) -> str:
        return str(self.names[round(min(max(value, self.low), self.high))]).strip()

    def read(self, text: str) -> float | None:
        return self._by_key.get(name_key(text), self._by_key.get(without_zero_decimals(text)))

    def unbroken(self, text: str) -> bool:
        return bool(re.fullmatch(r"\w+", text))

    def completed(self, opening: str, written: str) -> list[float]:
        """List every class that begins with `opening`, unless that is a name itself, or a single letter."""
        if self.read(opening) is not None or (len(opening) == 1 and opening.isascii() and opening.isalpha()):
            return []
        return self._by_opening.get(name_key(opening.rstrip("-")), [])

    def begins(self, text: str) -> bool:
        return text in self._openings or ("\n" not in text and name_key(text.rstrip("-")) in self._by_opening)

    @cached_property
    def _by_opening(self) -> dict[str, list[float]]:
        values: dict[str, list[float]] = {}
        for key, value in self._by_key.items():
            for end in range(1, len(key)):
                values.setdefault(key[:end], []).append(value)
        return values

    @cached_property
    def _by_key(self) -> dict[str, float]:
        return {name_key(str(name)): number for name, number in zip(self.names, self.numbers, strict=True)}


def _class_name(name: Any) -> str | int | bool:
    """Return a class's name in a type of Python's own, or refuse it."""
    if isinstance(name, bool | np.bool_):
        return bool(name)
    if isinstance(name, Integral) or (isinstance(name, Real) and float(name).is_integer()):
        return int(name)  # type: ignore[call-overload]
    if not isinstance(name, str):
        raise InputError(f"The class {name!r:.40} must be a string, a whole number or a boolean.")
    text = str.__str__(name)
    if not name_key(text) or len(text) > MAX_CHOICE_CHARACTERS or len(text.strip().splitlines()) > 1:
        raise InputError(f"The class {text!r:.40} must be one line of 1 to {MAX_CHOICE_CHARACTERS} characters.")
    return text


def check_range(name: str, pair: Any, *, may_be_open: bool = False) -> tuple[float, float]:
    """Return a pair as two numbers in rising order, or refuse it as the argument `name`. An open end is infinite."""
    try:
        low, high = (float(end) for end in pair)
    except (TypeError, ValueError):
        low = high = math.nan
    is_open = may_be_open and (math.isinf(low) or math.isinf(high))
    if isinstance(pair, str) or not ((is_open or math.isfinite(high - low)) and low < high):
        kind, example = ("numbers", "(1, 5) or (0, math.inf)") if may_be_open else ("finite numbers", "(1, 5)")
        raise InputError(f"{name}={pair!r} must be two {kind} with the lower one first, such as {example}.")
    return low, high


def _decimal(value: float) -> Decimal:
    return Decimal(repr(float(value))).normalize()


def _decimal_places(value: float) -> int:
    return max(0, -int(_decimal(value).as_tuple().exponent))
