"""What a learner asks of a language model, whether that runs in this process or behind a server."""

from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple, Protocol

from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.data.answers import AnswerSpace
from ddbias_llm.data.rows import Row
from ddbias_llm.models.prompts.fitting import Prompts
from ddbias_llm.models.prompts.wording import Example, Wording

MAX_PROMPT_TOKENS = 8192
# How far features may move between runs, relative to their length. Other weights move them further.
ROUNDING = {"float32": 1e-3, "half": 5e-2, "int8": 0.15}


class Job(NamedTuple):
    context: Sequence[Example]  # one of `Prompts.contexts`
    queries: Sequence[Row]


class Answers(NamedTuple):
    job: int
    queries: Indices  # which of the job's
    values: Array  # on the scale
    mass: Array
    states: Mapping[str, Array]  # named blocks, each [queries, width]; none unless they were asked for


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
    def has_states(self) -> bool: ...

    def questioner(self, wording: Wording, scale: AnswerSpace) -> Questioner: ...
