"""CSV and its kin. Cells stay the text that was typed, but for the apostrophe that keeps a formula from running."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO

import pandas as pd

from ddbias_llm.data.tables.table import (
    MAX_ROWS_ABOVE_HEADER,
    ROWS_COMPARED,
    Record,
    TableFile,
    check_above,
    find_header,
    flattened,
    has_columns,
    header_key,
    is_number,
)
from ddbias_llm.data.tables.text import BYTE_ORDER_MARK, TextFile, format_of
from ddbias_llm.errors import InputError

# Keeping a text in CSV from running as a spreadsheet's formula, in a way that can be undone.
#
# A text that a spreadsheet would run is written behind an apostrophe. One that already has apostrophes there gets one
# more, so that no two texts are written alike. A quoted sign, as in `'=' assigns`, is how other programs' files have
# such texts, so it is read and written as it stands. The rare text `=' assigns` gets two apostrophes instead.

# A number with a sign is no formula. Stored ids depend on this pattern.
FORMULA = re.compile(r"[=@\t\r]|[-+](?![.,]?\d[\d.,]*([eE][+-]?\d+)?\Z)")

_ENDS_A_QUOTATION = re.compile(r"[\w=+@.-]+'(?!\w)")


def protect(text: str) -> str:
    """Return the cell that stands for a text.

    >>> [protect(text) for text in ("=1+1", "-1.5", "'=1+1", "'Tis", "'=' assigns")]
    ["'=1+1", '-1.5', "''=1+1", "'Tis", "'=' assigns"]
    """
    bare = text.lstrip("'")
    if not FORMULA.match(bare):
        return text
    if _ENDS_A_QUOTATION.match(bare) and text in (bare, f"'{bare}"):
        return f"''{bare}" if text == bare else text
    return f"'{text}"


def restore(cell: str) -> str:
    """Return the text that a cell stands for."""
    bare = cell.lstrip("'")
    if cell == bare or not FORMULA.match(bare):
        return cell
    if _ENDS_A_QUOTATION.match(bare) and cell in (f"'{bare}", f"''{bare}"):
        return bare if cell == f"''{bare}" else cell
    return cell[1:]


DELIMITERS = ",;\t|"
MAX_CELL_CHARACTERS = 10_000_000

# A spreadsheet may split at any of these, whichever the file uses, unless the cell is in quotes.
_FORMULA_AFTER_DELIMITER = re.compile(r"[,;\t]=")


class _Misquoted(InputError):
    pass


def open_delimited(text: TextFile, columns: Sequence[str]) -> TableFile:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    dialect, header_row = _find_dialect(text, columns)
    _, header = next(islice(_records(text, **dialect), header_row - 1, None))
    delimiter = dialect["delimiter"]
    if delimiter == "\t" and _quotes_are_text(text, header_row, len(header)):
        dialect["quoting"] = csv.QUOTE_NONE
    if header_row > 1:
        opening = [record for _, record in islice(_records(text, **dialect), header_row + ROWS_COMPARED)]
        check_above(text.path, opening, header_row - 1, columns)
    keys = list(map(header_key, header))
    firsts = {name for name in (*header, *keys) if len(header) > 1}

    def records() -> Iterator[Record]:
        for number, record in islice(_records(text, **dialect), header_row, None):
            if len(record) != len(header):
                if "".join(record[len(header) :]).strip():
                    raise InputError(
                        f"{text.path}, row {number}: {len(record)} cells, but the header has {len(header)}. "
                        f"A text that contains {delimiter!r} must be in double quotes, with no space before them."
                    )
                if not record:  # but in a table of one column, a quoted empty cell is an empty text
                    continue
                record = (record + [""] * len(header))[: len(header)]
            if record[-1] in firsts and (own := [header_key(cell).strip(f'{BYTE_ORDER_MARK}"') for cell in record]):
                if own == keys:
                    continue
                if sorted(own) == sorted(keys):
                    raise InputError(
                        f"{text.path}, row {number}: the header is repeated in another order; split the file."
                    )
            if len(header) == 1 or any(map(str.strip, record)):
                yield number, record

    return TableFile(text.path, header, records, delimiter)


def write_delimited(frames: Iterable[pd.DataFrame], file: BinaryIO, delimiter: str, escape_formulas: bool) -> None:
    for index, frame in enumerate(frames):
        if not index:
            file.write(_lines([[name] for name in frame], delimiter, escape_formulas))
        file.write(_lines([flattened(column) for _, column in frame.items()], delimiter, escape_formulas))
        file.flush()


def unescaped(text: str) -> str:
    """Return a text without an apostrophe before a formula, as the ids of blind sheets hash it."""
    return text[1:] if text.startswith("'") and FORMULA.match(text, 1) else text


def _lines(columns: list[list[Any]], delimiter: str, escape_formulas: bool) -> bytes:
    """Join the cells into lines. Python's writer goes character by character, which is slow for long texts."""

    def needs_quotes(text: str) -> bool:
        if delimiter in text or '"' in text or "\n" in text or "\r" in text:
            return True
        return "=" in text and bool(_FORMULA_AFTER_DELIMITER.search(text))

    def spelled(cells: list[Any]) -> list[str]:
        texts = ["" if cell is None else str(cell) for cell in cells]
        if escape_formulas:
            pairs = zip(cells, texts, strict=True)
            texts = [text if isinstance(cell, float) else protect(text) for cell, text in pairs]
        if not needs_quotes("".join(texts)):  # as in any column of numbers
            return texts
        return ['"' + text.replace('"', '""') + '"' if needs_quotes(text) else text for text in texts]

    rows = zip(*map(spelled, columns), strict=True)
    return "".join([(delimiter.join(row) or '""') + "\n" for row in rows]).encode(errors="backslashreplace")


def _find_dialect(text: TextFile, columns: Sequence[str]) -> tuple[dict[str, Any], int]:
    """And the header's row: the first that has the columns under some delimiter."""
    openings = []
    for delimiter in sorted(DELIMITERS, key=lambda one: (one, format_of(text.path)) != ("\t", ".tsv")):
        for spaced in (False, True):
            dialect = {"delimiter": delimiter, "skipinitialspace": spaced}
            with suppress(_Misquoted):  # as any file is under the wrong delimiter
                for number, record in islice(_records(text, **dialect), MAX_ROWS_ABOVE_HEADER + 1):
                    openings.append((number, dialect, record))
                    if has_columns(record, columns):
                        break
    # Spaces are skipped where the header has one after each delimiter.
    openings.sort(key=lambda one: (one[0], -len(one[2]), all(cell[:1] == " " for cell in one[2][1:] or [""])))
    number, dialect, _ = openings[find_header(text.path, [record for _, _, record in openings], columns)]
    return dict(dialect), number


def _quotes_are_text(text: TextFile, header_row: int, width: int) -> bool:
    """Many programs write a TSV without quoting. Then each line is a whole row, and a quote may break or join them."""
    lines = (line for line in islice(text.lines(), header_row, None) if line.strip())
    if not all(line.count("\t") == width - 1 for line in lines):
        return False
    try:
        rows = islice(_records(text, delimiter="\t"), header_row, None)
        joined = [(number, "\t".join(record)) for number, record in rows if "\t" in "".join(record)]
    except _Misquoted:
        return True
    for number, joined_lines in joined:
        # Lines that each have a number in one column are rows, and no text that happens to hold as many tabs.
        columns = zip(*(line.split("\t") for line in re.split("[\r\n]+", joined_lines) if line.strip()), strict=False)
        if not any(all(map(is_number, column)) for column in columns):
            raise InputError(
                f"{text.path}, row {number}: a quote may open a text of several lines with tabs in it, or be part of "
                "a text. Save the table as .csv or .jsonl, which leave no doubt."
            )
    return bool(joined)


def _records(text: TextFile, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    number = 0
    try:
        for number, record in enumerate(csv.reader(text.lines(), strict=True, **dialect), 1):
            yield number, [restore(cell) if cell[:1] == "'" else cell for cell in record]
    except csv.Error as error:
        if "field limit" in str(error):
            error = csv.Error(f"a cell has over {MAX_CELL_CHARACTERS:,} characters, which is the limit")
        raise _Misquoted(
            f"{text.path}, row {number + 1}: {error}. A quoted text must end with a quote, and double those inside it."
        ) from None
