"""Where a table's rows begin and end, among the titles and totals that people put around them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ddbias_llm.data.rows import as_text
from ddbias_llm.errors import InputError, warn

MAX_ROWS_ABOVE_HEADER = 20

_SUMMARY = re.compile(r"(grand |overall )?(average|avg\.?|mean|median|sum|totals?)( (score|rating|label)s?)?:?")
_FIGURE = re.compile(r"[-+$€£\d.,%e ]*")


def header_key(header: Any) -> str:
    return as_text(header).strip().casefold()


def has_columns(row: Sequence[Any], columns: Sequence[str]) -> bool:
    return set(map(header_key, columns)) <= set(map(header_key, row))


def find_header(path: Path, rows: Sequence[Sequence[Any]], columns: Sequence[str]) -> int:
    """The first of the `rows` that has all of `columns`."""
    for index, row in enumerate(rows):
        if _width(row) and has_columns(row, columns):
            return index
    if not any(map(_width, rows)):
        raise InputError(f"{path} is empty or has no readable header; it needs the columns {list(columns)}.")
    raise no_column(
        path, max(rows, key=lambda row: (sum(has_columns(row, [one]) for one in columns), _width(row))), columns
    )


def no_column(path: Path, header: Sequence[Any], columns: Sequence[str]) -> InputError:
    missing = next(name for name in columns if not has_columns(header, [name]))
    return InputError(
        f"{path} has no column {missing!r}; its header seems to be {[as_text(cell)[:40] for cell in header[:12]]}. "
        "Rename the column, or name yours with the matching option, such as --text-column or --label-column."
    )


def check_above(path: Path, rows: Sequence[Sequence[Any]], columns: Sequence[str]) -> None:
    """`rows` end with the header. A title is narrower than that, and what is as wide may be the table's real start."""
    *above, header = rows
    wide = [row for row in above if _width(row) >= _width(header)]
    if len(set(columns)) == 1 and _width(header) > 1 and len(wide) > 1 and all(map(_width, above)):
        raise InputError(
            f"{path} has {columns[0]!r} only in row {len(rows)}, below what looks like a table with the header "
            f"{[as_text(cell)[:40] for cell in above[0][:12]]}. Name your column with the matching option, such as "
            f"--text-column; or if row {len(rows)} is the header, delete the rows above it."
        )
    if wide:
        warn(f"The header of {path} is taken to be row {len(rows)}, and the rows above it are passed over.")


def summary_rows(cells: pd.DataFrame) -> list[int]:
    """The last rows, where they hold only a word such as Average, and figures. One that recurs above is a value."""
    found: list[int] = []
    for place in range(len(cells) - 1, max(len(cells) - 6, 1), -1):
        row = list(map(header_key, cells.iloc[place]))
        words = [at for at, cell in enumerate(row) if not _FIGURE.fullmatch(cell)]
        if len(words) != 1 or not _SUMMARY.fullmatch(row[words[0]]) or sum(map(bool, row)) < 2:
            break
        if row[words[0]] in map(header_key, cells.iloc[:place, words[0]]):
            break
        found.insert(0, cells.index[place])
    return found


def _width(row: Sequence[Any]) -> int:
    return sum(map(bool, map(header_key, row)))
