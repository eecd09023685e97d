"""How a model gives its answer, and what is made of a reply that it writes."""

import math
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.errors import InputError, check_choice, check_count

REPLIES = ("probabilities", "text")
DEFAULT_REPLY_TOKENS, MAX_REPLY_TOKENS = 2048, 1_000_000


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
    """A reply that `continues` a template may go on to invent further examples, so an answer that opens it counts."""
    line, ended, _ = text.strip().partition("\n")
    opening = reader.find(line, cut and not ended) if continues else None
    if found := opening if opening and not line[: opening.start].strip("* ") else reader.find(text, cut):
        return Reading(found.value)
    return no_answer(reader, cut)


def no_answer(reader: ReplyReader, cut: bool) -> Reading:
    if cut:
        return Reading(
            remark="A reply used up its tokens, perhaps by thinking, before it gave an answer; "
            "raise max_reply_tokens (--max-reply-tokens)."
        )
    return Reading(remark=f"A reply had no answer, two different ones, or one that is not {reader}.")
