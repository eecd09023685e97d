"""One sheet of judged rows, a few of them labelled, read for an audit."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import as_items, as_labels, as_text, check_within
from ddbias_llm.errors import InputError
from ddbias_llm.io.tables import Table, read_table
from ddbias_llm.io.tables.columns import InputColumns

ALL, UNNAMED = "all", "(no system)"
MAX_SYSTEMS = 200


@dataclass(frozen=True)
class SheetColumns:
    """Those besides the labels."""

    texts: Mapping[str, str]  # the column that fills each field of the prompt
    scores: Sequence[str]
    systems: Sequence[str]  # none, one, or two for pairs
    context: str | None
    group: str | None
    covariates: Sequence[str]

    @property
    def inputs(self) -> InputColumns:
        return InputColumns(self.texts, self.scores, self.context, self.covariates)

    @property
    def names(self) -> list[str]:
        return [*self.inputs.names, *self.systems, *filter(None, [self.group])]


class _Frame(Table):
    """A caller's DataFrame, whose types are meant as they are."""

    def answers(self, name: str, marks: set[str] | None = None) -> pd.Series:
        return (self.cells.iloc[:, self.position(name)] if self.has(name) else self.cells_of(name)).rename(name)

    def values(self, names: Sequence[str]) -> pd.DataFrame:
        return pd.DataFrame({name: self.answers(name) for name in names})


def as_sheet_table(source: Any, columns: Sequence[str]) -> Table:
    """From a path, a DataFrame, or what pandas makes one of."""
    if isinstance(source, str | os.PathLike):
        return read_table(Path(source).expanduser(), columns)
    if not isinstance(source, Table):
        if not isinstance(source, pd.DataFrame):
            rows = as_items(source, "The table").tolist()
            if not all(isinstance(row, Mapping) for row in rows):
                raise InputError("The table must be a DataFrame, a file's path, or rows with named fields.")
            source = pd.DataFrame(rows)
        source = _Frame(Path("The table"), source.copy())
    for name in columns:
        source.position(name)  # which says so if it is missing
    return source


@dataclass(frozen=True)
class Sheet:
    table: Table
    columns: SheetColumns
    ratings: Array  # [rows, raters], mostly NaN
    sides: Indices  # [rows, 1 or 2], each row's system or pair of systems
    names: list[Any]  # of the systems
    groups: Indices

    @classmethod
    def of(cls, table: Table, columns: SheetColumns, raters: pd.DataFrame, reader: ReplyReader) -> Self:
        """`raters` has a column of labels for each, as they were given."""
        if not len(table.cells):
            raise InputError(f"{table.path} has no rows.")
        ratings, given = np.full(raters.shape, np.nan), _Frame(table.path, raters)
        for number, name in enumerate(raters):
            filled = given.filled(name).to_numpy()
            labels = raters[name][filled]
            ratings[filled, number] = as_labels(labels, reader, "label" if raters.shape[1] == 1 else f"{name!r}")
            check_within(ratings[filled, number], labels.index, reader.low, reader.high)
        return cls(table, columns, ratings, *_systems(table, columns.systems), _codes(table, columns.group))

    def __len__(self) -> int:
        return len(self.sides)

    @property
    def labels(self) -> Array:
        """The raters' mean."""
        return pd.DataFrame(self.ratings).mean(axis=1).to_numpy(float)

    @property
    def clusters(self) -> Indices:
        """Of rows that are alike: the groups, or failing those the contexts."""
        return self.groups if self.columns.group else _codes(self.table, self.columns.context)

    def arguments(self, kinds: Mapping[str, str] | None = None) -> dict[str, Any]:
        """Those of `predict`, with a single system as a covariate. `kinds` are the covariates' in a fit."""
        arguments = replace(self.columns.inputs, kinds=kinds or {}).arguments(self.table)
        if len(self.columns.systems) == 1:
            systems = np.array([as_text(name) for name in self.names], dtype=object)[self.sides[:, 0]]
            others = pd.DataFrame(arguments["covariates"], self.table.cells.index)
            arguments["covariates"] = others.assign(**{self.columns.systems[0]: systems})
        return arguments


def _systems(table: Table, columns: Sequence[str]) -> tuple[Indices, list[Any]]:
    if not columns:
        return np.zeros((len(table.cells), 1), int), [ALL]
    codes, names = pd.factorize(pd.concat([table.column(name).str.strip() for name in columns]))
    if len(names) > MAX_SYSTEMS:
        raise InputError(f"{columns[0]!r} names {len(names):,} different systems; the limit is {MAX_SYSTEMS}.")
    cells = np.concatenate([table.cells_of(name).to_numpy(object) for name in columns])
    # A system that is a number stays one, so that the caller finds it under that.
    given = zip(names, cells[np.unique(codes, return_index=True)[1]], strict=True)
    own = [cell if name and isinstance(cell, int | float) else name or UNNAMED for name, cell in given]
    return codes.reshape(len(columns), -1).T, own


def _codes(table: Table, column: str | None) -> Indices:
    """A row without a value is related to no other."""
    own = np.arange(len(table.cells))
    if column is None:
        return own
    values = table.column(column).str.strip()
    return pd.factorize(np.where(values == "", -1 - own, pd.factorize(values)[0]))[0]
