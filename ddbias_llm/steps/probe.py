"""Telling one model from another by how it reads some fixed texts, since a name says little about weights."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

import numpy as np

from ddbias_llm.core.learner import Array, Output
from ddbias_llm.data.rows import Row, Rows

# Saved fits record how these were read, so they must never change. They differ in subject and quality, so that a
# judge's answers to them are spread over its scale.
FIXED_TEXTS = (
    "Wonderful in every way. The staff were kind, the food was superb, and we will be back.",
    "Awful. It broke on the first day, and nobody answered my complaints.",
    "It was all right, though a little slow and rather dear.",
    "Water boils at 100 degrees Celsius at sea level, and sooner on a mountain.",
    "the moon is cheese cheese because 7 + 5 = 75",
    "Sorry, I cannot help with that.",
    "def mean(values): return sum(values) / len(values)",
    "El informe es claro, pero omite dos de los tres resultados.",
)
PROBED_EXAMPLES = 5
SHIFT_OF_AN_UNREAD_ROW = 0.5  # of the range


def fixed_rows(fields: int, numeric_fields: Collection[int]) -> Rows:
    """Fill a prompt's fields with the fixed texts. The texts of a row differ, or a pair would have no better side."""

    def value(row: int, field: int) -> str:
        position = (row + field) % len(FIXED_TEXTS)
        return str(position + 1) if field in numeric_fields else FIXED_TEXTS[position]

    return Rows.of_texts([tuple(value(row, field) for field in range(fields)) for row in range(len(FIXED_TEXTS))])


class Probe(NamedTuple):
    """How a model read some rows."""

    rows: Rows
    vectors: Array  # [1, rows, width]
    values: Array | None  # [1, rows], or None where they cannot be had again

    @classmethod
    def of_examples(cls, texts: Sequence[Row], first: Output, values_repeat: bool) -> Self:
        """Make one from the first pass of some clean examples. Fits before format 4 have no other."""
        ranked = np.argsort(first.values[0], kind="stable")
        chosen = np.unique(ranked[np.linspace(0, len(ranked) - 1, PROBED_EXAMPLES).astype(int)])
        read = first.take(chosen)
        return cls(Rows.of_texts([texts[row] for row in chosen]), read.vectors, read.values if values_repeat else None)

    def distance(self, now: Output, span: float) -> float:
        """Return how differently the rows are read `now`, as a share of the vectors' length or the labels' `span`."""
        if self.vectors.shape != now.vectors.shape:
            return np.inf
        then = np.nan_to_num(self.vectors)
        moved = float(np.linalg.norm(np.nan_to_num(now.vectors) - then) / (np.linalg.norm(then) or 1))
        if self.values is None:
            return moved
        answered = ~(np.isnan(self.values) & np.isnan(now.values))
        shifts = np.nan_to_num(np.abs(now.values - self.values)[answered] / span, nan=SHIFT_OF_AN_UNREAD_ROW)
        return max(moved, float(shifts.mean()) if shifts.size else 0)
