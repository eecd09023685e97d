"""The features of a pair: those of its first side, less those of its second."""

from collections.abc import Mapping, Sequence

import numpy as np

from ddbias_llm.core.learner import Array, Output, kind_of
from ddbias_llm.data.rows import Rows
from ddbias_llm.data.sides import Sides
from ddbias_llm.features.base import Featurizer

SHARED_KINDS = ("context", "repeats", "category", "number")  # No exchange changes these, so they are left out.


class Difference(Featurizer):
    def __init__(self, featurizer: Featurizer, sides: Sides) -> None:
        self._featurizer, self._sides, self.rounding = featurizer, sides, featurizer.rounding

    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        turned = self._sides.turned(rows, np.ones(len(rows), dtype=bool))
        of_first = self._featurizer(self._sides.first_alone(rows), first)
        of_second = self._featurizer(self._sides.first_alone(turned), first)
        return {name: of_first[name] - of_second[name] for name in of_first if kind_of(name) not in SHARED_KINDS}

    @property
    def column_names(self) -> Mapping[str, Sequence[str]]:
        return self._featurizer.column_names
