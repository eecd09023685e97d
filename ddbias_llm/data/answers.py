"""The answers that a model may give. Each kind is an `AnswerSpace` in a file of its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence


class AnswerSpace(ABC):
    """Every legal answer has a value from `low` to `high`, and one or more spellings."""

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

    @abstractmethod
    def spellings(self, number: float) -> list[str]:
        """Ways to write one of the `numbers`, the usual one first."""

    @abstractmethod
    def write(self, value: float) -> str:
        """The answer nearest to `value`, as a prompt shows it."""

    @abstractmethod
    def read(self, text: str) -> float | None:
        """The value of a text that is a legal answer, and nothing more."""
