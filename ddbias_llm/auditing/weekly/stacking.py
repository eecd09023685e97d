"""Several files' rows as one table, in which a group is one question and a name is one system."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ddbias_llm.auditing.arguments import StackedTable, TypedTable
from ddbias_llm.auditing.columns import SheetColumns
from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.importers import QUESTION_GROUP
from ddbias_llm.auditing.systems import as_keys
from ddbias_llm.auditing.weekly.sources import short_names
from ddbias_llm.core.learner import Indices
from ddbias_llm.data.rows import as_text
from ddbias_llm.io.tables import Table
from ddbias_llm.io.tables.header import header_key


def stack(tables: Sequence[Table], columns: SheetColumns, compared: Collection[str]) -> tuple[Table, list[Finding]]:
    """Put the tables below each other, whatever their order. `compared` names the baseline and the candidate.

    An answer that one system gives in several files is one row. It has its scores from the file that has most of the
    compared systems, since those must have had the same judge.
    """
    if len(tables) == 1:
        return tables[0], []
    tables = sorted(
        tables, key=lambda table: (_count_compared(table, columns, compared), str(table.path)), reverse=True
    )
    path = Path(" and ".join(sorted(str(table.path) for table in tables)))
    cells = pd.concat([_cells(table, columns) for table in tables])
    cells.index = pd.Index([f"{number} of {table.path}" for table in tables for number in table.cells.index])
    files = np.repeat(np.arange(len(tables)), [len(table.cells) for table in tables])
    stacked = TypedTable(path, cells)
    if columns.group and columns.context:
        groups = _lined_up(files, as_keys(stacked, columns.group), as_keys(stacked, columns.context))
        cells[header_key(columns.group)] = groups

    originals = _first_copies(stacked, columns, files)
    notes = _take_scores(cells, columns, originals, [str(tables[file].path) for file in files])
    if len(columns.systems) == 1:
        names = _told_apart(stacked, columns, files, originals, short_names(tables), compared)
        cells[header_key(columns.systems[0])] = names
        originals = np.where(names == names[originals], originals, np.arange(len(cells)))
    kept, positions = np.unique(originals, return_inverse=True)
    parts = [(table, positions[files == file]) for file, table in enumerate(tables)]
    return StackedTable(path, cells.iloc[kept], parts=parts), notes


def _count_compared(table: Table, columns: SheetColumns, compared: Collection[str]) -> int:
    return len(set(compared) & {name for column in columns.systems for name in as_keys(table, column)})


def _cells(table: Table, columns: SheetColumns) -> pd.DataFrame:
    """Return a table's cells under plain headers. Its numbers are read here, since files may write them differently."""
    cells = table.cells.rename(columns=header_key).astype(object)
    cells = cells.loc[:, ~cells.columns.duplicated()]
    read = {header_key(name): table.column(name) for name in columns.unlabelled}
    read |= {header_key(name): table.answers(name).astype(object) for name in columns.scores}
    return cells.assign(**read)


def _first_copies(table: Table, columns: SheetColumns, files: Indices) -> Indices:
    """Return for each row the first one that has its system's answer to its question. A file's own repeats stay."""
    each, questions = pd.Series(range(len(files))), list(filter(None, [columns.context, columns.group]))
    if not (questions and columns.texts):
        return each.to_numpy()
    answers = _codes(table, [*columns.systems, *questions, *columns.texts.values()])
    return each.groupby([answers, each.groupby([answers, files]).cumcount()]).transform("first").to_numpy()


def _take_scores(cells: pd.DataFrame, columns: SheetColumns, originals: Indices, paths: Sequence[str]) -> list[Finding]:
    """Give each copy of an answer its original's scores, and say how many answers had others."""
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
        rows["question"], rows["answer"] = _codes(table, questions), _codes(table, list(columns.texts.values()))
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


def _codes(table: Table, names: Sequence[str]) -> Indices:
    values = pd.DataFrame({number: as_keys(table, name) for number, name in enumerate(names)})
    return values.groupby(list(values), sort=False).ngroup().to_numpy()
