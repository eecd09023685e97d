"""Which of a table's columns a prediction takes, and how each is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from ddbias_llm.io.tables.table import Table


@dataclass(frozen=True)
class InputColumns:
    texts: Mapping[str, str]  # the column that fills each field of the prompt
    scores: Sequence[str] = ()
    context: str | None = None
    covariates: Sequence[str] = ()
    kinds: Mapping[str, str] = field(default_factory=dict)  # of the covariates in a fit; else their cells decide

    @property
    def names(self) -> list[str]:
        return [*self.texts.values(), *self.scores, *filter(None, [self.context]), *self.covariates]

    @property
    def numeric(self) -> list[str]:
        return [*self.scores, *(name for name in self.covariates if self.kinds.get(name, "category") != "category")]

    def arguments(self, table: Table, marks: Mapping[str, set[str]] | None = None) -> dict[str, Any]:
        """Those of `predict`. A part of a file needs the notations (`marks`) of the whole's `numeric` columns."""
        numbers = {
            name: (table.answers if name in self.scores else table.numbers)(name, marks[name] if marks else None)
            for name in self.numeric
        }
        covariates = {
            name: numbers.get(name, table.column(name)) if self.kinds else table.values([name])[name]
            for name in self.covariates
        }
        return {
            "texts": table.texts(self.texts),
            "scores": pd.DataFrame({name: numbers[name] for name in self.scores}) if self.scores else None,
            "context": table.column(self.context) if self.context else None,
            "covariates": pd.DataFrame(covariates) if covariates else None,
        }
