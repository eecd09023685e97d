"""All the labels that a judged sheet has so far, in its own columns and in filled blind sheets."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ddbias_llm.auditing.labelling.blind_sheet import LABEL
from ddbias_llm.auditing.labelling.given import GivenLabels, has_names, split_by_person
from ddbias_llm.auditing.labelling.join import join_labels
from ddbias_llm.auditing.labelling.label_table import LabelTable
from ddbias_llm.errors import InputError, warn
from ddbias_llm.io.tables import Table
from ddbias_llm.io.tables.header import header_key


class KnownLabels(NamedTuple):
    in_sheet: list[GivenLabels]
    joined: list[GivenLabels]


def gather_labels(
    table: Table, filled_sheets: Sequence[Table], chosen_raters: Sequence[str], rater_column: str | None
) -> KnownLabels:
    """Collect the labels. `chosen_raters` are columns of labels, and `rater_column` says who gave each label.

    A table without filled sheets may lack those columns, as a later sheet that is checked for drift does.
    """
    if rater_column is not None:
        _check_rater_column(table, filled_sheets, chosen_raters, rater_column)
    in_sheet = list(_labels_in_sheet(table, chosen_raters or [LABEL], rater_column))
    joined = join_labels(table, filled_sheets, chosen_raters, rater_column)
    if filled_sheets:
        _check_chosen_raters(table, filled_sheets, chosen_raters, joined)
    return KnownLabels(in_sheet, joined)


def no_such_column(table: Table, filled_sheets: Sequence[Table], name: str) -> InputError:
    columns_by_file = [f"{file.path} has {list(file.cells.columns)}" for file in (table, *filled_sheets)]
    return InputError(f"There is no column {name!r}: {'; '.join(columns_by_file)}.")


def _labels_in_sheet(table: Table, columns: Sequence[str], rater_column: str | None) -> Iterator[GivenLabels]:
    for column in filter(table.has, columns):
        positions = np.flatnonzero(table.filled(column))
        if not len(positions):
            continue
        given = GivenLabels(table.path, column, table.answers(column).iloc[positions], positions)
        if rater_column is not None and has_names(table, rater_column):
            labelled_rows = Table(table.path, table.cells.iloc[positions])
            yield from split_by_person(given, labelled_rows.column(rater_column))
        else:
            yield given


def _check_rater_column(
    table: Table, filled_sheets: Sequence[Table], chosen_raters: Sequence[str], rater_column: str
) -> None:
    if len(chosen_raters) > 1:
        raise InputError(
            "rater (--rater-column) says who gave each label of one label column, "
            f"but there are several: {list(chosen_raters)}. Give one or the other."
        )
    if header_key(rater_column) in map(header_key, chosen_raters or [LABEL]):
        raise InputError(f"The column {rater_column!r} cannot hold both the labels and the raters' names.")
    with_names = (isinstance(file, LabelTable) or has_names(file, rater_column) for file in (table, *filled_sheets))
    if filled_sheets and not any(with_names):
        raise no_such_column(table, filled_sheets, rater_column)


def _check_chosen_raters(
    table: Table, filled_sheets: Sequence[Table], chosen_raters: Sequence[str], joined: Sequence[GivenLabels]
) -> None:
    """Refuse a name that no file has, since a typing mistake would lose a rater's labels."""
    joined_columns = {header_key(given.column) for given in joined}
    for name in chosen_raters:
        if table.has(name) or header_key(name) in joined_columns:
            continue
        if any(filled.has(name) for filled in filled_sheets):
            warn(f"The column {name!r} holds no labels yet.")
        elif len(chosen_raters) == 1 and joined_columns == {LABEL}:
            warn(f"No file has a column {name!r}, so the only labels are those in the filled sheets' {LABEL!r}.")
        else:
            raise no_such_column(table, filled_sheets, name)
