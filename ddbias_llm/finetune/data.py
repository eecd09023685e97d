"""Training rows: checked like clean examples, and kept apart from the rows that will judge the model."""

from collections.abc import Iterable

import pandas as pd
from datasets import Dataset

from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import as_items, as_labels, as_rows, check_filled, text_key
from ddbias_llm.errors import InputError, warn


def training_set(
    inputs: pd.DataFrame, labels: pd.Series, held_out: Iterable[pd.DataFrame] = (), reader: ReplyReader | None = None
) -> Dataset:
    """Columns `name`, `row` and `label`. `inputs` has a column for each of the prompt's fields, in their order.

    A row whose text is also in one of the `held_out` tables is left out.
    """
    fields = list(inputs.columns)
    rows = as_rows(as_items(inputs, "texts"), fields)
    check_filled(rows, inputs.index, "training rows")
    taken = {text_key(row) for table in held_out for row in as_rows(as_items(table, "texts"), fields)}
    kept = [index for index, row in enumerate(rows) if text_key(row) not in taken]
    if not kept:
        raise InputError("There are no training rows" + (" once the held-out ones are left out." if rows else "."))
    if len(kept) < len(rows):
        warn(f"{len(rows) - len(kept)} training rows were left out, because their texts are among the held-out ones.")
    columns = {"name": list(map(str, inputs.index)), "row": rows, "label": as_labels(labels, reader or ReplyReader())}
    return Dataset.from_dict(columns).select(kept)
