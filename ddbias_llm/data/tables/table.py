"""A user's table, whose cells stay what they were in the file."""

import base64
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from operator import length_hint
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa

from ddbias_llm.data.replies import MISSING
from ddbias_llm.data.rows import as_text
from ddbias_llm.errors import InputError
from ddbias_llm.learner import Indices

# Where a table's rows begin and end, among the titles and totals that people put around them.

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


# A typed input's own columns. Python's objects cannot give back every type, so an output copies them from here.


@dataclass(frozen=True)
class Originals:
    schema: pa.Schema
    batches: Callable[[], Iterable[pa.Table]]

    def without(self, names: Iterable[str]) -> "Originals":
        """Less columns that an output has changed."""
        gone = set(names) & set(self.schema.names)
        schema = pa.schema(field for field in self.schema if field.name not in gone)
        return Originals(schema, lambda: (batch.drop_columns(list(gone)) for batch in self.batches()))

    def taker(self) -> Callable[[Indices], dict[str, pa.ChunkedArray]]:
        """It gives the rows with some numbers, which count from 1 and are all higher than those of the call before."""
        batches, held, start = iter(self.batches()), list[pa.Table](), 1

        def take(numbers: Indices) -> dict[str, pa.ChunkedArray]:
            nonlocal held, start
            rows, count = numbers - start, numbers.max() + 1 - start
            while sum(len(batch) for batch in held) < count:
                held.append(next(batches))
            table = pa.concat_tables(held)
            held, start = [table.slice(count)], start + count
            table = table.slice(0, count) if np.array_equal(rows, np.arange(count)) else table.take(rows)
            return dict(zip(table.column_names, table.columns, strict=True))

        return take


MAX_WHOLE_BYTES = 2_000_000_000  # of a table that is read into memory
MAX_COLUMNS = 16_384
MAX_PART_CHARACTERS = 20_000_000
MAX_AMOUNTS_AS_CATEGORIES = 10
WORDS, HUNDREDS = "words", "hundreds"

Record = tuple[int, Sequence[Any]]  # a row's number and its cells
Parts = Callable[[], Iterable[pd.DataFrame]]  # a table in one or more pieces, anew at each call

_NUMBER = re.compile(r"[+\-\N{MINUS SIGN}]?[0-9.,]*[0-9]([eE][+-]?[0-9]+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 or 1.234: thousands, or three decimals
# A number, also with a unit or with its digits in groups. A date or a version, as in 1.2.3, is none.
_AMOUNT = re.compile(r"[-+$€£¥\s]*\d+([.,'\s]\d{3})*([.,]\d+)?\s?(%|[$€£¥]|\s[A-Za-z]{1,4})?")
_BARE = "write it without a unit or a thousands separator"


class Percent(float):
    """A share that a workbook shows as a percentage."""


class Uncomputed(str):
    """A workbook's formula for which no value is stored."""


@dataclass(frozen=True)
class Table:
    path: Path
    cells: pd.DataFrame  # indexed by row number, as a spreadsheet or an editor shows it
    delimiter: str = ","
    originals: Originals | None = None
    encoding: str = "utf-8"  # that was named for the file

    def column(self, name: str) -> pd.Series:
        """Found whatever its header's case and outer spaces, and given as text."""
        cells = self.cells_of(name).tolist()
        try:
            texts = [as_text(cell.decode() if isinstance(cell, bytes) else cell) for cell in cells]
        except UnicodeError as error:
            raise InputError(f"{self.path}: the column {name!r} holds bytes that are not UTF-8 text.") from error
        return pd.Series(texts, self.cells.index, str, name)

    def texts(self, columns: Mapping[str, str]) -> pd.DataFrame:
        """The rows under the names of a prompt's fields. `columns` names the one that fills each."""
        return pd.DataFrame({field: self.column(column) for field, column in columns.items()}, self.cells.index)

    def position(self, name: str) -> int:
        """Of a column, or of the one that holds the nested field `a.b`."""
        headers, name = list(self.cells.columns), name if self.has(name) else name.partition(".")[0]
        exact = [index for index, header in enumerate(headers) if header == name]
        found = exact or [index for index, header in enumerate(headers) if header_key(header) == header_key(name)]
        if len(found) != 1:
            raise InputError(f"{self.path} has {len(found) or 'no'} columns named {name!r}; its columns are {headers}.")
        return found[0]

    def has(self, name: str) -> bool:
        return header_key(name) in map(header_key, self.cells.columns)

    def filled(self, name: str, choices: Collection[str] = ()) -> pd.Series:
        """Which cells are neither empty nor say so, as N/A does unless it is one of the `choices`."""
        return ~self._among(name, set(MISSING) - {choice.strip().upper() for choice in choices})

    def cells_of(self, name: str) -> pd.Series:
        cells = self.cells.iloc[:, self.position(name)].astype(object)
        for key in [] if self.has(name) else name.split(".")[1:]:
            cells = pd.Series(
                [cell.get(key) if isinstance(cell, dict) else None for cell in cells], cells.index, object
            )
        return cells

    def notations(self, name: str) -> set[str]:
        """The decimal marks that some cell of a column uses beyond doubt.

        With them are `WORDS` if some cell is no numeral, and `HUNDREDS` if some is a whole number from 101 to 999.
        """
        cells, doubtful = self._numerals(name)
        marks = {mark for mark in ",." if cells[~doubtful].str.fullmatch(rf"[+-]?\d*[{mark}]\d+").any()}
        if (cells.str.fullmatch(r"[+-]?[1-9]\d\d") & ~cells.str.endswith("100")).any():
            marks.add(HUNDREDS)
        plain = (cells.str.fullmatch(_NUMBER) | (cells == "")).all() and Percent not in map(
            type, self.cells_of(name).tolist()
        )
        return marks if plain else marks | {WORDS}

    def answers(self, name: str, marks: set[str] | None = None, choices: Collection[str] = ()) -> pd.Series:
        """Scores or labels: `numbers` if they are all numerals, and else replies for the pipeline to read.

        A cell such as N/A is a reply if it is one of the `choices`.
        """
        marks = self.notations(name) if marks is None else marks
        seem_missing = [choice for choice in choices if choice.strip().upper() in MISSING]
        if WORDS not in marks and not (seem_missing and self._among(name, seem_missing).any()):
            return self.numbers(name, marks)
        return self.cells_of(name).rename(name).map(_as_reply).astype(object)

    def numbers(self, name: str, marks: set[str] | None = None) -> pd.Series:
        """A column with decimal points or commas; empty cells are NaN. A part of a file needs the whole's `marks`."""
        marks = self.notations(name) if marks is None else marks
        (cells, doubtful), commas, points = self._numerals(name), "," in marks, "." in marks
        # A point is decimal unless the file looks European, or the column is like 950 and 1.200.
        point_may_group = commas or (not points and (self.delimiter == ";" or HUNDREDS in marks))
        comma_may_group = points or not commas
        for row, cell in cells[doubtful].items():
            if comma_may_group if "," in cell else point_may_group:
                raise InputError(
                    f"{self.path}, row {row}: {name} is {cell!r}, which is ambiguous between thousands and decimals; "
                    "write it without a thousands separator, or with another number of decimals."
                )
        numbers = pd.to_numeric(cells.str.replace(",", ".", n=1), errors="coerce").astype(float)
        for row, cell in cells[numbers.isna() & (cells != "")].head(1).items():
            advice = f"; {_BARE}" if _AMOUNT.fullmatch(cell) else ""
            raise InputError(f"{self.path}, row {row}: {name} is {cell!r}, which is not a number{advice}.")
        return numbers

    def values(self, names: Sequence[str]) -> pd.DataFrame:
        """Columns as numbers where they are written as such, and else as text. A code such as 02134 is text."""
        columns = {}
        for name in names:
            cells = self.column(name).str.strip()
            written = cells[~cells.str.upper().isin(MISSING)]
            numeric = len(written) and written.str.fullmatch(_NUMBER).mean() > 0.9
            coded = written.str.fullmatch(r"0\d+").any()
            columns[name] = self.numbers(name) if numeric and not coded else cells
            if not numeric and not coded and _are_amounts(written):
                row = written.str.fullmatch(_NUMBER).idxmin()
                raise InputError(
                    f"{self.path}, row {row}: {name} is {written[row]!r}, which is not a plain number. If it is an "
                    f"amount, {_BARE}; if the column holds categories, begin each with a letter."
                )
        return pd.DataFrame(columns)

    def _among(self, name: str, words: Collection[str]) -> pd.Series:
        """Which cells are one of the words, whatever their case and outer spaces."""
        return self.column(name).str.strip().str.upper().isin([word.strip().upper() for word in words])

    def _numerals(self, name: str) -> tuple[pd.Series, pd.Series]:
        """The cells as text, and which of them could have a thousands separator."""
        stored = self.cells_of(name).tolist()
        if Uncomputed in (kinds := list(map(type, stored))):
            raise never_computed(self.path, self.cells.index[kinds.index(Uncomputed)], name)
        cells = self.column(name).str.strip().str.replace("\N{MINUS SIGN}", "-")
        cells = cells.mask(cells.str.upper().isin(MISSING), "")
        written = [isinstance(cell, str) for cell in stored]
        return cells, cells.str.fullmatch(_GROUPED) & np.array(written, bool)


@dataclass(frozen=True)
class TableFile:
    """A table that is read when asked, as often as asked."""

    path: Path
    header: list[str]
    records: Callable[[], Iterator[Record]]
    delimiter: str = ","
    originals: Originals | None = None

    def check_has(self, columns: Sequence[str]) -> None:
        if len(self.header) > MAX_COLUMNS:
            raise too_wide(self.path)
        if not self.header:
            raise InputError(f"{self.path} is empty or has no readable header; it needs the columns {list(columns)}.")
        for name in (name for name in columns if not has_columns(self.header, [name])):
            nested = has_columns(self.header, [name.partition(".")[0]])
            if not (nested and any(part.cells_of(name).notna().any() for part in self.parts(1024))):
                raise no_column(self.path, self.header, [name])

    def table(self, records: Sequence[Record]) -> Table:
        rows, numbers = [cells for _, cells in records], [number for number, _ in records]
        cells = pd.DataFrame(rows, index=numbers, columns=self.header, dtype=object)
        return Table(self.path, cells, self.delimiter, self.originals)

    def parts(self, rows: int, skip: int = 0) -> Iterator[Table]:
        """Of so many rows each, or fewer where texts are huge. A table without rows is one empty part."""
        part: list[Record] = []
        characters, given = 0, skip
        for record in islice(self.records(), skip, None):
            part.append(record)
            characters += size_of(record)
            if len(part) == rows or characters > MAX_PART_CHARACTERS:
                yield self.table(part)
                part, characters, given = [], 0, given + len(part)
        if part or not given:
            yield self.table(part)


def _are_amounts(cells: pd.Series) -> bool:
    """Say whether most cells are amounts, and too many different ones to serve as categories, as 8 oz and 12 oz do."""
    amounts = [cell for cell in cells if _AMOUNT.fullmatch(normalize("NFKC", cell))]
    return len(amounts) > len(cells) / 2 and len(set(amounts)) > min(MAX_AMOUNTS_AS_CATEGORIES, len(cells) / 2)


def _as_reply(cell: Any) -> Any:
    if isinstance(cell, Percent):
        return f"{100 * cell:.12g}%"
    return as_text(cell) if isinstance(cell, str) else cell


def size_of(record: Record) -> int:
    """About its characters."""
    return len(record[1]) + sum(map(length_hint, record[1]))


def never_computed(path: Path, row: int, name: str) -> InputError:
    return InputError(
        f"{path}, row {row}: {name} is a formula that was never computed. Open the workbook in a spreadsheet, and save "
        "it; or if that is a text which starts with =, write the table as .csv or .jsonl."
    )


def too_large(path: Path) -> InputError:
    return InputError(f"{path} holds over {MAX_WHOLE_BYTES // 10**9} GB, and would be read into memory; split it.")


def too_wide(path: Path) -> InputError:
    return InputError(f"{path} has over {MAX_COLUMNS:,} columns, which is the limit.")


# How a typed cell is spelled in a format that lacks its type.


def as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=_spelled, allow_nan=False)
    except ValueError:
        return as_json(_finite(value))


def with_nulls(column: pd.Series) -> list[Any]:
    return column.astype(object).where(column.notna(), None).tolist() if column.hasnans else column.tolist()


def flattened(column: pd.Series) -> list[Any]:
    """For formats without nesting or bytes."""
    cells = with_nulls(column)
    if not any(issubclass(kind, list | dict | bytes) for kind in set(map(type, cells))):
        return cells
    return [
        as_json(cell) if isinstance(cell, list | dict) else _spelled(cell) if isinstance(cell, bytes) else cell
        for cell in cells
    ]


def _spelled(value: Any) -> str:
    """
    >>> _spelled(b"a"), _spelled(bytes([255]))
    ('a', 'base64:/w==')
    """
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeError:
        return f"base64:{base64.b64encode(value).decode()}"


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _finite(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value
