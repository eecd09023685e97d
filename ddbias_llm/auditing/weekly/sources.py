"""The sheets and logs that a comparison is made from, and what they say where the user has said nothing."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ddbias_llm.auditing.arguments import TypedTable
from ddbias_llm.auditing.columns import USUAL_COLUMNS
from ddbias_llm.auditing.importers import Log, choose_metric, read_log, sheet_of
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.errors import InputError, warn
from ddbias_llm.io.tables import Table, read_table

SYSTEM = USUAL_COLUMNS["systems"]
INSPECT_SUFFIX = ".eval"
JSON_SUFFIXES = (".json", ".jsonl")  # of a sheet or of a log
SHARES, STARS = (0, 1), (1, 5)  # the usual scales


class Roles(NamedTuple):
    """The columns that a comparison reads, by what they are for."""

    texts: Sequence[str]
    scores: Sequence[str]
    systems: Sequence[str]
    context: str | None
    group: str | None

    @property
    def names(self) -> list[str]:
        return [*self.texts, *self.scores, *self.systems, *filter(None, [self.context, self.group])]


def read_sources(
    paths: Sequence[Path], named: Roles, metric: str | None, encoding: str, system_from: Sequence[str] = ()
) -> list[Table]:
    """Read the sheets and logs. Unless its column is named, each has a column of systems."""
    tables = _read_tables(paths, named.names, metric, encoding, system_from)
    return tables if named.systems else _with_systems(tables)


def _read_tables(
    paths: Sequence[Path], needed: Sequence[str], metric: str | None, encoding: str, system_from: Sequence[str]
) -> list[Table]:
    """Read each sheet or log as a table that has the `needed` columns. All logs give the same metric.

    Inspect's logs make one table, since one system may have several of them.
    """
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("A file is named twice, so its rows would count twice.")
    tables: dict[Path, Table] = {}
    logs = []
    for path in paths:
        table, refusal = _read_sheet(path, needed, encoding)
        if table is None:
            log, metric = _read_log(path, metric, system_from, refusal)
            logs.append(log)
        else:
            tables[path] = table
    if metric is not None and not logs:
        raise InputError("--metric chooses among a log's metrics; for a sheet, name its --score-column.")
    if system_from and not logs:
        raise InputError("--system-from chooses among a log's fields; for a sheet, name its --system-column.")

    of_tasks = [log for log in logs if log.run.task]
    for together in filter(None, [of_tasks, *([log] for log in logs if not log.run.task)]):
        tables[together[0].path] = _as_table(together, metric, system_from)
    for table in tables.values():
        if not len(table.cells):
            raise InputError(f"{table.path} has no rows.")
        for name in needed:
            table.position(name)  # This says so if the column is missing.
    return [tables[path] for path in paths if path in tables]


def short_names(tables: Sequence[Table]) -> list[str]:
    """Name each file by its stem, or by its path where stems are equal."""
    stems = Counter(table.path.stem for table in tables)
    return [table.path.stem if stems[table.path.stem] == 1 else table.path.as_posix() for table in tables]


def _with_systems(tables: Sequence[Table]) -> list[Table]:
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


def guess_scale(tables: Sequence[Table], score: str, pattern: str | None, has_label_range: bool) -> tuple[float, float]:
    """Return the usual scale on which the scores lie.

    A decision takes the scale's ends as the worst and the best that a label can be. So the scores' own span serves only
    where the labels have a range of their own.
    """
    scores = np.concatenate([ReplyReader(pattern=pattern).column(table.answers(score)) for table in tables])
    if np.isnan(scores).all():
        raise InputError(f"The column {score!r} has no number. Give its --scale, or its words with --choices.")
    low, high = math.floor(np.nanmin(scores)), math.ceil(np.nanmax(scores))
    if SHARES[0] <= low and high <= SHARES[1]:
        return SHARES
    if STARS[0] <= low and high <= STARS[1]:
        low, high = STARS
    elif low == high or not has_label_range:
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


def _read_log(path: Path, metric: str | None, system_from: Sequence[str], why_no_sheet: str) -> tuple[Log, str]:
    """Return a log, and the full name of the metric that it gives."""
    try:
        log = read_log(path, system_from)
    except InputError as error:
        if not why_no_sheet:
            raise
        raise InputError(f"{error} As a sheet: {why_no_sheet}") from error
    try:
        return log, choose_metric(log.answers, metric)[0]
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _as_table(logs: Sequence[Log], metric: str | None, system_from: Sequence[str]) -> Table:
    """Return the rows of logs as `ddbias import` writes them."""
    rows = sheet_of(logs, metric, system_from).rows
    return TypedTable(Path(" and ".join(str(log.path) for log in logs)), rows.set_axis(rows.index + 1))
