"""From the files' tables and their labels to a comparison, and to the rows that would settle it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ddbias_llm.auditing.analyses.base import Settings
from ddbias_llm.auditing.columns import SheetColumns
from ddbias_llm.auditing.comparison import Comparison
from ddbias_llm.auditing.labelling.blind_sheet import LABEL
from ddbias_llm.auditing.labelling.draw import Draw
from ddbias_llm.auditing.labelling.join import no_such_column
from ddbias_llm.auditing.labelling.record import Task
from ddbias_llm.auditing.scoring import Judge
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.auditing.systems import as_key
from ddbias_llm.auditing.weekly.stacking import stack
from ddbias_llm.io.tables import Table


@dataclass(frozen=True)
class ComparedFiles:
    sheet: Sheet  # of all files' rows
    comparison: Comparison
    label_range: tuple[float, float]
    task: Task

    @classmethod
    def of(
        cls,
        judge: Judge,
        sources: Sequence[Table],
        columns: SheetColumns,
        filled_sheets: Sequence[Table],
        settings: Settings,
        baseline: str,
        candidate: str,
        margin: float | None,
    ) -> Self:
        files = [*sources, *filled_sheets]
        for name in (*columns.chosen_raters, *filter(None, [columns.rater])):
            if not any(file.has(name) for file in files):
                raise no_such_column(files, name)
        baseline, candidate = as_key(baseline), as_key(candidate)
        table, notes = stack(sources, columns, compared=[baseline, candidate])
        sheet = Sheet.of(table, columns, judge.label_reader, filled_sheets, must_be_certain=True)
        evidence = judge.evidence(sheet)
        comparison = Comparison(
            evidence, settings, baseline, candidate, margin, notes + sheet.ratings.notes_for_a_decision
        )
        return cls(sheet, comparison, evidence.label_range, Task.of([LABEL], judge.label_reader))

    def draw(self, k: int | None) -> Draw:
        """Draw `k` rows to label next. Without `k`, all are put in order, for raters who stop at a decision."""
        sheet, queue, pools = self.sheet, self.comparison.queue, self.comparison.pools
        rows = queue.rows if k is None else queue.draw(k)
        chances = [
            k and round(np.isin(pool, rows).sum() / max(np.isin(pool, queue.rows).sum(), 1), 6) for pool in pools
        ]
        return Draw.of(
            sheet.table, sheet.columns, rows, pools, chances, self.task, queue.seed, sheet.ratings.next_round
        )
