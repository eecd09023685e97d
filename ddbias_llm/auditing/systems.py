"""Which system wrote each row of a table, and the strata within which rows are drawn for labelling."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Indices
from ddbias_llm.io.tables import Table

ALL = "all"  # the one system of a sheet that names none
UNNAMED = "(no system)"


def read_systems(table: Table, columns: Sequence[str]) -> tuple[Indices, list[Any]]:
    """Return each row's systems as codes from 0, in an array [rows, sides], and the name for each code."""
    if not columns:
        return np.zeros((len(table.cells), 1), int), [ALL]
    codes, texts = pd.factorize(pd.concat([table.column(name).str.strip() for name in columns]))
    cells = np.concatenate([table.cells_of(name).to_numpy(object) for name in columns])
    first_cells = cells[np.unique(codes, return_index=True)[1]]
    names = [_name(text, cell) for text, cell in zip(texts, first_cells, strict=True)]
    return codes.reshape(len(columns), -1).T, names


def strata_of(systems: Indices) -> Indices:
    """Give each row a code for its system, or for its pair of systems in either order."""
    count = systems.max(initial=0) + 1
    return pd.factorize(systems.min(1) * count + systems.max(1))[0]


def _name(text: str, cell: Any) -> Any:
    """A system that is a number stays one, so that the caller finds it under that."""
    if not text:
        return UNNAMED
    return cell if isinstance(cell, int | float) else text
