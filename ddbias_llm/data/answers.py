"""The answers that a model may give. Each kind is an `AnswerSpace` in a file of its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from ddbias_llm.data.replies import ReplyReader


class AnswerSpace(ABC):
    """Every legal answer has a value from `low` to `high`, and one or more spellings."""

    cue: ClassVar[str]  # what an answer follows, where the user gives no template
    low: float
    high: float

    @property
    @abstractmethod
    def numbers(self) -> Sequence[float]:
        """The values whose probabilities are weighed, in rising order."""

    @property
    def coarse(self) -> bool:
        """Whether there are too many answers to weigh each, so that `numbers` stand in for the rest."""
        return False

    @property
    @abstractmethod
    def request(self) -> str:
        """The instruction, where the user gives none."""

    @property
    @abstractmethod
    def rule(self) -> str:
        """What a chat model is told, so that it writes the answer alone."""

    @abstractmethod
    def arguments(self) -> dict[str, Any]:
        """Those of a pipeline that give these answers, in JSON's types."""

    @abstractmethod
    def reader(self, pattern: str | None = None) -> ReplyReader:
        """Of a model's replies."""

    @abstractmethod
    def spellings(self, number: float) -> list[str]:
        """Ways to write one of the `numbers`, the usual one first."""

    @abstractmethod
    def write(self, value: float) -> str:
        """The answer nearest to `value`, as a prompt shows it."""

    @abstractmethod
    def read(self, text: str) -> float | None:
        """The value of a text that is an answer, and nothing more."""

    @abstractmethod
    def unbroken(self, text: str) -> bool:
        """Whether a text is still one number or word, be it an answer or not."""

    @abstractmethod
    def completed(self, opening: str, written: str) -> float | None:
        """The likeliest answer that starts with `opening`, for a model that in fact began to write `written`."""
