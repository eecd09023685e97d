"""Each rater's labels as numbers, from a sheet's own columns and from the blind sheets that were filled in."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ddbias_llm.auditing.arguments import TypedTable
from ddbias_llm.auditing.columns import SheetColumns
from ddbias_llm.auditing.labelling.blind_sheet import LABEL
from ddbias_llm.auditing.labelling.join import join_labels
from ddbias_llm.core.learner import Array
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import as_labels, check_within
from ddbias_llm.io.tables import Table


def read_ratings(
    table: Table, columns: SheetColumns, reader: ReplyReader, filled_sheets: Sequence[Table]
) -> pd.DataFrame:
    """Return a table with a row for each of the sheet's and a column for each rater, which is mostly NaN."""
    given = [(name, table.answers(name)) for name in columns.raters if table.has(name)]
    own_names = {name for name, _ in given}
    for name, labels in join_labels(table, filled_sheets, columns.chosen_raters).items():
        given.append((f"{name} (joined)" if name in own_names else name, labels))
    ratings = {
        name: _read_ratings(table, labels, reader, "label" if len(given) == 1 else repr(name)) for name, labels in given
    }
    return pd.DataFrame(ratings, pd.RangeIndex(len(table.cells)), dtype=float)


def _read_ratings(table: Table, labels: pd.Series, reader: ReplyReader, whose: str) -> Array:
    """Turn one rater's labels into numbers, which are NaN where the rater gave none."""
    filled = TypedTable(table.path, labels.to_frame(LABEL)).filled(LABEL).to_numpy()
    ratings = np.full(len(labels), np.nan)
    ratings[filled] = as_labels(labels[filled], reader, whose)
    check_within(ratings[filled], labels.index[filled], reader.low, reader.high)
    return ratings
