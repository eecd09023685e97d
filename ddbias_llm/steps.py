"""`Passes` under the names that long jobs and the server still use."""

from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.findings import added_up, warn_of
from ddbias_llm.fitted import Method
from ddbias_llm.prediction import CHUNK_ROWS, COLUMNS, FLAGS, TERM_PREFIX, as_details, diagnose_rows

__all__ = ["CHUNK_ROWS", "COLUMNS", "FLAGS", "TERM_PREFIX", "RowWarnings", "Steps", "as_details"]


class Steps:
    def __init__(self, passes: Any) -> None:
        self.model, self.parameters, self.method = passes, passes.arguments, Method()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)


class RowWarnings:
    def __init__(self) -> None:
        self._found: list[Any] = []
        self._rows = 0

    def add(self, details: pd.DataFrame, blank: np.ndarray) -> None:
        self._rows += len(details)
        self._found = added_up([*self._found, *diagnose_rows(details, blank, None)])

    def warn(self, window: int | None) -> None:
        warn_of(self._found, self._rows)
