"""The sheets and logs that a comparison is made from, and what they say where the user has said nothing."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ddbias_llm.auditing.arguments import TypedTable
from ddbias_llm.auditing.importers import import_logs
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.errors import InputError, warn
from ddbias_llm.io.tables import Table, read_table

SYSTEM, CONTEXT, GROUP = "system", "context", "group"  # the columns that are used without being named
INSPECT_SUFFIX = ".eval"
JSON_SUFFIXES = (".json", ".jsonl")  # of a sheet or of a log
SHARES, STARS = (0, 1), (1, 5)  # the usual scales


def read_sources(paths: Sequence[Path], needed: Sequence[str], metric: str | None, encoding: str) -> list[Table]:
    """Read each sheet or log as a table that has the `needed` columns. All logs give the same metric."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("A file is named twice, so its rows would count twice.")
    tables, has_logs = [], False
    for path in paths:
        table, refusal = _read_sheet(path, needed, encoding)
        if table is None:
            table, metric = _read_log(path, metric, refusal)
            has_logs = True
        if not len(table.cells):
            raise InputError(f"{path} has no rows.")
        for name in needed:
            table.position(name)  # This says so if the column is missing.
        tables.append(table)
    if metric is not None and not has_logs:
        raise InputError("--metric chooses among a log's metrics; for a sheet, name its --score-column.")
    return tables


def short_names(tables: Sequence[Table]) -> list[str]:
    """Name each file by its stem, or by its path where stems are equal."""
    stems = Counter(table.path.stem for table in tables)
    return [table.path.stem if stems[table.path.stem] == 1 else table.path.as_posix() for table in tables]


def with_systems(tables: Sequence[Table]) -> list[Table]:
    """Give each sheet that has no column of systems one with its file's name."""
    if len(tables) == 1 and not tables[0].has(SYSTEM):
        raise InputError(
            f"{tables[0].path} has no column {SYSTEM!r}; name the one that says which system gave each answer with "
            "--system-column, or give a file for each system."
        )
    return [
        table if table.has(SYSTEM) else replace(table, cells=table.cells.assign(**{SYSTEM: name}))
        for table, name in zip(tables, short_names(tables), strict=True)
    ]


def usual_column(tables: Sequence[Table], name: str, taken: Sequence[str]) -> str | None:
    """Return the name if every table has such a column, and it serves nothing else."""
    return name if name not in taken and all(table.has(name) for table in tables) else None


def guess_scale(tables: Sequence[Table], score: str, pattern: str | None, has_margin: bool) -> tuple[float, float]:
    """Return the scale on which the scores lie. An unusual one is too uncertain to take the default margin from."""
    scores = np.concatenate([ReplyReader(pattern=pattern).column(table.answers(score)) for table in tables])
    if np.isnan(scores).all():
        raise InputError(f"The column {score!r} has no number. Give its --scale, or its words with --choices.")
    low, high = math.floor(np.nanmin(scores)), math.ceil(np.nanmax(scores))
    if SHARES[0] <= low and high <= SHARES[1]:
        return SHARES
    if STARS[0] <= low and high <= STARS[1]:
        low, high = STARS
    elif low == high or not has_margin:
        raise InputError(f"The scores lie from {low} to {high}; give their --scale, and --label-range if that differs.")
    warn(f"No scale was given, so it is {low} to {high}, from the scores. Set --scale to be sure.")
    return low, high


def _read_sheet(path: Path, needed: Sequence[str], encoding: str) -> tuple[Table | None, str]:
    """Return the table. For a file that may be a log instead, return why it is no sheet."""
    if path.suffix.lower() == INSPECT_SUFFIX:
        return None, ""
    try:
        return read_table(path, needed, encoding), ""
    except InputError as error:
        if path.suffix.lower() not in JSON_SUFFIXES:
            raise
        return None, str(error)


def _read_log(path: Path, metric: str | None, why_no_sheet: str) -> tuple[Table, str]:
    """Return a log's rows as `ddbias import` writes them, and the metric that they have."""
    try:
        imported = import_logs([path], metric)
    except InputError as error:
        message = str(error) if str(path) in str(error) else f"{path}: {error}"
        is_of_a_tool = str(path) not in str(error)
        raise InputError(
            message if is_of_a_tool or not why_no_sheet else f"{message} As a sheet: {why_no_sheet}"
        ) from error
    rows = imported.rows.set_axis(imported.rows.index + 1)
    return TypedTable(path, rows), imported.metric
