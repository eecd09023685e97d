"""The numbers that a model may write, and how they are spelled."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any

from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.errors import InputError

MAX_EXACT_NUMBERS = 201
MAX_ROUND_STEPS = 25
MAX_DIGITS = 12

_NUMBER = re.compile(r"-?(0|[1-9]\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?", re.ASCII)
_UNBROKEN = re.compile(r"-?(\d[\d,]*)?(\.\d*)?", re.ASCII)


def check_range(name: str, pair: Any) -> tuple[float, float]:
    try:
        low, high = (float(end) for end in pair)
    except (TypeError, ValueError):
        low = high = math.nan
    if isinstance(pair, str) or not (math.isfinite(high - low) and low < high):
        raise InputError(f"{name}={pair!r} must be two finite numbers with the lower one first, such as (1, 5).")
    return low, high


def _decimal(value: float) -> Decimal:
    return Decimal(repr(float(value))).normalize()


def _places(value: float) -> int:
    return max(0, -int(_decimal(value).as_tuple().exponent))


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
        """Without `step`: whole numbers, or as many decimals as the ends have or as give a number between them."""
        low, high = check_range("scale", ends)
        span = _decimal(high) - _decimal(low)
        if step is None:
            unit = Decimal(10) ** -max(_places(low), _places(high))
            step = float(unit if span >= 2 * unit else unit / 10)
        if not (isinstance(step, Real) and 0 < float(step) <= span + Decimal("1e-12")):
            raise InputError(f"step={step!r} must be above zero and no wider than scale=({low:g}, {high:g}).")
        if len(str(int(max(abs(low), abs(high))))) + max(_places(low), _places(step)) > MAX_DIGITS:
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
        return max(_places(self.low), _places(self.step))

    @cached_property
    def numbers(self) -> tuple[float, ...]:
        """On a coarse scale, round ones."""
        if not self.coarse:
            return tuple(self._nth(index) for index in range(self.steps + 1))
        unit = 10.0 ** math.ceil(math.log10((self.high - self.low) / MAX_ROUND_STEPS))
        spaced = [unit * k for k in range(math.floor(self.low / unit), math.ceil(self.high / unit) + 1)]
        leading = [digit * 10.0**power for digit in range(-9, 10) for power in range(MAX_DIGITS)]
        inside = {round(x, self.places) + 0.0 for x in spaced + leading if self.low < x < self.high}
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
        """Ways to write `number`, the shortest first: 4 and 4.0 on a scale of halves, 12000 and 12,000."""
        places = range(_places(number), self.places + 1)
        return list(dict.fromkeys(f"{number:{comma}.{n}f}" for n in places for comma in ("", ",")))

    def write(self, value: float) -> str:
        index = min(max(round((value - self.low) / self.step), 0), self.steps)
        return self.spellings(self._nth(index))[0]

    def read(self, text: str) -> float | None:
        """Also between two steps."""
        number = float(text.replace(",", "")) if _NUMBER.fullmatch(text) else math.nan
        return number if self.low <= number <= self.high else None

    def unbroken(self, text: str) -> bool:
        return bool(_UNBROKEN.fullmatch(text))

    def completed(self, opening: str, written: str) -> float | None:
        """It ends as the written number does, unless it comes nearer to that with another count of digits.

        >>> [Scale.of((0, 100)).completed(opening, "95") for opening in "81"]
        [85.0, 100.0]
        """
        number = match[0] if (match := _NUMBER.match(written)) else ""
        alike = opening + number[len(opening) :]
        ends = (self.read(alike[:end]) for end in range(len(alike), len(opening) - 1, -1))
        guesses = [next((value for value in ends if value is not None), None)]
        if opening.lstrip("-").isdigit() and number:
            digits = len(number.partition(".")[0])
            guesses += [self.read(opening.ljust(n, "0")) for n in range(len(opening), MAX_DIGITS) if n != digits]
        target = float(number.replace(",", "") or 0)
        return min((guess for guess in guesses if guess is not None), key=lambda x: abs(x - target), default=None)

    def _nth(self, index: int) -> float:
        return round(self.low + index * self.step, self.places) + 0.0  # adding zero turns -0.0 into 0.0
