"""Parquet files and Hugging Face datasets. Cells are Python objects, so that whole numbers with gaps stay whole."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from ddbias_llm.data.rows import as_text
from ddbias_llm.data.tables.table import Originals, Parts, Record, Table, TableFile, flattened
from ddbias_llm.errors import InputError, first_line, require
from ddbias_llm.learner import Indices

HUB_PREFIX = "hf:"
BATCH_ROWS = 1024

_SAVED_DATASET_FILES = ("state.json", "dataset_dict.json")  # `save_to_disk` writes one of these.


def open_parquet(path: Path, files: Sequence[Path]) -> TableFile:
    """Open `files`, which must have the same columns, as one table that messages call `path`."""

    @contextmanager
    def opened(stored: Path) -> Iterator[parquet.ParquetFile]:
        try:
            with parquet.ParquetFile(stored, buffer_size=1 << 20, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError, UnicodeError) as error:
            name = path if len(files) == 1 and not path.is_dir() else stored
            raise InputError(f"{name} is not a whole Parquet file: {first_line(error)}") from error

    def batches() -> Iterator[pa.Table]:
        for stored in files:
            with opened(stored) as file:
                for batch in map(pa.table, file.iter_batches(BATCH_ROWS, use_threads=False)):
                    yield batch if batch.schema == schema else batch.select(schema.names).cast(schema)

    schemas = []
    for stored in files:
        with opened(stored) as file:
            schemas.append(file.schema_arrow)
    try:
        if len({frozenset(one.names) for one in schemas}) > 1:
            raise pa.ArrowInvalid("not all have the same names")
        schema = pa.unify_schemas(schemas, promote_options="permissive") if len(files) > 1 else schemas[0]
    except pa.ArrowException as error:
        raise InputError(f"The Parquet files in {path} differ in their columns: {first_line(error)}.") from error
    return _from_originals(path, Originals(schema, batches))


def is_dataset(path: Path) -> bool:
    """Say whether a path names a dataset on the Hub, or a folder that `save_to_disk` wrote."""
    is_saved = path.is_dir() and any((path / name).exists() for name in _SAVED_DATASET_FILES)
    return is_saved or str(path).startswith(HUB_PREFIX)


def open_dataset(path: Path) -> TableFile:
    """Open a folder that `save_to_disk` wrote, or hf:NAME[:SPLIT[:CONFIGURATION]]."""
    require("datasets", "A data set in the format of Hugging Face")
    import datasets

    try:
        if path.is_dir():
            data = datasets.load_from_disk(str(path))
        else:
            name, split, configuration = [*path.as_posix().removeprefix(HUB_PREFIX).split(":"), "", ""][:3]
            data = datasets.load_dataset(name, configuration or None, split=split or None)
    except Exception as error:  # The library has no single exception for a fault in the data.
        raise InputError(f"Cannot load the dataset {path}: {first_line(error)}") from error
    if isinstance(data, dict):
        if len(data) != 1:
            example = path / next(iter(data)) if path.is_dir() else f"{path}:{next(iter(data))}"
            raise InputError(f"{path} has the splits {list(data)}; name one, as in {example}.")
        (data,) = data.values()
    return _from_originals(path, Originals(data.data.schema, lambda: data.with_format("arrow").iter(BATCH_ROWS)))


def write_parquet(parts: Parts, originals: Originals | None, file: BinaryIO) -> None:
    schema = _output_schema(parts, originals)
    with parquet.ParquetWriter(file, schema) as writer:
        for table in _arrow_tables(parts, originals, schema):
            writer.write_table(table)


def write_dataset(parts: Parts, originals: Originals | None, path: Path) -> None:
    """Write a folder that `datasets.load_from_disk` opens, without holding all the rows in memory."""
    require("datasets", "A data set in the format of Hugging Face")
    import datasets

    schema = _output_schema(parts, originals)
    with tempfile.TemporaryDirectory() as scratch:
        with pa.ipc.new_stream(f"{scratch}/rows.arrow", schema) as writer:
            for table in _arrow_tables(parts, originals, schema):
                writer.write_table(table)
        try:
            data = datasets.Dataset.from_file(f"{scratch}/rows.arrow")
        except (ValueError, pa.ArrowException) as error:
            raise InputError(f"A dataset cannot hold a column ({first_line(error)}); write .parquet.") from error
        data.save_to_disk(str(path), num_shards=None if len(data) else 1)  # Without a shard, it cannot be loaded.


def _from_originals(path: Path, originals: Originals) -> TableFile:
    def cells(name: str, column: pa.ChunkedArray) -> list[Any]:
        try:
            return column.to_pylist()
        except (ValueError, OverflowError, LookupError, pa.ArrowException) as error:
            raise InputError(f"{path}: the column {name!r} holds a value that cannot be read ({error}).") from error

    def rows() -> Iterator[Sequence[Any]]:
        for batch in originals.batches():
            yield from zip(*map(cells, batch.column_names, batch.columns), strict=True)

    def records() -> Iterator[Record]:
        return enumerate(rows(), 1)

    return TableFile(path, originals.schema.names, records, originals=originals)


class OriginalRows:
    """Reads the original rows once, from the first to the last, and holds only those that are still needed."""

    def __init__(self, originals: Originals) -> None:
        self._schema, self._batches = originals.schema, iter(originals.batches())
        self._held: list[pa.Table] = []
        self._first_held = 1

    def as_table(self, path: Path, rows: range) -> Table:
        """Return the rows at these positions as a table of their own, in which they are numbered from 1."""
        while self._first_held <= rows.start:  # Earlier rows are dropped as they come.
            batch = self._held.pop(0) if self._held else next(self._batches)
            dropped = min(len(batch), rows.start + 1 - self._first_held)
            self._held[:0] = [batch.slice(dropped)] * (dropped < len(batch))
            self._first_held += dropped
        columns = self.take(np.arange(rows.start, rows.stop) + 1) if rows else {}
        held = pa.table(columns, schema=self._schema) if rows else self._schema.empty_table()
        file = _from_originals(path, Originals(self._schema, lambda: [held]))
        return file.table(list(file.records()))

    def take(self, numbers: Indices) -> dict[str, pa.ChunkedArray]:
        """Return the columns of some rows. Their numbers count from 1, and must be above those of the call before."""
        positions = numbers - self._first_held
        count = positions.max() + 1
        while sum(map(len, self._held)) < count:
            self._held.append(next(self._batches))
        table = pa.concat_tables(self._held)
        self._held = [table.slice(count)]
        self._first_held += count
        table = table.slice(0, count) if np.array_equal(positions, np.arange(count)) else table.take(positions)
        return dict(zip(table.column_names, table.columns, strict=True))


def _arrow_tables(parts: Parts, originals: Originals | None, schema: pa.Schema) -> Iterator[pa.Table]:
    """Yield each part in Arrow's types. A column that the `originals` have is copied from there."""
    original_rows = OriginalRows(originals) if originals else None
    for frame in filter(len, parts()):
        copied = original_rows.take(frame.index.to_numpy()) if original_rows else {}
        columns = [
            copied[name] if name in copied else _as_array(frame[name], field.type)
            for name, field in zip(frame, schema, strict=True)
        ]
        yield pa.table(columns, schema=schema)


def _output_schema(parts: Parts, originals: Originals | None) -> pa.Schema:
    """Give each column its original type, or one that holds its cells in every part."""
    original = {field.name: field for field in originals.schema} if originals else {}
    types_in_parts = defaultdict(set)
    for frame in parts():
        for name, column in frame.items():
            types_in_parts[name].add(original[name].type if name in original else _as_array(column).type)
    types = {name: _common_type(found) for name, found in types_in_parts.items()}
    if widened := [name for name, found in types_in_parts.items() if len(found) > 1]:
        for frame in parts():  # The wider type may not hold every cell: a huge whole number has no exact float.
            types |= {name: _as_array(frame[name], types[name]).type for name in widened}
    return pa.schema(original.get(name, pa.field(as_text(name), kind)) for name, kind in types.items())


def _common_type(types: set[pa.DataType]) -> pa.DataType:
    """Return a type that covers all of `types` and that Parquet can store, or else text."""
    try:
        schema = pa.unify_schemas([pa.schema({"": kind}) for kind in types], promote_options="permissive")
        parquet.ParquetWriter(pa.BufferOutputStream(), schema).close()  # This fails for an empty object.
    except pa.ArrowException:
        return pa.string()
    return schema.types[0]


def _as_array(column: pd.Series, kind: pa.DataType | None = None) -> pa.Array:
    """Convert a column to Arrow, as text if its cells do not fit the given type or share none."""
    try:
        return pa.array(column, kind, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return pa.array([None if cell is None else as_text(cell) for cell in flattened(column)], pa.string())
