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


def write_lines(frames: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    for frame in frames:
        names, rows = list(frame), zip(*(with_nulls(column) for _, column in frame.items()), strict=True)
        lines = (as_json(dict(zip(names, row, strict=True))) + "\n" for row in rows)
        file.write("".join(lines).encode(errors="backslashreplace"))


def open_json(text: TextFile, columns: Sequence[str]) -> TableFile:
    def lines() -> Iterator[tuple[int, str]]:
        every = enumerate((line.removeprefix(BYTE_ORDER_MARK) for line in text.lines()), 1)
        return ((number, line) for number, line in every if line.strip())

    opening = ["["] if text.opening().startswith("[") else [line.strip() for _, line in islice(lines(), 2)]
    if len(opening) != 1 and opening[:1] != ["{"]:
        return _of_objects(text.path, lambda: ((number, _parse(text.path, number, line)) for number, line in lines()))
    document = _parse(text.path, 1, text.whole())
    rows = document if isinstance(document, list) else _rows_in(text.path, document, columns)
    return _of_objects(text.path, lambda: enumerate(rows, 1))


def _rows_in(path: Path, document: Any, columns: Sequence[str]) -> list[Any]:
    """A file of one object: the columns, as pandas writes them by default, or else one row."""
    if not isinstance(document, dict) or not any(isinstance(part, list | dict) for part in document.values()):
        return [document]
    parts = [dict(enumerate(part)) if isinstance(part, list) else part for part in document.values()]
    if has_columns(list(document), columns):
        if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
            return [dict(zip(document, (part[key] for part in parts), strict=True)) for key in parts[0]]
        wanted = [part for name, part in document.items() if header_key(name) in map(header_key, columns)]
        if not all(isinstance(part, list | dict) for part in wanted):
            return [document]
    elif any("." in name for name in columns):
        return [document]
    raise InputError(
        f"{path} is one JSON object with the keys {list(document)[:8]}, a layout in which the columns {list(columns)} "
        "cannot be found. Save the rows as a list of records, or one on each line; in pandas, with orient='records'."
    )


def _of_objects(path: Path, objects: Callable[[], Iterator[tuple[int, Any]]]) -> TableFile:
    """The columns are the keys of all rows together."""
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
