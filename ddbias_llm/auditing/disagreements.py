"""The labelled rows where the judge is furthest off, with all that a reader needs to see why."""

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses.compared import Compared
from ddbias_llm.auditing.labelling.blind_sheet import NOTES
from ddbias_llm.auditing.labelling.join import has_notes
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.core.learner import Indices
from ddbias_llm.io.tables import Table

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
    has_own_notes = has_notes(part) and NOTES not in shown
    own_notes = part.column(NOTES).tolist() if has_own_notes else [""] * len(positions)
    return pd.DataFrame(table | {NOTES: _all_notes(own_notes, sheet, positions)}, part.cells.index)


def _all_notes(own_notes: list[str], sheet: Sheet, positions: Indices) -> list[str]:
    """Give each row its different notes, one to a line."""
    joined = sheet.ratings.remarks
    by_row = ([own, *joined.get(position, ())] for own, position in zip(own_notes, positions, strict=True))
    return ["\n".join(dict.fromkeys(filter(None, map(str.strip, notes)))) for notes in by_row]
