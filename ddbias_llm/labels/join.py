"""The one join: every label that a sheet has so far, in its own columns and in filled sheets, led to its row.

The labels stay as they were typed. `ratings.py` turns them into numbers and says what they stand for.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.data.replies import ClassReader, ReplyReader
from ddbias_llm.data.tables import Table
from ddbias_llm.data.tables.table import header_key
from ddbias_llm.errors import InputError, warn
from ddbias_llm.labels.arguments import StackedTable
from ddbias_llm.labels.blind_sheet import DRAW, ID, LABEL, NOTES, OWN_HEADERS, shown_header
from ddbias_llm.labels.filled import RATER, SKIP, TIME, LabelTable
from ddbias_llm.labels.ids import Found, RowId, exact_hashes, find_rows, text_hashes
from ddbias_llm.labels.record import Mark, Record, read_records
from ddbias_llm.learner import Indices

LOST = -1  # the position of a label whose answer the sheet does not have

# What is known of a label beside its `file`, `row`, `column`, `label` and `position`, where its file does not say.
DEFAULTS = {
    "person": "",
    "id": "",
    "answer": 0,  # a hash of the question and the answer, if the rater saw both
    "certain": True,  # whether the row is known to have that answer
    "draw": "",
    "pool": 0,
    "time": np.nan,
    "skip": "",
    "note": "",
}


class Request(NamedTuple):
    """Which labels are wanted."""

    columns: Sequence[str]  # that the user named; without any, only `label` counts
    rater_column: str | None  # which says who gave each label
    reader: ReplyReader  # of the labels
    sides: int  # the texts that are judged in one row: 1, or 2 for pairs

    @property
    def words(self) -> list[str]:
        return [word for word, _ in self.reader.words]

    def labels_in(self, table: Table, column: str) -> pd.Series:
        """Return a column of labels. A class such as 01 is a name, and is not read as a number."""
        if isinstance(self.reader, ClassReader):
            return table.cells_of(column)
        return table.answers(column, choices=self.words)


class File(NamedTuple):
    table: Table
    rows: Indices | None = None  # for a judged sheet, the positions of its rows

    @property
    def path(self) -> Path:
        return self.table.path


@dataclass(frozen=True)
class Joined:
    """`labels` has a row for each label or skip. Its `file` is a position among the `files`."""

    labels: pd.DataFrame
    files: Sequence[File]
    records: Mapping[str, Record]  # by their names, which are the labels' `draw`

    @property
    def found(self) -> pd.DataFrame:
        """The labels that have a row, without the skips."""
        return self.labels[(self.labels["position"] != LOST) & (self.labels["skip"] == "")]

    @property
    def next_round(self) -> int:
        return max((record.round for record in self.records.values()), default=0) + 1


def join_labels(sheet: Table, filled_sheets: Sequence[Table], request: Request) -> Joined:
    """Collect the labels. The order of the filled sheets plays no part.

    A sheet without filled ones may lack the named columns, as a later sheet that is checked for drift does.
    """
    parts = sheet.parts if isinstance(sheet, StackedTable) else [(sheet, np.arange(len(sheet.cells)))]
    filled_sheets = sorted(filled_sheets, key=lambda filled: str(filled.path))
    files = [*(File(*part) for part in parts), *map(File, filled_sheets)]
    _check_request(request, files)

    records = read_records(cell for filled in filled_sheets if filled.has(DRAW) for cell in filled.column(DRAW))
    rows_by_file = [_read_rows(filled, records, request) for filled in filled_sheets]
    _check_one_scale(filled_sheets, rows_by_file, records)
    found = find_rows(sheet, (row_id for rows in rows_by_file for row_id in rows["id"].dropna()), request.sides)

    by_file = [list(_in_sheet(table, positions, request)) for table, positions in parts]
    for filled, rows in zip(filled_sheets, rows_by_file, strict=True):
        by_file.append(list(_in_filled_sheet(sheet, filled, rows, found, request)))
    frames = [frame.assign(file=number) for number, frames in enumerate(by_file) for frame in frames if len(frame)]
    empty = _labels(pd.Series([], dtype=object), "", position=np.zeros(0, int), file=0)
    return Joined(pd.concat(frames or [empty], ignore_index=True), files, records)


def no_such_column(tables: Sequence[Table], name: str) -> InputError:
    columns_by_file = [f"{table.path} has {list(table.cells.columns)}" for table in tables]
    return InputError(f"There is no column {name!r}: {'; '.join(columns_by_file)}.")


def _labels(labels: pd.Series, column: str, **known: object) -> pd.DataFrame:
    """Describe a column's labels, which are indexed by their rows' numbers."""
    typed = {"row": labels.index.to_numpy(object), "column": column, "label": labels.to_numpy(object)}
    return pd.DataFrame(typed | DEFAULTS | known)


def _in_sheet(table: Table, positions: Indices, request: Request) -> Iterator[pd.DataFrame]:
    for column in filter(table.has, request.columns or [LABEL]):
        filled = np.flatnonzero(table.filled(column, request.words))
        if len(filled):
            labels = request.labels_in(table, column).iloc[filled]
            names = _names(Table(table.path, table.cells.iloc[filled]), request.rater_column)
            yield _labels(labels, column, position=positions[filled], person="" if names is None else names.to_numpy())


def _read_rows(filled: Table, records: Mapping[str, Record], request: Request) -> pd.DataFrame:
    """Read each row's id, with its draw and its pool if the record of those is at hand."""
    cells = filled.column(DRAW) if filled.has(DRAW) else [""] * len(filled.cells)
    rows = []
    for number, text, cell in zip(filled.cells.index, filled.column(ID), cells, strict=True):
        row_id = RowId.parse(text)
        mark = row_id and Mark.parse(cell, row_id)
        if not (row_id and mark and mark.draw in records):
            rows.append((row_id, "", 0))
        elif mark.pool < len(records[mark.draw].pools):
            rows.append((row_id._replace(exact=mark.exact), mark.draw, mark.pool))
        else:
            raise _sorted_apart(filled, number, f"its cell {DRAW!r}")
    table = pd.DataFrame(rows, filled.cells.index, ["id", "draw", "pool"], dtype=object)
    for name in filter(None, table["draw"].unique()):
        records[name].task.check(request.reader, filled.path)
    return table


def _in_filled_sheet(
    sheet: Table, filled: Table, rows: pd.DataFrame, found: Mapping[RowId, Found], request: Request
) -> Iterator[pd.DataFrame]:
    places = [found.get(row_id) for row_id in rows["id"]]
    shown_columns = dict.fromkeys(place.shown for place in places if place)
    all_shown = [[shown_header(sheet.cells.columns[column]) for column in shown] for shown in shown_columns]
    is_certain = np.array([bool(place and place.certain) for place in places])
    for headers in (headers for headers in all_shown if all(map(filled.has, headers))):
        is_certain &= ~_shows_a_lookalike(filled, headers, rows, places)

    names = _names(filled, RATER if isinstance(filled, LabelTable) else request.rater_column)
    about = pd.DataFrame(
        {
            "position": np.array([place.position if place else LOST for place in places], int),
            "id": [str(row_id or "") for row_id in rows["id"]],
            "certain": is_certain,
            "answer": np.array([place.exact if place and place.has_question else 0 for place in places], np.int64),
            "draw": rows["draw"].to_numpy(),
            "pool": rows["pool"].to_numpy(int),
            "person": "" if names is None else names.to_numpy(),
            "note": filled.column(NOTES).to_numpy() if has_notes(filled) else "",
            "time": filled.cells[TIME].to_numpy(float) if isinstance(filled, LabelTable) else np.nan,
            "skip": filled.column(SKIP).to_numpy() if isinstance(filled, LabelTable) and filled.has(SKIP) else "",
        },
        filled.cells.index,
    )
    not_labels = [header for headers in all_shown for header in headers] + ([] if names is None else [names.name])
    # Where no row was found, no label counts whichever column has it.
    columns = _label_columns(filled, request, not_labels if any(places) else filled.cells.columns)
    if names is not None and len(columns) > 1:
        raise InputError(
            f"{filled.path} has several columns of labels, {columns}, and {names.name!r} can name the raters of only "
            "one. Choose it with --label-column."
        )
    for column in columns:
        labels = _typed_labels(filled, column, request)
        if len(unknown := labels.index[about.loc[labels.index, "id"] == ""]):
            raise InputError(
                f"{filled.path}, row {unknown[0]}: {filled.column(ID)[unknown[0]]!r:.60} is not an id that "
                "`ddbias label` wrote; restore the id, or delete the row."
            )
        yield _labels(labels, str(column).strip(), **_arrays(about.loc[labels.index]))
    skipped = about[about["skip"] != ""]
    yield _labels(pd.Series(None, skipped.index, object), next(iter(columns), LABEL), **_arrays(skipped))


def _arrays(table: pd.DataFrame) -> dict[str, np.ndarray]:
    return {name: column.to_numpy() for name, column in table.items()}


def has_notes(table: Table) -> bool:
    """Say whether exactly one column is named so, whatever its case."""
    return [header_key(name) for name in table.cells.columns].count(NOTES) == 1


def _names(table: Table, rater_column: str | None) -> pd.Series | None:
    """Return who gave each row's label, if the table says so."""
    return table.column(rater_column).str.strip() if rater_column and _has_field(table, rater_column) else None


def _has_field(table: Table, name: str) -> bool:
    return table.has(name) or table.has(name.partition(".")[0])


def _label_columns(filled: Table, request: Request, not_labels: Iterable[str]) -> list[str]:
    """Return the columns that count: those that the user named, or else `label`.

    Another column of possible labels may be a further rater's, or another criterion, or a count of minutes. The values
    cannot tell, so the user is asked.
    """

    def has_labels(name: str) -> bool:
        return filled.has(name) and bool(filled.filled(name, request.words).any())

    if named := list(filter(has_labels, request.columns)):
        return named
    own = [LABEL] if has_labels(LABEL) else []
    known = set(map(header_key, [*OWN_HEADERS, *not_labels, TIME, SKIP, ""]))
    # pandas calls a column of row numbers "Unnamed: 0".
    added = [name for name in filled.cells if header_key(name) not in known and not str(name).startswith("Unnamed: ")]
    possible = [name for name in added if has_labels(name) and _could_be_labels(filled, name, own, request)]
    if isinstance(filled, LabelTable) and len(possible) == 1 and not own:
        return possible  # It is the one thing for which the labelling tool asked.
    if possible:
        raise InputError(
            f"In {filled.path}, {possible} could hold labels{' too' * bool(own)}. Name each column that does with "
            f"--label-column, as in --label-column {(own or possible)[0]}; in Python, list them in label=[...]. "
            "Raters' columns are averaged, so give a criterion its own --criterion."
        )
    return own


def _could_be_labels(filled: Table, name: str, own: Sequence[str], request: Request) -> bool:
    """Say whether most of a column's cells are labels that the reader takes, or that the column `label` has too."""
    cells = filled.column(name)[filled.filled(name, request.words)].str.strip()
    is_label = ~np.isnan(request.reader.column(cells.str.replace(",", ".").astype(object)))
    for column in own:
        is_label |= cells.map(header_key).isin(filled.column(column).map(header_key)).to_numpy()
    return bool(is_label.mean() >= 0.5)


def _typed_labels(filled: Table, column: str, request: Request) -> pd.Series:
    labels = request.labels_in(filled, column)[filled.filled(column, request.words)]
    for number, label in labels.items():
        if isinstance(label, date | time):
            raise InputError(
                f"{filled.path}, row {number}: {column} is the date {label}, as a spreadsheet may read 4/5 or 3.5; "
                "type it again as a plain number."
            )
    return labels


def _shows_a_lookalike(
    filled: Table, headers: Sequence[str], rows: pd.DataFrame, places: Sequence[Found | None]
) -> np.ndarray:
    """Mark the rows without a record whose text only looks like their answer's, as 3.10 looks like 3.1.

    A spreadsheet may alter a text, but one that belongs to another id shows that not all columns were sorted.
    """
    shown = filled.cells.iloc[:, [filled.position(header) for header in headers]]
    drawn = {row_id.texts for row_id in rows["id"].dropna()}
    is_lookalike = np.zeros(len(rows), bool)
    hashes = zip(text_hashes(shown).tolist(), exact_hashes(shown).tolist(), strict=True)
    for index, (row_id, place, (texts, exact)) in enumerate(zip(rows["id"], places, hashes, strict=True)):
        if row_id and texts != row_id.texts and texts in drawn:
            raise _sorted_apart(filled, rows.index[index], "the text")
        is_lookalike[index] = place and row_id.exact is None and texts == row_id.texts and exact != place.exact
    return is_lookalike


def _sorted_apart(filled: Table, number: object, what: str) -> InputError:
    return InputError(
        f"{filled.path}, row {number}: {what} belongs to another row's id. "
        "Some columns were sorted or pasted without the others; undo that."
    )


def _check_one_scale(
    filled_sheets: Sequence[Table], rows_by_file: Sequence[pd.DataFrame], records: Mapping[str, Record]
) -> None:
    """Refuse labels on different scales, also where the command was given none."""
    asked = {
        records[name].task.scale: f"those of {filled.path} for {records[name].task}"
        for filled, rows in zip(filled_sheets, rows_by_file, strict=True)
        for name in rows["draw"].unique()
        if name and records[name].task.scale
    }
    if len(asked) > 1:
        raise InputError(f"The raters were asked for different things: {', and '.join(asked.values())}. Give only one.")


def _check_request(request: Request, files: Sequence[File]) -> None:
    """Refuse a name that no file has, since a typing mistake would lose a rater's labels."""
    tables = [file.table for file in files]
    has_filled_sheets = any(file.rows is None for file in files)
    if (rater_column := request.rater_column) is not None:
        if len(request.columns) > 1:
            raise InputError(
                "rater (--rater-column) says who gave each label of one label column, "
                f"but there are several: {list(request.columns)}. Give one or the other."
            )
        if header_key(rater_column) in map(header_key, request.columns or [LABEL]):
            raise InputError(f"The column {rater_column!r} cannot hold both the labels and the raters' names.")
        has_names = any(isinstance(table, LabelTable) or _has_field(table, rater_column) for table in tables)
        if has_filled_sheets and not has_names:
            raise no_such_column(tables, rater_column)
    for name in request.columns if has_filled_sheets else ():
        holders = [file for file in files if file.table.has(name)]
        # One name only says where a judged sheet keeps its labels. A blind sheet has them under `label` all the same.
        if not holders and len(request.columns) > 1:
            raise no_such_column(tables, name)
        if not holders and any(file.rows is None and file.table.has(LABEL) for file in files):
            warn(f"No file has a column {name!r}, so the only labels are those in the filled sheets' {LABEL!r}.")
        elif holders and len(request.columns) > 1 and not any(file.table.filled(name).any() for file in holders):
            warn(f"The column {name!r} holds no labels yet.")
