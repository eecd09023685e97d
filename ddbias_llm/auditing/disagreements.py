"""The labelled rows where the judge is furthest off, with all that a reader needs to see why."""

from collections import defaultdict

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses.compared import Compared
from ddbias_llm.auditing.labelling.blind_sheet import ID, NOTES
from ddbias_llm.auditing.labelling.ids import RowId, find_rows
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.core.learner import Indices
from ddbias_llm.io.tables import Table
from ddbias_llm.io.tables.header import header_key

ROUNDING = 1e-9  # of the range


def find_disagreements(sheet: Sheet, rows: ScoredRows, compared: Compared, limit: int | None = None) -> pd.DataFrame:
    """List the rows whose score is not their label, worst first. The `error` is the score less the label."""
    scores = rows.scores[compared.rows]
    errors = scores - compared.labels
    differing = np.flatnonzero(np.abs(errors) > ROUNDING * np.ptp(rows.label_range))
    worst = differing[np.argsort(-np.abs(errors[differing]), kind="stable")][:limit]
    positions = rows.positions[compared.rows[worst]]
    table = {"judge": scores[worst], "label": compared.labels[worst], "error": errors[worst], "position": positions}

    columns, part = sheet.columns, Table(sheet.table.path, sheet.table.cells.iloc[positions])
    names = np.array(sheet.system_names, dtype=object)
    shown = {column: names[sheet.systems[positions, side]] for side, column in enumerate(columns.systems)}
    shown |= {name: part.column(name).to_numpy() for name in filter(None, [columns.context, *columns.texts.values()])}
    table |= {f"{name} (sheet)" if name in (*table, NOTES) else name: values for name, values in shown.items()}
    has_own_notes = _has_notes(part) and NOTES not in shown
    own_notes = part.column(NOTES).tolist() if has_own_notes else [""] * len(positions)
    return pd.DataFrame(table | {NOTES: _all_notes(own_notes, sheet, positions)}, part.cells.index)


def _all_notes(own_notes: list[str], sheet: Sheet, positions: Indices) -> list[str]:
    """Give each row its different notes, one to a line."""
    joined = _joined_notes(sheet)
    by_row = ([own, *joined.get(position, ())] for own, position in zip(own_notes, positions, strict=True))
    return ["\n".join(dict.fromkeys(filter(None, map(str.strip, notes)))) for notes in by_row]


def _joined_notes(sheet: Sheet) -> dict[int, list[str]]:
    """Return the notes of the filled sheets, by their rows' positions in the judged one."""
    noted = [
        (row_id, note)
        for filled in filter(_has_notes, sheet.filled_sheets)
        for row_id, note in zip(map(RowId.parse, filled.column(ID)), filled.column(NOTES), strict=True)
        if row_id and note.strip()
    ]
    found = find_rows(sheet.table, (row_id for row_id, _ in noted)) if noted else {}
    notes = defaultdict(list)
    for row_id, note in noted:
        if row_id in found:
            notes[found[row_id].position].append(note)
    return notes


def _has_notes(table: Table) -> bool:
    """Say whether exactly one column is named so, whatever its case."""
    return [header_key(name) for name in table.cells.columns].count(NOTES) == 1
