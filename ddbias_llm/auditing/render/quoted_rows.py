"""The rows that a page quotes: those that the judge got most wrong, and those that are corrected most."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses.compared import Compared
from ddbias_llm.auditing.disagreements import find_disagreements
from ddbias_llm.auditing.labelling.blind_sheet import NOTES
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.io.tables import Table

DISAGREEMENTS_SHOWN = 10
CORRECTIONS_SHOWN = 5
LEAST_CORRECTION = 0.01  # of the range


class QuotedRow(NamedTuple):
    name: Any
    systems: Sequence[Any]
    context: str | None
    texts: Sequence[tuple[str, str]]  # each under its caption
    judge: float
    label: float | None
    corrected: float | None = None
    notes: str = ""


def most_wrong(sheet: Sheet, rows: ScoredRows, compared: Compared) -> list[QuotedRow]:
    worst = find_disagreements(sheet, rows, compared, DISAGREEMENTS_SHOWN)
    return [
        _quote(sheet, position, judge, label)._replace(notes=notes)
        for position, judge, label, notes in worst[["position", "judge", "label", NOTES]].itertuples(index=False)
    ]


def most_corrected(sheet: Sheet, rows: ScoredRows) -> list[QuotedRow]:
    changes = pd.Series(np.abs(rows.corrected - rows.first_pass))
    large = changes[changes >= LEAST_CORRECTION * np.ptp(rows.label_range)]
    return [
        _quote(sheet, rows.positions[row], rows.first_pass[row], rows.labels[row])._replace(
            corrected=rows.corrected[row]
        )
        for row in large.nlargest(CORRECTIONS_SHOWN).index
    ]


def _quote(sheet: Sheet, position: int, judge: float, label: float) -> QuotedRow:
    columns = sheet.columns
    row = Table(sheet.table.path, sheet.table.cells.iloc[[position]])
    texts = {column: row.column(column).iloc[0] for column in columns.texts.values()}
    is_one_text = len(texts) == 1
    only_caption = "Answer" if columns.context else ""
    return QuotedRow(
        name=row.cells.index[0],
        systems=[sheet.system_names[code] for code in sheet.systems[position]] if len(sheet.system_names) > 1 else [],
        context=row.column(columns.context).iloc[0] if columns.context else None,
        texts=[(only_caption if is_one_text else column, text) for column, text in texts.items()],
        judge=judge,
        label=None if np.isnan(label) else label,
    )
