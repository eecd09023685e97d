"""What each tool's reader gives: answers with their grades."""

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
QUESTION_GROUP = re.compile(r"case-[0-9a-f]{10}")  # as `group_of` writes it


@dataclass(frozen=True)
class Grade:
    score: float | None  # None where the grading failed, whatever number the tool wrote
    reason: str = ""
    by_model: bool = False
    reads_answer: bool = True  # A metric may grade only the retrieved documents, for example.
    is_flipped: bool = False  # Lower was better in the log, and the score is 1 less the log's.
    place: int = 0  # in the list of metrics that the user wrote, where the log keeps one
    word: str = ""  # what the judge gave, where that was a word or a letter and no number


@dataclass(frozen=True)
class Answer:
    text: str
    context: str
    system: str  # empty if the log does not name it
    group: str  # the same for one test case in every log
    grades: Mapping[str, Grade]  # by metric, as the judge gave them
    failure: str = ""  # why it has no grades, such as RUN_FAILED
    model: str = ""
    overrides: Mapping[str, float] = field(default_factory=dict)  # by metric, the grades that a person gave instead
    fields: Mapping[str, str] = field(default_factory=dict)  # what the log says of it, such as metadata.customer


@dataclass(frozen=True)
class Run:
    """What a log says of all its answers."""

    settings: Mapping[str, str] = field(default_factory=dict)  # such as task_args.subject
    task: str = ""  # Only Inspect has tasks.
    task_id: str = ""  # A retry has the same one as the run that it repeats.
    started: str = ""


@dataclass(frozen=True)
class Log:
    path: Path
    run: Run
    answers: list[Answer]


class LogReader(Protocol):
    """A module for one tool. `log` is the file's parsed JSON, and `hidden` names fields that raters must not see."""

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
