"""What the package has to say about a result. It comes back with that result, as data, and is put into words last.

A `Diagnostic` is about a fit or a prediction, and a `Finding` comes from an analysis of the audit.
"""

import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from ddbias_llm.data.rows import NAMED_ROWS, name_rows
from ddbias_llm.errors import warn

_BLANK = re.compile(r"\{(rows|count|total|quote)(?::(,))?\}")


@dataclass(frozen=True)
class Diagnostic:
    """Something that a user should know of some rows, or of a call as a whole if it names none.

    Its words may leave blanks for the `{rows}` by name, their `{count}`, the `{total}` of all rows, and a `{quote}`
    from the first. They hold nothing else of any row, so those of several parts add up, and each row can have its own.

    >>> lost = Diagnostic("lost", "No score in {rows}, such as {quote}.", rows=(3, 7), quotes=("'?'", "'x'"))
    >>> lost.message(total=10), lost.of_row(7, name=0).message(total=1)
    ("No score in rows 3, 7, such as '?'.", "No score in row 0, such as 'x'.")
    """

    kind: str
    words: str
    rows: tuple[Hashable, ...] = ()  # their names
    quotes: tuple[str, ...] = ()  # one for each of those rows, where the words have a `{quote}`
    words_for_one: str = ""  # where a single row needs other words
    more: int = 0  # how many further rows it is about, whose names were not kept
    tolerated: float = 0  # the share of all rows up to which it is not worth a warning
    once: bool = False  # whether its kind is worth only one warning between two fits

    @property
    def count(self) -> int:
        return len(self.rows) + self.more

    def message(self, total: int) -> str:
        """Put it into words, for a call or a job of `total` rows."""
        facts = {"rows": name_rows(self.rows, self.count), "count": self.count, "total": total}
        facts["quote"] = next(iter(self.quotes), "")
        words = self.words_for_one if self.count == 1 and self.words_for_one else self.words
        return _BLANK.sub(lambda blank: format(facts[blank[1]], blank[2] or ""), words)

    def of_row(self, row: Hashable, name: Hashable) -> Self:
        """Return it for one of its rows alone, which is then called `name`. Nothing of the other rows is left."""
        position = self.rows.index(row)
        return replace(self, rows=(name,), quotes=self.quotes[position : position + 1], more=0)


def about_rows(kind: str, words: str, rows: Iterable[Hashable], **details: Any) -> list[Diagnostic]:
    """Return a diagnostic about these rows, or none if there are no rows."""
    names = tuple(rows)
    return [Diagnostic(kind, words, names, **details)] if names else []


def added_up(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Join those that say the same of different rows. Only the first names are kept, so a sum stays small."""
    sums: dict[tuple[str, str], Diagnostic] = {}
    for one in diagnostics:
        key = one.kind, "" if one.once else one.words
        so_far = sums.get(key, replace(one, rows=(), quotes=(), more=0))
        rows = (so_far.rows + one.rows[:NAMED_ROWS])[:NAMED_ROWS]
        quotes = (so_far.quotes + one.quotes[:NAMED_ROWS])[:NAMED_ROWS]
        sums[key] = replace(so_far, rows=rows, quotes=quotes, more=so_far.count + one.count - len(rows))
    return list(sums.values())


def summary(diagnostics: Iterable[Diagnostic], total: int) -> list[Diagnostic]:
    """Add up the diagnostics of `total` rows, and return those that are worth a warning, with their blanks filled."""
    telling = [one for one in added_up(diagnostics) if not one.rows or one.count > one.tolerated * total]
    return [Diagnostic(one.kind, one.message(total), once=one.once) for one in telling]


def warn_of(diagnostics: Iterable[Diagnostic], total: int) -> None:
    """Give the diagnostics of `total` rows as Python's warnings. Only the package's public calls do this."""
    for one in summary(diagnostics, total):
        warn(one.words)


@dataclass(frozen=True)
class Finding:
    """A code, and the numbers and names that go with it. `report/sentences/` has the words for each code.

    >>> Finding.of("few labels", count=3, enough=15).facts["count"]
    3
    """

    code: str
    facts: Mapping[str, Any]

    @classmethod
    def of(cls, code: str, /, **facts: Any) -> Self:
        return cls(code, facts)
