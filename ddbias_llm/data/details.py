"""Warnings about predicted rows. They are gathered first, so that a long run gives each of them once."""

from dataclasses import dataclass, field
from typing import Any, Self

import pandas as pd

from ddbias_llm.core.intervals import examples_needed
from ddbias_llm.data.rows import NAMED_ROWS, name_rows
from ddbias_llm.errors import warn
from ddbias_llm.models.scorers import Reader

LOW_NUMERIC_MASS = 0.05
MANY_FAR = 0.2  # a few texts in a hundred are far by chance alone


@dataclass
class _Rows:
    count: int = 0
    first: list[Any] = field(default_factory=list)

    def add(self, names: pd.Index) -> None:
        self.count += len(names)
        self.first += list(names[: NAMED_ROWS - len(self.first)])

    def __str__(self) -> str:
        return name_rows(self.first, self.count)


class Remarks:
    """`clean` is the number of clean examples; `said` holds the warnings that a pipeline gives only once."""

    def __init__(self, reader: Reader, clean: int, level: float | None, said: set[str]) -> None:
        self._reader, self._clean, self._level, self._said = reader, clean, level, said
        self._blank, self._far = _Rows(), _Rows()
        self._rows = self._shortened = self._read = 0
        self._mass = 0.0

    def note(self, details: pd.DataFrame) -> Self:
        self._rows += len(details)
        self._blank.add(details.index[details["prediction"].isna()])
        self._far.add(details.index[details["far"]])
        self._shortened += details["shortened"].sum()
        self._read += details["numeric_mass"].count()
        self._mass += details["numeric_mass"].sum()
        return self

    def warn(self) -> None:
        clean, level = self._clean, self._level
        if not self._rows:
            return
        if self._blank.count:
            warn(f"The text is empty in {self._blank}, so the prediction there is empty.")
        if not clean:
            warn("No clean examples were given, so nothing was corrected: this is the first pass.", once=self._said)
        elif level is not None and clean < examples_needed(level):
            warn(
                f"A {level * 100:g}% interval needs at least {examples_needed(level)} clean examples and there are "
                f"{clean}, so the interval is the whole scale."
            )
        if self._read:
            warn_of_mass(self._mass / self._read, self._said)
        warn_of_shortening(self._reader, self._shortened)
        if self._far.count > MANY_FAR * self._rows:
            warn(
                f"The text is far from every clean example in {self._far}, so the correction and the interval there "
                "are guesses. flag_far (--flag-far) marks such rows."
            )


def warn_of_mass(mass: float, said: set[str]) -> None:
    if mass < LOW_NUMERIC_MASS:
        warn(
            f"The model puts only {mass:.1%} of its probability on the scale's numbers (numeric_mass), so its "
            "first pass may mean little. End the template where a number is the natural next word.",
            once=said,
            topic="numeric mass",
        )


def warn_of_shortening(reader: Reader, count: int) -> None:
    if count and reader.numbers:
        warn(
            f"{count} {'row was' if count == 1 else 'rows were'} too long for the model's "
            f"{reader.numbers.model.window} tokens, so the longest field was shortened at its end."
        )
