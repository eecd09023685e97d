"""The parts of a reply that are somebody else's words."""

import re
from bisect import bisect_right
from functools import cached_property

_QUOTATION = re.compile(
    r"""(?<![\w\\])"(?:\\.|[^"\n\\]){1,1000}+"(?!\w)"""
    r"|(?<!\w)'(?:[^'\n]|(?<=\w)'(?=\w)){1,1000}+'"
    r"|\u201c[^\u201c\u201d\n]{1,1000}+\u201d|\xab[^\xab\xbb\n]{1,1000}+\xbb"
    r"|(?<!`)`[^`\n]{1,1000}+`(?!`)"
    r"|(?<=\w )\{[^{}\n]{1,1000}+\}(?=[ ,.]{0,2}\s{1,4}\w)"  # an object within a sentence
    r"|^>.*",
    re.M,
)
_OPENING_MARK = re.compile(r"""["`\xab\u2018\u201c]|(?<!\w)'|<(?!think)\w{1,20}>""")
_CLOSING_MARK = re.compile(r"""["`\xbb]|'(?!\w)|</\w{1,20}>""")


class Quotations:
    """A quotation keeps to one line, so that a stray mark cannot hide what follows. A whole reply is no quotation."""

    def __init__(self, text: str, preceding: str = "") -> None:
        self._text, self._preceding = text, preceding
        self._spans = [match.span() for match in _QUOTATION.finditer(text) if len(match[0]) < len(text)]

    def hold(self, start: int, end: int) -> bool:
        """Whether one quotation begins before this part of the text, and holds all of it."""
        before = bisect_right(self._spans, (start, 0))
        return before > 0 and end <= self._spans[before - 1][1]

    def may_hold(self, start: int, end: int) -> bool:
        """Whether there are marks on both sides. A quoted text may have lines and marks of its own."""
        first, last = self._outer_marks
        return first < start and end <= last

    @cached_property
    def _outer_marks(self) -> tuple[int, int]:
        whole = f"{self._preceding}\n{self._text}"
        first = _OPENING_MARK.search(whole)
        last = max((mark.start() for mark in _CLOSING_MARK.finditer(self._text)), default=-1)
        return (first.start() if first else len(whole)) - len(self._preceding) - 1, last
