"""Features that the user gives: further judges, covariates, a prompt's numeric fields, and stock texts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from ddbias_llm.correction.priors import Prior
from ddbias_llm.data.columns import Schema
from ddbias_llm.data.rows import Rows, digest, numbers_in
from ddbias_llm.features.base import Featurizer, LightSettings
from ddbias_llm.features.text import Light, Overlap
from ddbias_llm.learner import Array, Output


@dataclass
class GivenColumns(Featurizer):
    """For rows that conform to the `schema`, or have only their texts. What is missing is NaN."""

    priors: ClassVar = {
        "repeats": Prior(1, 2.2),
        "category": Prior(0.12, 1.7),
        "number": Prior(0.06, 2.2),
        "fields": Prior(1, 1.7),
        "jury": Prior(0.3, 1.5),
        "judges": Prior(0.08, 1.5),
    }

    schema: Schema

    @classmethod
    def for_fit(cls, schema: Schema, settings: LightSettings) -> Self:
        return cls(schema)

    def _covariate_blocks(self, name: str) -> list[str]:
        kind = self.schema.covariates[name]
        return [f"number: {name}", f"category: {name}"] if kind == "code" else [f"{kind}: {name}"]

    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        blocks: dict[str, Any] = {}
        if self.schema.numeric_fields:
            blocks["fields"] = [numbers_in([row[field] for row in rows.texts]) for field in self.schema.numeric_fields]
        if self.schema.stock_texts:
            digests = rows.text_digests
            blocks["repeats"] = [np.where(np.isin(digests, self.schema.stock_texts), digests, np.nan)]
        if rows.scores is not None and rows.scores.shape[1] > 1:
            blocks["judges"] = rows.scores.to_numpy().T[1:]
        if rows.covariates is not None:
            for name, kind in self.schema.covariates.items():
                column = rows.covariates[name]
                if kind == "category":
                    column = column.map({level: digest(level) for level in set(column) if level})
                blocks |= {block: [column] for block in self._covariate_blocks(name)}
        return {name: np.array(block, dtype=float).T[None] for name, block in blocks.items()}


# The featurizers that need no model. A new one is a class in a file of its own, and a line here.

FEATURIZERS: list[type[Featurizer]] = [
    Light,
    Overlap,
    GivenColumns,
]
