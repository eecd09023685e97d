"""JSON Lines and JSON, whose cells keep their types."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd

from ddbias_llm.data.tables.table import (
    MAX_COLUMNS,
    Record,
    TableFile,
    as_json,
    has_columns,
    header_key,
    too_wide,
    with_nulls,
)
from ddbias_llm.data.tables.text import BYTE_ORDER_MARK, TextFile
from ddbias_llm.errors import InputError


def open_json(text: TextFile, columns: Sequence[str]) -> TableFile:
    """Open a file that has an object on each line, or one JSON document that holds all the rows."""
    path = text.path
    if not _is_one_document(text):
        return _from_objects(path, lambda: ((number, _parse(path, number, line)) for number, line in _lines(text)))
    document = _parse(path, 1, text.whole())
    rows = document if isinstance(document, list) else _rows_in(path, document, columns)
    return _from_objects(path, lambda: enumerate(rows, 1))


def write_lines(frames: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    """Write each row as a JSON object on a line of its own."""
    for frame in frames:
        names = list(frame)
        rows = zip(*(with_nulls(column) for _, column in frame.items()), strict=True)
        lines = (as_json(dict(zip(names, row, strict=True))) + "\n" for row in rows)
        file.write("".join(lines).encode(errors="backslashreplace"))


def _lines(text: TextFile) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their numbers. Files that were joined have a mark in mid-file."""
    for number, marked_line in enumerate(text.lines(), 1):
        line = marked_line.removeprefix(BYTE_ORDER_MARK)
        if line.strip():
            yield number, line


def _is_one_document(text: TextFile) -> bool:
    """Say whether a file is an array, a single line, or an object that is spread over several lines."""
    if text.opening().startswith("["):
        return True
    first_lines = [line.strip() for _, line in islice(_lines(text), 2)]
    return len(first_lines) == 1 or first_lines[:1] == ["{"]


def _rows_in(path: Path, document: Any, columns: Sequence[str]) -> list[Any]:
    """Return the rows in a file of one object. It holds the columns, as pandas writes them by default, or one row."""
    if not isinstance(document, dict) or not any(isinstance(value, list | dict) for value in document.values()):
        return [document]
    if has_columns(list(document), columns):
        values = [dict(enumerate(value)) if isinstance(value, list) else value for value in document.values()]
        if all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
            return [dict(zip(document, (value[row] for value in values), strict=True)) for row in values[0]]
        wanted = [value for name, value in document.items() if header_key(name) in map(header_key, columns)]
        if not all(isinstance(value, list | dict) for value in wanted):
            return [document]
    elif any("." in name for name in columns):  # It may be one row with nested fields.
        return [document]
    raise InputError(
        f"{path} is one JSON object with the keys {list(document)[:8]}, a layout in which the columns {list(columns)} "
        "cannot be found. Save the rows as a list of records, or one on each line; in pandas, with orient='records'."
    )


def _from_objects(path: Path, objects: Callable[[], Iterator[tuple[int, Any]]]) -> TableFile:
    """Make a table of numbered objects. Its columns are the keys of all of them together."""
    header: dict[str, None] = {}
    for number, row in objects():
        if not isinstance(row, dict):
            raise InputError(f"{path}, row {number}: not a JSON object with the columns as its keys.")
        header |= dict.fromkeys(row)
        if len(header) > MAX_COLUMNS:
            raise too_wide(path)

    def records() -> Iterator[Record]:
        return ((number, [row.get(key) for key in header]) for number, row in objects())

    return TableFile(path, list(header), records)


def _parse(path: Path, number: int, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}, row {number}: not JSON ({error}). Each line must hold one whole object.") from error
