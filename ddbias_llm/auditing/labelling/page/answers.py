"""The answers that a rater can give: their buttons and keys, and how a swapped pair's answer is turned back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from ddbias_llm.auditing.labelling.label_file import Label
from ddbias_llm.data.choices import Choices
from ddbias_llm.data.scale import MAX_DIGITS, Scale
from ddbias_llm.errors import InputError

KEYS = "1234567890acdefghijklm"  # The page itself uses b, n, r and s.
MAX_BUTTONS = 21  # of a scale; on a finer one the number is only typed
TIE = 0.5
# How a pair's buttons grade the lead, by how many of them favour one side.
DEGREES = {1: ["better"], 2: ["better", "much better"], 3: ["slightly better", "better", "much better"]}


@dataclass(frozen=True)
class Answers:
    space: Scale | Choices
    is_pair: bool  # Then a high value favours the second text.

    def __post_init__(self) -> None:
        if self.is_pair and isinstance(self.space, Choices):
            values = {round(value, MAX_DIGITS) for value in self.space.numbers}
            if values != set(map(self._mirrored, values)):
                raise InputError(
                    "Pairs are shown in either order, so each of the --choices needs an opposite, "
                    "as in A=0,tie=0.5,B=1."
                )

    @classmethod
    def of(cls, scale: tuple[float, float] | None, step: float | None, choices: Any, is_pair: bool) -> Self:
        """Take the `choices`, or else the scale. Pairs on a scale from 0 to 1 get a win, a tie and a loss."""
        if choices is not None:
            return cls(Choices.of(choices), is_pair)
        if is_pair and step is None and scale == (0, 1):
            step = TIE
        return cls(Scale.of(scale, step), is_pair)

    def for_page(self) -> dict[str, Any]:
        """Return the buttons, and the ends of the scale if its numbers are typed since they have no keys."""
        labels = list(self._values)
        if isinstance(self.space, Choices) or (self.is_pair and len(labels) <= MAX_BUTTONS):
            return {"buttons": self._buttons(labels, KEYS), "typed": None}
        if all(label in range(10) for label in labels):
            return {"buttons": self._buttons(labels, list(map(str, labels))), "typed": None}
        buttons = self._buttons(labels, "") if len(labels) <= MAX_BUTTONS else []
        return {"buttons": buttons, "typed": {"low": self.space.low, "high": self.space.high}}

    def allows(self, label: Label) -> bool:
        if isinstance(self.space, Choices):
            return label in self._values
        return not isinstance(label, str) and self.space.low <= label <= self.space.high

    def turned(self, labels: Mapping[str, Label], is_swapped: bool) -> dict[str, Label]:
        """Return what these labels would be in the other order of the texts, if those were swapped."""
        return {name: self._opposite(label) if is_swapped else _plain(label) for name, label in labels.items()}

    @cached_property
    def _values(self) -> dict[Label, float]:
        """The labels that are offered, with their values. A pair's are in order, with one label for each value."""
        if isinstance(self.space, Scale):
            return {_plain(number): number for number in self.space.numbers}
        if self.is_pair:
            return {self.space.write(value): value for value in self.space.numbers}
        return dict(self.space.values)

    def _opposite(self, label: Label) -> Label:
        if isinstance(self.space, Choices):
            return self.space.write(self._mirrored(self._values[label]))
        return _plain(self._mirrored(float(label)))

    def _mirrored(self, value: float) -> float:
        return round(self.space.low + self.space.high - value, MAX_DIGITS)

    def _buttons(self, labels: Sequence[Label], keys: Sequence[str]) -> list[dict[str, Any]]:
        captions = _pair_captions(len(labels)) if self.is_pair else list(map(str, labels))
        key_of = dict(zip(labels, keys, strict=False))
        return [
            {"label": label, "caption": caption, "key": key_of.get(label)}
            for label, caption in zip(labels, captions, strict=True)
        ]


def _pair_captions(count: int) -> list[str]:
    """Name the sides as they are shown. The user's own words would point at the wrong text in a swapped pair.

    >>> _pair_captions(3)
    ['A is better', 'Tie', 'B is better']
    """
    per_side, ties = divmod(count, 2)
    degrees = DEGREES.get(per_side) or [f"better by {steps}" for steps in range(1, per_side + 1)]
    for_first = [f"A is {degree}" for degree in reversed(degrees)]
    for_second = [f"B is {degree}" for degree in degrees]
    return [*for_first, *["Tie"] * ties, *for_second]


def _plain(label: Label) -> Label:
    """Write a whole number without a decimal point."""
    return int(label) if isinstance(label, float) and label.is_integer() else label
