"""What each tool's reader gives: answers with their grades."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ddbias_llm.data.rows import as_text


@dataclass(frozen=True)
class Grade:
    score: float | None  # None where the grading failed, whatever number the tool wrote
    reason: str = ""
    by_model: bool = False


@dataclass(frozen=True)
class Answer:
    text: str
    context: str
    system: str  # empty if the log does not name it
    group: str  # the same for one test case in every log
    grades: Mapping[str, Grade]  # by metric
    failed: bool = False  # the run ended in an error, and has no grades


class LogReader(Protocol):
    """A module for one tool. `log` is the file's parsed JSON."""

    TOOL: str

    def recognises(self, log: dict[str, Any]) -> bool: ...

    def answers(self, log: dict[str, Any]) -> Iterator[Answer]: ...


def text_of(value: Any) -> str:
    """Return a value as text. Structured output, such as a tool call, becomes JSON."""
    return as_text(json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value)


def score_of(value: Any) -> float | None:
    """Return a value as a finite number, or None if it is none."""
    try:
        return number if math.isfinite(number := float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None


def group_of(question: str) -> str:
    """Name a test case by its question, for tools that only number theirs, in an order that may differ between runs."""
    return f"case-{hashlib.sha256(question.encode()).hexdigest()[:10]}"
