"""Excel workbooks. A text stays a text, even one that starts with "="."""

import re
import zipfile
from collections.abc import Iterable, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import pandas as pd
from openpyxl import Workbook, load_workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils.escape import unescape

from ddbias_llm.data.rows import as_text
from ddbias_llm.errors import InputError, first_line
from ddbias_llm.io.tables.table import MAX_ROWS_ABOVE_HEADER, TableFile, find_header

MAX_UNPACKED_BYTES = 2_000_000_000
MAX_ROWS, MAX_CELL_CHARACTERS, MAX_DIGITS = 1_048_576, 32_767, 15  # Excel's own

# What XML cannot hold is written as _xHHHH_, and so is the underscore of a text that looks like that.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def open_workbook(path: Path, columns: Sequence[str]) -> TableFile:
    """The first visible sheet that has the columns. A formula gives the value that was last computed for it."""
    try:
        with zipfile.ZipFile(path) as archive:
            too_large = sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES
        book = None if too_large else load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not a whole, unprotected .xlsx workbook: {first_line(error)}") from error
    if book is None:
        raise InputError(f"{path} unpacks to over {MAX_UNPACKED_BYTES // 10**9} GB; split it.")
    try:
        problems = []
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            sheet.reset_dimensions()  # some programs record them wrongly
            rows = ([_value(cell) for cell in row] for row in sheet.iter_rows())
            opening = list(islice(rows, MAX_ROWS_ABOVE_HEADER + 1))
            try:
                start = find_header(path, opening, columns)
            except InputError as problem:
                problems.append(problem)
                continue
            filled = {
                number: row for number, row in enumerate([*opening, *rows][start:], start + 1) if any(map(as_text, row))
            }
            used = [column for column in zip_longest(*filled.values()) if any(cell is not None for cell in column)]
            (_, header), *records = zip(filled, zip(*used, strict=True), strict=True)
            return TableFile(path, list(map(as_text, header)), records.__iter__)
        raise problems[0] if problems else InputError(f"{path} has no visible sheet.")
    finally:
        book.close()


def check_fits(frame: pd.DataFrame, rows_before: int) -> None:
    longest = max((len(_escape(cell)) for cell in frame.to_numpy().ravel() if isinstance(cell, str)), default=0)
    if rows_before + len(frame) >= MAX_ROWS or longest > MAX_CELL_CHARACTERS:
        raise InputError(
            f"A workbook holds {MAX_ROWS:,} rows and {MAX_CELL_CHARACTERS:,} characters a cell; write a .csv."
        )


def write_workbook(frames: Iterable[pd.DataFrame], path: Path) -> None:
    book = Workbook(write_only=True)
    sheet = book.create_sheet()
    for index, frame in enumerate(frames):
        for row in frame.to_numpy() if index else (frame.columns, *frame.to_numpy()):
            sheet.append([as_cell(sheet, value) for value in row])
    book.save(path)


def as_cell(sheet: Any, value: Any) -> Any:
    """What to append to a write-only sheet, so that Excel neither runs nor rounds the value."""
    too_long = isinstance(value, int) and abs(value) >= 10**MAX_DIGITS
    if not (isinstance(value, str | bytes) or too_long or getattr(value, "tzinfo", None)):
        return value
    text = WriteOnlyCell(sheet, _escape(str(value)))
    text.data_type = "s"
    return text


def cut_to_fit(text: str, mark: str) -> str:
    """A text that a cell can hold, ending in `mark` if it was cut. Excel counts an emoji as two characters."""
    kept, end = text, len(text)
    while (size := len(_escape(kept).encode("utf-16-le")) // 2) > MAX_CELL_CHARACTERS:
        end = end * (MAX_CELL_CHARACTERS - len(mark)) // size
        kept = text[:end] + mark
    return kept


def _escape(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _value(cell: Any) -> Any:
    if isinstance(cell.value, str):
        return unescape(cell.value)
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format or ""):  # an id, shown with its zeros
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value
