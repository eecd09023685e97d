"""The commands that a message or a page tells its reader to run next."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from ddbias_llm.data.files import is_stream
from ddbias_llm.data.tables import Table
from ddbias_llm.labels.arguments import DEFAULT_SCORE_COLUMN, TypedTable
from ddbias_llm.labels.columns import SheetColumns
from ddbias_llm.labels.criteria import FLAG, flag_values

# What stands in a command for a table that is in no file.
SHEET, FILLED = "SHEET", "FILLED"
FIRST_TODO = Path("todo.xlsx")
DEFAULT_ENCODING = "utf-8"


class Command(NamedTuple):
    parts: list[str]  # such as a flag with its value, quoted for a shell
    placeholders: Sequence[str] = ()

    @classmethod
    def of(cls, name: str, files: Sequence[Path | str], flags: Mapping[str, Any]) -> "Command":
        """Write a command. A flag is repeated for a list, takes all of a tuple, and is left out for None or False.

        >>> print(Command.of("audit", ["my sheet.csv"], {"--scale": (1.0, 5.0), "--labels": ["a", "b"]}))
        ddbias audit 'my sheet.csv' --scale 1 5 --labels a --labels b
        """
        paths = [f"./{path}" if len(path) > 1 and path.startswith("-") else path for path in map(str, files)]
        parts = [shlex.join(["ddbias", name, *paths])]
        for flag, given in flags.items():
            for value in given if isinstance(given, list) else [given]:
                if value is not None and value is not False:
                    parts.append(shlex.join([flag, *_words(value)]))
        return cls(parts)

    def __str__(self) -> str:
        return " ".join(self.parts)


def next_round_command(table: Table, columns: SheetColumns, filled_sheets: Sequence[Table], k: int) -> Command | None:
    """Write the command for `k` more rows. A sheet without texts has none, since raters would have nothing to read."""
    if not columns.texts:
        return None
    sheet = _file_name(table) or SHEET
    rounds = [_file_name(filled) or f"{FILLED}_{number}" for number, filled in enumerate(filled_sheets, 1)]
    texts, context = _shown_columns(columns)
    raters = [name for name in columns.chosen_raters if any(file.has(name) for file in (table, *filled_sheets))]
    has_usual_scores = columns.criteria or list(columns.scores) == [DEFAULT_SCORE_COLUMN]
    flags = {
        "-k": k,
        "--text-column": [] if texts == ["text"] else texts,
        "--context-column": context,
        "--system-column": list(columns.systems),
        "--score-column": [] if has_usual_scores else list(columns.scores),
        "--group": columns.group,
        "--label-column": [] if columns.criteria else raters,
        FLAG: flag_values(columns.criteria),
        "--rater-column": columns.rater,
        "--labels": rounds,
        "--input-encoding": _unusual_encodings([table]),
        "--clean-encoding": _unusual_encodings(filled_sheets),
        "--output": unused_name(FIRST_TODO, taken=rounds),
    }
    files = zip([sheet, *rounds], [table, *filled_sheets], strict=True)
    placeholders = [name for name, file in files if not _file_name(file)]
    return Command.of("label", [sheet], flags)._replace(placeholders=placeholders)


def unused_name(path: Path, taken: Sequence[str] = ()) -> Path:
    """Return the path, or else the first of its successors that is free, such as todo-2.xlsx after todo.xlsx."""
    return next(name for name in _numbered(path) if not name.exists() and str(name) not in taken)


def _numbered(path: Path) -> Iterator[Path]:
    stem, dot, suffixes = path.name.partition(".")
    start, _, number = stem.rpartition("-")
    stem, first = (start, int(number) + 1) if start and number.isdecimal() else (stem, 2)
    yield path
    yield from (path.with_name(f"{stem}-{number}{dot}{suffixes}") for number in count(first))


def _words(value: Any) -> list[str]:
    values = () if value is True else value if isinstance(value, tuple) else (value,)
    return [f"{one:.12g}" if isinstance(one, float) else str(one) for one in values]


def _file_name(table: Table) -> str | None:
    """Return the name under which a table can be read again, unless it came from memory or through a pipe."""
    if isinstance(table, TypedTable) or str(table.path) == "-" or is_stream(table.path):
        return None
    return str(table.path)


def _shown_columns(columns: SheetColumns) -> tuple[list[str], str | None]:
    """Return the texts and the context. A prompt's further field, such as a question, can serve as the context."""
    sides = columns.sides
    fields = sorted(columns.texts, key=lambda field: field == "text" and sides == 1)
    names = [columns.texts[field] for field in fields]
    return names[-sides:], columns.context or next(iter(names[:-sides]), None)


def _unusual_encodings(tables: Sequence[Table]) -> list[str]:
    return sorted({table.encoding for table in tables} - {DEFAULT_ENCODING})
