"""Several files' rows as one table, in which a group is one question and a name is one system."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ddbias_llm.auditing.arguments import TypedTable
from ddbias_llm.auditing.columns import SheetColumns
from ddbias_llm.auditing.importers import QUESTION_GROUP
from ddbias_llm.auditing.weekly.sources import short_names
from ddbias_llm.core.learner import Indices
from ddbias_llm.io.tables import Table
from ddbias_llm.io.tables.header import header_key


def stack(tables: Sequence[Table], columns: SheetColumns, compared: Collection[str]) -> Table:
    """Put the tables below each other, in their order. `compared` names the baseline and the candidate."""
    cells = pd.concat([_cells(table, columns) for table in tables])
    stacked = TypedTable(Path(" and ".join(str(table.path) for table in tables)), cells)
    if len(tables) == 1:
        return stacked
    cells.index = pd.Index([f"{number} of {table.path}" for table in tables for number in table.cells.index])
    files = np.repeat(np.arange(len(tables)), [len(table.cells) for table in tables])
    if columns.group and columns.context:
        groups = _lined_up(files, _texts(stacked, columns.group), _texts(stacked, columns.context))
        cells[header_key(columns.group)] = groups
    if len(columns.systems) == 1:
        cells[header_key(columns.systems[0])] = _told_apart(stacked, columns, files, short_names(tables), compared)
    return stacked


def _cells(table: Table, columns: SheetColumns) -> pd.DataFrame:
    """Return a table's cells under plain headers. Its numbers are read here, since files may write them differently."""
    cells = table.cells.rename(columns=header_key).astype(object)
    cells = cells.loc[:, ~cells.columns.duplicated()]
    read = {header_key(name): table.column(name) for name in columns.unlabelled if name not in columns.scores}
    for name in (*columns.scores, *filter(table.has, columns.raters)):
        read[header_key(name)] = table.answers(name).astype(object)
    return cells.assign(**read)


def _texts(table: Table, column: str) -> np.ndarray:
    return table.column(column).str.strip().to_numpy(object)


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
    table: Table, columns: SheetColumns, files: Indices, file_names: Sequence[str], compared: Collection[str]
) -> np.ndarray:
    """Return the rows' systems. Where one name gave other answers in another file, each file's name is added to it.

    If just one file has both of the compared systems, its names stay as they are.
    """
    systems = _texts(table, columns.systems[0])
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
        has_changed = has_changed & (files != with_both[0])
    suffixes = np.array([f" ({name})" for name in file_names], object)
    return np.where(has_changed, systems + suffixes[files], systems)


def _codes(table: Table, names: Sequence[str]) -> Indices:
    values = pd.DataFrame({number: _texts(table, name) for number, name in enumerate(names)})
    return values.groupby(list(values), sort=False).ngroup().to_numpy()
