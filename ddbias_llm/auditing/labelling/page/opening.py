"""Opening a desk for a sheet and its file of labels, with the rows of one draw or with those of a comparison."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ddbias_llm.auditing.analyses.base import Settings
from ddbias_llm.auditing.columns import SheetColumns
from ddbias_llm.auditing.comparison import Comparison
from ddbias_llm.auditing.labelling.draw import DrawColumns
from ddbias_llm.auditing.labelling.label_file import Entry, is_label_file, read_entries
from ddbias_llm.auditing.labelling.label_table import RATER, label_table
from ddbias_llm.auditing.labelling.page.desk import Desk
from ddbias_llm.auditing.labelling.page.plans import Plan, UntilSettled
from ddbias_llm.auditing.labelling.page.rows import BlindRows
from ddbias_llm.auditing.scoring import Judge
from ddbias_llm.auditing.weekly.running import ComparedFiles
from ddbias_llm.core.learner import Indices
from ddbias_llm.errors import InputError, warn
from ddbias_llm.io.tables import Table
from ddbias_llm.io.tables.header import header_key

MAX_ROWS_IN_A_THREAD = 5000  # On a larger sheet, a comparison beside the server would make the raters wait.


@dataclass(frozen=True)
class Contest:
    """All that `ddbias compare` needs, apart from the page's labels."""

    judge: Judge
    table: Table
    columns: SheetColumns
    rounds: Sequence[Table]  # the filled sheets of earlier labels
    settings: Settings
    baseline: str
    candidate: str
    margin: float | None

    def compare(self, path: Path, of_other_sheets: Sequence[Entry], of_this_sheet: Sequence[Entry]) -> Comparison:
        entries = sorted([*of_other_sheets, *of_this_sheet], key=lambda entry: entry.time)
        filled_sheets = [*self.rounds, label_table(path, entries)] if entries else self.rounds
        question = self.baseline, self.candidate, self.margin
        return ComparedFiles.of(
            self.judge, [self.table], self.columns, filled_sheets, self.settings, *question
        ).comparison


def desk_for_a_draw(table: Table, columns: DrawColumns, drawn: Indices, path: Path, overlap: int) -> Desk:
    """Hand out the `drawn` rows, apart from those that the file at `path` has already."""
    earlier = _earlier_entries(path, list(columns.asked))
    rows = _blind_rows(table, columns, drawn, earlier)
    if lost := [entry for entry in earlier if entry.labels and entry.id not in rows.position_of]:
        warn(
            f"{len(lost):,} labels of {path}, such as that in line {lost[0].line}, are of no row of {table.path}. They "
            "stay, and `ddbias audit` will refuse them; for a new sheet, choose another --output."
        )
    return Desk(path, rows, Plan(drawn.tolist()), earlier, overlap)


def desk_for_a_decision(columns: DrawColumns, contest: Contest, path: Path, overlap: int) -> Desk:
    """Hand out the rows that bear on a comparison."""
    size = len(contest.table.cells)
    earlier = _earlier_entries(path, list(columns.asked))
    rows = _blind_rows(contest.table, columns, np.arange(size), earlier)
    of_other_sheets = [entry for entry in earlier if entry.labels and entry.id not in rows.position_of]
    compare = partial(contest.compare, path, of_other_sheets)
    return Desk(path, rows, UntilSettled(compare, needs_own_process=size > MAX_ROWS_IN_A_THREAD), earlier, overlap)


def _blind_rows(table: Table, columns: DrawColumns, positions: Indices, earlier: Sequence[Entry]) -> BlindRows:
    earlier_ids = (entry.id for entry in earlier)
    return BlindRows(table, positions, columns.context, columns.texts, columns.systems, earlier_ids)


def _earlier_entries(path: Path, criteria: Sequence[str]) -> list[Entry]:
    """Read the file, if there is one. Lines are added only to the page's own, and only about the same criteria."""
    if RATER in map(header_key, criteria):
        raise InputError(f"On the page, a criterion cannot be called {RATER!r}.")
    if not (path.exists() and path.stat().st_size):
        return []
    if not is_label_file(path):
        raise InputError(f"{path} exists and is not a file of the labelling page; choose another --output.")
    entries = read_entries(path)
    for entry in entries:
        if entry.labels and set(entry.labels) != set(criteria):
            raise InputError(
                f"{path} has labels for {list(entry.labels)}, and this command asks for {list(criteria)}. "
                "Name the same criteria, or choose another --output."
            )
    return entries
