"""What callers pass to `audit` and `draw_labels`, as tables and lists of names."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.data.files import is_pattern
from ddbias_llm.data.rows import as_items
from ddbias_llm.data.tables import Table, read_table
from ddbias_llm.data.tables.formats import files_of
from ddbias_llm.data.tables.text import TABLES, format_of
from ddbias_llm.errors import InputError
from ddbias_llm.findings import Finding
from ddbias_llm.labels.blind_sheet import ID, LABEL
from ddbias_llm.labels.filled import from_label_studio, is_label_file, label_table, read_entries
from ddbias_llm.learner import Indices

DEFAULT_SCORE_COLUMN = "judge"
DATASET_STATE = "state.json"  # A folder with this file is one table.

Names = str | Sequence[str]


class TypedTable(Table):
    """A caller's DataFrame. Unlike a file's cells, its values already have the types that are meant."""

    def answers(self, name: str, marks: set[str] | None = None, choices: Collection[str] = ()) -> pd.Series:
        cells = self.cells.iloc[:, self.position(name)] if self.has(name) else self.cells_of(name)
        return cells.rename(name)

    def values(self, names: Sequence[str]) -> pd.DataFrame:
        return pd.DataFrame({name: self.answers(name) for name in names})


@dataclass(frozen=True)
class ReadTable(TypedTable):
    """A table that was made of logs or of several files."""

    files: Sequence[Path] = ()
    flags: Mapping[str, Any] = field(default_factory=dict)  # with which a command reads those files in the same way


@dataclass(frozen=True)
class StackedTable(ReadTable):
    """Several files' rows as one table."""

    parts: Sequence[tuple[Table, Indices]] = ()  # each file, and the positions that its rows have here
    notes: Sequence[Finding] = ()  # on how they were put together


def as_names(given: Names | None, argument: str) -> list[str]:
    """Return the names of the columns that an argument gives, each once."""
    if given is None:
        return []
    names = [given] if isinstance(given, str) or not np.iterable(given) else list(given)
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{argument} takes the name of a column, or several; its values belong in the table.")
    return list(dict.fromkeys(names))


def chosen_raters(label: Names) -> list[str]:
    """Return the label columns that the caller chose. The default is no choice; a list of it alone is one."""
    return [] if isinstance(label, str) and label == LABEL else as_names(label, "label")


def as_table(source: Any, columns: Sequence[str]) -> Table:
    """Read a path, a DataFrame or rows with named fields as a table, which must have these columns."""
    if isinstance(source, str | os.PathLike):
        return read_table(Path(source).expanduser(), columns)
    table = source if isinstance(source, Table) else TypedTable(Path("The table"), _as_frame(source).copy())
    for name in columns:
        table.position(name)  # This says so if the column is missing.
    return table


def as_filled_sheets(labels: Any, encoding: str = "utf-8") -> list[Table]:
    """Read filled blind sheets and the labelling page's files: a path, a DataFrame or a list. A file counts once.

    A folder stands for all the files of labels in it.
    """
    if labels is None:
        return []
    sheets: dict[Path | int, Table] = {}
    for number, source in enumerate(labels if isinstance(labels, list | tuple) else [labels]):
        if isinstance(source, str | os.PathLike):
            given = Path(source).expanduser()
            for path in files_of_labels(given):
                if path.resolve() not in sheets:
                    sheets[path.resolve()] = _read_filled_sheet(path, encoding)
        elif isinstance(source, pd.DataFrame):
            sheets[id(source)] = TypedTable(Path(f"labels[{number}]"), source.reset_index(drop=True))
        else:
            raise InputError("labels takes filled blind sheets, as paths or DataFrames; label names a column.")
    return list(sheets.values())


def files_of_labels(path: Path) -> list[Path]:
    """Return the path, the matches of a pattern or, for a folder, the tables in it and in its subfolders.

    Hidden files and a spreadsheet's locks are passed over. Any other table must be one of labels, since to pass over a
    damaged one would lose them.
    """
    if is_pattern(path):
        return [file for inner in files_of(path) for file in files_of_labels(inner)]
    if not path.is_dir() or (path / DATASET_STATE).is_file():
        return [path]
    kept = [inner for inner in sorted(path.iterdir()) if is_a_table(inner) or _is_subfolder(inner)]
    return [file for inner in kept for file in files_of_labels(inner)]


def is_a_table(path: Path) -> bool:
    """Say whether a file of this name is read where it lies in a folder of labels."""
    return format_of(path) in TABLES and not path.name.startswith((".", "~$"))


def _is_subfolder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink() and not path.name.startswith((".", "__MACOSX"))


def _read_filled_sheet(path: Path, encoding: str) -> Table:
    if is_label_file(path):
        return label_table(path, read_entries(path))
    return from_label_studio(read_table(path, [ID], encoding))


def _as_frame(source: Any) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame):
        return source
    rows = as_items(source, "The table").tolist()
    if not all(isinstance(row, Mapping) for row in rows):
        raise InputError("The table must be a DataFrame, a file's path, or rows with named fields.")
    return pd.DataFrame(rows)
