"""Writing a report: a template that extends templates/page.html, with every value escaped."""

import math
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ddbias_llm.evaluation.names import Names
from ddbias_llm.io.files import replacing


def decimal_places(label_range: tuple[float, float]) -> int:
    """Return the decimal places that show a hundredth of the range.

    >>> decimal_places((1, 5)), decimal_places((0, 100))
    (2, 0)
    """
    low, high = label_range
    return max(0, 2 - math.floor(math.log10(high - low)))


def write_page(path: Path, template: str, places: int, names: Iterable[Any], /, **values: Any) -> None:
    """Fill a template, named by its path within the package, and write it. The path "-" is standard output.

    The filter `number` shows so many decimal `places`. The filters `name` and `prose` set the user's `names`.
    """
    from jinja2 import Environment, PackageLoader, StrictUndefined

    pages = Environment(loader=PackageLoader("ddbias_llm", "."), autoescape=True, undefined=StrictUndefined)
    known = Names(names)
    pages.filters |= {
        "number": lambda value, sign="": "" if value is None else f"{value:{sign}z,.{places}f}",
        "percent": "{:.0%}".format,
        "count": "{:,}".format,
        "counted": lambda count, noun: f"{count:,} {noun}{'' if count == 1 else 's'}",
        "upper_first": lambda text: text[:1].upper() + text[1:],
        "short": _short,
        "name": known.name,
        "prose": known.prose,
    }
    page = pages.get_template(template).render(values).encode(errors="replace")
    if str(path) == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(page)
        return
    with replacing(path.expanduser()) as draft:
        draft.write_bytes(page)


def _short(value: Any, length: int) -> str:
    """Cut at a space if one is near, since not every script has them.

    >>> _short("a long answer", 9), _short("很长的回答", 3), _short(7, 3)
    ('a long…', '很长的…', '7')
    """
    text = str(value)
    return text if len(text) <= length else re.sub(r"\s+\S{,15}$", "", text[:length]) + "…"
