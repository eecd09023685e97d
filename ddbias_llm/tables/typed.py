"""Formats whose cells have types: JSON Lines, Parquet and `datasets`. Cells keep them."""

import json
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from ddbias_llm.errors import InputError, first_line
from ddbias_llm.inputs import as_text

HUB_PREFIX = "hf:"


def read_json_lines(path: Path, text: str) -> pd.DataFrame:
    whole = text.lstrip().startswith("[")  # one JSON array of rows
    records = {}
    for number, line in enumerate([text] if whole else text.split("\n"), start=1):
        try:
            if line.strip():
                records[number] = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{path}, row {number}: not JSON ({error}). Each line must hold one whole object."
            ) from error
    if whole:
        records = dict(enumerate(records[1], start=1))
    for number, record in records.items():
        if not isinstance(record, dict):
            raise InputError(f"{path}, row {number}: not a JSON object with the columns as its keys.")
    return pd.DataFrame(list(records.values()), index=list(records), dtype=object)


def read_parquet(path: Path) -> pd.DataFrame:
    try:
        return _from_arrow(parquet.read_table(path))
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file: {first_line(error)}") from error


def read_dataset(path: Path) -> pd.DataFrame:
    """A folder that `save_to_disk` wrote, or hf:NAME[:SPLIT[:CONFIGURATION]]."""
    import datasets

    try:
        if path.is_dir():
            data = datasets.load_from_disk(str(path))
        else:
            name, split, configuration = [*path.as_posix().removeprefix(HUB_PREFIX).split(":"), "", ""][:3]
            data = datasets.load_dataset(name, configuration or None, split=split or None)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the dataset {path}: {first_line(error)}") from error
    if isinstance(data, dict):
        if len(data) != 1:
            example = path / next(iter(data)) if path.is_dir() else f"{path}:{next(iter(data))}"
            raise InputError(f"{path} has the splits {list(data)}; name one, as in {example}.")
        (data,) = data.values()
    return _from_arrow(data.with_format("arrow")[:])


def write_json_lines(frame: pd.DataFrame, path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(_json(record) + "\n" for record in _with_nulls(frame).to_dict("records"))


def write_parquet(frame: pd.DataFrame, path: Path) -> None:
    parquet.write_table(_to_arrow(frame), path)


def write_dataset(frame: pd.DataFrame, path: Path) -> None:
    import datasets

    datasets.Dataset(_to_arrow(frame)).save_to_disk(str(path))


def flattened(frame: pd.DataFrame) -> pd.DataFrame:
    """For formats without nesting: lists and objects become JSON."""
    cells = _with_nulls(frame).to_numpy()
    rows = [[_json(cell) if isinstance(cell, list | dict) else cell for cell in row] for row in cells]
    return pd.DataFrame(rows, columns=frame.columns, dtype=object)


def _from_arrow(table: pa.Table) -> pd.DataFrame:
    """As Python's own objects, so that whole numbers with gaps stay whole."""
    columns = {
        name: pd.Series(column.to_pylist(), dtype=object)
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
    return pd.DataFrame(columns).set_axis(range(1, table.num_rows + 1))


def _to_arrow(frame: pd.DataFrame) -> pa.Table:
    columns = {}
    for name, column in frame.items():
        try:
            columns[name] = pa.array(column, from_pandas=True)
        except (pa.ArrowException, OverflowError):  # a column of mixed types can only be text
            columns[name] = pa.array(
                [None if cell is None else as_text(cell) for cell in flattened(frame[[name]])[name]]
            )
    return pa.table(columns)


def _with_nulls(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.astype(object).where(frame.notna(), None)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
