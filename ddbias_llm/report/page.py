"""Writing a report: a template that extends templates/page.html, with every value escaped."""

import math
import re
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from markupsafe import Markup, escape

from ddbias_llm.data.files import replacing

# Setting users' names in a page, so that they can be told apart and leave the words around them in order.

MAX_LENGTH = 48  # of a name that stands by itself
RIGHT_TO_LEFT = "\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc"  # Hebrew, Arabic and the scripts between them
DIRECTION_CONTROLS = "\u200f\u202a-\u202e\u2066-\u2068"
# Words in such a script, with the numbers among and after them.
RIGHT_TO_LEFT_RUN = rf"[{RIGHT_TO_LEFT}](?:[{RIGHT_TO_LEFT}\d]|[ _-](?=[{RIGHT_TO_LEFT}]))*"


class Names:
    """The names of one page: its systems, judges, raters, groups and so on."""

    def __init__(self, names: Iterable[Any]) -> None:
        texts = set(map(str, names))
        self._short_forms = Counter(map(cut_in_the_middle, texts))
        unruly = [text for text in texts if re.search(f"[{RIGHT_TO_LEFT}{DIRECTION_CONTROLS}]", text)]
        longest_first = map(re.escape, sorted(unruly, key=len, reverse=True))
        self._to_isolate = re.compile(f"({'|'.join([*longest_first, RIGHT_TO_LEFT_RUN])})")

    def name(self, name: Any) -> Markup:
        """Set a name by itself. A long one is cut, unless it would then look like another."""
        text = str(name)
        short = cut_in_the_middle(text)
        if short == text or self._short_forms[short] > 1:
            return Markup("<bdi>{}</bdi>").format(text)
        return Markup('<bdi title="{}">{}</bdi>').format(text, short)

    def prose(self, sentence: str) -> Markup:
        """Escape a sentence, and isolate the names in it that run from right to left.

        >>> str(Names(["نموذج 2"]).prose("نموذج 2 < b"))
        '<bdi>نموذج 2</bdi> &lt; b'
        """
        parts = self._to_isolate.split(sentence)  # Every second one is a name.
        return Markup().join(
            Markup("<bdi>{}</bdi>").format(part) if place % 2 else escape(part) for place, part in enumerate(parts)
        )


def cut_in_the_middle(text: str, length: int = MAX_LENGTH) -> str:
    """Keep both ends of a long name, since names often differ only at the end.

    >>> cut_in_the_middle("checkpoint-1000", 11)
    'check…-1000'
    """
    kept = (length - 1) // 2
    return text if len(text) <= length else f"{text[:kept]}…{text[-kept:]}"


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

    pages = Environment(loader=PackageLoader("ddbias_llm.report"), autoescape=True, undefined=StrictUndefined)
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


# An axis of a chart in a report.

MARGIN = 0.06  # of an axis, on either side
MAX_TICK_STEPS = 4.9  # that an axis spans, so that it has at most five ticks
ROUND_STEPS = np.array([1, 2, 5, 10])


@dataclass(frozen=True)
class Axis:
    """A range of values. Call it with a value to get its place, in percent of the axis.

    >>> axis = Axis.around([1.2, None, 4.6])
    >>> axis.ticks, float(axis(2.9))
    ([1.0, 2.0, 3.0, 4.0], 50.0)
    """

    low: float
    high: float

    @classmethod
    def around(cls, values: Any, least: float = 0) -> Self:
        """Make an axis that spans the `values` with a margin, and is no shorter than `least`."""
        values = np.asarray(values, float)
        low, high = np.nanmin(values), np.nanmax(values)
        margin = max(MARGIN * (high - low), (least - (high - low)) / 2)
        if margin <= 1e-9 * max(abs(high), 1):  # The values are all equal.
            margin = 0.5
        return cls(float(low - margin), float(high + margin))

    def __call__(self, values: Any) -> Any:
        return np.round(100 * (values - self.low) / (self.high - self.low), 1)

    @property
    def ticks(self) -> list[float]:
        """Two to five round values."""
        least_step = (self.high - self.low) / MAX_TICK_STEPS
        steps = 10 ** np.floor(np.log10(least_step)) * ROUND_STEPS
        step = steps[steps >= least_step][0]
        counts = np.arange(np.ceil(self.low / step), np.floor(self.high / step) + 1)
        return [round(float(step * count), 12) for count in counts]
