"""What a learner asks of a language model, whether that runs in this process or behind a server."""

import math
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.data.replies import Found, ReplyReader
from ddbias_llm.data.rows import Row
from ddbias_llm.errors import InputError, check_choice, check_count
from ddbias_llm.learner import Array, Indices
from ddbias_llm.scorers.prompts import Example, Prompts, Wording

# How a model gives its answer, and what is made of a reply that it writes.

REPLIES = ("probabilities", "text")
DEFAULT_REPLY_TOKENS, MAX_REPLY_TOKENS = 2048, 1_000_000

# What leads an answer that no later one would replace: "Overall score: ", or the first key of an object.
_LAST_WORD = re.compile(r"\b(?:final|overall)\b[\w ]{0,20}\W{0,16}\Z|\A\W{0,8}(?:json\s*)?\{\W*\w+\W+\Z", re.I)


class Reading(NamedTuple):
    value: float = math.nan
    mass: float = math.nan
    remark: str = ""  # for a warning


@dataclass(frozen=True)
class ReplySettings:
    """The arguments `reply`, `max_reply_tokens` and `score_pattern`."""

    kind: str = "probabilities"
    max_tokens: int | None = None
    pattern: str | None = None

    def __post_init__(self) -> None:
        check_choice("reply", self.kind, REPLIES)
        ReplyReader(pattern=self.pattern)
        if self.max_tokens is not None:
            check_count("max_reply_tokens", self.max_tokens)
            if self.max_tokens > MAX_REPLY_TOKENS:
                raise InputError(f"max_reply_tokens={self.max_tokens:,} is over the limit of {MAX_REPLY_TOKENS:,}.")

    def tokens_within(self, window: int | None) -> int:
        """By default a reply may take up to half of a `window`."""
        if self.max_tokens is None:
            return min(DEFAULT_REPLY_TOKENS, window // 2) if window else DEFAULT_REPLY_TOKENS
        if window and self.max_tokens >= window:
            raise InputError(f"max_reply_tokens={self.max_tokens} leaves no room in the model's {window} tokens.")
        return int(self.max_tokens)


class ReplyLog:
    """Where written replies' readings are kept, so that none is paid for twice. This one keeps none."""

    def recall(self, request: str) -> Reading | None:
        return None

    def record(self, request: str, reading: Reading) -> Reading:
        return reading


current_log: ContextVar[ReplyLog] = ContextVar("current_log", default=ReplyLog())  # noqa: B039  it has no state


def read_reply(reader: ReplyReader, text: str, cut: bool, continues: bool) -> Reading:
    found = find_answer(reader, text, cut, continues)
    return Reading(found.value) if found else no_answer(reader, cut)


def find_answer(reader: ReplyReader, text: str, cut: bool, continues: bool) -> Found | None:
    """A reply that `continues` a template may go on to invent further examples, so an answer that opens it counts.

    Any other that was `cut` off may have had its verdict still to come, so its answer must stand alone at the start,
    be given as the final one, or match the user's pattern.
    """
    if continues and (opening := opening_answer(reader, text, cut)):
        return opening
    if not cut or reader.opens_alone(text):
        return reader.find(text)
    found = reader.find(text, cut)
    if not found or reader.pattern is not None:
        return found
    return found if _LAST_WORD.search(text[reader.thinking.spoken(text).start : found.start]) else None


def opening_answer(reader: ReplyReader, text: str, cut: bool) -> Found | None:
    """Find the answer of the first line, if that begins with it."""
    line, ended, _ = text.lstrip().partition("\n")
    found = reader.find(line, cut and not ended)
    if not found or line[: found.start].strip("* "):
        return None
    indent = len(text) - len(text.lstrip())
    return Found(found.value, indent + found.start, indent + found.end)


def no_answer(reader: ReplyReader, cut: bool) -> Reading:
    if cut:
        return Reading(
            remark="A reply used up its tokens, perhaps by thinking, before it gave an answer; "
            "raise max_reply_tokens (--max-reply-tokens)."
        )
    return Reading(remark=f"A reply had no answer, two different ones, or one that is not {reader}.")


# How far features may move between runs, relative to their length. Other weights move them further.
ROUNDING = {"float32": 1e-3, "half": 5e-2, "int8": 0.15}


class CannotWrite(InputError):
    """A tokenizer has no tokens for one of the answers."""


class Job(NamedTuple):
    context: Sequence[Example]  # one of `Prompts.contexts`
    queries: Sequence[Row]


class Answers(NamedTuple):
    job: int
    queries: Indices  # which of the job's
    values: Array  # on the scale; NaN where a reply has no answer
    mass: Array
    states: Mapping[str, Array]  # named blocks, each [queries, width]; none unless they were asked for
    remark: str = ""  # for a warning, such as why a reply has no answer
    shortened: Sequence[Row] = ()  # the queries that were cut to fit their prompts

    @classmethod
    def of_one(cls, job: int, query: int, reading: Reading, **states: Array) -> "Answers":
        return cls(job, np.array([query]), np.array([reading.value]), np.array([reading.mass]), states, reading.remark)


class Questioner(Protocol):
    """A model, with one wording and one scale."""

    @property
    def prompts(self) -> Prompts: ...

    def ask(self, jobs: Sequence[Job], *, features: bool, batch_size: int | None) -> Generator[Answers]:
        """Answer each query once, in any order."""


class Backend(Protocol):
    @property
    def window(self) -> int:
        """The longest prompt, in tokens."""

    @property
    def rounding(self) -> float:
        """One of `ROUNDING`."""

    @property
    def precision(self) -> str | None:
        """The name of its dtype, where that is known."""

    @property
    def has_states(self) -> bool: ...

    def questioner(self, wording: Wording, scale: AnswerSpace, replies: ReplySettings) -> Questioner: ...


# The precision in which earlier work was done, which a model on a CPU takes in place of its default.

UNRECORDED = "float32"  # Work that records no precision was done when this was the default on every CPU.


class EarlierPrecision(NamedTuple):
    """A saved fit gives way to float32 on a CPU that is slow in its precision. One that is `binding` never does."""

    name: str
    binding: bool = False


_of_the_run: ContextVar[EarlierPrecision | None] = ContextVar("precision of the run", default=None)


@contextmanager
def keeping_precision(name: str | None) -> Iterator[None]:
    """Load models in the precision of an unfinished run, if there is one, since all its rows must be read alike."""
    token = _of_the_run.set(None if name is None else EarlierPrecision(name, binding=True))
    try:
        yield
    finally:
        _of_the_run.reset(token)


def precision_of_the_run() -> EarlierPrecision | None:
    return _of_the_run.get()
