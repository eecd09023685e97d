"""Where a table's rows begin and end, among the titles and totals that people put around them."""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import pandas as pd

from ddbias_llm.data.rows import as_text
from ddbias_llm.errors import InputError

MAX_ROWS_ABOVE_HEADER = 20
ROWS_COMPARED = 100  # so many rows below the header show what a row of data looks like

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


def check_above(path: Path, rows: Sequence[Sequence[Any]], start: int, columns: Sequence[str]) -> None:
    """Refuse to pass over what may be data, and no title. `rows` are a table's first, and `start` is its header."""
    above, header, below = rows[:start], rows[start], rows[start + 1 :]
    adjoining = list(takewhile(_width, reversed(above)))
    shapes = set(map(_shape, below))
    wide = [row for row in adjoining if _width(row) >= _width(header)]
    # The name of a single column may also be a value in a row of data.
    if len(set(columns)) == 1 and wide and (len(wide) > 1 or _shape(header) in shapes):
        raise InputError(
            f"{path} has {columns[0]!r} only in row {start + 1}, below what looks like a table with the header "
            f"{[as_text(cell)[:40] for cell in wide[-1][:12]]}. Name your column with the matching option, such as "
            f"--text-column; or if row {start + 1} is the header, delete the rows above it."
        )
    if any(_width(row) > 1 and _shape(row) in shapes for row in adjoining):
        raise InputError(
            f"{path} has its header in row {start + 1}, below what looks like data, as after sorting. Move the header "
            "to the top; or if that is a title, put an empty row under it."
        )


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


def check_summaries(path: Path, cells: pd.DataFrame, summaries: Sequence[int]) -> None:
    """Refuse a row that only its word marks as a summary, since an answer or a review may be "Average" too."""
    above = cells.drop(summaries)
    for number in summaries:
        row = list(map(header_key, cells.loc[number]))
        word = next(filter(_SUMMARY.fullmatch, row))
        statistic = "sum" if re.search("sum|total", word) else "median" if "median" in word else "mean"
        figures = [(cell, _numbers(above.iloc[:, at])) for at, cell in enumerate(row) if cell and cell != word]
        agrees = all(_is_rounded(cell, column.agg(statistic)) for cell, column in figures)
        is_unlike_data = any(_are_whole(column) and not _are_whole(_numbers([cell])) for cell, column in figures)
        if not agrees and not is_unlike_data:
            raise InputError(
                f"{path}, row {number}: {word!r} may be a summary, but its figures are not the {statistic} of the rows "
                "above. Delete the row if it is one, and else move it up."
            )


def is_number(cell: Any) -> bool:
    text = header_key(cell)
    return bool(_FIGURE.fullmatch(text)) and any(map(str.isdigit, text))


def _numbers(cells: Iterable[Any]) -> pd.Series:
    """Return the cells that are numbers, with a decimal point or comma and without their units."""
    texts = [header_key(cell).strip("$€£% ").replace(",", ".") for cell in cells]
    return pd.to_numeric(pd.Series(texts, dtype=object), errors="coerce").dropna()


def _are_whole(numbers: pd.Series) -> bool:
    return bool((numbers % 1 == 0).all())


def _is_rounded(cell: str, value: float) -> bool:
    """Say whether a cell shows the value to as many decimals as it has. A whole number must be exact."""
    decimals = re.search(r"[.,](\d+)", cell)
    rounding = 0.5 * 10.0 ** -len(decimals[1]) if decimals else 0
    return any(abs(shown - value) <= rounding + 1e-9 * abs(value) for shown in _numbers([cell]))


def _shape(row: Sequence[Any]) -> tuple[tuple[int, bool], ...]:
    """Return the place of each filled cell, and whether it is a number."""
    return tuple((at, is_number(cell)) for at, cell in enumerate(row) if header_key(cell))


def _width(row: Sequence[Any]) -> int:
    return sum(map(bool, map(header_key, row)))
