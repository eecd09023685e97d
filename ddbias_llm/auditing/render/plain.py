"""An audit as printed text, and as JSON's types."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, is_dataclass
from typing import Any

import pandas as pd

from ddbias_llm.auditing.render.wording import Wording

LINE_WIDTH = 100
JSON_DECIMALS = 15  # the most that pandas writes


def as_text(
    summary: Sequence[str],
    tables: Sequence[pd.DataFrame],
    remarks: Sequence[str],
    notes: Sequence[str],
    level: float,
    wording: Wording,
) -> str:
    heading = f"{wording.quantity.capitalize()}s, with {level * 100:g}% intervals:"
    shown = "\n\n".join(_table(table, wording) for table in tables)
    parts = [_wrapped(summary), f"{heading}\n{shown}", _wrapped(remarks), _wrapped(notes)]
    return "\n\n".join(filter(None, parts))


def _table(means: pd.DataFrame, wording: Wording) -> str:
    return means.to_string(
        formatters=dict.fromkeys(wording.whole_columns, "{:.0f}".format),
        float_format=lambda value: f"{value:z.{wording.figure_places}f}",
        index_names=False,
    )


def as_json(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Make each table a list of records, with its index if that has a name, and each dataclass a dictionary."""
    return {name: _plain(value) for name, value in attributes.items()}


def _wrapped(sentences: Sequence[str]) -> str:
    return "\n".join(textwrap.fill(sentence, LINE_WIDTH) for sentence in sentences)


def _plain(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        table = value.rename(columns=str)
        table = table.reset_index() if any(value.index.names) else table
        return json.loads(table.to_json(orient="records", double_precision=JSON_DECIMALS))
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value
