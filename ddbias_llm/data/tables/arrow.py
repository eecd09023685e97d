"""Parquet and `datasets`. Cells are Python's own objects, so that whole numbers with gaps stay whole."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from ddbias_llm.data.rows import as_text
from ddbias_llm.data.tables.table import Originals, Parts, Record, TableFile, flattened
from ddbias_llm.data.tables.text import PARQUET
from ddbias_llm.errors import InputError, first_line, require

HUB_PREFIX = "hf:"
BATCH_ROWS = 1024


def open_parquet(path: Path, files: Sequence[Path]) -> TableFile:
    """The rows of all `files`, which must have the same columns."""

    @contextmanager
    def opened(stored: Path) -> Iterator[parquet.ParquetFile]:
        try:
            with parquet.ParquetFile(stored, buffer_size=1 << 20, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError, UnicodeError) as error:
            name = stored if path.is_dir() else path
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
    return _of_originals(path, Originals(schema, batches))


def open_dataset(path: Path) -> TableFile:
    """A folder of Parquet files, one that `save_to_disk` wrote, or hf:NAME[:SPLIT[:CONFIGURATION]]."""
    if path.is_dir() and not any((path / name).exists() for name in ("state.json", "dataset_dict.json")):
        return open_parquet(path, _parts_in(path))
    require("datasets", "A data set in the format of Hugging Face")
    import datasets

    try:
        if path.is_dir():
            data = datasets.load_from_disk(str(path))
        else:
            name, split, configuration = [*path.as_posix().removeprefix(HUB_PREFIX).split(":"), "", ""][:3]
            data = datasets.load_dataset(name, configuration or None, split=split or None)
    except Exception as error:  # it has no one kind for a fault in the data
        raise InputError(f"Cannot load the dataset {path}: {first_line(error)}") from error
    if isinstance(data, dict):
        if len(data) != 1:
            example = path / next(iter(data)) if path.is_dir() else f"{path}:{next(iter(data))}"
            raise InputError(f"{path} has the splits {list(data)}; name one, as in {example}.")
        (data,) = data.values()
    return _of_originals(path, Originals(data.data.schema, lambda: data.with_format("arrow").iter(BATCH_ROWS)))


def write_parquet(parts: Parts, originals: Originals | None, file: BinaryIO) -> None:
    schema = _schema(parts, originals)
    with parquet.ParquetWriter(file, schema) as writer:
        for table in _tables(parts, originals, schema):
            writer.write_table(table)


def write_dataset(parts: Parts, originals: Originals | None, path: Path) -> None:
    require("datasets", "A data set in the format of Hugging Face")
    import datasets

    schema = _schema(parts, originals)
    with tempfile.TemporaryDirectory() as scratch:
        with pa.ipc.new_stream(f"{scratch}/rows.arrow", schema) as writer:
            for table in _tables(parts, originals, schema):
                writer.write_table(table)
        try:
            data = datasets.Dataset.from_file(f"{scratch}/rows.arrow")
        except (ValueError, pa.ArrowException) as error:
            raise InputError(f"A dataset cannot hold a column ({first_line(error)}); write .parquet.") from error
        data.save_to_disk(str(path), num_shards=None if len(data) else 1)  # without a shard it cannot be loaded


def _parts_in(folder: Path) -> list[Path]:
    files = sorted(file for file in folder.rglob("[!._]*") if file.suffix.lower() in PARQUET and file.is_file())
    if not files:
        raise InputError(f"{folder} is a folder with neither Parquet files nor a saved dataset; name a file.")
    if any(file.parent != folder for file in files):
        raise InputError(f"{folder} has Parquet files in folders of their own; name one of those, or merge the parts.")
    return files


def _of_originals(path: Path, originals: Originals) -> TableFile:
    def cells(name: str, column: pa.ChunkedArray) -> list[Any]:
        try:
            return column.to_pylist()
        except (ValueError, OverflowError, LookupError, pa.ArrowException) as error:
            raise InputError(f"{path}: the column {name!r} holds a value that cannot be read ({error}).") from error

    def records() -> Iterator[Record]:
        batches = (map(cells, batch.column_names, batch.columns) for batch in originals.batches())
        return enumerate((row for columns in batches for row in zip(*columns, strict=True)), 1)

    return TableFile(path, originals.schema.names, records, originals=originals)


def _tables(parts: Parts, originals: Originals | None, schema: pa.Schema) -> Iterator[pa.Table]:
    take = originals and originals.taker()
    for frame in filter(len, parts()):
        own = take(frame.index.to_numpy()) if take else {}
        columns = (own.get(name) or _array(frame[name], field.type) for name, field in zip(frame, schema, strict=True))
        yield pa.table(list(columns), schema=schema)


def _schema(parts: Parts, originals: Originals | None) -> pa.Schema:
    """For each column its original type, or one that holds its cells in every part. Text holds anything."""
    given = {field.name: field for field in originals.schema} if originals else {}
    found = defaultdict(set)
    for frame in parts():
        for name, column in frame.items():
            found[name].add(given[name].type if name in given else _array(column).type)
    kinds = {name: _common(types) for name, types in found.items()}
    if widened := [name for name, types in found.items() if len(types) > 1]:
        for frame in parts():  # a huge whole number, for one, has no exact float
            kinds |= {name: _array(frame[name], kinds[name]).type for name in widened}
    return pa.schema(given.get(name, pa.field(as_text(name), kind)) for name, kind in kinds.items())


def _common(types: set[pa.DataType]) -> pa.DataType:
    try:
        kind = pa.unify_schemas([pa.schema({"": kind}) for kind in types], promote_options="permissive").types[0]
        parquet.ParquetWriter(pa.BufferOutputStream(), pa.schema({"": kind})).close()  # it cannot hold an empty object
    except pa.ArrowException:
        return pa.string()
    return kind


def _array(column: pd.Series, kind: pa.DataType | None = None) -> pa.Array:
    try:
        return pa.array(column, kind, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return pa.array([None if cell is None else as_text(cell) for cell in flattened(column)], pa.string())
