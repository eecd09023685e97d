"""Each rater's labels as numbers, from a sheet's own columns and from the blind sheets that were filled in."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ddbias_llm.auditing.columns import SheetColumns
from ddbias_llm.auditing.labelling.blind_sheet import LABEL
from ddbias_llm.auditing.labelling.criterion import sheets_about
from ddbias_llm.auditing.labelling.given import MAX_RATERS, UNNAMED_RATER, GivenLabels, name_key
from ddbias_llm.auditing.labelling.known import KnownLabels, gather_labels
from ddbias_llm.auditing.labelling.mixed_criteria import usual_criteria_in, warn_of_mixed_criteria
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import as_labels, as_text, check_within, name_rows
from ddbias_llm.errors import InputError, warn
from ddbias_llm.io.tables import Table
from ddbias_llm.io.tables.header import header_key

MAX_CELLS = 100_000_000  # of rows times raters, which take 8 bytes each
WRITTEN_BY_AN_AUDIT = ("first_pass", "prediction")  # the columns that mark a sheet as an audit's output
SAME_LABEL = 1e-4  # Labels that differ by less were only rounded in a file.


def read_ratings(
    table: Table, columns: SheetColumns, reader: ReplyReader, filled_sheets: Sequence[Table]
) -> pd.DataFrame:
    """Return a table with a row for each of the sheet's and a column for each rater, which is mostly NaN."""
    filled_sheets = sheets_about(columns.chosen_raters, columns.criteria, filled_sheets)
    known = gather_labels(table, filled_sheets, columns.chosen_raters, columns.rater)
    if not columns.criteria:
        warn_of_mixed_criteria(_label_headers(known, columns, filled_sheets), table.cells.columns)
    in_sheet = [_read_in_sheet(given, reader) for given in known.in_sheet]
    joined = [_read_joined(given, reader) for given in known.joined]

    # An audit writes the joined labels into the first column of labels, whatever its name.
    written_column = columns.raters[0] if all(map(table.has, WRITTEN_BY_AN_AUDIT)) else None
    current = [_without_outdated(given, _newer_than(given, joined, written_column)) for given in in_sheet]
    for number, given in enumerate(joined, 1):
        same_person = [later for later in joined[number:] if _is_same_person(given, later)]
        current.append(_without_outdated(given, same_person))

    raters = list(_raters([given for given in current if len(given)], has_names=columns.rater is not None))
    _check_size(len(table.cells), len(raters))
    ratings = np.full((len(table.cells), len(raters)), np.nan)
    for column, (_, rounds) in enumerate(raters):
        for given in rounds:
            ratings[given.positions, column] = given.labels
    return pd.DataFrame(ratings, columns=_made_unique([name for name, _ in raters]), copy=False)


def _label_headers(known: KnownLabels, columns: SheetColumns, filled_sheets: Sequence[Table]) -> list[str]:
    """Return the headers of the labels. Unless the user chose those, columns that were passed over count too."""
    headers = [given.column for given in (*known.in_sheet, *known.joined)]
    if columns.chosen_raters:
        return headers
    added = (header for filled in filled_sheets for header in usual_criteria_in(filled))
    return [*headers, *(header for header in added if header not in columns.unlabelled)]


def _read_in_sheet(given: GivenLabels, reader: ReplyReader) -> GivenLabels:
    """Turn labels in the judged sheet into numbers, as those of any clean examples are."""
    numbers = as_labels(given.labels, reader, LABEL if given.column == LABEL else f"{given.column!r} label")
    check_within(numbers, given.labels.index, reader.low, reader.high)
    return replace(given, labels=pd.Series(numbers, given.labels.index))


def _read_joined(given: GivenLabels, reader: ReplyReader) -> GivenLabels:
    """Turn a filled sheet's labels into numbers. A wrong one is refused, under its file's name and its row there."""
    labels = given.labels
    numbers = reader.column(labels)
    if len(unread := labels[np.isnan(numbers)]):
        expected = reader if isinstance(unread.iloc[0], str) and np.isfinite(reader.high) else "a finite number"
        others = f" The same goes for {name_rows(list(unread.index[1:]))}." if len(unread) > 1 else ""
        raise InputError(
            f"{given.path}, row {unread.index[0]}: {given.column} is {as_text(unread.iloc[0])!r:.60}, which is not "
            f"{expected}; correct it or empty the cell.{others}"
        )
    read = pd.Series(numbers, labels.index)
    if len(outside := read[~read.between(reader.low, reader.high)]):
        raise InputError(
            f"{given.path}, row {outside.index[0]}: {given.column} is {outside.iloc[0]:g}, outside the range "
            f"{reader.low:g} to {reader.high:g}; correct it, or set label_range (--label-range) if the labels are in "
            "other units than the scale."
        )
    return replace(given, labels=read)


def _is_same_person(one: GivenLabels, other: GivenLabels) -> bool:
    return bool(one.person and other.person and name_key(one.person) == name_key(other.person))


def _newer_than(in_sheet: GivenLabels, joined: Sequence[GivenLabels], written_column: str | None) -> list[GivenLabels]:
    """Return the joined labels of which those in the sheet may be an earlier copy."""
    if in_sheet.person is not None:
        return [given for given in joined if _is_same_person(in_sheet, given)]
    if in_sheet.column == written_column:
        return list(joined)
    return [given for given in joined if header_key(given.column) == header_key(in_sheet.column)]


def _without_outdated(given: GivenLabels, newer: Sequence[GivenLabels]) -> GivenLabels:
    """Drop the labels of rows that have `newer` ones, and warn of those that have changed."""
    if not newer:
        return given
    new_labels = pd.concat([later.labels.set_axis(later.positions) for later in newer])
    new_means = new_labels.groupby(level=0).mean().reindex(given.positions).to_numpy()
    has_changed = np.abs(new_means - given.labels.to_numpy()) > SAME_LABEL
    if has_changed.any():
        files = ", ".join(dict.fromkeys(str(later.path) for later in newer))
        rows = name_rows(list(given.labels.index[has_changed]))
        warn(f"The labels of {files} replace other ones in the column {given.column!r} of {given.path}, {rows}.")
    return given.only(np.isnan(new_means))


def _raters(all_given: Sequence[GivenLabels], has_names: bool) -> Iterator[tuple[str, list[GivenLabels]]]:
    """Give each rater's name and labels.

    Columns of one name are one rater's rounds. If any two of them label the same row, they are copies of a file that
    several people filled in, and each is a rater under its file's name.
    """

    def name_of(given: GivenLabels) -> str:
        return given.person or (UNNAMED_RATER if has_names else given.column)

    by_name = defaultdict(list)
    for given in all_given:
        by_name[name_key(name_of(given))].append(given)
    for key, rounds in by_name.items():
        name = name_of(rounds[0])
        if pd.Index(np.concatenate([given.positions for given in rounds])).is_unique:
            yield name, rounds
            continue
        file_names_differ = len({given.path.name for given in rounds}) == len(rounds)
        for given in rounds:
            file = given.path.name if file_names_differ else str(given.path)
            yield file if key in (LABEL, UNNAMED_RATER) else f"{name} ({file})", [given]


def _check_size(rows: int, raters: int) -> None:
    limit = min(MAX_RATERS, MAX_CELLS // max(rows, 1))
    if raters > limit:
        raise InputError(
            f"There are {raters:,} raters, and the limit for a sheet of {rows:,} rows is {limit:,}. "
            "Give the raters with the fewest labels one name, or leave out rater (--rater-column)."
        )


def _made_unique(names: Sequence[str]) -> list[str]:
    """Number any name that came before, as when a column is named like a file."""
    earlier = [names[:place].count(name) for place, name in enumerate(names)]
    return [f"{name} ({count + 1})" if count else name for name, count in zip(names, earlier, strict=True)]
