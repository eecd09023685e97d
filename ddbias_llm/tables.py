"""Reading and writing users' tables. Cells stay the text that was typed."""

import csv
import io
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from ddbias_llm.errors import InputError
from ddbias_llm.files import replacing

DELIMITERS = ",;\t|"
MAX_ROWS_ABOVE_HEADER = 20
MAX_CELL_CHARACTERS = 10_000_000

_MISSING = ("", "NA", "N/A", "NAN", "NULL")
_NUMBER = re.compile(r"[+\-\N{MINUS SIGN}]?[\d.,]*\d([eE][+-]?\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 or 1.234: thousands, or three decimals


@dataclass(frozen=True)
class Table:
    path: Path
    cells: pd.DataFrame  # of strings, indexed by row number as a spreadsheet shows it
    delimiter: str = ","

    def has(self, name: str) -> bool:
        return _key(name) in map(_key, self.cells.columns)

    def column(self, name: str) -> pd.Series:
        """Found whatever its header's case and outer spaces."""
        headers = list(self.cells.columns)
        exact = [index for index, header in enumerate(headers) if header == name]
        found = exact or [index for index, header in enumerate(headers) if _key(header) == _key(name)]
        if len(found) != 1:
            raise InputError(f"{self.path} has {len(found) or 'no'} columns named {name!r}; its columns are {headers}.")
        return self.cells.iloc[:, found[0]].rename(name)

    def numbers(self, name: str) -> pd.Series:
        """A column of numbers, with decimal points or decimal commas. Empty cells are NaN."""
        cells = self.column(name).str.strip().str.replace("\N{MINUS SIGN}", "-")
        certain = cells[~cells.str.fullmatch(_GROUPED)]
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


def read_table(path: Path, columns: Sequence[str], encoding: str = "utf-8") -> Table:
    """Read a delimited text file. Its header is the first row that has all of `columns`."""
    try:
        text = path.read_bytes().decode(encoding).removeprefix("\N{BYTE ORDER MARK}")
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding} text. Save it as CSV in UTF-8, or name its encoding, such as --encoding cp1252 "
            "or --encoding utf-16."
        ) from error
    except LookupError as error:
        raise InputError(f"--encoding {encoding} is not a known text encoding.") from error
    if "\0" in text.partition("\n")[0]:
        raise InputError(f"{path} is not {encoding} text. If it is UTF-16, pass --encoding utf-16-le or utf-16-be.")
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    delimiter, header_row, header = _find_header(path, text, columns)
    rows = {}
    for number, record in islice(_records(path, text, delimiter), header_row, None):
        if any(cell.strip() for cell in record[len(header) :]):
            raise InputError(
                f"{path}, row {number}: {len(record)} cells, but the header has {len(header)}. "
                f"A text that contains {delimiter!r} must be in double quotes."
            )
        # In a table of one column, a quoted empty cell is an empty text and not an empty row.
        if any(cell.strip() for cell in record) or (len(header) == 1 and record):
            rows[number] = (record + [""] * len(header))[: len(header)]
    return Table(path, pd.DataFrame(list(rows.values()), index=list(rows), columns=header, dtype=str), delimiter)


def write_table(frame: pd.DataFrame, output: Path | None) -> None:
    """Write UTF-8 CSV to a file, or else to standard output."""
    # Python's writer quotes a line break only if it occurs in the terminator, so that must hold both kinds.
    options: dict[str, Any] = {"index": False, "encoding": "utf-8", "lineterminator": "\r\n"}
    if not frame.map(lambda cell: isinstance(cell, str) and "\r" in cell).any(axis=None):
        options["lineterminator"] = "\n"
    if output is None:
        sys.stdout.flush()
        sys.stdout.buffer.write(frame.to_csv(**options).encode())
        return
    with replacing(output) as draft:
        frame.to_csv(draft, sep="\t" if output.suffix.lower() == ".tsv" else ",", compression=None, **options)


def _key(header: str) -> str:
    return header.strip().casefold()


def _records(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    number = 0
    try:
        for number, record in enumerate(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True), 1):
            yield number, record
    except csv.Error as error:
        raise InputError(
            f"{path}, row {number + 1}: {error}. A quoted text must end with a quote, and double those inside it."
        ) from error


def _find_header(path: Path, text: str, columns: Sequence[str]) -> tuple[str, int, list[str]]:
    wanted = set(map(_key, columns))
    openings = []
    for delimiter in DELIMITERS:
        with suppress(InputError):  # quotes are misplaced under the wrong delimiter
            for number, record in islice(_records(path, text, delimiter), MAX_ROWS_ABOVE_HEADER + 1):
                openings.append((delimiter, number, record))
    if not any(cell.strip() for _, _, record in openings for cell in record):
        raise InputError(f"{path} is empty or has no readable header; it needs the columns {list(columns)}.")
    matches = [opening for opening in openings if wanted <= set(map(_key, opening[2]))]
    if matches:
        return min(matches, key=lambda opening: (-len(opening[2]), opening[1]))
    nearest = max((record for _, _, record in openings), key=lambda record: len(wanted & set(map(_key, record))))
    missing = [name for name in columns if _key(name) not in map(_key, nearest)]
    raise InputError(
        f"{path} has no column {missing[0]!r}; its header seems to be {[cell[:40] for cell in nearest[:12]]}. "
        "Rename the column, or name yours with the matching option, such as --text-column or --label-column."
    )
