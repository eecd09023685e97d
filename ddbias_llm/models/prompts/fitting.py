"""Fitting rows into prompts: users' text stays text, and nothing goes past the model's window."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ddbias_llm.data.rows import Row
from ddbias_llm.errors import InputError
from ddbias_llm.models.prompts.wording import Example, Wording

# Examples leave the rest of the window to the query, so that no query's context depends on the other queries.
EXAMPLE_SHARE = 0.75


class Contexts(NamedTuple):
    """Examples, dealt into lists that each fit a prompt."""

    dealt: list[list[Example]]
    shortened: Sequence[Row] = ()  # the rows that were too long even alone


class Prompts(ABC):
    """A prompt may have `room` tokens, and `control` finds control tokens."""

    def __init__(self, wording: Wording, room: int, control: re.Pattern[str]) -> None:
        self.wording, self.room, self._control = wording, room, control
        # A run of spaces is tried once, from its start, and never given back, so the time is linear.
        openings = any_of(wording.line_openings()).pattern
        self._forged_line = re.compile(rf"(?<!\s)[^\S\r\n]*+[\r\n]\s*+(?={openings})")

    @abstractmethod
    def length(self, examples: Sequence[Example], query: Row) -> int:
        """Of the whole prompt, in tokens."""

    def contexts(self, examples: Sequence[Example]) -> Contexts:
        """Deal the examples into as few contexts as hold them all."""
        if not examples:
            return Contexts([[]])
        blank = ("",) * len(self.wording.fields)
        empty = self.length([], blank)
        room = empty + int((self.room - empty) * EXAMPLE_SHARE)
        shown = [(self.as_text(row), number) for row, number in examples]
        if self.length(shown, blank) <= room:
            return Contexts([shown])
        shortened = []
        for index, (row, number) in enumerate(shown):
            if self.length([(row, number)], blank) > room:
                shortened.append(examples[index][0])
                shown[index] = self._cut([(blank, number)], row, room), number
        for count in range(2, len(shown)):
            dealt = [shown[start::count] for start in range(count)]
            if all(self.length(context, blank) <= room for context in dealt):
                return Contexts(dealt, shortened)
        return Contexts([[example] for example in shown], shortened)

    def as_text(self, row: Row) -> Row:
        """Break the spelling of control tokens with a space, and join lines that imitate the prompt's own."""
        defused = (self._control.sub(lambda match: f"{match[0][0]} {match[0][1:]}", value.strip()) for value in row)
        return tuple(self._forged_line.sub(" ", value.replace("\r\n", "\n")) for value in defused)

    def shorten(self, examples: Sequence[Example], query: Row) -> Row:
        """`as_text` of a query that is too long."""
        return self._cut(examples, self.as_text(query), self.room)

    def _cut(self, examples: Sequence[Example], row: Row, room: int) -> Row:
        """Cut the ends off the longest fields, by as little as makes the prompt fit."""
        fits, too_long = 0, max(map(len, row))
        while too_long - fits > 1:
            length = (fits + too_long) // 2
            if self.length(examples, tuple(value[:length] for value in row)) <= room:
                fits = length
            else:
                too_long = length
        if not fits:
            raise InputError(
                f"The template or instruction leaves no room for the text in the model's {self.room} tokens; "
                "shorten it, or choose a model with a longer context."
            )
        return tuple(value[:fits] for value in row)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(set(texts), key=len, reverse=True))) or "(?!)")
