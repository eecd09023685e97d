"""The labels that people filled in on blind sheets, joined back to the sheet that the rows were drawn from."""

import re
from collections.abc import Sequence
from datetime import date, time
from pathlib import Path

import pandas as pd

from ddbias_llm.data.rows import as_text
from ddbias_llm.errors import InputError, warn
from ddbias_llm.io.blind_sheet import ID, LABEL, NOTES, shown_header
from ddbias_llm.io.row_ids import Found, RowId, find_rows, text_hashes
from ddbias_llm.io.tables import Table, read_table
from ddbias_llm.io.tables.header import header_key

_RATING = re.compile(r"[+\-\N{MINUS SIGN}]?[.,]?\d+([.,]\d+)?(\s*/\s*\d+)?")
_MAX_WORDS = 3  # in a label that is no number


def read_labels(sheet: Table, paths: Sequence[Path], label_columns: Sequence[str], encoding: str) -> pd.DataFrame:
    """A column for each rater, indexed like the sheet, with NaN where a row is not labelled.

    Columns of one name in several files are one rater's rounds, unless they label the same rows.
    """
    files = [read_table(path, [ID], encoding) for path in {path.resolve(): path for path in paths}.values()]
    ids = [file.column(ID).map(RowId.parse).dropna() for file in files]
    found = find_rows(sheet, (id for column in ids for id in column))
    raters: dict[str, pd.Series] = {}
    for file, column in zip(files, ids, strict=True):
        rows = {number: found[id] for number, id in column.items() if id in found}
        for name, labels in _join(sheet, file, rows, label_columns).items():
            rater, count = name.strip(), 1
            while rater in raters and raters[rater].index.isin(labels.index).any():
                count += 1
                rater = f"{name.strip()} ({count})"
            raters[rater] = pd.concat([raters[rater], labels]) if rater in raters else labels
    columns = {name: labels.reindex(range(len(sheet.cells))) for name, labels in raters.items()}
    return pd.DataFrame(columns, index=range(len(sheet.cells))).set_axis(sheet.cells.index)


def _join(sheet: Table, file: Table, rows: dict[int, Found], label_columns: Sequence[str]) -> dict[str, pd.Series]:
    """Each rater's labels by their positions in the sheet. `rows` has those of the file's rows that were found."""
    layouts = {row.shown: [shown_header(sheet.cells.columns[at]) for at in row.shown] for row in rows.values()}
    if len(file.cells) and not rows:
        raise _unknown(sheet, file, file.cells.index[0])
    raters = [name for name in label_columns if file.has(name) and file.filled(name).any()]
    raters = raters or _raters(file, [name for names in layouts.values() for name in names])
    if not raters:
        raise InputError(f"{file.path} holds no labels; fill in its column {LABEL!r}, and save it.")
    answers = {name: _answers(file, name) for name in raters}
    numbers = sorted({number for labels in answers.values() for number in labels.index})
    for number in numbers:
        if number not in rows:
            raise _unknown(sheet, file, number)
    for names in layouts.values():
        if all(map(file.has, names)):
            _check_texts_beside_ids(file, names)
    if doubtful := [number for number in numbers if not rows[number].certain]:
        warn(
            f"{sheet.path} has changed, so {len(doubtful):,} labels of {file.path} (first in row {doubtful[0]}) went "
            "to a row with the same texts that may not be the one drawn."
        )
    return {name: _by_position(file, labels, rows) for name, labels in answers.items()}


def _raters(file: Table, shown: Sequence[str]) -> list[str]:
    """The column `label`, and the added ones that look like it."""
    own = set(map(header_key, [ID, LABEL, NOTES, *shown]))
    # A column without a header is a program's row numbers.
    named = [name for name in file.cells.columns if header_key(name) and not name.startswith("Unnamed: ")]
    added = [name for name in named if header_key(name) not in own and file.filled(name).any()]
    labels = _words(file, LABEL) if file.has(LABEL) else pd.Series([], dtype=str)
    raters = [LABEL] * bool(len(labels)) + [name for name in added if _is_rater(_words(file, name), labels)]
    if added:
        others = [name for name in added if name not in raters]
        passed = f", and passed over {others} as free text" if others else ""
        warn(f"Took the columns {raters} of {file.path} as raters{passed}. To choose, name each with --label-column.")
    return raters


def _words(file: Table, name: str) -> pd.Series:
    return file.column(name)[file.filled(name)].str.strip().str.casefold()


def _is_rater(cells: pd.Series, labels: pd.Series) -> bool:
    """Mostly numbers; or a few words each, which `labels` has too or, without those, which vary and recur."""
    if cells.map(_is_rating).mean() > 0.5:
        return True
    if cells.str.split().str.len().max() > _MAX_WORDS:
        return False
    if len(labels):
        return any(word in set(cells) and not _is_rating(word) for word in set(labels))
    return 1 < cells.nunique() < len(cells)


def _is_rating(text: str) -> bool:
    return bool(_RATING.fullmatch(text))


def _answers(file: Table, name: str) -> pd.Series:
    labels = file.answers(name)[file.filled(name)]
    for number, label in labels.items():
        if isinstance(label, date | time):
            raise InputError(
                f"{file.path}, row {number}: {name} is the date {label}, as a spreadsheet may read 4/5 or 3.5; "
                "type it again as a plain number."
            )
    return labels


def _check_texts_beside_ids(file: Table, shown: Sequence[str]) -> None:
    """A spreadsheet may alter a text, but one that belongs to another id shows that not all columns were sorted."""
    ids = [id and id.texts for id in map(RowId.parse, file.column(ID))]
    texts = text_hashes(file.cells.iloc[:, [file.position(name) for name in shown]]).tolist()
    known = set(ids)
    for number, id, text in zip(file.cells.index, ids, texts, strict=True):
        if id not in (None, text) and text in known:
            raise InputError(
                f"{file.path}, row {number}: the text belongs to another row's id. "
                "Some columns were sorted or pasted without the others; undo that."
            )


def _by_position(file: Table, labels: pd.Series, rows: dict[int, Found]) -> pd.Series:
    first: dict[int, int] = {}
    for number, label in labels.items():
        earlier = first.setdefault(rows[number].position, number)
        if header_key(labels[earlier]) != header_key(label):
            raise InputError(
                f"{file.path}, rows {earlier} and {number}: one row has two labels, {as_text(labels[earlier])!r:.40} "
                f"and {as_text(label)!r:.40}. Keep one, or give each rater a column or a file."
            )
    return labels.loc[list(first.values())].set_axis(list(first))


def _unknown(sheet: Table, file: Table, number: int) -> InputError:
    id = file.column(ID)[number]
    if not RowId.parse(id):
        return InputError(
            f"{file.path}, row {number}: {id!r:.60} is not an id that `ddbias label` wrote; "
            "restore the id, or delete the row."
        )
    return InputError(
        f"{file.path}, row {number}: no row of {sheet.path} has the id {id}. The labels were drawn from another sheet, "
        "or the row has since been deleted, its text or system edited, or a shown column renamed."
    )
