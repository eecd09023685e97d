"""Parquet and `datasets`. Cells are Python's own objects, so that whole numbers with gaps stay whole."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from ddbias_llm.data.rows import as_text
from ddbias_llm.errors import InputError, first_line
from ddbias_llm.io.tables.jsonl import flattened
from ddbias_llm.io.tables.table import Parts, Record, TableFile

HUB_PREFIX = "hf:"
BATCH_ROWS = 1024


def open_parquet(path: Path) -> TableFile:
    @contextmanager
    def opened() -> Iterator[parquet.ParquetFile]:
        try:
            with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{path} is not a whole Parquet file: {first_line(error)}") from error

    def batches() -> Iterator[pa.RecordBatch]:
        with opened() as file:
            yield from file.iter_batches(BATCH_ROWS, use_threads=False)

    with opened() as file:
        return _of_batches(path, file.schema_arrow.names, batches)


def open_dataset(path: Path) -> TableFile:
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
    return _of_batches(path, data.column_names, lambda: data.with_format("arrow").iter(BATCH_ROWS))


def write_parquet(parts: Parts, path: Path) -> None:
    schema = _schema(parts)
    with parquet.ParquetWriter(path, schema) as writer:
        for frame in parts():
            writer.write_table(_to_arrow(frame, schema))


def write_dataset(parts: Parts, path: Path) -> None:
    import datasets

    schema = _schema(parts)
    with tempfile.TemporaryDirectory() as scratch:
        with pa.ipc.new_stream(f"{scratch}/rows.arrow", schema) as writer:
            for frame in parts():
                writer.write_table(_to_arrow(frame, schema))
        datasets.Dataset.from_file(f"{scratch}/rows.arrow").save_to_disk(str(path))


def _of_batches(path: Path, header: list[str], batches: Callable[[], Iterable[Any]]) -> TableFile:
    def records() -> Iterator[Record]:
        rows = (row for batch in batches() for row in zip(*(part.to_pylist() for part in batch.columns), strict=True))
        return enumerate(rows, 1)

    return TableFile(path, header, records)


def _schema(parts: Parts) -> pa.Schema:
    """For each column a type that holds its cells in every part. Text holds anything."""
    found = defaultdict(set)
    for frame in parts():
        for name, column in frame.items():
            found[name].add(_array(column).type)
    kinds = {name: _common(types) for name, types in found.items()}
    if widened := [name for name, types in found.items() if len(types) > 1]:
        for frame in parts():  # a huge whole number, for one, has no exact float
            kinds |= {name: _array(frame[name], kinds[name]).type for name in widened}
    return pa.schema(kinds)


def _common(types: set[pa.DataType]) -> pa.DataType:
    try:
        return pa.unify_schemas([pa.schema({"": kind}) for kind in types], promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.string()


def _array(column: pd.Series, kind: pa.DataType | None = None) -> pa.Array:
    try:
        return pa.array(column, kind, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):
        cells = flattened(column.to_frame()).iloc[:, 0]
        return pa.array([None if cell is None else as_text(cell) for cell in cells], pa.string())


def _to_arrow(frame: pd.DataFrame, schema: pa.Schema) -> pa.Table:
    return pa.table([_array(frame[field.name], field.type) for field in schema], schema=schema)
