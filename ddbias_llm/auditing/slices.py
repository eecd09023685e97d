"""To which slice each row of a table belongs."""

import pandas as pd

from ddbias_llm.errors import InputError
from ddbias_llm.io.tables import Table

MAX_SLICES = 200
MAX_CELLS = 2000  # slices times systems
UNNAMED = "(no slice)"


def read_slices(table: Table, column: str) -> pd.Categorical:
    """Return each row's slice, with the categories in the order in which they first appear. A number stays one."""
    texts = table.column(column).str.strip().replace("", UNNAMED)
    is_first = ~texts.duplicated().to_numpy()
    firsts = zip(texts[is_first], table.cells_of(column).to_numpy(object)[is_first], strict=True)
    names = [cell if isinstance(cell, int | float) and text != UNNAMED else text for text, cell in firsts]
    return pd.Categorical.from_codes(pd.factorize(texts)[0], pd.Index(names, dtype=object))


def check_slices(table: Table, column: str | None, system_count: int) -> None:
    if column is None:
        return
    count = table.column(column).str.strip().nunique()
    if count > MAX_SLICES or count * system_count > MAX_CELLS:
        raise InputError(
            f"{column!r} names {count:,} slices; the limits are {MAX_SLICES} slices, and {MAX_CELLS:,} for slices "
            "times systems. Merge the small ones."
        )
