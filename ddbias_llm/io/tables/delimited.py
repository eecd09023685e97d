"""CSV and its kin. Cells stay the text that was typed."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import pandas as pd

from ddbias_llm.errors import InputError
from ddbias_llm.io.tables.table import MAX_ROWS_ABOVE_HEADER, Record, TableFile, find_header

DELIMITERS = ",;\t|"
MAX_CELL_CHARACTERS = 10_000_000

_FORMULA = re.compile(r"[=+@\t\r]|-(?![.,]?\d[\d.,]*([eE][+-]?\d+)?\Z)")


class _Misquoted(InputError):
    pass


def open_delimited(path: Path, lines: Callable[[], Iterator[str]], columns: Sequence[str]) -> TableFile:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    openings = []
    for delimiter in DELIMITERS:
        with suppress(_Misquoted):  # as any file is under the wrong delimiter
            for number, record in islice(_records(path, lines(), delimiter), MAX_ROWS_ABOVE_HEADER + 1):
                openings.append((delimiter, number, record))
    delimiter, header_row, header = openings[find_header(path, [record for _, _, record in openings], columns)]

    def records() -> Iterator[Record]:
        for number, record in islice(_records(path, lines(), delimiter), header_row, None):
            if any(cell.strip() for cell in record[len(header) :]):
                raise InputError(
                    f"{path}, row {number}: {len(record)} cells, but the header has {len(header)}. "
                    f"A text that contains {delimiter!r} must be in double quotes."
                )
            # In a table of one column, a quoted empty cell is an empty text and not an empty row.
            if any(cell.strip() for cell in record) or (len(header) == 1 and record):
                yield number, (record + [""] * len(header))[: len(header)]

    return TableFile(path, header, records, delimiter)


def write_delimited(
    frames: Iterable[pd.DataFrame], file: BinaryIO, delimiter: str, escape_formulas: bool = False
) -> None:
    # Python's writer quotes a line break only if it occurs in the terminator, so that holds both kinds until here.
    lines = SimpleNamespace(write=lambda line: file.write(f"{line[:-2]}\n".encode(errors="backslashreplace")))
    writer = csv.writer(lines, delimiter=delimiter, lineterminator="\r\n")
    for index, frame in enumerate(frames):
        rows = ([] if index else [frame.columns]) + frame.to_numpy().tolist()
        writer.writerows((map(_escaped, row) for row in rows) if escape_formulas else rows)
        file.flush()


def unescaped(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text, 1) else text


def _escaped(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a text."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _records(path: Path, lines: Iterator[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    number = 0
    try:
        for number, record in enumerate(csv.reader(lines, delimiter=delimiter, strict=True), 1):
            yield number, record
    except csv.Error as error:
        raise _Misquoted(
            f"{path}, row {number + 1}: {error}. A quoted text must end with a quote, and double those inside it."
        ) from error
