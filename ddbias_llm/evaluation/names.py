"""Setting users' names in a page, so that they can be told apart and leave the words around them in order."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from markupsafe import Markup, escape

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
