"""A user's table, whatever its format: its cells, how they are read as numbers, and where its rows begin and end.

Cells stay what they were in the file, so that an output can repeat them. The formats' own files build a `TableFile`.
"""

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

from ddbias_llm.data.chats import PROMPT_COLUMNS, as_prompt, cell_as_prompt
from ddbias_llm.data.replies import MISSING
from ddbias_llm.data.rows import as_text
from ddbias_llm.errors import InputError

MAX_WHOLE_BYTES = 2_000_000_000  # No more than this is read into memory.
MAX_COLUMNS = 16_384
MAX_PART_CHARACTERS = 20_000_000
MAX_AMOUNTS_AS_CATEGORIES = 10
MAX_ROWS_ABOVE_HEADER = 20
MAX_SUMMARY_ROWS = 5
ROWS_COMPARED = 100  # So many rows below the header show what a row of data looks like.
NUMERIC_SHARE = 0.9  # A column with more numerals than this holds numbers, and its other cells are mistakes.

Record = tuple[Any, Sequence[Any]]  # A row's number, as in 3 or "3 of a.csv", and its cells.
Parts = Callable[[], Iterable[pd.DataFrame]]  # Each call gives a table again, in one or more pieces.

# What `Table.notations` reports besides the decimal marks.
_WORDS = "words"
_HUNDREDS = "hundreds"

_NUMERAL = re.compile(r"[+\-\N{MINUS SIGN}]?[0-9.,]*[0-9]([eE][+-]?[0-9]+)?")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 and 1.234 may be thousands, or have three decimals.
# An amount is a number that may have a unit, or its digits in groups. A date or a version, as in 1.2.3, is none.
_AMOUNT = re.compile(r"[-+$€£¥\s]*\d+([.,'\s]\d{3})*([.,]\d+)?\s?(%|[$€£¥]|\s[A-Za-z]{1,4})?")
_AMOUNT_ADVICE = "write it without a unit or a thousands separator"
_FIGURE_OR_EMPTY = re.compile(r"[-+$€£\d.,%e ]*")
_SUMMARY_WORD = re.compile(r"(grand |overall )?(average|avg\.?|mean|median|sum|totals?)( (score|rating|label)s?)?:?")


class Percent(float):
    """A share that a workbook shows as a percentage."""


class Uncomputed(str):
    """A workbook's formula for which no value is stored."""


class PromptColumn(str):
    """The name of a column of whole prompts. Under the name "text", one of the `usual` columns is taken first."""

    usual: Sequence[str] = PROMPT_COLUMNS

    def among(self, header: Iterable[Any]) -> list[str]:
        """Return the names under which a table with this header holds the prompts."""
        keys = set(map(header_key, header))
        return [name for name in self.usual if self == "text" and name in keys] or [str(self)]


class ChatColumn(PromptColumn):
    """The name of a column of a head's inputs. Its table's `prompt` may be only one side of a pair."""

    usual = ("messages",)


@dataclass(frozen=True)
class Originals:
    """The columns of a Parquet file or a dataset in their own types, which Python's objects cannot all give back."""

    schema: pa.Schema
    batches: Callable[[], Iterable[pa.Table]]

    def without(self, names: Iterable[str]) -> "Originals":
        """Leave out the named columns, as for an output that has changed them."""
        dropped = set(names) & set(self.schema.names)
        schema = pa.schema(field for field in self.schema if field.name not in dropped)
        return Originals(schema, lambda: (batch.drop_columns(list(dropped)) for batch in self.batches()))


@dataclass(frozen=True)
class Table:
    """Rows that are held in memory. A column is found by its name, whatever the header's case and outer spaces."""

    path: Path
    cells: pd.DataFrame  # The index is the row's number, as a spreadsheet or an editor shows it.
    delimiter: str = ","
    originals: Originals | None = None
    encoding: str = "utf-8"  # This is the one that the user named for the file.

    def has(self, name: str) -> bool:
        return header_key(name) in map(header_key, self.cells.columns)

    def position(self, name: str) -> int:
        """Return the position of a column, or of the column `a` for the nested field `a.b`."""
        headers = list(self.cells.columns)
        if isinstance(name, PromptColumn):
            name = name.among(headers)[0]
        if not self.has(name):
            name = name.partition(".")[0]
        exact = [index for index, header in enumerate(headers) if header == name]
        found = exact or [index for index, header in enumerate(headers) if header_key(header) == header_key(name)]
        if len(found) != 1:
            raise InputError(f"{self.path} has {len(found) or 'no'} columns named {name!r}; its columns are {headers}.")
        return found[0]

    def cells_of(self, name: str) -> pd.Series:
        """Return the cells of a column or a nested field, in the types that they had in the file."""
        if isinstance(name, PromptColumn):
            return self._prompts(name.among(self.cells.columns))
        cells = self.cells.iloc[:, self.position(name)].astype(object)
        if self.has(name):
            return cells
        for key in name.split(".")[1:]:
            inner = [cell.get(key) if isinstance(cell, dict) else None for cell in cells]
            cells = pd.Series(inner, cells.index, object)
        return cells

    def _prompts(self, names: Sequence[str]) -> pd.Series:
        """Return each row's whole prompt, from whichever of these columns has it."""
        columns = {header_key(name): self.cells_of(name).tolist() for name in names}
        prompts = []
        for place, row in enumerate(self.cells.index):
            cells = {name: column[place] for name, column in columns.items()}
            try:
                is_usual = header_key(names[0]) in PROMPT_COLUMNS
                prompts.append(as_prompt(cells, row) if is_usual else cell_as_prompt(cells[header_key(names[0])], row))
            except InputError as error:
                raise InputError(f"{self.path}: {error}") from None
        return pd.Series(prompts, self.cells.index, object)

    def column(self, name: str) -> pd.Series:
        """Return a column as text."""
        return pd.Series(self.strings(name), self.cells.index, str, name)

    def strings(self, name: str) -> np.ndarray:
        """Return a column as Python's strings. Those share the cells' memory, which pandas's own type would copy."""
        cells = self.cells_of(name).tolist()
        try:
            texts = [as_text(cell.decode() if isinstance(cell, bytes) else cell) for cell in cells]
        except UnicodeError as error:
            raise InputError(f"{self.path}: the column {name!r} holds bytes that are not UTF-8 text.") from error
        return np.fromiter(texts, object, len(texts))

    def texts(self, columns: Mapping[str, str]) -> pd.DataFrame:
        """Return the texts under the names of a prompt's fields. `columns` maps each field to its column."""
        return pd.DataFrame(
            {field: self.strings(name) for field, name in columns.items()}, self.cells.index, dtype=object
        )

    def filled(self, name: str, choices: Collection[str] = ()) -> pd.Series:
        """Mark the cells that hold something. A cell such as N/A counts as empty, unless it is one of the `choices`."""
        return ~self._is_one_of(name, set(MISSING) - {choice.strip().upper() for choice in choices})

    def notations(self, name: str) -> set[str]:
        """Return what a column's cells show of how it writes numbers.

        The set has each decimal mark that some cell uses beyond doubt, "words" if some cell is no numeral, and
        "hundreds" if some cell is a whole number from 101 to 999. The union of its parts' sets describes a whole file.
        """
        cells, is_ambiguous = self._numerals(name)
        found = {mark for mark in ",." if cells[~is_ambiguous].str.fullmatch(rf"[+-]?\d*[{mark}]\d+").any()}
        if (cells.str.fullmatch(r"[+-]?[1-9]\d\d") & ~cells.str.endswith("100")).any():
            found.add(_HUNDREDS)
        are_numerals = (cells.str.fullmatch(_NUMERAL) | (cells == "")).all()
        if not are_numerals or Percent in map(type, self.cells_of(name).tolist()):
            found.add(_WORDS)
        return found

    def numbers(self, name: str, marks: set[str] | None = None) -> pd.Series:
        """Return a column as numbers, with NaN for an empty cell. They may have decimal points or decimal commas.

        `marks` are the `notations` of the whole file, where this table is only a part of it.
        """
        marks = self.notations(name) if marks is None else marks
        cells, is_ambiguous = self._numerals(name)
        has_commas, has_points = "," in marks, "." in marks
        # A point is decimal unless the file looks European, or the column is like 950 and 1.200.
        point_may_group = has_commas or (not has_points and (self.delimiter == ";" or _HUNDREDS in marks))
        comma_may_group = has_points or not has_commas
        for row, cell in cells[is_ambiguous].items():
            if comma_may_group if "," in cell else point_may_group:
                raise InputError(
                    f"{self.path}, row {row}: {name} is {cell!r}, which is ambiguous between thousands and decimals; "
                    "write it without a thousands separator, or with another number of decimals."
                )
        numbers = pd.to_numeric(cells.str.replace(",", ".", n=1), errors="coerce").astype(float)
        unread = cells[numbers.isna() & (cells != "")]
        if len(unread):
            row, cell = unread.index[0], unread.iloc[0]
            advice = f"; {_AMOUNT_ADVICE}" if _AMOUNT.fullmatch(cell) else ""
            raise InputError(f"{self.path}, row {row}: {name} is {cell!r}, which is not a number{advice}.")
        return numbers

    def answers(self, name: str, marks: set[str] | None = None, choices: Collection[str] = ()) -> pd.Series:
        """Return scores or labels as `numbers` if all are numerals, and otherwise as replies for a `ReplyReader`.

        A cell such as N/A is a reply if it is one of the `choices`.
        """
        marks = self.notations(name) if marks is None else marks
        like_missing = [choice for choice in choices if choice.strip().upper() in MISSING]
        if _WORDS in marks or (like_missing and self._is_one_of(name, like_missing).any()):
            return self.cells_of(name).rename(name).map(_as_reply).astype(object)
        return self.numbers(name, marks)

    def values(self, names: Sequence[str]) -> pd.DataFrame:
        """Return columns as numbers where they are written as such, and otherwise as text."""
        return pd.DataFrame({name: self._numbers_or_text(name) for name in names})

    def _numbers_or_text(self, name: str) -> pd.Series:
        cells = self.column(name).str.strip()
        written = cells[~cells.str.upper().isin(MISSING)]
        if written.empty or written.str.fullmatch(r"0\d+").any():  # A code such as 02134 is text.
            return cells
        is_numeral = written.str.fullmatch(_NUMERAL)
        if is_numeral.mean() > NUMERIC_SHARE:
            return self.numbers(name)
        if _are_amounts(written):
            row = is_numeral.idxmin()
            raise InputError(
                f"{self.path}, row {row}: {name} is {written[row]!r}, which is not a plain number. If it is an "
                f"amount, {_AMOUNT_ADVICE}; if the column holds categories, begin each with a letter."
            )
        return cells

    def _is_one_of(self, name: str, words: Collection[str]) -> pd.Series:
        """Mark the cells that are one of the words, whatever their case and outer spaces."""
        return self.column(name).str.strip().str.upper().isin([word.strip().upper() for word in words])

    def _numerals(self, name: str) -> tuple[pd.Series, pd.Series]:
        """Return the cells as text, and which of them could have a thousands separator. A typed number has none."""
        stored = self.cells_of(name).tolist()
        types = list(map(type, stored))
        if Uncomputed in types:
            raise never_computed(self.path, self.cells.index[types.index(Uncomputed)], name)
        cells = self.column(name).str.strip().str.replace("\N{MINUS SIGN}", "-")
        cells = cells.mask(cells.str.upper().isin(MISSING), "")
        was_text = np.array([isinstance(cell, str) for cell in stored], bool)
        return cells, cells.str.fullmatch(_AMBIGUOUS) & was_text


def _are_amounts(cells: pd.Series) -> bool:
    """Say whether most cells are amounts, and too many different ones to serve as categories, as 8 oz and 12 oz do."""
    amounts = [cell for cell in cells if _AMOUNT.fullmatch(normalize("NFKC", cell))]
    return len(amounts) > len(cells) / 2 and len(set(amounts)) > min(MAX_AMOUNTS_AS_CATEGORIES, len(cells) / 2)


def _as_reply(cell: Any) -> Any:
    if isinstance(cell, Percent):
        return f"{100 * cell:.12g}%"
    return as_text(cell) if isinstance(cell, str) else cell


@dataclass(frozen=True)
class TableFile:
    """An open table that need not fit in memory. Each call of `records` reads its rows again."""

    path: Path
    header: list[str]
    records: Callable[[], Iterator[Record]]
    delimiter: str = ","
    originals: Originals | None = None

    def check_has(self, columns: Sequence[str]) -> None:
        """Refuse a table that is empty or too wide, or that lacks one of the columns or nested fields."""
        if len(self.header) > MAX_COLUMNS:
            raise too_wide(self.path)
        if not self.header:
            raise _no_header(self.path, columns)
        for name in columns:
            if not has_columns(self.header, [name]) and not self._has_nested_field(name):
                raise _no_column(self.path, self.header, [name])

    def table(self, records: Sequence[Record]) -> Table:
        """Return some of this file's records as a table."""
        rows = [cells for _, cells in records]
        numbers = [number for number, _ in records]
        cells = pd.DataFrame(rows, index=numbers, columns=self.header, dtype=object)
        return Table(self.path, cells, self.delimiter, self.originals)

    def parts(self, rows: int, skip: int = 0) -> Iterator[Table]:
        """Yield tables of so many rows each, or fewer where texts are huge. A file without rows is one empty part."""
        part: list[Record] = []
        characters = 0
        is_first = skip == 0
        for record in islice(self.records(), skip, None):
            part.append(record)
            characters += size_of(record)
            if len(part) == rows or characters > MAX_PART_CHARACTERS:
                yield self.table(part)
                part, characters, is_first = [], 0, False
        if part or is_first:
            yield self.table(part)

    def _has_nested_field(self, name: str) -> bool:
        if not has_columns(self.header, [name.partition(".")[0]]):
            return False
        return any(part.cells_of(name).notna().any() for part in self.parts(rows=1024))


def size_of(record: Record) -> int:
    """Estimate the number of characters in a record."""
    _, cells = record
    return len(cells) + sum(map(length_hint, cells))


# Finding the header, below the titles that people put above it.


def header_key(header: Any) -> str:
    """Return the form in which headers are compared."""
    return as_text(header).strip().casefold()


def has_columns(row: Sequence[Any], columns: Sequence[str]) -> bool:
    names = (name.among(row)[0] if isinstance(name, PromptColumn) else name for name in columns)
    return set(map(header_key, names)) <= set(map(header_key, row))


def find_header(path: Path, rows: Sequence[Sequence[Any]], columns: Sequence[str]) -> int:
    """Return the index of the first row that has all of `columns`."""
    for index, row in enumerate(rows):
        if _count_filled(row) and has_columns(row, columns):
            return index
    if not any(map(_count_filled, rows)):
        raise _no_header(path, columns)
    likeliest = max(rows, key=lambda row: (sum(has_columns(row, [name]) for name in columns), _count_filled(row)))
    raise _no_column(path, likeliest, columns)


def check_rows_above_header(path: Path, rows: Sequence[Sequence[Any]], start: int, columns: Sequence[str]) -> None:
    """Refuse to skip rows that may be data and not a title. `rows` are a table's first, with the header at `start`."""
    above, header, below = rows[:start], rows[start], rows[start + 1 :]
    adjoining = list(takewhile(_count_filled, reversed(above)))
    data_shapes = set(map(_shape, below))
    wide = [row for row in adjoining if _count_filled(row) >= _count_filled(header)]
    # The name of a single column may also be a value in a row of data.
    if len(set(columns)) == 1 and wide and (len(wide) > 1 or _shape(header) in data_shapes):
        raise InputError(
            f"{path} has {columns[0]!r} only in row {start + 1}, below what looks like a table with the header "
            f"{_shortened(wide[-1])}. Name your column with the matching option, such as "
            f"--text-column; or if row {start + 1} is the header, delete the rows above it."
        )
    if any(_count_filled(row) > 1 and _shape(row) in data_shapes for row in adjoining):
        raise InputError(
            f"{path} has its header in row {start + 1}, below what looks like data, as after sorting. Move the header "
            "to the top; or if that is a title, put an empty row under it."
        )


def is_number(cell: Any) -> bool:
    """Say whether a cell looks like a number, perhaps with a currency or a percent sign."""
    text = header_key(cell)
    return bool(_FIGURE_OR_EMPTY.fullmatch(text)) and any(map(str.isdigit, text))


def _shape(row: Sequence[Any]) -> tuple[tuple[int, bool], ...]:
    """Return the position of each filled cell, and whether it is a number."""
    return tuple((position, is_number(cell)) for position, cell in enumerate(row) if header_key(cell))


def _count_filled(row: Sequence[Any]) -> int:
    return sum(1 for cell in row if header_key(cell))


# Finding the totals and averages that people put under the rows.


def summary_rows(cells: pd.DataFrame) -> list[int]:
    """Return the numbers of the last rows that hold only figures and one word such as Average.

    A summary has at least two rows above it, and a word that also stands above it in its column is an ordinary value.
    """
    found: list[int] = []
    for position in reversed(range(2, len(cells))[-MAX_SUMMARY_ROWS:]):
        row = list(map(header_key, cells.iloc[position]))
        words = [(column, cell) for column, cell in enumerate(row) if not _FIGURE_OR_EMPTY.fullmatch(cell)]
        if len(words) != 1 or _count_filled(row) < 2:
            break
        column, word = words[0]
        if not _SUMMARY_WORD.fullmatch(word) or word in map(header_key, cells.iloc[:position, column]):
            break
        found.insert(0, cells.index[position])
    return found


def check_summaries(path: Path, cells: pd.DataFrame, summaries: Sequence[int]) -> None:
    """Refuse a row that only its word marks as a summary, since an answer or a review may be "Average" too."""
    above = cells.drop(summaries)
    for number in summaries:
        row = list(map(header_key, cells.loc[number]))
        word = next(filter(_SUMMARY_WORD.fullmatch, row))
        statistic = "sum" if re.search("sum|total", word) else "median" if "median" in word else "mean"
        figures = [(cell, _numbers(above.iloc[:, at])) for at, cell in enumerate(row) if cell and cell != word]
        agrees = all(_shows_rounded(cell, column.agg(statistic)) for cell, column in figures)
        is_unlike_data = any(_are_whole(column) and not _are_whole(_numbers([cell])) for cell, column in figures)
        if not agrees and not is_unlike_data:
            raise InputError(
                f"{path}, row {number}: {word!r} may be a summary, but its figures are not the {statistic} of the rows "
                "above. Delete the row if it is one, and else move it up."
            )


def _numbers(cells: Iterable[Any]) -> pd.Series:
    """Return the cells that are numbers, with a decimal point or comma and without their units."""
    texts = [header_key(cell).strip("$€£% ").replace(",", ".") for cell in cells]
    return pd.to_numeric(pd.Series(texts, dtype=object), errors="coerce").dropna()


def _are_whole(numbers: pd.Series) -> bool:
    return bool((numbers % 1 == 0).all())


def _shows_rounded(cell: str, value: float) -> bool:
    """Say whether a cell shows the value to as many decimals as it has. A whole number must be exact."""
    decimals = re.search(r"[.,](\d+)", cell)
    rounding = 0.5 * 10.0 ** -len(decimals[1]) if decimals else 0
    return any(abs(shown - value) <= rounding + 1e-9 * abs(value) for shown in _numbers([cell]))


# Writing a typed cell in a format that lacks its type.


def with_nulls(column: pd.Series) -> list[Any]:
    """Return a column's cells, with None for each missing one."""
    return column.astype(object).where(column.notna(), None).tolist() if column.hasnans else column.tolist()


def flattened(column: pd.Series) -> list[Any]:
    """Return a column's cells with lists, objects and bytes as text, for the formats that cannot hold those."""
    cells = with_nulls(column)
    if not any(issubclass(kind, list | dict | bytes) for kind in set(map(type, cells))):
        return cells
    return list(map(_flat_cell, cells))


def as_json(value: Any) -> str:
    """Return a value as strict JSON. What JSON has no type for is written as text."""
    try:
        return json.dumps(value, ensure_ascii=False, default=_as_string, allow_nan=False)
    except ValueError:
        return as_json(_with_finite_numbers(value))


def _flat_cell(cell: Any) -> Any:
    if isinstance(cell, list | dict):
        return as_json(cell)
    return _as_string(cell) if isinstance(cell, bytes) else cell


def _as_string(value: Any) -> str:
    """Return a value as a string. Bytes give their UTF-8 text, or their Base64 code if they are no text.

    >>> _as_string(b"a"), _as_string(bytes([255]))
    ('a', 'base64:/w==')
    """
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeError:
        return f"base64:{base64.b64encode(value).decode()}"


def _with_finite_numbers(value: Any) -> Any:
    """Replace NaN with null and infinity with its name, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _with_finite_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_with_finite_numbers, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


# The errors that several formats raise.


def never_computed(path: Path, row: int, name: str) -> InputError:
    return InputError(
        f"{path}, row {row}: {name} is a formula that was never computed. Open the workbook in a spreadsheet, and save "
        "it; or if that is a text which starts with =, write the table as .csv or .jsonl."
    )


def check_free(table: object, header: Iterable[Any], added: Collection[str]) -> None:
    """Refuse a table that has a column with one of the names that its output adds."""
    if taken := [name for name in header if name in added]:
        raise InputError(f"{table} already has a column {taken[0]!r}, which the output adds; rename or remove it.")


def too_large(path: Path) -> InputError:
    return InputError(f"{path} holds over {MAX_WHOLE_BYTES // 10**9} GB, and would be read into memory; split it.")


def too_wide(path: Path) -> InputError:
    return InputError(f"{path} has over {MAX_COLUMNS:,} columns, which is the limit.")


def _no_header(path: Path, columns: Sequence[str]) -> InputError:
    return InputError(f"{path} is empty or has no readable header; it needs the columns {list(columns)}.")


def _no_column(path: Path, header: Sequence[Any], columns: Sequence[str]) -> InputError:
    missing = next(name for name in columns if not has_columns(header, [name]))
    return InputError(
        f"{path} has no column {missing!r}; its header seems to be {_shortened(header)}. "
        "Rename the column, or name yours with the matching option, such as --text-column or --label-column."
    )


def _shortened(row: Sequence[Any]) -> list[str]:
    return [as_text(cell)[:40] for cell in row[:12]]
