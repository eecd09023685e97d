"""JSON Lines, whose cells keep their types, and JSON as the spelling of a nested cell elsewhere."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from ddbias_llm.errors import InputError
from ddbias_llm.io.tables.table import Record, TableFile

SUFFIXES = (".jsonl", ".ndjson", ".json")


def open_lines(path: Path, lines: Callable[[], Iterator[str]]) -> TableFile:
    return _of_objects(
        path, lambda: ((number, _parse(path, number, line)) for number, line in enumerate(lines(), 1) if line.strip())
    )


def open_array(path: Path, text: str) -> TableFile:
    objects = _parse(path, 1, text)
    return _of_objects(path, lambda: enumerate(objects, 1))


def write_lines(frames: Iterable[pd.DataFrame], path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        for frame in frames:
            file.writelines(_json(record) + "\n" for record in _with_nulls(frame).to_dict("records"))


def flattened(frame: pd.DataFrame) -> pd.DataFrame:
    """For formats without nesting: lists and objects become JSON."""
    cells = _with_nulls(frame).to_numpy()
    rows = [[_json(cell) if isinstance(cell, list | dict) else cell for cell in row] for row in cells]
    return pd.DataFrame(rows, columns=frame.columns, dtype=object)


def _of_objects(path: Path, objects: Callable[[], Iterator[tuple[int, Any]]]) -> TableFile:
    """The columns are the keys of all rows together."""
    header: dict[str, None] = {}
    for number, row in objects():
        if not isinstance(row, dict):
            raise InputError(f"{path}, row {number}: not a JSON object with the columns as its keys.")
        header |= dict.fromkeys(row)

    def records() -> Iterator[Record]:
        return ((number, [row.get(key) for key in header]) for number, row in objects())

    return TableFile(path, list(header), records)


def _parse(path: Path, number: int, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}, row {number}: not JSON ({error}). Each line must hold one whole object.") from error


def _with_nulls(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.astype(object).where(frame.notna(), None)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
