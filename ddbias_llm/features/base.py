"""What every source of features can do."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ddbias_llm.core.learner import Array, Output
from ddbias_llm.data.rows import Rows
from ddbias_llm.models.backend import ROUNDING


class Featurizer(ABC):
    rounding = ROUNDING["float32"]  # how far its features may move between runs

    @abstractmethod
    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        """Named blocks, each [1, rows, width]. `first` is the rows' first pass, with the features so far."""


def with_features(featurizers: Iterable[Featurizer], rows: Rows, first: Output) -> Output:
    for featurizer in featurizers:
        first = replace(first, features={**first.features, **featurizer(rows, first)})
    return first
