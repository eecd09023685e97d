"""A sheet of judged rows, a few of them labelled: its columns, and what they mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from ddbias_llm.auditing.arguments import TypedTable
from ddbias_llm.auditing.labelling.blind_sheet import LABEL
from ddbias_llm.auditing.labelling.join import join_labels
from ddbias_llm.auditing.layouts import Layout
from ddbias_llm.auditing.systems import read_systems
from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import as_labels, as_text, check_within
from ddbias_llm.errors import InputError
from ddbias_llm.io.tables import Table
from ddbias_llm.io.tables.columns import InputColumns

MAX_SYSTEMS = 200


@dataclass(frozen=True)
class SheetColumns:
    layout: Layout
    texts: Mapping[str, str]  # the column that fills each field of the prompt
    scores: Sequence[str]
    systems: Sequence[str]  # none, or one for each side of a row
    context: str | None
    group: str | None
    covariates: Sequence[str]
    chosen_raters: Sequence[str]  # the columns of labels, if the user named any

    def __post_init__(self) -> None:
        if shared := set(self.raters) & set(self.unlabelled):
            raise InputError(f"The column {shared.pop()!r} cannot be the label and something else too.")

    @property
    def raters(self) -> Sequence[str]:
        return self.chosen_raters or [LABEL]

    @property
    def inputs(self) -> InputColumns:
        """The columns from which a score is corrected, apart from the system."""
        return InputColumns(self.texts, self.scores, self.context, self.covariates)

    @property
    def unlabelled(self) -> list[str]:
        """The columns that any sheet must have, also one without labels."""
        return [*self.inputs.names, *self.systems, *filter(None, [self.group])]

    @property
    def system_covariate(self) -> str | None:
        """The column of the system, if the correction may depend on it."""
        return self.systems[0] if self.systems and self.layout.system_is_covariate else None

    def needed(self, has_filled_sheets: bool) -> list[str]:
        """Return the columns that the audited sheet must have. Chosen raters may be in filled sheets instead."""
        return self.unlabelled if has_filled_sheets else [*self.unlabelled, *self.chosen_raters]


@dataclass(frozen=True)
class Sheet:
    table: Table
    columns: SheetColumns
    ratings: Array  # [rows, raters], mostly NaN
    has_joined_labels: bool  # whether some of those came from filled blind sheets
    systems: Indices  # [rows, sides], as codes
    system_names: list[Any]
    groups: Indices

    @classmethod
    def of(cls, table: Table, columns: SheetColumns, reader: ReplyReader, filled_sheets: Sequence[Table] = ()) -> Self:
        """Read a table's systems, groups and labels. `reader` turns a label into a number."""
        if not len(table.cells):
            raise InputError(f"{table.path} has no rows.")
        given = [(name, table.answers(name)) for name in columns.raters if table.has(name)]
        own_names = {name for name, _ in given}
        for name, labels in join_labels(table, filled_sheets, columns.chosen_raters).items():
            given.append((f"{name} (joined)" if name in own_names else name, labels))
        ratings = np.full((len(table.cells), len(given)), np.nan)
        for rater, (name, labels) in enumerate(given):
            ratings[:, rater] = _read_ratings(table, labels, reader, "label" if len(given) == 1 else repr(name))

        systems, names = read_systems(table, columns.systems)
        if len(names) > MAX_SYSTEMS:
            raise InputError(
                f"{columns.systems[0]!r} names {len(names):,} different systems; the limit is {MAX_SYSTEMS}."
            )
        return cls(table, columns, ratings, bool(filled_sheets), systems, names, _codes(table, columns.group))

    def __len__(self) -> int:
        return len(self.systems)

    @property
    def labels(self) -> Array:
        """Each row's mean over its raters, which is NaN in most rows."""
        return pd.DataFrame(self.ratings).mean(axis=1).to_numpy(float)

    @property
    def clusters(self) -> Indices:
        """Codes for the rows that are alike: their groups, or failing those their contexts."""
        return self.groups if self.columns.group else _codes(self.table, self.columns.context)

    def inputs(self, covariate_kinds: Mapping[str, str] | None = None) -> dict[str, Any]:
        """Return the rows' `texts`, `scores`, `context` and `covariates`. A fit says how each covariate is read."""
        inputs = replace(self.columns.inputs, kinds=covariate_kinds or {}).arguments(self.table)
        if column := self.columns.system_covariate:
            names = np.array([as_text(name) for name in self.system_names], dtype=object)
            covariates = pd.DataFrame(inputs["covariates"], self.table.cells.index)
            covariates[column] = names[self.systems[:, 0]]
            inputs["covariates"] = covariates
        return inputs


def _read_ratings(table: Table, labels: pd.Series, reader: ReplyReader, whose: str) -> Array:
    """Turn one rater's labels into numbers, which are NaN where the rater gave none."""
    filled = TypedTable(table.path, labels.to_frame(LABEL)).filled(LABEL).to_numpy()
    ratings = np.full(len(labels), np.nan)
    ratings[filled] = as_labels(labels[filled], reader, whose)
    check_within(ratings[filled], labels.index[filled], reader.low, reader.high)
    return ratings


def _codes(table: Table, column: str | None) -> Indices:
    """Give equal codes to the rows that have equal values. A row without a value is related to no other."""
    positions = np.arange(len(table.cells))
    if column is None:
        return positions
    values = table.column(column).str.strip()
    shared_codes = pd.factorize(values)[0]
    return pd.factorize(np.where(values == "", -1 - positions, shared_codes))[0]
