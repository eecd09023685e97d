"""The `ddbias label` command that draws another round of labels for an audited sheet."""

import shlex
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from ddbias_llm.data.files import is_stream
from ddbias_llm.data.tables import Table
from ddbias_llm.labels.arguments import TypedTable
from ddbias_llm.labels.columns import SheetColumns
from ddbias_llm.labels.criteria import FLAG, flag_values

# What stands in the command for a table that is in no file.
SHEET, FILLED = "SHEET", "FILLED"
DEFAULT_ENCODING = "utf-8"


class Command(NamedTuple):
    parts: list[str]  # such as a flag with its value, quoted for a shell
    placeholders: list[str]


def next_round_command(table: Table, columns: SheetColumns, filled_sheets: Sequence[Table], k: int) -> Command | None:
    """Write the command for `k` more rows. A sheet without texts has none, since raters would have nothing to read."""
    if not columns.texts:
        return None
    sheet = _file_name(table) or SHEET
    rounds = [_file_name(filled) or f"{FILLED}_{number}" for number, filled in enumerate(filled_sheets, 1)]
    texts, context = _shown_columns(columns)
    raters = [name for name in columns.chosen_raters if any(file.has(name) for file in (table, *filled_sheets))]
    values_of = {
        "--text-column": [] if texts == ["text"] else texts,
        "--context-column": [context] if context else [],
        "--system-column": list(columns.systems),
        "--label-column": [] if columns.criteria else raters,
        FLAG: flag_values(columns.criteria),
        "--rater-column": [columns.rater] if columns.rater else [],
        "--labels": rounds,
        "--input-encoding": _unusual_encodings([table]),
        "--clean-encoding": _unusual_encodings(filled_sheets),
        "--output": [next(name for name in _output_names() if not Path(name).exists() and name not in rounds)],
    }
    flags = [f"{flag} {shlex.quote(value)}" for flag, values in values_of.items() for value in values]
    files = zip([sheet, *rounds], [table, *filled_sheets], strict=True)
    placeholders = [name for name, file in files if not _file_name(file)]
    return Command([f"ddbias label {shlex.quote(sheet)} -k {k}", *flags], placeholders)


def _file_name(table: Table) -> str | None:
    """Return the name under which a table can be read again, unless it came from memory or through a pipe."""
    if isinstance(table, TypedTable) or str(table.path) == "-" or is_stream(table.path):
        return None
    return str(table.path)


def _shown_columns(columns: SheetColumns) -> tuple[list[str], str | None]:
    """Return the texts and the context. A prompt's further field, such as a question, can serve as the context."""
    sides = 2 if columns.layout.has_position else 1
    fields = sorted(columns.texts, key=lambda field: field == "text" and sides == 1)
    names = [columns.texts[field] for field in fields]
    return names[-sides:], columns.context or next(iter(names[:-sides]), None)


def _unusual_encodings(tables: Sequence[Table]) -> list[str]:
    return sorted({table.encoding for table in tables} - {DEFAULT_ENCODING})


def _output_names() -> Iterator[str]:
    yield "todo.xlsx"
    yield from (f"todo-{number}.xlsx" for number in count(2))
