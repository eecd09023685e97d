"""Labels that were drawn from other sheets than today's, led to the same answers to the same questions.

A system's labels stand for its other answers only if they are a random draw of them. Those that it merely shares with
an earlier system are not, since the answers that stay the same are often the easy ones. Such a label goes to a copy of
its row under the system `EARLIER`, so that the answer's value is known and stands for no others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.auditing.columns import SheetColumns
from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.labelling.blind_sheet import ID, shown_header
from ddbias_llm.auditing.labelling.ids import RowId, Twins, drawn_for, find_twins, make_ids, text_hashes
from ddbias_llm.auditing.labelling.label_table import RATER, LabelTable
from ddbias_llm.auditing.labelling.rater_columns import find_raters
from ddbias_llm.io.tables import Table
from ddbias_llm.io.tables.header import header_key

EARLIER = "(earlier systems)"
UNKNOWN = None  # stands for the system of an id that has none of today's names


class Joined(NamedTuple):
    table: Table  # the stacked one, with the copies below it
    filled_sheets: list[Table]  # with ids of that table, and without the labels that found no row
    notes: list[Finding]


class _Match(NamedTuple):
    """The rows of the stacked table that have an id's answer to its question."""

    rows: list[int]
    own: list[int]  # those of the system for which the id was drawn
    shown: tuple[str, ...]  # the headers of the columns that the rater saw


class _Place(NamedTuple):
    position: int
    shown: tuple[str, ...]


def join_earlier_labels(
    sources: Sequence[Table],
    stacked: Table,
    columns: SheetColumns,
    filled_sheets: Sequence[Table],
    baseline: str,
    candidate: str,
) -> Joined:
    """Lead each label to its row of the `stacked` sources, or to a copy of it."""
    finder = _Finder(sources, stacked, columns, filled_sheets)
    copied: list[int] = []
    placed, notes = [], []
    for filled in filled_sheets:
        ids = _ids(filled)
        matches = finder.matches(list(ids))
        is_labelled = _is_labelled(filled, columns, matches)
        labelled_ids = ids[is_labelled[ids.index]]
        drawn_rows = finder.drawn_rows(filled, ids, matches, baseline, candidate)
        places = {}
        for row_id in dict.fromkeys(labelled_ids):
            if row_id in drawn_rows:
                places[row_id] = _Place(drawn_rows[row_id], matches[row_id].shown)
            elif row_id in matches and (columns.context or columns.group):
                places[row_id] = _Place(len(stacked.cells) + len(copied), matches[row_id].shown)
                copied.append(matches[row_id].rows[0])

        # A label whose id cannot be read stays, so that the join refuses it.
        lost = [number for number, row_id in labelled_ids.items() if row_id not in places]
        if (kept := is_labelled & ~is_labelled.index.isin(lost)).any():
            placed.append((replace(filled, cells=filled.cells[kept]), places))
        inherited = sum(row_id in places and row_id not in drawn_rows for row_id in labelled_ids)
        notes += _notes(filled, int(is_labelled.sum()), len(lost), inherited)

    table = _with_copies(stacked, copied, columns)
    new_ids = _new_ids(table, [place for _, places in placed for place in places.values()], columns.systems)
    return Joined(table, [_with_ids(filled, places, new_ids) for filled, places in placed], notes)


class _Finder:
    """Finds ids in the sources as they were read, since that is what the ids were made from."""

    def __init__(
        self, sources: Sequence[Table], stacked: Table, columns: SheetColumns, filled_sheets: Sequence[Table]
    ) -> None:
        ids = list(dict.fromkeys(row_id for filled in filled_sheets for row_id in _ids(filled)))
        self._sources, self._stacked, self._columns = sources, stacked, columns
        self._starts = np.cumsum([0, *(len(source.cells) for source in sources)]).tolist()
        self._twins = [find_twins(source, ids, columns.systems) for source in sources]
        self._systems = np.column_stack([stacked.column(name).str.strip() for name in columns.systems])
        names = [drawn_for(source, ids, columns.systems) for source in sources]
        self._drawn_for: dict[RowId, set[str | None]] = {
            row_id: {name for found in names for name in found[row_id]} or {UNKNOWN} for row_id in ids
        }

    def matches(self, ids: Sequence[RowId]) -> dict[RowId, _Match]:
        """Match one file's ids. Where several sources have an id's row, take the one that has most of the file's."""
        by_source = [
            {row_id: match for row_id in ids if row_id in twins and (match := self._match(source, row_id))}
            for source, twins in enumerate(self._twins)
        ]
        by_source.sort(key=lambda matches: sum(bool(match.own) for match in matches.values()), reverse=True)
        best = {}
        for row_id in ids:
            if found := [matches[row_id] for matches in by_source if row_id in matches]:
                own = next((match.own for match in found if match.own), [])
                best[row_id] = _Match([row for match in found for row in match.rows], own, found[0].shown)
        return best

    def drawn_rows(
        self, filled: Table, ids: pd.Series, matches: Mapping[RowId, _Match], baseline: str, candidate: str
    ) -> dict[RowId, int]:
        """Return the row of each id that is a random draw of some system's answers as they are now.

        It is one of its own system's, unless the file shows that their answers have changed. It is one of the
        baseline's if that has all the answers drawn under its name, as when a candidate has been promoted.
        """
        is_still_asked = self._is_still_asked(filled)[ids.index].to_numpy()
        ids = ids.reset_index(drop=True)  # From here on they are numbered in their order, and not by their lines.
        telling_ids = ids[is_still_asked | np.array([row_id in matches for row_id in ids], bool)]
        changed_at = self._changes(filled, telling_ids, matches)
        of_baseline = {row_id: self._rows_of(baseline, match.rows) for row_id, match in matches.items()}
        not_promoted = {
            name for row_id in telling_ids if not of_baseline.get(row_id) for name in self._drawn_for[row_id]
        }
        renamed = self._renamed(matches, candidate)

        rows: dict[RowId, int] = {}
        taken: set[int] = set()
        for number, row_id in ids.items():
            if row_id not in matches or row_id in rows:
                continue
            names = self._drawn_for[row_id]
            if all(number > changed_at.get(name, -np.inf) for name in names):
                choices = matches[row_id].own or renamed.get(row_id, [])
            else:
                choices = [] if names & not_promoted else of_baseline[row_id]
            if free := [row for row in choices if row not in taken]:
                rows[row_id] = free[0]
                taken.add(free[0])
        return rows

    def _changes(self, filled: Table, ids: pd.Series, matches: Mapping[RowId, _Match]) -> dict[str | None, float]:
        """For each name whose answers have changed, return the last of the file's rows that this makes outdated.

        The labelling page's file grows week by week, so a change says nothing against its later labels.
        """
        is_in_order = isinstance(filled, LabelTable)
        changed_at: dict[str | None, float] = {}
        for number, row_id in ids.items():
            match, names = matches.get(row_id), self._drawn_for[row_id]
            if match is None or not (match.own or UNKNOWN in names):
                changed_at |= dict.fromkeys(names, number if is_in_order else np.inf)
        return changed_at

    def _renamed(self, matches: Mapping[RowId, _Match], candidate: str) -> dict[RowId, list[int]]:
        """Return the rows of the ids whose names are unknown, where just one system has their answers.

        A candidate that undoes an earlier change has all the answers that were drawn for the system before it, and
        may be worse elsewhere. So it counts as renamed only if the file's other systems have been renamed too.
        """
        systems = {row_id: {tuple(names) for names in self._systems[match.rows]} for row_id, match in matches.items()}
        renamed = [row_id for row_id in matches if UNKNOWN in self._drawn_for[row_id] and len(systems[row_id]) == 1]
        new_names = {name for row_id in renamed for names in systems[row_id] for name in names}
        are_all_renamed = len(new_names) > 1 and all(UNKNOWN in self._drawn_for[row_id] for row_id in matches)
        return {
            row_id: matches[row_id].rows
            for row_id in renamed
            if are_all_renamed or not self._rows_of(candidate, matches[row_id].rows)
        }

    def _rows_of(self, system: str, rows: Sequence[int]) -> list[int]:
        return [row for row in rows if self._systems[row].tolist() == [system]]

    def _match(self, source: int, row_id: RowId) -> _Match | None:
        table, twins = self._sources[source], self._twins[source][row_id]
        own = twins.own if twins.unchanged is None else [twins.unchanged]
        if self._shows_question(table, twins) or (len(twins.rows) == 1 and row_id.was_unique):
            rows = twins.rows
        elif twins.unchanged is not None or (len(own) == 1 and row_id.was_unique_in_its_system):
            rows = own
        else:
            return None  # Without its question, an answer such as "Yes" may be any of several.
        start, shown = self._starts[source], tuple(table.cells.columns[column] for column in twins.shown)
        return _Match([start + row for row in rows], [start + row for row in own], shown)

    def _shows_question(self, table: Table, twins: Twins) -> bool:
        context = self._columns.context
        if context is None or table.position(context) not in twins.shown:
            return False
        row = replace(table, cells=table.cells.iloc[twins.rows[:1]])
        return bool(row.filled(context).all())

    def _is_still_asked(self, filled: Table) -> pd.Series:
        """Say for each row of a filled sheet whether some source has its question. Without a context, any may."""
        context = self._columns.context
        if context is None or not filled.has(shown_header(context)):
            return pd.Series(True, filled.cells.index)
        asked = text_hashes(self._stacked.column(context).drop_duplicates().to_frame())
        shown = text_hashes(filled.column(shown_header(context)).to_frame())
        return pd.Series(np.isin(shown, asked), filled.cells.index)


def _ids(filled: Table) -> pd.Series:
    """Return the ids that can be read, under their rows' numbers."""
    return filled.column(ID).astype(object).map(RowId.parse).dropna()


def _is_labelled(filled: Table, columns: SheetColumns, matches: Mapping[RowId, _Match]) -> pd.Series:
    """Mark the rows that have a label from any rater."""
    shown = {*columns.unlabelled, *(header for match in matches.values() for header in match.shown)}
    rater = RATER if isinstance(filled, LabelTable) else columns.rater
    other_headers = [*map(shown_header, shown), *filter(None, [rater])]
    chosen = [name for name in columns.chosen_raters if filled.has(name) and filled.filled(name).any()]
    is_labelled = pd.Series(False, filled.cells.index)
    for name in chosen or find_raters(filled, other_headers):
        is_labelled |= filled.filled(name)
    return is_labelled


def _notes(filled: Table, total: int, lost: int, inherited: int) -> list[Finding]:
    if not total:
        return [Finding.of("no labels yet", file=filled.path)]
    counts = {"labels without a row": lost, "labels of other systems": inherited}
    return [Finding.of(code, file=filled.path, count=count, total=total) for code, count in counts.items() if count]


def _with_copies(table: Table, positions: Sequence[int], columns: SheetColumns) -> Table:
    if not positions:
        return table
    copies = table.cells.iloc[list(positions)].copy()
    copies.index = pd.Index([f"{number} (copy {count})" for count, number in enumerate(copies.index, 1)])
    copies[[header_key(name) for name in columns.systems]] = EARLIER
    copies[[header_key(name) for name in columns.raters if table.has(name)]] = None
    return replace(table, cells=pd.concat([table.cells, copies]))


def _new_ids(table: Table, places: Sequence[_Place], systems: Sequence[str]) -> dict[_Place, str]:
    ids: dict[_Place, str] = {}
    for shown in dict.fromkeys(place.shown for place in places):
        alike = [place for place in places if place.shown == shown]
        positions = np.array([place.position for place in alike])
        ids.update(zip(alike, make_ids(table, positions, shown, systems), strict=True))
    return ids


def _with_ids(filled: Table, places: Mapping[RowId, _Place], new_ids: Mapping[_Place, str]) -> Table:
    ids = [new_ids[places[row_id]] if (row_id := RowId.parse(text)) else text for text in filled.column(ID)]
    cells = filled.cells.copy()
    cells.isetitem(filled.position(ID), np.array(ids, object))
    return replace(filled, cells=cells)
