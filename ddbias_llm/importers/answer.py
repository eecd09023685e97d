"""The form into which every tool's log is read: a run, its answers and their grades."""

import hashlib
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ddbias_llm.data.rows import as_text

RUN_FAILED = "the run failed"
QUESTION_GROUP = re.compile(r"case-[0-9a-f]{10}")  # `group_of` writes such names.


@dataclass(frozen=True)
class Grade:
    """What one metric gave to one answer."""

    score: float | None  # It is None where the grading failed, whatever number the tool wrote.
    reason: str = ""
    by_model: bool = False
    reads_answer: bool = True  # A metric may grade only the retrieved documents, for example.
    is_flipped: bool = False  # Lower was better in the log, and the score is 1 less the log's.
    place: int = 0  # This is its position in the user's list of metrics, where the log keeps that.
    word: str = ""  # The judge gave this word or letter in place of a number.


@dataclass(frozen=True)
class Answer:
    """What one system answered to one test case, with its grades."""

    text: str
    context: str
    system: str  # It is empty if the log does not name one.
    group: str  # One test case has the same group in every log.
    grades: Mapping[str, Grade]  # The keys are metrics.
    failure: str = ""  # This says why it has no grades, as RUN_FAILED does.
    model: str = ""
    overrides: Mapping[str, float] = field(default_factory=dict)  # A person gave these in place of the grades.
    fields: Mapping[str, str] = field(default_factory=dict)  # The keys are such as metadata.customer.


@dataclass(frozen=True)
class Run:
    """What a log says of all its answers."""

    settings: Mapping[str, str] = field(default_factory=dict)  # The keys are such as task_args.subject.
    task: str = ""  # Only Inspect has tasks.
    task_id: str = ""  # A retry has the same one as the run that it repeats.
    started: str = ""


@dataclass(frozen=True)
class Log:
    """One file, with its run and its answers."""

    path: Path
    run: Run
    answers: list[Answer]


class LogReader(Protocol):
    """The module that reads one tool's logs. `log` is the parsed JSON, and raters must not see the `hidden` fields."""

    TOOL: str

    def recognises(self, log: dict[str, Any]) -> bool: ...

    def run(self, log: dict[str, Any]) -> Run: ...

    def answers(self, log: dict[str, Any], hidden: Collection[str]) -> Iterator[Answer]: ...


def fields_of(values: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Return nested values as texts under dotted names, without the empty ones.

    >>> fields_of({"metadata": {"lang": "de", "seen": None}, "tags": ["a", "b"]})
    {'metadata.lang': 'de', 'tags': 'a, b'}
    """
    fields: dict[str, str] = {}
    for key, value in values.items():
        name = prefix + text_of(key)
        if isinstance(value, dict):
            fields |= fields_of(value, f"{name}.")
        elif text := ", ".join(map(text_of, value)) if isinstance(value, list) else text_of(value):
            fields[name] = text
    return fields


def transcript(turns: Collection[tuple[str, str]]) -> str:
    """Write the turns of a conversation, each a role and what it said, as one text."""
    return "\n\n".join(f"{role}: {said}" for role, said in turns)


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
