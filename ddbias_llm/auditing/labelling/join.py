"""The labels that people filled in on blind sheets, joined back to the sheet that the rows were drawn from."""

from collections.abc import Mapping, Sequence
from datetime import date, time

import numpy as np
import pandas as pd

from ddbias_llm.auditing.labelling.blind_sheet import ID, LABEL, shown_header
from ddbias_llm.auditing.labelling.given import GivenLabels, has_names, split_by_person
from ddbias_llm.auditing.labelling.ids import Found, RowId, find_rows, text_hashes
from ddbias_llm.auditing.labelling.label_table import RATER, LabelTable
from ddbias_llm.auditing.labelling.rater_columns import find_raters
from ddbias_llm.data.rows import as_text
from ddbias_llm.errors import InputError, warn
from ddbias_llm.io.tables import Table
from ddbias_llm.io.tables.header import header_key

FoundRows = Mapping[int, Found]  # For the number of a filled sheet's row, where its id leads in the judged sheet.


def join_labels(
    sheet: Table, filled_sheets: Sequence[Table], chosen_raters: Sequence[str], rater_column: str | None = None
) -> list[GivenLabels]:
    """Return the labels of each rater in each filled sheet, with their rows' positions in the judged `sheet`."""
    ids_by_file = [filled.column(ID).map(RowId.parse).dropna() for filled in filled_sheets]
    found = find_rows(sheet, (row_id for ids in ids_by_file for row_id in ids)) if filled_sheets else {}
    joined: list[GivenLabels] = []
    for filled, ids in zip(filled_sheets, ids_by_file, strict=True):
        rows = {number: found[row_id] for number, row_id in ids.items() if row_id in found}
        names = _rater_names(filled, rater_column)
        for column, labels in _labels_by_column(sheet, filled, rows, chosen_raters, names).items():
            positions = np.array([rows[number].position for number in labels.index], dtype=int)
            given = GivenLabels(filled.path, str(column).strip(), labels, positions)
            by_rater = [given] if names is None else split_by_person(given, names[labels.index])
            joined += map(_once_for_each_row, by_rater)
    return joined


def _rater_names(filled: Table, rater_column: str | None) -> pd.Series | None:
    """Return who gave each label, if the file says so. The labelling page's always does."""
    if isinstance(filled, LabelTable):
        return filled.column(RATER)
    return filled.column(rater_column) if rater_column and has_names(filled, rater_column) else None


def _labels_by_column(
    sheet: Table, filled: Table, rows: FoundRows, chosen_raters: Sequence[str], names: pd.Series | None
) -> dict[str, pd.Series]:
    """Check one filled sheet, and return its columns of labels. Where it has the raters' `names`, there is one."""
    if len(filled.cells) and not rows:
        raise _unknown_id(sheet, filled, filled.cells.index[0])
    shown_columns = dict.fromkeys(row.shown for row in rows.values())
    shown_headers = [[shown_header(sheet.cells.columns[column]) for column in columns] for columns in shown_columns]

    other_headers = [header for headers in shown_headers for header in headers]
    if names is not None:
        other_headers.append(str(names.name))
    raters = [name for name in chosen_raters if filled.has(name) and filled.filled(name).any()]
    raters = raters or find_raters(filled, other_headers)
    if not raters:
        raise InputError(f"{filled.path} holds no labels; fill in its column {LABEL!r}, and save it.")
    if names is not None and len(raters) > 1:
        raise InputError(
            f"{filled.path} has several columns of labels, {raters}, and {names.name!r} can name the raters of only "
            "one. Choose it with --label-column."
        )
    labels_by_column = {name: _given_labels(filled, name) for name in raters}

    labelled = sorted({number for labels in labels_by_column.values() for number in labels.index})
    for number in labelled:
        if number not in rows:
            raise _unknown_id(sheet, filled, number)
    for headers in shown_headers:
        if all(map(filled.has, headers)):
            _check_texts_beside_ids(filled, headers)
    if doubtful := [number for number in labelled if not rows[number].certain]:
        warn(
            f"{sheet.path} has changed, so {len(doubtful):,} labels of {filled.path} (first in row {doubtful[0]}) went "
            "to a row with the same texts that may not be the one drawn."
        )
    return labels_by_column


def _given_labels(filled: Table, rater: str) -> pd.Series:
    labels = filled.answers(rater)[filled.filled(rater)]
    for number, label in labels.items():
        if isinstance(label, date | time):
            raise InputError(
                f"{filled.path}, row {number}: {rater} is the date {label}, as a spreadsheet may read 4/5 or 3.5; "
                "type it again as a plain number."
            )
    return labels


def _check_texts_beside_ids(filled: Table, headers: Sequence[str]) -> None:
    """A spreadsheet may alter a text, but one that belongs to another id shows that not all columns were sorted."""
    hashes_in_ids = [row_id and row_id.texts for row_id in map(RowId.parse, filled.column(ID))]
    hashes_of_texts = text_hashes(filled.cells.iloc[:, [filled.position(header) for header in headers]]).tolist()
    drawn = set(hashes_in_ids)
    for number, in_id, of_text in zip(filled.cells.index, hashes_in_ids, hashes_of_texts, strict=True):
        if in_id not in (None, of_text) and of_text in drawn:
            raise InputError(
                f"{filled.path}, row {number}: the text belongs to another row's id. "
                "Some columns were sorted or pasted without the others; undo that."
            )


def _once_for_each_row(given: GivenLabels) -> GivenLabels:
    """Drop a rater's repeats. A row may be there twice, but only with the same label."""
    labels = given.labels
    first_number_at: dict[int, int] = {}
    for position, (number, label) in zip(given.positions, labels.items(), strict=True):
        earlier = first_number_at.setdefault(position, number)
        if header_key(labels[earlier]) != header_key(label):
            whose = f" from {given.person}" if given.person else ""
            advice = "" if given.person else ", give each rater a column or a file, or name them in a --rater-column"
            raise InputError(
                f"{given.path}, rows {earlier} and {number}: one row has two labels{whose}, "
                f"{as_text(labels[earlier])!r:.40} and {as_text(label)!r:.40}. Keep one{advice}."
            )
    return given.only(labels.index.isin(list(first_number_at.values())))


def _unknown_id(sheet: Table, filled: Table, number: int) -> InputError:
    text = filled.column(ID)[number]
    if not RowId.parse(text):
        return InputError(
            f"{filled.path}, row {number}: {text!r:.60} is not an id that `ddbias label` wrote; "
            "restore the id, or delete the row."
        )
    return InputError(
        f"{filled.path}, row {number}: no row of {sheet.path} has the id {text}. The labels were drawn from another "
        "sheet, or the row has since been deleted, its text or system edited, or a shown column renamed."
    )
