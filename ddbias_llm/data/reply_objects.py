"""The fields that hold the verdict, in a reply that ends with an object of JSON or Python."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from ddbias_llm.data.failures import is_notice
from ddbias_llm.data.statements import BOOKKEEPING, FINAL, KEY, VERDICT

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
