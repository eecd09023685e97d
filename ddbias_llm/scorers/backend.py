"""What a scorer asks of a language model, whether that runs in this process or behind a server.

A `Backend` makes a `Questioner` for one wording and one scale, which takes `Job`s and gives `AnswerBatch`es.
Nothing here or in a back end warns. What the user should know comes back as a remark, which is a whole sentence.
"""

import math
import re
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.data.replies import Found, ReplyReader
from ddbias_llm.data.rows import Row
from ddbias_llm.errors import InputError, check_choice, check_count
from ddbias_llm.learner import Array, Indices
from ddbias_llm.scorers.prompts import Example, Prompts, Wording

REPLIES = ("probabilities", "text")
DEFAULT_REPLY_TOKENS = 2048
MAX_REPLY_TOKENS = 1_000_000
# How far features may move between runs in each precision, relative to their length. Other weights move them further.
ROUNDING = {"float32": 1e-3, "mixed": 5e-2, "half": 5e-2, "int8": 0.15}
UNRECORDED = "float32"  # A saved fit that records no precision was made in this one.

# This text leads an answer that no later one would replace: "Overall score: ", or the first key of a JSON object.
_LEADS_FINAL_ANSWER = re.compile(r"\b(?:final|overall)\b[\w ]{0,20}\W{0,16}\Z|\A\W{0,8}(?:json\s*)?\{\W*\w+\W+\Z", re.I)


class CannotWrite(InputError):
    """A tokenizer has no tokens for one of the answers."""


class Job(NamedTuple):
    """Queries that are to be answered behind the same examples."""

    context: Sequence[Example]  # one of `Prompts.contexts`
    queries: Sequence[Row]


class Reading(NamedTuple):
    """What was read for one query. The fields mean what those of `AnswerBatch` do."""

    value: float = math.nan
    mass: float = math.nan
    remark: str = ""
    probabilities: Array | None = None


class AnswerBatch(NamedTuple):
    """A model's answers to some of one job's queries.

    Attributes
    ----------
    job, queries
        The job's position among those that were asked, and the queries' positions in the job.
    values
        The expected answers, on the scale. One is NaN where a reply has no answer.
    mass
        The probability of a legal answer, or NaN where the model gave no probabilities.
    states
        Named blocks of hidden states, each [queries, width]. There are none unless they were asked for.
    probabilities
        The distribution over `AnswerSpace.numbers` whose mean is `values`, as [queries, numbers]. It is None for a
        written reply and on a coarse scale. A server shows only its likeliest tokens, so any other answer has 0.
        Where the endings of answers were guessed at, it includes the guesses.
    remark
        What the user should know about these queries, such as why a reply has no answer.
    shortened
        The queries that were cut to fit their prompts.
    """

    job: int
    queries: Indices
    values: Array
    mass: Array
    states: Mapping[str, Array]
    probabilities: Array | None = None
    remark: str = ""
    shortened: Sequence[Row] = ()

    @classmethod
    def of_one(
        cls, job: int, query: int, reading: Reading, states: Mapping[str, Array], shortened: Sequence[Row]
    ) -> "AnswerBatch":
        """Make the batch of a single query."""
        values, mass = np.array([reading.value]), np.array([reading.mass])
        probabilities = None if reading.probabilities is None else reading.probabilities[None]
        return cls(job, np.array([query]), values, mass, states, probabilities, reading.remark, shortened)


class ReplyLog:
    """Keeps what was read from written replies, so that none is paid for twice. This base class keeps nothing.

    A `request` is a text that identifies the model, the prompt and the reader. Stored logs depend on its form.
    """

    def recall(self, request: str) -> Reading | None:
        """Return the reading that was recorded for this request, if there is one."""
        return None

    def record(self, request: str, reading: Reading) -> Reading:
        """Keep a reading, and return the one that holds for this request."""
        return reading


@dataclass(frozen=True)
class ReplySettings:
    """How a model gives its answer: the arguments `reply`, `max_reply_tokens` and `score_pattern`, and a log."""

    kind: str = "probabilities"
    max_tokens: int | None = None
    pattern: str | None = None
    log: ReplyLog = field(default_factory=ReplyLog, compare=False)

    def __post_init__(self) -> None:
        check_choice("reply", self.kind, REPLIES)
        ReplyReader(pattern=self.pattern)  # It refuses a pattern that it cannot use.
        if self.max_tokens is not None:
            check_count("max_reply_tokens", self.max_tokens)
            if self.max_tokens > MAX_REPLY_TOKENS:
                raise InputError(f"max_reply_tokens={self.max_tokens:,} is over the limit of {MAX_REPLY_TOKENS:,}.")

    def tokens_within(self, window: int | None) -> int:
        """Return how many tokens a reply may take. By default that is at most half of the `window`."""
        if self.max_tokens is None:
            return min(DEFAULT_REPLY_TOKENS, window // 2) if window else DEFAULT_REPLY_TOKENS
        if window and self.max_tokens >= window:
            raise InputError(f"max_reply_tokens={self.max_tokens} leaves no room in the model's {window} tokens.")
        return int(self.max_tokens)


class Questioner(Protocol):
    """Asks a model for its answers, with one wording and on one scale."""

    @property
    def prompts(self) -> Prompts: ...

    def ask(self, jobs: Sequence[Job], *, features: bool, batch_size: int | None) -> Generator[AnswerBatch]:
        """Answer each query once, in any order. With `features`, give the hidden states too."""


class Backend(Protocol):
    """A language model that is ready to be asked."""

    @property
    def window(self) -> int:
        """The length of the longest prompt, in tokens."""

    @property
    def rounding(self) -> float:
        """The value of `ROUNDING` for its precision."""

    @property
    def precision(self) -> str | None:
        """The name of its dtype, where that is known."""

    @property
    def has_states(self) -> bool:
        """Whether it can give hidden states."""

    @property
    def remarks(self) -> Sequence[str]:
        """What the user should know about how it was loaded."""

    def questioner(self, wording: Wording, scale: AnswerSpace, replies: ReplySettings) -> Questioner: ...


def read_reply(reader: ReplyReader, text: str, cut: bool, continues: bool) -> Reading:
    """Read the answer of a written reply, or say why it has none. The arguments are those of `find_answer`."""
    found = find_answer(reader, text, cut, continues)
    return Reading(found.value) if found else no_answer(reader, cut)


def find_answer(reader: ReplyReader, text: str, cut: bool, continues: bool) -> Found | None:
    """Find the answer in a written reply.

    A reply that `continues` a template may go on to invent further examples, so an answer that opens it counts.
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
    before_answer = text[reader.thinking.spoken(text).start : found.start]
    return found if _LEADS_FINAL_ANSWER.search(before_answer) else None


def opening_answer(reader: ReplyReader, text: str, cut: bool) -> Found | None:
    """Find the answer of the first line, if that line begins with it."""
    line, ended, _ = text.lstrip().partition("\n")
    found = reader.find(line, cut and not ended)
    if not found or line[: found.start].strip("* "):
        return None
    indent = len(text) - len(text.lstrip())
    return Found(found.value, indent + found.start, indent + found.end)


def no_answer(reader: ReplyReader, cut: bool) -> Reading:
    """Make the reading of a reply without an answer, with a remark on the likely cause."""
    if cut:
        return Reading(
            remark="A reply used up its tokens, perhaps by thinking, before it gave an answer; "
            "raise max_reply_tokens (--max-reply-tokens)."
        )
    return Reading(remark=f"A reply had no answer, two different ones, or one that is not {reader}.")
