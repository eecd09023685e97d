"""CSV and other delimited text. A cell stays the text that was typed, except for the escape before a formula."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pandas as pd

from ddbias_llm.data.tables.table import (
    MAX_ROWS_ABOVE_HEADER,
    ROWS_COMPARED,
    Record,
    TableFile,
    check_rows_above_header,
    find_header,
    flattened,
    has_columns,
    header_key,
    is_number,
)
from ddbias_llm.data.tables.text import BYTE_ORDER_MARK, TextFile, format_of
from ddbias_llm.errors import InputError

DELIMITERS = ",;\t|"
MAX_CELL_CHARACTERS = 10_000_000

# A spreadsheet runs a text that starts so. A number with a sign is no formula. Stored ids depend on this pattern.
_FORMULA = re.compile(r"[=@\t\r]|[-+](?![.,]?\d[\d.,]*([eE][+-]?\d+)?\Z)")
# A spreadsheet may split at any of these, whichever the file uses, unless the cell is in quotes.
_FORMULA_AFTER_DELIMITER = re.compile(r"[,;\t]=")
_ENDS_A_QUOTATION = re.compile(r"[\w=+@.-]+'(?!\w)")


class _Dialect(NamedTuple):
    """The arguments of `csv.reader` in which files differ."""

    delimiter: str
    skipinitialspace: bool = False
    quoting: Any = csv.QUOTE_MINIMAL


class _Candidate(NamedTuple):
    """A row that may be the header, as one dialect reads it."""

    number: int
    cells: list[str]
    dialect: _Dialect


class _QuotingError(InputError):
    """The file's quotes do not pair up in the dialect that was tried."""


def open_delimited(text: TextFile, columns: Sequence[str]) -> TableFile:
    """Open delimited text. Its header is the first row that has all of `columns` under one of the delimiters."""
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    header_row, header, dialect = _find_header(text, columns)
    if dialect.delimiter == "\t" and _quotes_are_text(text, header_row, len(header)):
        dialect = dialect._replace(quoting=csv.QUOTE_NONE)
    if header_row > 1:
        first_rows = [cells for _, cells in islice(_rows(text, dialect), header_row + ROWS_COMPARED)]
        check_rows_above_header(text.path, first_rows, header_row - 1, columns)
    return TableFile(text.path, header, lambda: _records(text, dialect, header_row, header), dialect.delimiter)


def _find_header(text: TextFile, columns: Sequence[str]) -> _Candidate:
    """Try each dialect on the first rows, and return the earliest and widest row that has the columns."""
    delimiters = list(DELIMITERS)
    if format_of(text.path) == ".tsv":  # Among dialects that fit equally well, the first one wins.
        delimiters.sort(key=lambda delimiter: delimiter != "\t")
    candidates = []
    for dialect in (_Dialect(delimiter, skips) for delimiter in delimiters for skips in (False, True)):
        with suppress(_QuotingError):  # Under the wrong delimiter, any file with quotes may seem broken.
            for number, cells in islice(_rows(text, dialect), MAX_ROWS_ABOVE_HEADER + 1):
                candidates.append(_Candidate(number, cells, dialect))
                if has_columns(cells, columns):
                    break
    candidates.sort(key=lambda row: (row.number, -len(row.cells), _has_space_after_each_delimiter(row.cells)))
    return candidates[find_header(text.path, [row.cells for row in candidates], columns)]


def _has_space_after_each_delimiter(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _quotes_are_text(text: TextFile, header_row: int, width: int) -> bool:
    """Say whether a TSV was written without quoting, as many programs do.

    Each line of such a file is a whole row, and a CSV reader would break or join those rows at a quote in a text.
    """
    lines = (line for line in islice(text.lines(), header_row, None) if line.strip())
    if not all(line.count("\t") == width - 1 for line in lines):
        return False
    try:
        rows = islice(_rows(text, _Dialect("\t")), header_row, None)
        joined_rows = [(number, "\t".join(cells)) for number, cells in rows if "\t" in "".join(cells)]
    except _QuotingError:
        return True
    for number, joined in joined_rows:
        # Lines that each have a number in one column are rows, and not a text that happens to hold as many tabs.
        split_lines = [line.split("\t") for line in re.split("[\r\n]+", joined) if line.strip()]
        if not any(all(map(is_number, column)) for column in zip(*split_lines, strict=False)):
            raise InputError(
                f"{text.path}, row {number}: a quote may open a text of several lines with tabs in it, or be part of "
                "a text. Save the table as .csv or .jsonl, which leave no doubt."
            )
    return bool(joined_rows)


def _records(text: TextFile, dialect: _Dialect, header_row: int, header: list[str]) -> Iterator[Record]:
    """Yield the rows of data at the header's width, without empty rows and repeats of the header."""
    width = len(header)
    keys = list(map(header_key, header))
    names = {*header, *keys}
    for number, cells in islice(_rows(text, dialect), header_row, None):
        if not cells:
            continue
        if len(cells) != width:
            if "".join(cells[width:]).strip():
                raise InputError(
                    f"{text.path}, row {number}: {len(cells)} cells, but the header has {width}. "
                    f"A text that contains {dialect.delimiter!r} must be in double quotes, with no space before them."
                )
            cells = (cells + [""] * width)[:width]
        if width == 1:  # Here a quoted empty cell is an empty text, and a text may equal the header.
            yield number, cells
            continue
        is_header = cells[-1] in names and _repeats_header(text.path, number, cells, keys)
        if not is_header and any(map(str.strip, cells)):
            yield number, cells


def _repeats_header(path: Path, number: int, cells: list[str], keys: list[str]) -> bool:
    """Say whether a row is the header again, as in files that were joined. Refuse one in another order."""
    own_keys = [header_key(cell).strip(f'{BYTE_ORDER_MARK}"') for cell in cells]
    if own_keys != keys and sorted(own_keys) == sorted(keys):
        raise InputError(f"{path}, row {number}: the header is repeated in another order; split the file.")
    return own_keys == keys


def _rows(text: TextFile, dialect: _Dialect) -> Iterator[tuple[int, list[str]]]:
    """Yield every row of the file with its number."""
    number = 0
    try:
        for number, cells in enumerate(csv.reader(text.lines(), strict=True, **dialect._asdict()), 1):
            yield number, [unescape_formula(cell) if cell[:1] == "'" else cell for cell in cells]
    except csv.Error as error:
        too_long = f"a cell has over {MAX_CELL_CHARACTERS:,} characters, which is the limit"
        fault = too_long if "field limit" in str(error) else str(error)
        raise _QuotingError(
            f"{text.path}, row {number + 1}: {fault}. A quoted text must end with a quote, and double those inside it."
        ) from None


def write_delimited(frames: Iterable[pd.DataFrame], file: BinaryIO, delimiter: str, escape_formulas: bool) -> None:
    """Write the header and then each frame's rows, in UTF-8."""
    for index, frame in enumerate(frames):
        if index == 0:
            file.write(_as_lines([[name] for name in frame], delimiter, escape_formulas))
        file.write(_as_lines([flattened(column) for _, column in frame.items()], delimiter, escape_formulas))
        file.flush()


def _as_lines(columns: list[list[Any]], delimiter: str, escape_formulas: bool) -> bytes:
    """Join cells into lines. `csv.writer` is slow for long texts, and cannot be told to quote a text such as `a;=1`."""

    def needs_quotes(text: str) -> bool:
        if delimiter in text or '"' in text or "\n" in text or "\r" in text:
            return True
        return "=" in text and bool(_FORMULA_AFTER_DELIMITER.search(text))

    def written(cells: list[Any]) -> list[str]:
        texts = ["" if cell is None else str(cell) for cell in cells]
        if escape_formulas:
            pairs = zip(cells, texts, strict=True)
            texts = [text if isinstance(cell, float) else escape_formula(text) for cell, text in pairs]
        if not needs_quotes("".join(texts)):  # One test serves a whole column of numbers.
            return texts
        return ['"' + text.replace('"', '""') + '"' if needs_quotes(text) else text for text in texts]

    rows = zip(*map(written, columns), strict=True)
    return "".join([(delimiter.join(row) or '""') + "\n" for row in rows]).encode(errors="backslashreplace")


def escape_formula(text: str) -> str:
    """Put an apostrophe before a text that a spreadsheet would run, in a way that can be undone.

    A text that already has apostrophes there gets one more, so that no two texts are written alike. A quoted sign, as
    in `'=' assigns`, is how other programs' files have such texts, so it is read and written as it stands. The rare
    text `=' assigns` gets two apostrophes instead.

    >>> [escape_formula(text) for text in ("=1+1", "-1.5", "'=1+1", "'Tis", "'=' assigns")]
    ["'=1+1", '-1.5', "''=1+1", "'Tis", "'=' assigns"]
    """
    bare = text.lstrip("'")
    if not _FORMULA.match(bare):
        return text
    if _ENDS_A_QUOTATION.match(bare) and text in (bare, f"'{bare}"):
        return f"''{bare}" if text == bare else text
    return f"'{text}"


def unescape_formula(cell: str) -> str:
    """Return the text for which `escape_formula` gives this cell."""
    bare = cell.lstrip("'")
    if cell == bare or not _FORMULA.match(bare):
        return cell
    if _ENDS_A_QUOTATION.match(bare) and cell in (f"'{bare}", f"''{bare}"):
        return bare if cell == f"''{bare}" else cell
    return cell[1:]


def unescaped(text: str) -> str:
    """Return a text without one apostrophe before a formula. The stored ids of blind sheets hash texts in this form."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text, 1) else text
