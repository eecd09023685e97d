"""The correction beside the simple baselines, as the reports show it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from ddbias_llm.evaluation.cases import OURS
from ddbias_llm.evaluation.measures import Measure
from ddbias_llm.evaluation.sentences import METHODS

BRIER_PLACES = 3


@dataclass(frozen=True)
class BaselineTable:
    measure: Measure
    rows: list[dict[Any, Any]]  # best first; None stands for a figure that is not known
    has_accuracy: bool
    places: int
    level: float  # of the intervals on the gains

    @classmethod
    def of(cls, errors: pd.DataFrame, accuracy: pd.Series | None, measure: Measure, places: int, level: float) -> Self:
        """Take each method's `error` by the `measure`, and the `gain` over it between `lower` and `upper`."""
        table = errors.where(np.isfinite(errors))
        table = table.assign(method=table.index.map(METHODS), is_ours=table.index == OURS, accuracy=accuracy)
        table = table.sort_values("error", kind="stable")
        rows = table.astype(object).where(table.notna(), None).to_dict("records")
        return cls(measure, rows, accuracy is not None, BRIER_PLACES if measure.is_of_probabilities else places, level)

    def show(self, value: float) -> str:
        return f"{value:z,.{self.places}f}"
