"""From the files' tables and their labels to a comparison, and to the rows that would settle it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses.base import Settings
from ddbias_llm.auditing.columns import SheetColumns
from ddbias_llm.auditing.comparison import Comparison
from ddbias_llm.auditing.labelling.blind_sheet import blind_sheet
from ddbias_llm.auditing.labelling.known import no_such_column
from ddbias_llm.auditing.scoring import Judge
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.auditing.weekly.earlier_labels import join_earlier_labels
from ddbias_llm.auditing.weekly.stacking import stack
from ddbias_llm.io.tables import Table


@dataclass(frozen=True)
class ComparedFiles:
    sources: Sequence[Table]
    columns: SheetColumns
    comparison: Comparison  # whose positions count through the sources in their order
    label_range: tuple[float, float]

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
                raise no_such_column(files[0], files[1:], name)
        baseline, candidate = baseline.strip(), candidate.strip()
        stacked = stack(sources, columns, compared=[baseline, candidate])
        joined = join_earlier_labels(sources, stacked, columns, filled_sheets, baseline, candidate)
        sheet = Sheet.of(joined.table, columns, judge.label_reader, joined.filled_sheets)
        evidence = judge.evidence(sheet)
        comparison = Comparison(evidence, settings, baseline, candidate, margin, joined.notes)
        return cls(sources, columns, comparison, evidence.label_range)

    def todo(self, k: int) -> pd.DataFrame:
        """Make a blind sheet of `k` rows to label next. Each id is made from the row in its own file."""
        positions = self.comparison.to_label(k)
        shown = [*filter(None, [self.columns.context]), *self.columns.texts.values()]
        parts, start = [], 0
        for source in self.sources:
            places = np.flatnonzero((positions >= start) & (positions < start + len(source.cells)))
            if len(places):
                parts.append(
                    blind_sheet(source, positions[places] - start, shown, self.columns.systems).set_axis(places)
                )
            start += len(source.cells)
        return pd.concat(parts).sort_index()
