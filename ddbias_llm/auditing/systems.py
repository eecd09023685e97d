"""Which system wrote each row of a table, and the strata within which rows are drawn for labelling."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Indices
from ddbias_llm.data.rows import as_text
from ddbias_llm.errors import warn
from ddbias_llm.io.tables import Table

ALL = "all"  # the one system of a sheet that names none
UNNAMED = "(no system)"
MAX_NAMED_LOOKALIKES = 3  # sets of names in one warning


def read_systems(table: Table, columns: Sequence[str]) -> tuple[Indices, list[Any]]:
    """Return each row's systems as codes from 0, in an array [rows, sides], and the name for each code."""
    if not columns:
        return np.zeros((len(table.cells), 1), int), [ALL]
    codes, texts = pd.factorize(np.concatenate([as_keys(table, name) for name in columns]))
    cells = np.concatenate([table.cells_of(name).to_numpy(object) for name in columns])
    first_cells = cells[np.unique(codes, return_index=True)[1]]
    names = [_name(text, cell) for text, cell in zip(texts, first_cells, strict=True)]
    warn_of_lookalikes(names)
    return codes.reshape(len(columns), -1).T, names


def as_keys(table: Table, column: str) -> np.ndarray:
    """Return a column's texts without outer spaces and in one Unicode form, so that what looks equal is equal."""
    codes, texts = pd.factorize(table.column(column).to_numpy(object))
    return np.array([as_key(text) for text in texts], object)[codes]


def as_key(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def warn_of_lookalikes(*name_lists: Iterable[Any]) -> None:
    """Warn of names that differ only in case, spaces, hyphens or underscores, since they may be one system's."""
    spellings = defaultdict(list)
    for name in dict.fromkeys(as_text(name) for names in name_lists for name in names):
        spellings[re.sub(r"[\s_-]+", " ", name.casefold())].append(name)
    lookalikes = [" and ".join(map(repr, alike)) for alike in spellings.values() if len(alike) > 1]
    if lookalikes:
        more = "; and more" if len(lookalikes) > MAX_NAMED_LOOKALIKES else ""
        warn(
            f"Some systems' names are nearly the same: {'; '.join(lookalikes[:MAX_NAMED_LOOKALIKES])}{more}. "
            "They count as different systems; if they are one, spell them alike."
        )


def strata_of(systems: Indices) -> Indices:
    """Give each row a code for its system, or for its pair of systems in either order."""
    count = systems.max(initial=0) + 1
    return pd.factorize(systems.min(1) * count + systems.max(1))[0]


def _name(text: str, cell: Any) -> Any:
    """A system that is a number stays one, so that the caller finds it under that."""
    if not text:
        return UNNAMED
    return cell if isinstance(cell, int | float) else text
