"""The one reader of judged sheets and logs. In its table, a group is one question and a name one system."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import as_text
from ddbias_llm.data.tables import Table, read_table
from ddbias_llm.data.tables.formats import are_parquet, files_of
from ddbias_llm.data.tables.table import header_key
from ddbias_llm.data.tables.text import TABLES
from ddbias_llm.errors import InputError, warn
from ddbias_llm.findings import Finding
from ddbias_llm.importers import QUESTION_GROUP, Log, choose_metric, read_log, sheet_of
from ddbias_llm.labels.arguments import ReadTable, StackedTable, TypedTable
from ddbias_llm.labels.blind_sheet import advice_on_words
from ddbias_llm.labels.columns import CONTEXT, GROUP, SYSTEM, SheetColumns, as_keys, key_codes
from ddbias_llm.labels.runs import score_cells
from ddbias_llm.learner import Indices

INSPECT_SUFFIX = ".eval"
JSON_SUFFIXES = (".json", ".jsonl")  # of a sheet or of a log
SHARES, STARS = (0, 1), (1, 5)  # the usual scales


def read_sources(
    paths: Sequence[Path],
    columns: SheetColumns,
    metric: str | None,
    encoding: str,
    system_from: Sequence[str] = (),
    needed: Sequence[str] = (),
) -> list[Table]:
    """Read the sheets and logs. Each of several gets a column of systems, and a single one has the `needed` columns."""
    paths = [file for path in paths for file in _sheets_and_logs(path)]
    needed = list(dict.fromkeys([*columns.unlabelled, *(needed if len(paths) == 1 else ())]))
    tables = _read_tables(paths, needed, metric, encoding, system_from)
    return tables if columns.systems or len(tables) == 1 else _with_systems(tables)


def _sheets_and_logs(path: Path) -> list[Path]:
    """Return the files of a folder or a pattern, as a shell would list them. A folder of Parquet files is one sheet."""
    files = files_of(path, (*TABLES, INSPECT_SUFFIX))
    return [path] if path.is_dir() and are_parquet(files) else files


def guess_scale(tables: Sequence[Table], score: str, pattern: str | None, has_label_range: bool) -> tuple[float, float]:
    """Return the usual scale on which the scores lie.

    A decision takes the scale's ends as the worst and the best that a label can be. So the scores' own span serves only
    where the labels have a range of their own.
    """
    scores = np.concatenate([ReplyReader(pattern=pattern).column(table.answers(score)) for table in tables])
    if np.isnan(scores).all():
        advice = advice_on_words(pd.concat([table.cells_of(score) for table in tables], ignore_index=True))
        raise InputError(f"The column {score!r} has no number. {advice or 'Give its --scale, or a --score-pattern.'}")
    low, high = math.floor(np.nanmin(scores)), math.ceil(np.nanmax(scores))
    if SHARES[0] <= low and high <= SHARES[1]:
        return SHARES
    if STARS[0] <= low and high <= STARS[1]:
        low, high = STARS
    elif low == high or not has_label_range:
        raise InputError(f"The scores lie from {low} to {high}; give their --scale, and --label-range if that differs.")
    warn(f"No scale was given, so it is {low} to {high}, from the scores. Set --scale to be sure.")
    return low, high


def stack(tables: Sequence[Table], columns: SheetColumns, reader: ReplyReader, compared: Collection[str] = ()) -> Table:
    """Put the tables below each other, whatever their order. `compared` names a baseline and a candidate.

    An answer that one system gives in several files is one row. It has its scores from the file that has most of the
    compared systems, since those must have had the same judge. Among equals it is the last file by name.
    """
    if len(tables) == 1:
        return tables[0]
    made = [table for table in tables if isinstance(table, ReadTable)]
    paths = [path for table in tables for path in (table.files if isinstance(table, ReadTable) else [table.path])]
    tables = sorted(
        tables, key=lambda table: (_count_compared(table, columns, compared), str(table.path)), reverse=True
    )
    path = Path(" and ".join(sorted(str(table.path) for table in tables)))
    cells = pd.concat([_cells(table, columns, reader) for table in tables])
    partial = [name for name in (CONTEXT, GROUP) if not all(table.has(name) for table in tables)]
    cells = cells.rename(
        columns={name: f"{name} (of some files)" for name in partial}
    )  # so that it is not used unasked
    cells.index = pd.Index([f"{number} of {table.path}" for table in tables for number in table.cells.index])
    files = np.repeat(np.arange(len(tables)), [len(table.cells) for table in tables])
    stacked = TypedTable(path, cells)
    if columns.group and columns.context:
        groups = _lined_up(files, as_keys(stacked, columns.group), as_keys(stacked, columns.context))
        cells[header_key(columns.group)] = groups

    originals = _first_copies(stacked, columns, files)
    notes = _take_scores(cells, columns, originals, [str(tables[file].path) for file in files])
    if len(columns.systems) == 1:
        names = _told_apart(stacked, columns, files, originals, _short_names(tables), compared)
        cells[header_key(columns.systems[0])] = names
        originals = np.where(names == names[originals], originals, np.arange(len(cells)))
    kept, positions = np.unique(originals, return_inverse=True)
    parts = [(table, positions[files == file]) for file, table in enumerate(tables)]
    about: dict[str, Any] = {"files": paths, "flags": made[0].flags if made else {}, "parts": parts, "notes": notes}
    encoding = next((table.encoding for table in tables if not isinstance(table, ReadTable)), tables[0].encoding)
    return StackedTable(path, cells.iloc[kept], encoding=encoding, **about)


def _read_tables(
    paths: Sequence[Path], needed: Sequence[str], metric: str | None, encoding: str, system_from: Sequence[str]
) -> list[Table]:
    """Read each sheet or log as a table that has the `needed` columns. All logs give the same metric.

    Inspect's logs make one table, since one system may have several of them.
    """
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("A file is named twice, so its rows would count twice.")
    tables: dict[Path, Table] = {}
    logs, flags = [], {"--metric": metric, "--system-from": list(system_from)}
    for path in paths:
        table, refusal = _read_sheet(path, needed, encoding)
        if table is None:
            log, metric = _read_log(path, metric, system_from, refusal)
            logs.append(log)
        else:
            tables[path] = table

    of_tasks = [log for log in logs if log.run.task]
    for together in filter(None, [of_tasks, *([log] for log in logs if not log.run.task)]):
        tables[together[0].path] = _as_table(together, metric, system_from, flags)
    for table in tables.values():
        if not len(table.cells):
            raise InputError(f"{table.path} has no rows.")
        for name in needed:
            table.position(name)  # This says so if the column is missing.
    return [tables[path] for path in paths if path in tables]


def _short_names(tables: Sequence[Table]) -> list[str]:
    """Name each file by its stem, or by its path where stems are equal."""
    stems = Counter(table.path.stem for table in tables)
    return [table.path.stem if stems[table.path.stem] == 1 else table.path.as_posix() for table in tables]


def _with_systems(tables: Sequence[Table]) -> list[Table]:
    """Give each sheet that has no column of systems one with its file's name."""
    return [
        table if table.has(SYSTEM) else replace(table, cells=table.cells.assign(**{SYSTEM: name}))
        for table, name in zip(tables, _short_names(tables), strict=True)
    ]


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


def _as_table(logs: Sequence[Log], metric: str | None, system_from: Sequence[str], flags: dict[str, Any]) -> Table:
    """Return the rows of logs as `ddbias import` writes them."""
    rows = sheet_of(logs, metric, system_from).rows
    paths = [log.path for log in logs]
    return ReadTable(Path(" and ".join(map(str, paths))), rows.set_axis(rows.index + 1), files=paths, flags=flags)


def _count_compared(table: Table, columns: SheetColumns, compared: Collection[str]) -> int:
    return len(set(compared) & {name for column in columns.systems for name in as_keys(table, column)})


def _cells(table: Table, columns: SheetColumns, reader: ReplyReader) -> pd.DataFrame:
    """Return a table's cells under plain headers. Its numbers are read here, since files may write them differently."""
    cells = table.cells.rename(columns=header_key).astype(object)
    cells = cells.loc[:, ~cells.columns.duplicated()]
    read = {header_key(name): table.column(name) for name in columns.unlabelled}
    read |= {header_key(name): table.values([name])[name] for name in columns.covariates}
    read |= {header_key(name): score_cells(table, name, reader).astype(object) for name in columns.scores}
    return cells.assign(**read)


def _first_copies(table: Table, columns: SheetColumns, files: Indices) -> Indices:
    """Return for each row the first one that has its system's answer to its question. A file's own repeats stay."""
    each, questions = pd.Series(range(len(files))), list(filter(None, [columns.context, columns.group]))
    if not (questions and columns.texts):
        return each.to_numpy()
    answers = key_codes(table, [*columns.systems, *questions, *columns.texts.values()])
    return each.groupby([answers, each.groupby([answers, files]).cumcount()]).transform("first").to_numpy()


def _take_scores(cells: pd.DataFrame, columns: SheetColumns, originals: Indices, paths: Sequence[str]) -> list[Finding]:
    """Give each copy of an answer its original's scores, and say how many answers had others."""
    if not columns.scores:
        return []
    headers = [header_key(name) for name in columns.scores]
    scores = cells[headers].to_numpy()
    texts = cells[headers[0]].map(as_text).to_numpy()
    rescored = np.unique(originals[texts != texts[originals]])
    cells[headers] = scores[originals]
    if not len(rescored):
        return []
    files = " or ".join(sorted({paths[row] for row in rescored}))
    return [Finding.of("rescored answers", count=len(rescored), files=files)]


def _lined_up(files: Indices, groups: np.ndarray, contexts: np.ndarray) -> Indices:
    """Give one code to the groups of different files that share a context, however each file has numbered them."""
    rows = pd.DataFrame({"file": files, "group": groups, "context": pd.factorize(contexts)[0]})
    rows["alone"] = np.where((groups == "") & (contexts == ""), rows.index, -1)
    rows["ungrouped"] = rows["context"].where(groups == "", -1)
    in_file = rows.groupby(["file", "group", "ungrouped", "alone"]).ngroup().to_numpy()

    # A context that several groups of one file have, such as an empty one, links only groups of the same name.
    groups_in_file = rows.groupby(["file", "context"])["group"].transform("nunique")
    is_vague = (groups_in_file.groupby(rows["context"]).transform("max") > 1) | (contexts == "")
    links = rows.assign(group=rows["group"].where(is_vague, "")).groupby(["context", "group", "alone"]).ngroup()

    # An imported group is named by its question, so it holds also where the contexts show different documents.
    imported = np.flatnonzero([bool(QUESTION_GROUP.fullmatch(group)) for group in groups])

    count = len(rows)
    starts = np.concatenate([in_file, in_file[imported]])
    ends = np.concatenate([count + links.to_numpy(), 2 * count + pd.factorize(groups[imported])[0]])
    edges = sparse.coo_array((np.ones(len(starts)), (starts, ends)), shape=(3 * count, 3 * count))
    return connected_components(edges, directed=False)[1][in_file]


def _told_apart(
    table: Table,
    columns: SheetColumns,
    files: Indices,
    originals: Indices,
    file_names: Sequence[str],
    compared: Collection[str],
) -> np.ndarray:
    """Return the rows' systems. Where one name gave other answers in another file, each file's name is added to it.

    If just one file has both of the compared systems, its names stay as they are. Where another file repeats a
    system's answers, its further questions are an earlier run's, and not ones that the candidate has left out.
    """
    systems = as_keys(table, columns.systems[0])
    rows = pd.DataFrame({"system": systems, "file": files})
    questions = [name for name in (columns.context, columns.group) if name]
    if questions and columns.texts:
        rows["question"], rows["answer"] = key_codes(table, questions), key_codes(table, list(columns.texts.values()))
        all_answers = rows.groupby(["system", "question"])["answer"].transform("nunique")
        answers_in_file = rows.groupby(["system", "question", "file"])["answer"].transform("nunique")
        has_changed = (answers_in_file < all_answers).groupby(systems).transform("any").to_numpy()
    else:
        has_changed = rows.groupby("system")["file"].transform("nunique").to_numpy() > 1

    with_both = [file for file, names in rows.groupby("file")["system"] if set(compared) <= set(names)]
    if len(with_both) == 1:
        is_repeat = pd.Series(files[originals] == with_both[0])
        is_retired = is_repeat.groupby([systems, files]).transform("any") & ~is_repeat
        has_changed = (has_changed | is_retired.to_numpy()) & (files != with_both[0])
    suffixes = np.array([f" ({name})" for name in file_names], object)
    return np.where(has_changed, systems + suffixes[files], systems)
