"""CSV and its kin. Cells stay the text that was typed."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pandas as pd

from ddbias_llm.errors import InputError
from ddbias_llm.tables.table import MAX_ROWS_ABOVE_HEADER, Table, find_header

DELIMITERS = ",;\t|"
MAX_CELL_CHARACTERS = 10_000_000


def read_delimited(path: Path, text: str, columns: Sequence[str]) -> Table:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    openings = []
    for delimiter in DELIMITERS:
        with suppress(InputError):  # quotes are misplaced under the wrong delimiter
            for number, record in islice(_records(path, text, delimiter), MAX_ROWS_ABOVE_HEADER + 1):
                openings.append((delimiter, number, record))
    delimiter, header_row, header = openings[find_header(path, [record for _, _, record in openings], columns)]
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


def as_delimited(frame: pd.DataFrame, delimiter: str) -> bytes:
    # Python's writer quotes a line break only if it occurs in the terminator, so that may have to hold both kinds.
    returns = frame.map(lambda cell: isinstance(cell, str) and "\r" in cell).any(axis=None)
    return frame.to_csv(index=False, sep=delimiter, lineterminator="\r\n" if returns else "\n").encode()


def _records(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    number = 0
    try:
        for number, record in enumerate(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True), 1):
            yield number, record
    except csv.Error as error:
        raise InputError(
            f"{path}, row {number + 1}: {error}. A quoted text must end with a quote, and double those inside it."
        ) from error
