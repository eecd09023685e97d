"""What a learner asks of a language model, whether that runs in this process or behind a server."""

from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.data.rows import Row
from ddbias_llm.errors import InputError
from ddbias_llm.models.prompts.fitting import Prompts
from ddbias_llm.models.prompts.wording import Example, Wording
from ddbias_llm.models.replying import Reading, ReplySettings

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
