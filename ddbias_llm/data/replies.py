"""Reading the answer from a model's reply, from a judge's cell in a column of scores, or from a label.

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
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.data.statements import (
    BOOKKEEPING,
    CLASS_KEY,
    CLOSE,
    FINAL,
    IS,
    KEY,
    LONGEST_WORD,
    OPEN,
    PLAIN,
    VERDICT,
    ClassNames,
    Prose,
    Rank,
    Statement,
    Vocabulary,
    is_notice,
    word_key,
)
from ddbias_llm.data.thinking import Thinking
from ddbias_llm.errors import InputError
from ddbias_llm.learner import Array, Indices

MISSING = ("", "NA", "N/A", "#N/A", "NAN", "NULL")  # A cell that is one of these in upper case is empty.

_BEFORE_NAME, _AFTER_NAME = " \n*\"'`[({", " \n*\"'`])}.!"
_NAMES_SHOWN = 12  # A message lists no more classes than this.


class Found(NamedTuple):
    """An answer's value, and the span of the reply in which it is written."""

    value: float
    start: int
    end: int


@dataclass(frozen=True)
class ReplyReader:
    """Reads answers from `low` to `high`, written as one of the `words` in any letter case or as `numerals`.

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
        numbers = [f"a number{span}"] if self.numerals else []
        return " or ".join(named + numbers)

    def find(self, reply: str, cut: bool = False) -> Found | None:
        """Return a reply's answer, or None if it has none.

        An answer at the end of a reply that was `cut` short does not count, since a digit or a list may have followed.
        """
        part = self.thinking.spoken(reply)
        text = reply[part].strip()
        offset = reply.index(text, part.start)
        found = self._find_by_rules(text, cut, reply[:offset]) if self.pattern is None else self._find_by_pattern(text)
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
        """Say whether a reply begins with an answer that has nothing else in its line or sentence.

        >>> [ReplyReader(1, 5).opens_alone(text) for text in ("4\\n", "Score: 4\\n", "Clarity: 5/5\\n", "1. First")]
        [True, True, False, False]
        """
        found = self.find(text, cut=False)
        if not found:
            return False
        before = text[self.thinking.spoken(text).start : found.start]
        if not re.fullmatch(rf"{OPEN}(?:{KEY}{IS})?", before, re.I):
            return False
        stop = r"\.?[ \t\r]*\n" if text[found.end - 1].isdigit() else r"(?:[.!]|[ \t\r]*\n)"
        return bool(re.match(rf"(?: ?/ ?\d+)?{CLOSE}{stop}", text[found.end :]))

    def column(self, items: Any) -> Array:
        """Return each item's value, or NaN if it has no answer. A number is taken as it is, even off the scale."""
        items = pd.Series(items).infer_objects()
        if items.dtype.kind in "iuf" and not any(word[0].isdigit() for word, _ in self.words):
            numbers = items.to_numpy(float, na_value=np.nan)
            return np.where(np.isfinite(numbers), numbers, np.nan)
        read_text = cache(self._read_text)  # Most columns repeat a few replies many times.
        return np.array([self._read_item(item, read_text) for item in items], dtype=float)

    def with_thinking(self, thinking: Thinking) -> "ReplyReader":
        return replace(self, thinking=thinking)

    def on_any_scale(self) -> "ReplyReader":
        return replace(self, low=-math.inf, high=math.inf)

    def _read_item(self, item: Any, read_text: Callable[[str], float]) -> float:
        if isinstance(item, bool | np.bool_):
            return self._vocabulary.values.get(str(item).lower(), float(item))
        if isinstance(item, str | dict):
            return read_text(str(item))
        try:
            number = float(item)
        except (TypeError, ValueError, OverflowError):
            return math.nan
        return self._vocabulary.values.get(f"{number:.12g}", number) if math.isfinite(number) else math.nan

    def _read_text(self, text: str) -> float:
        key = word_key(text[:LONGEST_WORD])
        words = self._vocabulary.values
        try:
            number = words[key] if key in words else float(text.replace("_", " "))  # 2_4 is not 24.
        except ValueError:
            return found.value if (found := self.find(text)) else math.nan
        return number if self.low <= number <= self.high and math.isfinite(number) else math.nan

    def _find_by_pattern(self, text: str) -> Found | None:
        """Return the answer that the user's pattern matches. If it matches several times, all must agree."""
        found = []
        for match in re.finditer(self.pattern or "", text):
            group = next((n for n, held in enumerate(match.groups(), 1) if held is not None), 0)
            if held := match[group].strip():
                if not (inner := self._find_by_rules(held, cut=False)):
                    return None
                start = text.index(held, match.start(group))
                found.append(Found(inner.value, start + inner.start, start + inner.end))
        return found[0] if len({one.value for one in found}) == 1 else None

    def _find_by_rules(self, text: str, cut: bool, thinking: str = "") -> Found | None:
        if (value := self._vocabulary.whole(text)) is not None:
            return Found(value, 0, len(text))
        return _decide(self._statements(text, cut, thinking))

    def _statements(self, text: str, cut: bool, thinking: str = "") -> list[Statement]:
        """List the statements in a reply's prose, and then those in the object with which it may end."""
        if not text:
            return []
        plain = text.translate(PLAIN)
        if not (closing := _closing_object(text) or _closing_object(plain)):
            return self._prose.statements(plain, cut, thinking)
        start, fields = closing
        return [*self._prose.statements(plain[:start], cut, thinking), *self._statements_in_object(fields, text, start)]

    def _statements_in_object(self, fields: dict[Any, Any], text: str, start: int) -> Iterator[Statement]:
        """Yield a statement for each field that may be the verdict. The object begins at `start` of the `text`."""

        def read(written: str) -> Found | None:
            return None if "{" in written else self._find_by_rules(written, cut=False)

        for key, written, is_named in _verdict_fields(fields, lambda text: read(text) is not None, self._keys):
            found = read(written)
            value, first, last = found or Found(math.nan, 0, 0)
            answer = re.compile(re.escape(written[first:last]), re.I)
            after_key = max(text.find(f"{key}{quote}:", start) + len(key) for quote in "\"'")
            match = answer.search(text, max(after_key, start))
            span = match.span() if match else (start, len(text))
            is_bare = found is not None and written[first:last] == written
            unnamed_rank = Rank.PASSING if is_bare else Rank.LOOSE
            yield Statement(value, *span, Rank.VERDICT if is_named else unnamed_rank)

    @property
    def _keys(self) -> Sequence[re.Pattern[str]]:
        return _VERDICT_KEYS

    @cached_property
    def _vocabulary(self) -> Vocabulary | ClassNames:
        return Vocabulary(self.low, self.high, self.words, self.numerals)

    @cached_property
    def _prose(self) -> Prose:
        return Prose(self._vocabulary)


@dataclass(frozen=True)
class ClassReader(ReplyReader):
    """Reads which of the `words` a reply names. They are classes, so no number or synonym stands for one.

    >>> reader = ClassReader(0, 1, [("card", 0), ("card_lost", 1)])
    >>> reader.column(["Card.", "**Topic:** card lost", "card or card_lost", "card fee", 1]).tolist()
    [0.0, 1.0, nan, nan, nan]
    """

    numerals: bool = False

    def __str__(self) -> str:
        names = [word for word, _ in self.words]
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        return f"one of the classes {', '.join(names[:_NAMES_SHOWN])}{more}"

    def column(self, items: Any) -> Array:
        """Return the position of the class that each item names, or NaN if it names none."""
        codes, texts = distinct_texts(items)
        return np.array([*map(self._read_text, texts), math.nan], dtype=float)[codes]

    def _read_text(self, text: str) -> float:
        if (value := self._vocabulary.whole(text)) is None:
            value = self._vocabulary.whole(without_zero_decimals(text))
        if value is None:
            return found.value if (found := self.find(text)) else math.nan
        return value

    def _find_by_rules(self, text: str, cut: bool, thinking: str = "") -> Found | None:
        """Take a name with nothing but marks around it at once, even one such as "Timeout." that may be a notice."""
        for bare in (text, text.lstrip(_BEFORE_NAME).rstrip(_AFTER_NAME)):
            if (value := self._vocabulary.whole(bare)) is not None:
                return Found(value, text.index(bare), text.index(bare) + len(bare))
        return super()._find_by_rules(text, cut, thinking)

    @property
    def _keys(self) -> Sequence[re.Pattern[str]]:
        return _CLASS_KEYS

    @cached_property
    def _vocabulary(self) -> ClassNames:
        return ClassNames(self.words)


def distinct_texts(items: Any) -> tuple[Indices, list[str]]:
    """Return the distinct items as texts, after each item's position among them, which is -1 if it is missing.

    A whole number has no decimals, since a column of them that has a gap is read as one of floats.

    >>> distinct_texts([2.0, None, "bug", "2.0"])
    (array([ 0, -1,  1,  2]), ['2', 'bug', '2.0'])
    """
    column = pd.Series(items, dtype=object if isinstance(items, list | tuple) else None)
    if column.dtype == object and pd.api.types.infer_dtype(column) != "string":
        column = column.map(_as_text, na_action="ignore")  # A dict has no hash, and True has that of 1.
    codes, distinct = pd.factorize(column)
    return codes, [_as_text(item) for item in distinct]


def without_zero_decimals(text: str) -> str:
    """Return "2" for "2.0", as a file may hold it, and any other text as it is."""
    return match[1] if (match := re.fullmatch(r"\s*(-?\d+)\.0+\s*", text)) else text


def _as_text(item: Any) -> str:
    is_whole = isinstance(item, float | np.floating) and float(item).is_integer()
    return str(int(item) if is_whole else item)


def _decide(statements: Sequence[Statement]) -> Found | None:
    """Return the verdict among a reply's statements, which are in the order of the text, by rules 2 and 3 above."""
    own = [one for one in statements if one.is_own]
    rank = min((one.rank for one in own), default=Rank.OTHER)
    if rank == Rank.OTHER:
        return None
    plainest = [one for one in own if one.rank == rank]
    verdict = plainest[-1]
    must_agree = plainest + [one for one in own if one.is_firm and one.start > verdict.start]
    if all(one.is_within_sentence or one.is_between_marks for one in plainest):  # It may be a quotation.
        must_agree += [one for one in own if one.is_firm]
        must_agree.append(statements[-1] if verdict.is_between_marks else own[-1])
    later = [one for one in statements if one.start > verdict.start]
    is_retracted = rank >= Rank.PASSING and any(one.is_denied and one.value == verdict.value for one in later)
    if is_retracted or any(one.value != verdict.value for one in must_agree):
        return None
    return Found(verdict.value, plainest[0].start, plainest[0].end)


# Finding the verdict in a reply that ends with an object of JSON or Python.

_MAX_DEPTH = 4
_MAX_LITERAL_CHARACTERS = 100_000
# These match a key in words, as `_key_in_words` gives it. The plainest names of a verdict come first.
_VERDICT_KEYS = [
    re.compile(rf"{FINAL} {VERDICT}|overall"),
    re.compile(VERDICT),
    re.compile(rf"(?!{BOOKKEEPING} ).* {VERDICT}"),
    re.compile(rf"(?:final )?{KEY}"),
]
_CLASS_KEYS = [
    re.compile(rf"(?:final|overall) {CLASS_KEY}"),
    re.compile(rf"(?:(?:predicted|primary|main) )?(?!type|code){CLASS_KEY}"),  # Those two may be a server's.
]
_MAXIMUM_KEY = re.compile(r"out of|max(?:imum)?(?: score)?")
_ERROR_KEY = re.compile(r"(?:is )?(?:error|exception|traceback)(?: (?:message|msg|code))?")
_ERROR_KINDS = ("error", "timeout")
_REMARK_KEY = re.compile(r"reason(?:ing)?|explanation|rationale|comment|feedback|message|detail")
_RESPONSE_KEY = re.compile(r"\b(?:message|detail|status|code|errors)\b")
_BOOKKEEPING_KEY = re.compile(rf"\b(?:{BOOKKEEPING}|usage|input|prompt|metadata)\b")


class _Field(NamedTuple):
    """A field of an object whose content is an answer."""

    key: str
    written: str
    is_named: bool  # Its key says that it is the verdict.


_WITHHELD = _Field("", "", is_named=True)  # It stands for an error, or for a verdict such as "N/A".


def _closing_object(text: str) -> tuple[int, dict[Any, Any]] | None:
    """Return the start and the content of the object with which a reply ends, perhaps in a code fence."""
    body = text.rstrip("` \n")
    if not body.endswith("}"):
        return None
    for start in sorted({body.find("{"), body.rfind("\n{") + 1}):
        if body[start] == "{" and isinstance(parsed := _parse_literal(body[start:]), dict):
            return start, parsed
    return None


def _verdict_fields(
    fields: dict[Any, Any], has_answer: Callable[[str], bool], forms: Sequence[re.Pattern[str]], depth: int = 0
) -> list[_Field]:
    """Return the fields with the plainest name of a verdict, or failing those, any that may be a criterion.

    >>> _verdict_fields({"score": 4, "clarity": 2}, str.isdigit, _VERDICT_KEYS)
    [_Field(key='score', written='4', is_named=True)]
    """
    names = {key: _key_in_words(str(key)) for key in fields}
    if depth > _MAX_DEPTH or any(_is_error(name, fields[key]) for key, name in names.items()):
        return [_WITHHELD]
    out_of = next((f"/{fields[key]}" for key, name in names.items() if _MAXIMUM_KEY.fullmatch(name)), "")

    def answers_under(key: Any, is_named: bool) -> list[_Field]:
        if isinstance(content := fields[key], dict):
            return _verdict_fields(content, has_answer, forms, depth + 1)
        written = f"{content}{out_of if type(content) in (int, float) else ''}".strip()
        return [_Field(str(key), written, is_named)] if content is not None and has_answer(written) else []

    for form in forms:
        keys = [key for key in fields if form.fullmatch(names[key])]
        if found := [field for key in keys for field in answers_under(key, is_named=True)]:
            return found
        if any(_withholds(names[key], fields[key]) for key in keys):
            return [_WITHHELD]
    keys = [key for key in fields if not _BOOKKEEPING_KEY.search(names[key])]
    found = [field for key in keys for field in answers_under(key, is_named=False)]
    is_server_response = any(_RESPONSE_KEY.search(name) for name in names.values())
    return [field for field in found if field.is_named] or ([] if is_server_response else found)


def _withholds(name: str, content: Any) -> bool:
    """Say whether a field that holds no answer shows that the judge gave none.

    Not every such field does: an "evaluation" may be prose, and a number may stand beside a verdict in words.
    """
    if re.search(VERDICT, name):
        return type(content) not in (int, float)
    return str(content).lower() in ("", "none", "n/a", "error")


def _is_error(name: str, content: Any) -> bool:
    """Say whether a field reports that the call failed."""
    if _REMARK_KEY.fullmatch(name) and isinstance(content, str):
        return is_notice(content)
    if name in ("status", "type", "object"):
        return str(content).lower() in _ERROR_KINDS
    return bool(_ERROR_KEY.fullmatch(name) and content and str(content).lower() != "none")


def _key_in_words(key: str) -> str:
    """Return a key as words in lower case. Both finalScore and final_score give "final score"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]", " ", key).lower()


def _parse_literal(text: str) -> Any:
    """Parse JSON or a Python literal, and return None for anything else."""
    try:
        return json.loads(text, strict=False, object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of odd escapes.
            return ast.literal_eval(text) if len(text) <= _MAX_LITERAL_CHARACTERS else None
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dict in which a key that comes twice with different contents holds None."""
    fields: dict[str, Any] = {}
    for key, content in pairs:
        fields[key] = content if fields.get(key, content) == content else None
    return fields
