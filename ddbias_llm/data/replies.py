"""Reading the answer from a reply, be it a model's, a judge's in a column of scores, or a label.

1. Only the judge's own words count. Thinking does not, nor what is quoted, negated, doubted or part of an error.
2. An object is read by its fields, and prose by its statements. The plainest decide: a final verdict comes before
   "Score: 4", and that before "4/5" in passing. They must agree.
3. Nothing overrules a later verdict. What may be a quotation overrules no verdict, nor the reply's last answer.
4. An answer is one value on the scale. A list, a range or a share of another scale is none.

A reply for which these rules give no value is unread.
"""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.data.statements import (
    BOOKKEEPING,
    CLOSE,
    FINAL,
    IS,
    KEY,
    OPEN,
    PLAIN,
    VERDICT,
    Prose,
    Rank,
    Statement,
    Vocabulary,
    is_notice,
    word_key,
)
from ddbias_llm.data.thinking import Thinking
from ddbias_llm.errors import InputError
from ddbias_llm.learner import Array

# The fields that hold the verdict, in a reply that ends with an object of JSON or Python.

_MAX_DEPTH = 4
_MAX_LITERAL_CHARACTERS = 100_000
# The plainest names come first.
_NAMES = [
    re.compile(rf"{FINAL} {VERDICT}|overall"),
    re.compile(VERDICT),
    re.compile(rf"(?!{BOOKKEEPING} ).* {VERDICT}"),
    re.compile(rf"(?:final )?{KEY}"),
]
_TOP = re.compile(r"out of|max(?:imum)?(?: score)?")
_ERROR = re.compile(r"(?:is )?(?:error|exception|traceback)(?: (?:message|msg|code))?")
_ERROR_KINDS = ("error", "timeout")
_REMARK = re.compile(r"reason(?:ing)?|explanation|rationale|comment|feedback|message|detail")
_OF_THE_RUN = re.compile(r"\b(?:message|detail|status|code|errors)\b")
_NO_VERDICT = re.compile(rf"\b(?:{BOOKKEEPING}|usage|input|prompt|metadata)\b")


class Field(NamedTuple):
    key: str
    written: str
    is_named: bool  # Its key says that it is the verdict.


_WITHHELD = Field("", "", is_named=True)  # by an error, or by a verdict such as "N/A"


def closing_object(text: str) -> tuple[int, dict[Any, Any]] | None:
    """The object with which a reply ends, perhaps in a fence, and the place at which it begins."""
    body = text.rstrip("` \n")
    if not body.endswith("}"):
        return None
    for start in sorted({body.find("{"), body.rfind("\n{") + 1}):
        if body[start] == "{" and isinstance(parsed := _parsed(body[start:]), dict):
            return start, parsed
    return None


def verdict_fields(fields: dict[Any, Any], has_answer: Callable[[str], bool], depth: int = 0) -> list[Field]:
    """Those with the plainest name, or failing that any which may be a criterion.

    >>> verdict_fields({"score": 4, "clarity": 2}, str.isdigit)
    [Field(key='score', written='4', is_named=True)]
    """
    names = {key: _spaced(str(key)) for key in fields}
    if depth > _MAX_DEPTH or any(_is_error(name, fields[key]) for key, name in names.items()):
        return [_WITHHELD]
    top = next((f"/{fields[key]}" for key, name in names.items() if _TOP.fullmatch(name)), "")

    def within(key: Any, is_named: bool) -> list[Field]:
        if isinstance(content := fields[key], dict):
            return verdict_fields(content, has_answer, depth + 1)
        written = f"{content}{top if type(content) in (int, float) else ''}".strip()
        return [Field(str(key), written, is_named)] if has_answer(written) else []

    for form in _NAMES:
        keys = [key for key in fields if form.fullmatch(names[key])]
        if found := [field for key in keys for field in within(key, is_named=True)]:
            return found
        if any(_withholds(names[key], fields[key]) for key in keys):
            return [_WITHHELD]
    found = [field for key in fields if not _NO_VERDICT.search(names[key]) for field in within(key, is_named=False)]
    is_of_run = any(_OF_THE_RUN.search(name) for name in names.values())
    return [field for field in found if field.is_named] or ([] if is_of_run else found)


def _withholds(name: str, content: Any) -> bool:
    """Of a field without an answer. An "evaluation" may be prose, and a number may stand beside a verdict in words."""
    if re.search(VERDICT, name):
        return type(content) not in (int, float)
    return str(content).lower() in ("", "none", "n/a", "error")


def _is_error(name: str, content: Any) -> bool:
    if _REMARK.fullmatch(name) and isinstance(content, str):
        return is_notice(content)
    if name in ("status", "type", "object"):
        return str(content).lower() in _ERROR_KINDS
    return bool(_ERROR.fullmatch(name) and content and str(content).lower() != "none")


def _spaced(key: str) -> str:
    """Both finalScore and final_score are "final score"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]", " ", key).lower()


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, strict=False, object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # about odd escapes
            return ast.literal_eval(text) if len(text) <= _MAX_LITERAL_CHARACTERS else None
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key that comes twice with different contents has none."""
    fields: dict[str, Any] = {}
    for key, content in pairs:
        fields[key] = content if fields.get(key, content) == content else None
    return fields


MISSING = ("", "NA", "N/A", "#N/A", "NAN", "NULL")  # cells that say, in upper case, that they are empty

_LONGEST_WORD = 200  # characters


class Found(NamedTuple):
    value: float
    start: int
    end: int


def _decided(statements: Sequence[Statement]) -> Found | None:
    """The verdict among a reply's statements, which are in the order of the text."""
    own = [one for one in statements if one.is_own]
    rank = min((one.rank for one in own), default=Rank.OTHER)
    if rank == Rank.OTHER:
        return None
    plainest = [one for one in own if one.rank == rank]
    verdict = plainest[-1]
    must_agree = plainest + [one for one in own if one.is_firm and one.start > verdict.start]
    if all(one.is_within_sentence or one.is_between_marks for one in plainest):  # so it may be a quotation
        must_agree += [one for one in own if one.is_firm]
        must_agree.append(statements[-1] if verdict.is_between_marks else own[-1])
    later = [one for one in statements if one.start > verdict.start]
    is_retracted = rank >= Rank.PASSING and any(one.is_denied and one.value == verdict.value for one in later)
    if is_retracted or any(one.value != verdict.value for one in must_agree):
        return None
    return Found(verdict.value, plainest[0].start, plainest[0].end)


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
    thinking: Thinking = field(default=Thinking(), repr=False)  # The repr is part of a logged reply's key.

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
        part = self.thinking.spoken(reply)
        text = reply[part].strip()
        offset = reply.index(text, part.start)
        found = self._by_rules(text, cut, reply[:offset]) if self.pattern is None else self._by_pattern(text)
        if not found or not self.low <= found.value <= self.high:
            return None
        value, start, end = found
        # The mark that ended the spoken part may itself have been quoted, with the verdict still to come.
        rest = self._statements(reply[part.stop :], cut) if self.pattern is None else []
        if rest and rest[-1].value != value:
            return None
        unfinished = cut and reply[offset + end : offset + end + 3] in ("", " ", ".", ",", "/", "-")
        return None if unfinished else Found(value, offset + start, offset + end)

    def opens_alone(self, text: str) -> bool:
        """Whether the beginning of a reply is an answer with nothing else in its line or sentence.

        >>> [ReplyReader(1, 5).opens_alone(text) for text in ("4\\n", "Score: 4\\n", "Clarity: 5/5\\n", "1. First")]
        [True, True, False, False]
        """
        found = self.find(text, cut=False)
        if not found or not re.fullmatch(
            rf"{OPEN}(?:{KEY}{IS})?", text[self.thinking.spoken(text).start : found.start], re.I
        ):
            return False
        stop = r"\.?[ \t\r]*\n" if text[found.end - 1].isdigit() else r"(?:[.!]|[ \t\r]*\n)"
        return bool(re.match(rf"(?: ?/ ?\d+)?{CLOSE}{stop}", text[found.end :]))

    def column(self, items: Any) -> Array:
        """NaN for what has no answer. What is a number already is taken as it is, also off the scale."""
        items = pd.Series(items).infer_objects()
        if items.dtype.kind in "iuf" and not any(word[0].isdigit() for word, _ in self.words):
            numbers = items.to_numpy(float, na_value=np.nan)
            return np.where(np.isfinite(numbers), numbers, np.nan)
        known: dict[str, float] = {}
        return np.array([self._of_item(item, known) for item in items], dtype=float)

    def with_thinking(self, thinking: Thinking) -> "ReplyReader":
        return replace(self, thinking=thinking)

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
        key = word_key(text[:_LONGEST_WORD])
        try:
            number = self._values[key] if key in self._values else float(text.replace("_", " "))  # 2_4 is not 24
        except ValueError:
            return found.value if (found := self.find(text)) else math.nan
        return number if self.low <= number <= self.high and math.isfinite(number) else math.nan

    def _by_pattern(self, text: str) -> Found | None:
        found = []
        for match in re.finditer(self.pattern or "", text):
            group = next((n for n, held in enumerate(match.groups(), 1) if held is not None), 0)
            if held := match[group].strip():
                if not (inner := self._by_rules(held, cut=False)):
                    return None
                start = text.index(held, match.start(group))
                found.append(Found(inner.value, start + inner.start, start + inner.end))
        return found[0] if len({one.value for one in found}) == 1 else None

    def _by_rules(self, text: str, cut: bool, thinking: str = "") -> Found | None:
        if (key := word_key(text[:_LONGEST_WORD])) in self._values:
            return Found(self._values[key], 0, len(text))
        return _decided(self._statements(text, cut, thinking))

    def _statements(self, text: str, cut: bool, thinking: str = "") -> list[Statement]:
        if not text:
            return []
        plain = text.translate(PLAIN)
        if not (closing := closing_object(text) or closing_object(plain)):
            return self._prose.statements(plain, cut, thinking)
        start, fields = closing
        return [*self._prose.statements(plain[:start], cut, thinking), *self._of_object(fields, text, start)]

    def _of_object(self, fields: dict[Any, Any], text: str, start: int) -> Iterator[Statement]:
        def read(written: str) -> Found | None:
            return None if "{" in written else self._by_rules(written, cut=False)

        for key, written, is_named in verdict_fields(fields, lambda written: read(written) is not None):
            found = read(written)
            value, first, last = found or Found(math.nan, 0, 0)
            answer = re.compile(re.escape(written[first:last]), re.I)
            after_key = max(text.find(f"{key}{quote}:", start) + len(key) for quote in "\"'")
            match = answer.search(text, max(after_key, start))
            span = match.span() if match else (start, len(text))
            is_bare = found is not None and written[first:last] == written
            yield Statement(value, *span, Rank.VERDICT if is_named else Rank.PASSING if is_bare else Rank.LOOSE)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.low, self.high, self.words, self.numerals)

    @cached_property
    def _values(self) -> dict[str, float]:
        return self._vocabulary.values

    @cached_property
    def _prose(self) -> Prose:
        return Prose(self._vocabulary)
