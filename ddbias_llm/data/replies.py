"""Reading the answer from a reply, be it a model's, a judge's in a column of scores, or a label.

A reply is searched for the plainest form of an answer that it has: a final verdict before "Score: 4", and that before
"4/5" in passing. If the answers in that form disagree, or are off the scale, the reply has none.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Array
from ddbias_llm.data.thinking import spoken
from ddbias_llm.errors import InputError

MISSING = ("", "NA", "N/A", "#N/A", "NAN", "NULL")  # cells that say, in upper case, that they are empty

_TRUTHS = {0.0: ("no", "false", "fail", "failed"), 1.0: ("yes", "true", "pass", "passed")}
_COUNTS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
# One character for one, so that places in the reply stay as they are: full-width forms, and typographic marks.
_PLAIN = {0xFF01 + n: 0x21 + n for n in range(94)} | dict(
    zip(map(ord, "\u2212\u2013\u2014\u2018\u2019\u201c\u201d\u3002\xa0\r"), "---''\"\".  ", strict=True)
)

# Every repetition is bounded, so the time is linear in the reply's length.
_NUMERAL = (
    r"(?>[-+]?[$€£]?(?:[1-9]\d{0,2}(?:,\d{3}){1,5}(?!\d)(?:\.\d{1,20})?|\d{1,20}(?:[.,]\d{1,20})?|\.\d{1,20}))"
    r"(?![a-z\d]|[.,:]\d)"
)
_OPEN, _CLOSE = r"""[\s*"'`\[({#>]{0,16}""", r"""[*"'`\])}]{0,6}"""
_STOP = r"(?![ \t]{1,4}(?!(?:because|since|as|but|for|overall|stars?|points?|out of|is (?:the )?be(?:tter|st))\b)\w)"
_VERDICT = r"(?:score|rating|grade|verdict|judge?ment|decision|winner)"
_KEY = rf"(?:{_VERDICT}|answer|result|label|choice|stars|classification|assessment|evaluation)"
_ASIDE = rf"{_CLOSE}(?: ?\([^()\n]{{0,30}}\)| out of \d{{1,3}})?{_CLOSE}[ \t]{{0,3}}"
_ARTICLE = r"(?-i: an?(?= ))?"  # in lower case, since A may be a choice
_IS = rf"{_ASIDE}(?:[:=]|(?:is|would be)\b:?){_ARTICLE}{_OPEN}"
_SIDE = r"(?:(?:assistant|response|answer|option|output|model) )?"
_I_GIVE = (
    r"\bI(?:'d|'ll| would| will)? (?:give|rate|score|grade|award|assign|choose|pick|prefer|select)"
    rf"(?: it| this| (?:the|this) \w{{1,20}})?(?: as)?(?: an?(?= ))?(?: {_KEY} of)? {_OPEN}{_SIDE}"
)
# The plainest first. @ stands for an answer, with its unit.
_FORMS = (
    (
        r"\[\[ ?@",
        rf"\[RESULT\]{_OPEN}@",
        rf"<{_KEY}>{_OPEN}@",
        rf"""(?<!\\)["']{_VERDICT}["'] ?:{_OPEN}@""",
        rf"""(?<!\\)["']{_VERDICT}["'] ?: ?(?P<answer>null|None)\b""",
        rf"\b(?:final|overall|total)[ _]{_VERDICT}{_IS}{_SIDE}@",
        rf"\b(?:final answer{_ASIDE}:|my final answer is:?|overall{_ASIDE}:){_OPEN}{_SIDE}@",
    ),
    (rf"(?<![a-z]){_VERDICT}(?: point)?{_IS}{_SIDE}@", rf"{_I_GIVE}@{_STOP}", r"\\boxed\{(?:\\text\{)?@"),
    (rf"\b{_KEY}{_IS}{_SIDE}@", rf"^{_OPEN}{_VERDICT}(?: point)?(?: -)? {_OPEN}@"),
    (
        rf"^{_OPEN}{_SIDE}@{_CLOSE}[.!]?{_CLOSE}[ \t]{{0,16}}$",
        rf"\A{_OPEN}@(?!:[^:]{{0,80}}\s\d:)(?={_CLOSE}(?: ?[,;:!(]| - | (?:because|since)\b)|\*\*)",
        rf"\A{_OPEN}(?!1\.\s)@(?P<listed>{_CLOSE}\.\s(?!(?s:.{{0,2000}}?)\s\d\.\s))",
        rf"(?<![\w.,/-])(?<!to )(?<!or )(?<!and )(?<!of )@(?(whole)|(?(unit){_STOP}|(?!)))",
        rf"\b(?:{_VERDICT} of|(?:deserves|merits|earns)(?: an?)?) {_OPEN}@{_STOP}",
        rf"""(?<!\\)"\w{{1,40}}" ?:{_OPEN}@(?=["']?\s{{0,8}}[,}}])""",
        r"(?<![\w'])@(?(word)|(?!)) is (?:the )?be(?:tter|st)\b",
        rf"\bis{_ARTICLE} {_OPEN}@(?(word)|(?!))(?={_CLOSE}[.!]|{_CLOSE}\Z)",
    ),
    (
        rf"\A{_OPEN}(?P<answer>yes|no) (?:it|the|this|that|they|there)\b",
        rf"(?:\bI(?:'d| would) say{_ARTICLE}|\ba solid|, so) {_OPEN}@{_CLOSE}[.!]?\Z",
    ),
)
# The top of a scale that is named beside an answer.
_TOP = re.compile(
    r"(?:out of |(?:\(|scale of |scale from )\d{1,3} ?(?:-|to) ?)(\d{1,4})\b(?![.,]\d| ?[=:] ?[a-z])", re.I
)
_LEADS_TO_TOP = re.compile(rf"{_CLOSE} ?(?:\((?=out)|on a |(?=\())", re.I)


class Found(NamedTuple):
    value: float
    start: int
    end: int


def word_key(word: str) -> str:
    return " ".join(word.translate(_PLAIN).lower().split())


def _named_top(match: re.Match[str]) -> str | None:
    """As the 10 of "Score (1-10): 4" and of "Score: 4 (out of 10)"."""
    top = _TOP.search(match.string, match.start(), match.start("answer"))
    if not top and (lead := _LEADS_TO_TOP.match(match.string, match.end())):
        top = _TOP.match(match.string, lead.end())
    return top[1] if top else None


@dataclass(frozen=True)
class ReplyReader:
    """Answers from `low` to `high`: the `words` in any letter case, and `numerals`.

    A `pattern` replaces the built-in forms. Its first group, or else its whole match, holds the answer.

    >>> ReplyReader(1, 5).column(["Score: 4", "4/5", "[[2]]", "8/10", "3 or 4", "Sorry, no."]).tolist()
    [4.0, 4.0, 2.0, nan, nan, nan]
    """

    low: float = -math.inf
    high: float = math.inf
    words: Sequence[tuple[str, float]] = ()
    pattern: str | None = None
    numerals: bool = True

    def __post_init__(self) -> None:
        try:
            re.compile("" if self.pattern is None else self.pattern + "")
        except (re.error, TypeError, OverflowError, RecursionError) as error:
            raise InputError(f"score_pattern={self.pattern!r} is not a regular expression: {error}.") from error

    def __str__(self) -> str:
        span = f" from {self.low:g} to {self.high:g}" if math.isfinite(self.high) else ""
        named = [", ".join(word for word, _ in self.words)] if self.words else []
        return " or ".join([*named, *[f"a number{span}"] * self.numerals])

    def find(self, reply: str, cut: bool = False) -> Found | None:
        """A reply that was `cut` short may have been about to add a digit, or to go on with a list."""
        part = spoken(reply)
        text = reply[part].strip()
        offset = reply.index(text, part.start)
        found = list(self._by_pattern(text)) if self.pattern is not None else self._by_form(text, cut)
        if len({one.value for one in found}) != 1 or not self.low <= found[0].value <= self.high:
            return None
        value, start, end = found[0]
        unfinished = cut and reply[offset + end : offset + end + 3] in ("", " ", ".", ",", "/", "-")
        return None if unfinished else Found(value, offset + start, offset + end)

    def opens_alone(self, text: str) -> bool:
        """Whether the beginning of a reply is an answer with nothing else in its line or sentence.

        >>> [ReplyReader(1, 5).opens_alone(text) for text in ("4\\n", "Score: 4\\n", "Clarity: 5/5\\n", "1. First")]
        [True, True, False, False]
        """
        found = self.find(text, cut=False)
        if not found or not re.fullmatch(rf"{_OPEN}(?:{_KEY}{_IS})?", text[spoken(text).start : found.start], re.I):
            return False
        stop = r"\.?[ \t\r]*\n" if text[found.end - 1].isdigit() else r"(?:[.!]|[ \t\r]*\n)"
        return bool(re.match(rf"(?: ?/ ?\d+)?{_CLOSE}{stop}", text[found.end :]))

    def column(self, items: Any) -> Array:
        """NaN for what has no answer. What is a number already is taken as it is, also off the scale."""
        items = pd.Series(items).infer_objects()
        if items.dtype.kind in "iuf" and not any(word[0].isdigit() for word, _ in self.words):
            numbers = items.to_numpy(float, na_value=np.nan)
            return np.where(np.isfinite(numbers), numbers, np.nan)
        known: dict[str, float] = {}
        return np.array([self._of_item(item, known) for item in items], dtype=float)

    def on_any_scale(self) -> "ReplyReader":
        return replace(self, low=-math.inf, high=math.inf)

    def _of_item(self, item: Any, known: dict[str, float]) -> float:
        if isinstance(item, bool | np.bool_):
            return self._values.get(str(item).lower(), float(item))
        if isinstance(item, str | dict):
            if (text := str(item)) not in known:
                known[text] = self._of_text(text)
            return known[text]
        try:
            number = float(item)
        except (TypeError, ValueError, OverflowError):
            return math.nan
        return self._values.get(f"{number:.12g}", number) if math.isfinite(number) else math.nan

    def _of_text(self, text: str) -> float:
        try:
            number = self._values[key] if (key := word_key(text[:200])) in self._values else float(text)
        except ValueError:
            return found.value if (found := self.find(text)) else math.nan
        return number if self.low <= number <= self.high and math.isfinite(number) else math.nan

    def _by_pattern(self, text: str) -> Iterator[Found]:
        for match in re.finditer(self.pattern or "", text):
            group = next((n for n, held in enumerate(match.groups(), 1) if held is not None), 0)
            if held := match[group].strip():
                inner = self._by_form(held, cut=False) or [Found(math.nan, 0, 0)]
                start = text.index(held, match.start(group))
                yield from (Found(one.value, start + one.start, start + one.end) for one in inner)

    def _by_form(self, text: str, cut: bool) -> list[Found]:
        text = text.translate(_PLAIN)
        if (key := word_key(text[:200])) in self._values:
            return [Found(self._values[key], 0, len(text))]
        for forms in self._forms:
            matches = [match for form in forms for match in form.finditer(text)]
            if matches := [match for match in matches if not (cut and match.groupdict().get("listed"))]:
                return [Found(self._value(match), *match.span("answer")) for match in matches]
        return []

    def _value(self, match: re.Match[str]) -> float:
        value, parts = self._number(match["answer"]), match.groupdict()
        top = parts.get("whole") or _named_top(match)
        if parts.get("other") or (top and self.high not in (self._number(top), math.inf)):
            return math.nan
        if parts.get("percent") and self.high not in (100, math.inf):
            return value / 100 if (self.low, self.high) == (0, 1) else math.nan
        return value

    def _number(self, text: str) -> float:
        if (key := word_key(text)) in self._values:
            return self._values[key]
        text = re.sub("[$€£]", "", text)
        grouped = re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text)
        try:
            return float(text.replace(",", "" if grouped else "."))
        except ValueError:  # a word in a letter case that has no way back, such as Turkish İ
            return math.nan

    @cached_property
    def _values(self) -> dict[str, float]:
        """Of each word. True and pass mean what yes does, and without choices all mean 1 on a scale of 0 to 1."""
        own = {word_key(word): value for word, value in self.words}
        values = {} if own else {word: float(count) for count, word in enumerate(_COUNTS)}
        for truth, words in _TRUTHS.items():
            if len(meant := {own[word] for word in words if word in own}) == 1:
                values |= dict.fromkeys(words, meant.pop())
            elif not own and (self.low, self.high) in ((0, 1), (-math.inf, math.inf)):
                values |= dict.fromkeys(words, truth)
        return values | own

    @cached_property
    def _forms(self) -> list[list[re.Pattern[str]]]:
        words = "|".join(map(re.escape, sorted(self._values, key=len, reverse=True)))
        word, numeral = rf"(?:{words})(?!\w|['-]\w|[.,]\d){_STOP}", _NUMERAL if self.numerals else "(?!)"
        answer = (
            rf"(?>(?P<answer>(?P<word>{word})|{numeral})"
            rf"(?:(?P<percent> ?%)|\*{{0,2}}(?: ?/ ?| out of )(?P<whole>{_NUMERAL}|five|ten)|(?P<unit> stars?\b))?"
            rf"(?P<other>(?: ?(?:[-/+]|to |and )|,? ?or (?:maybe |perhaps )?) ?(?:{word}|{numeral})"
            rf"|(?(word)(?!)|, {numeral}{_STOP}(?! ?/| out of)))?)"
        )
        return [[re.compile(form.replace("@", answer), re.I | re.M) for form in forms] for forms in _FORMS]
