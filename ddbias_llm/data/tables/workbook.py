"""Excel workbooks. A text stays a text, even one that starts with "="."""

import math
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import date, time, timedelta
from decimal import Decimal
from io import BytesIO
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
from openpyxl import Workbook, load_workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils.escape import unescape

from ddbias_llm.data.rows import as_text, name_rows
from ddbias_llm.data.tables.table import (
    MAX_ROWS_ABOVE_HEADER,
    MAX_WHOLE_BYTES,
    ROWS_COMPARED,
    Percent,
    TableFile,
    Uncomputed,
    check_rows_above_header,
    find_header,
    flattened,
    has_columns,
    never_computed,
    too_large,
)
from ddbias_llm.errors import InputError, first_line, warn

# These limits are Excel's own.
MAX_ROWS = 1_048_576
MAX_CELL_CHARACTERS = 32_767
MAX_DIGITS = 15
FIRST_YEAR = 1900

# What XML cannot hold is written as _xHHHH_, and so is the underscore of a text that looks like that.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


class _ErrorCell(str):
    """A cell that shows an error, such as #REF!."""


def open_workbook(path: Path, stored: Path, columns: Sequence[str]) -> TableFile:
    """Open the visible sheet that has the columns. A formula gives the value that was last computed for it."""
    with _opened(path, stored, data_only=True) as book:
        sheet = _choose_sheet(path, book, columns)
        title, rows = sheet.title, list(_rows(sheet))
    start = find_header(path, rows[: MAX_ROWS_ABOVE_HEADER + 1], columns)
    check_rows_above_header(path, rows[: start + 1 + ROWS_COMPARED], start, columns)
    needed = [at for at, name in enumerate(rows[start]) if has_columns(columns, [as_text(name)])]
    filled = {number: row for number, row in enumerate(rows[start:], start + 1) if any(map(as_text, row))}
    for index, at, formula in _uncomputed_formulas(path, stored, title, rows):
        if index > start and at in needed:
            raise never_computed(path, index + 1, rows[start][at])
        rows[index][at] = formula
    _clear_errors(path, filled, needed)

    used_columns = [column for column in zip_longest(*filled.values()) if any(cell is not None for cell in column)]
    (_, header), *records = zip(filled, zip(*used_columns, strict=True), strict=True)
    return TableFile(path, list(map(as_text, header)), lambda: iter(records))


def _clear_errors(path: Path, rows: dict[int, list[Any]], columns: Sequence[int]) -> None:
    """Empty the cells of these columns that hold an error such as #REF!, and warn of their rows."""
    errors: dict[int, str] = {}
    for number, row in rows.items():
        for column in columns:
            if column < len(row) and isinstance(row[column], _ErrorCell):
                errors.setdefault(number, row[column])
                row[column] = None
    if errors:
        warn(f"{path}, {name_rows(list(errors))}: an error such as {errors[min(errors)]} is read as an empty cell.")


@contextmanager
def _opened(path: Path, stored: Path, data_only: bool) -> Iterator[Any]:
    """Open a workbook for reading, and turn any failure while it is open into an `InputError`.

    openpyxl reads lazily, and has no single exception for a damaged part. Its warnings are only about styles.
    """
    with stored.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MAX_WHOLE_BYTES:
                raise too_large(path)
            with closing(load_workbook(file, read_only=True, data_only=data_only)) as book:
                yield book
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{path} is not a whole, unprotected .xlsx workbook: {first_line(error)}") from error


def _choose_sheet(path: Path, book: Any, columns: Sequence[str]) -> Any:
    """Return the one visible sheet that has the columns with rows under them, or else the nearest to that."""
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if not visible:
        raise InputError(f"{path} has no visible sheet.")
    with_header, with_rows = [], []
    for sheet in visible:
        rows = _rows(sheet)
        if any(has_columns(row, columns) for row in islice(rows, MAX_ROWS_ABOVE_HEADER + 1)):
            with_header.append(sheet)
            if any(any(map(as_text, row)) for row in rows):
                with_rows.append(sheet)
    if len(with_rows) > 1:
        raise InputError(
            f"{path} has the columns {list(columns)} in several sheets, {[sheet.title for sheet in with_rows]}. "
            "Hide those that should not be read, or put all the rows into one."
        )
    return (with_rows or with_header or visible)[0]


def _rows(sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # Some programs record them wrongly.
    return (list(map(_value, row)) for row in sheet.iter_rows())


def _value(cell: Any) -> Any:
    """Return a cell's value, in a form that keeps what its format shows."""
    if cell.data_type == "e":
        return _ErrorCell(cell.value)
    if isinstance(cell.value, str) or (cell.value is None and cell.data_type in ("s", "str")):
        return unescape(cell.value or "")
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format or ""):  # An id keeps its leading zeros.
        return str(cell.value).zfill(len(cell.number_format))
    if type(cell.value) in (int, float) and re.match(r"[0#.,]+ ?%", cell.number_format or ""):
        return Percent(cell.value)
    return cell.value


def _uncomputed_formulas(
    path: Path, stored: Path, title: str, values: list[list[Any]]
) -> list[tuple[int, int, Uncomputed]]:
    """Return the row, the column and the text of each formula that has no value.

    Only a second reading of the workbook tells such a formula from an empty cell.
    """
    if not any(None in row for row in values):
        return []
    with _opened(path, stored, data_only=False) as book:
        book[title].reset_dimensions()
        return [
            (index, at, Uncomputed(getattr(cell.value, "text", cell.value)))  # An array formula is an object.
            for index, (cells, row) in enumerate(zip(book[title].iter_rows(), values, strict=True))
            for at, cell in enumerate(cells)
            if cell.data_type == "f" and row[at] is None
        ]


def check_fits(frame: pd.DataFrame, rows_before: int) -> None:
    """Refuse more rows, or longer texts, than a workbook can hold."""
    texts = (cell for _, column in frame.items() for cell in flattened(column) if isinstance(cell, str))
    longest = max(map(_excel_length, texts), default=0)
    if rows_before + len(frame) >= MAX_ROWS or longest > MAX_CELL_CHARACTERS:
        raise InputError(
            f"A workbook holds {MAX_ROWS:,} rows and {MAX_CELL_CHARACTERS:,} characters a cell; write a .csv."
        )


def write_workbook(frames: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    with new_workbook(file) as book:
        sheet = book.create_sheet()
        for index, frame in enumerate(frames):
            rows = zip(*(flattened(column) for _, column in frame.items()), strict=True)
            for row in chain([frame.columns], rows) if index == 0 else rows:
                sheet.append([as_cell(sheet, value) for value in row])


@contextmanager
def new_workbook(file: BinaryIO) -> Iterator[Any]:
    """Yield a write-only workbook. It goes to the file in one write, as openpyxl cannot clean up after a failed one."""
    book, content = Workbook(write_only=True), BytesIO()
    try:
        yield book
        book.save(content)
    finally:
        for sheet in book.worksheets:
            with suppress(Exception):
                sheet.close()
    file.write(content.getbuffer())


def as_cell(sheet: Any, value: Any) -> Any:
    """Return what to append to a write-only sheet, so that Excel neither runs nor rounds the value."""
    if value is None or _excel_holds(value):
        return value
    text = WriteOnlyCell(sheet, _escape(str(value)))
    text.data_type = "s"
    return text


def cut_to_fit(text: str, mark: str) -> str:
    """Return as much of a text as a cell can hold, ending in `mark` if it was cut."""
    kept, end = text, len(text)
    while (size := _excel_length(kept)) > MAX_CELL_CHARACTERS:
        end = end * (MAX_CELL_CHARACTERS - len(mark)) // size
        kept = text[:end] + mark
    return kept


def _excel_length(text: str) -> int:
    """Return a text's length as Excel counts it, with two characters for an emoji."""
    return len(_escape(text).encode("utf-16-le")) // 2


def _escape(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _excel_holds(value: Any) -> bool:
    """Say whether a value is a number, a date or a time that Excel stores without loss."""
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, int | Decimal):
        return len(Decimal(value).as_tuple().digits) <= MAX_DIGITS
    if isinstance(value, date) and value.year < FIRST_YEAR:
        return False
    return isinstance(value, date | time | timedelta) and not getattr(value, "tzinfo", None)
