"""A user's table, whose cells stay what they were in the file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ddbias_llm.errors import InputError
from ddbias_llm.inputs import as_text

MAX_ROWS_ABOVE_HEADER = 20

_MISSING = ("", "NA", "N/A", "NAN", "NULL")
_NUMBER = re.compile(r"[+\-\N{MINUS SIGN}]?[\d.,]*\d([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 or 1.234: thousands, or three decimals


@dataclass(frozen=True)
class Table:
    path: Path
    cells: pd.DataFrame  # indexed by row number, as a spreadsheet or an editor shows it
    delimiter: str = ","

    def column(self, name: str) -> pd.Series:
        """Found whatever its header's case and outer spaces, and given as text."""
        return self._cells_of(name).map(as_text).astype(str).rename(name)

    def _cells_of(self, name: str) -> pd.Series:
        headers = list(self.cells.columns)
        exact = [index for index, header in enumerate(headers) if header == name]
        found = exact or [index for index, header in enumerate(headers) if header_key(header) == header_key(name)]
        if len(found) != 1:
            raise InputError(f"{self.path} has {len(found) or 'no'} columns named {name!r}; its columns are {headers}.")
        return self.cells.iloc[:, found[0]].astype(object)

    def numbers(self, name: str) -> pd.Series:
        """A column of numbers, with decimal points or decimal commas. Empty cells are NaN."""
        cells = self.column(name).str.strip().str.replace("\N{MINUS SIGN}", "-")
        typed = self._cells_of(name).map(lambda cell: not isinstance(cell, str)).astype(bool)
        certain = cells[typed | ~cells.str.fullmatch(_GROUPED)]
        commas, points = (certain.str.fullmatch(rf"[+-]?\d*{mark}\d+").any() for mark in (",", r"\."))
        for row, cell in cells.drop(certain.index).items():
            # Points are decimal unless the file looks European; a comma only where other cells show it to be.
            if (not commas or points) if "," in cell else (commas or (self.delimiter == ";" and not points)):
                raise InputError(
                    f"{self.path}, row {row}: {name} is {cell!r}, which is ambiguous between thousands and decimals; "
                    "write it without a thousands separator, or with another number of decimals."
                )
        numbers = pd.to_numeric(cells.str.replace(",", ".", n=1), errors="coerce").astype(float)
        for row, cell in cells[numbers.isna() & (cells != "")].head(1).items():
            raise InputError(f"{self.path}, row {row}: {name} is {cell!r}, which is not a number.")
        return numbers

    def values(self, names: Sequence[str]) -> pd.DataFrame:
        """Columns as numbers where they are written as such, and else as text. A code such as 02134 is text."""
        columns = {}
        for name in names:
            cells = self.column(name).str.strip()
            written = cells[~cells.str.upper().isin(_MISSING)]
            numeric = len(written) and written.str.fullmatch(_NUMBER).mean() > 0.9
            coded = written.str.fullmatch(r"0\d+").any()
            columns[name] = self.numbers(name) if numeric and not coded else cells
        return pd.DataFrame(columns)


def header_key(header: Any) -> str:
    return as_text(header).strip().casefold()


def find_header(path: Path, rows: Sequence[Sequence[Any]], columns: Sequence[str]) -> int:
    """Which of the candidate `rows` is the header: the widest that has all of `columns`."""
    wanted = set(map(header_key, columns))
    keys = [set(map(header_key, row)) - {""} for row in rows]
    if not any(keys):
        raise InputError(f"{path} is empty or has no readable header; it needs the columns {list(columns)}.")
    best = max(range(len(rows)), key=lambda index: (len(wanted & keys[index]), len(keys[index])))
    if missing := [name for name in columns if header_key(name) not in keys[best]]:
        header = [as_text(cell)[:40] for cell in rows[best][:12]]
        raise InputError(
            f"{path} has no column {missing[0]!r}; its header seems to be {header}. "
            "Rename the column, or name yours with the matching option, such as --text-column or --label-column."
        )
    return best
