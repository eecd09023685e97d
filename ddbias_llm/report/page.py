"""Writing a page: a template that extends templates/page.html, with the user's names and texts kept as text."""

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from markupsafe import Markup, escape

from ddbias_llm.data.files import replacing
from ddbias_llm.report.wording import confidence, counted, fixed, percent, tick, upper_first

CORRECTIONS_SHOWN = 5  # of the rows that are corrected most
MAX_OPENING_LINES = 4
RIGHT_TO_LEFT = "\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc"  # Hebrew, Arabic and the scripts between them
DIRECTION_CONTROLS = "\u200f\u202a-\u202e\u2066-\u2068"
# Words in such a script, with the numbers among and after them.
RIGHT_TO_LEFT_RUN = rf"[{RIGHT_TO_LEFT}](?:[{RIGHT_TO_LEFT}\d]|[ _-](?=[{RIGHT_TO_LEFT}]))*"

_COMPILED: dict[str, bytes] = {}  # Compiling the templates takes far longer than filling them.


def write_page(path: Path, template: str, names: Iterable[Any], /, **values: Any) -> None:
    """Fill a template and write it. The path "-" is standard output.

    The filters `name` and `prose` set the user's `names`, and every value is escaped.
    """
    from jinja2 import Environment, MemcachedBytecodeCache, PackageLoader, StrictUndefined

    pages = Environment(loader=PackageLoader("ddbias_llm.report"), autoescape=True, undefined=StrictUndefined)
    memory: Any = SimpleNamespace(get=_COMPILED.get, set=_COMPILED.__setitem__)
    pages.bytecode_cache = MemcachedBytecodeCache(memory)
    known = Names(names)
    filters = [
        known.name,
        known.prose,
        confidence,
        counted,
        fixed,
        is_code,
        mistakes,
        percent,
        records,
        shortened,
        tick,
        upper_first,
    ]
    pages.filters |= {function.__name__: function for function in filters}
    pages.filters |= {"count": "{:,}".format}
    page = pages.get_template(template).render(values).encode(errors="replace")
    if str(path) == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(page)
        return
    with replacing(path.expanduser()) as draft:
        draft.write_bytes(page)


def records(table: pd.DataFrame) -> list[dict[Any, Any]]:
    """Return a table's rows, with its index if that has a name. None stands for a figure that is not known."""
    cells = (table.reset_index() if any(table.index.names) else table).astype(object)
    return cells.mask(cells.isna() | cells.isin([np.inf, -np.inf]), None).to_dict("records")


def mistakes(confusion: pd.DataFrame) -> list[tuple[Any, Any, int]]:
    """List the answers and labels that differ in a table of counts, each with its count, the commonest first."""
    counts = confusion.stack()
    counts = counts[counts > 0].sort_values(ascending=False, kind="stable")
    return [(answer, label, count) for (answer, label), count in counts.items() if answer != label]


class QuotedRow(NamedTuple):
    """A row whose texts a page quotes."""

    name: Any
    texts: Sequence[tuple[str, str]]  # each under its caption
    first_pass: Any  # a number, or the name of a class
    label: Any  # likewise, or None
    corrected: float | None = None
    systems: Sequence[Any] = ()
    notes: str = ""  # of the raters
    neighbours: Sequence["QuotedRow"] = ()  # the labelled rows that are most like it


class Names:
    """The user's names on one page, set so that they leave the words around them in order."""

    def __init__(self, names: Iterable[Any]) -> None:
        unruly = [text for text in set(map(str, names)) if re.search(f"[{RIGHT_TO_LEFT}{DIRECTION_CONTROLS}]", text)]
        longest_first = map(re.escape, sorted(unruly, key=len, reverse=True))
        self._to_isolate = re.compile(f"({'|'.join([*longest_first, RIGHT_TO_LEFT_RUN])})")

    def name(self, name: Any) -> Markup:
        """Set a name by itself, whole however long it is."""
        return Markup("<bdi>{}</bdi>").format(str(name))

    def prose(self, sentence: str) -> Markup:
        """Escape a sentence, and isolate the names in it that run from right to left.

        >>> str(Names(["نموذج 2"]).prose("نموذج 2 < b"))
        '<bdi>نموذج 2</bdi> &lt; b'
        """
        parts = self._to_isolate.split(sentence)  # Every second one is a name.
        return Markup().join(
            Markup("<bdi>{}</bdi>").format(part) if place % 2 else escape(part) for place, part in enumerate(parts)
        )


def is_code(text: str) -> bool:
    """Say whether a text has indented lines, a fence or a table, which take letters of equal width."""
    return bool(re.search(r"\n(  |\t)\s*\S|^```|^\|.*\|$", text, re.MULTILINE))


def shortened(value: Any, length: int) -> str:
    """Return the opening of a long text. It ends at a space only if one is near, since not every script has them.

    >>> shortened("a long answer", 9), shortened("很长的回答", 3), shortened(7, 3)
    ('a long…', '很长的…', '7')
    """
    text = str(value)
    opening = "\n".join(text[:length].split("\n")[:MAX_OPENING_LINES])
    if opening == text:
        return text
    return (re.sub(r"\s+\S{,15}$", "", opening) if len(opening) == length else opening) + "…"
