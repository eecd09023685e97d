"""Opening a desk for a sheet and its file of labels, with the rows of one draw or with those of a comparison."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ddbias_llm.auditing.comparison import ComparedFiles, Comparison
from ddbias_llm.auditing.scored import Settings
from ddbias_llm.auditing.scoring import Judge
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.tables import Table
from ddbias_llm.data.tables.table import header_key
from ddbias_llm.errors import InputError
from ddbias_llm.labels.blind_sheet import LABEL
from ddbias_llm.labels.columns import SheetColumns
from ddbias_llm.labels.draw import Draw
from ddbias_llm.labels.filled import RATER, Entry, is_label_file, label_table, read_entries
from ddbias_llm.labels.join import check_task
from ddbias_llm.labels.page.desk import BlindRows, Desk, Plan, UntilSettled
from ddbias_llm.labels.record import read_records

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

    def compare_files(self, path: Path, entries: Sequence[Entry]) -> ComparedFiles:
        filled_sheets = [*self.rounds, label_table(path, entries)]
        question = self.baseline, self.candidate, self.margin
        return ComparedFiles.of(self.judge, [self.table], self.columns, filled_sheets, self.settings, *question)

    def compare(self, path: Path, of_other_sheets: Sequence[Entry], of_this_sheet: Sequence[Entry]) -> Comparison:
        return self.compare_files(path, [*of_other_sheets, *of_this_sheet]).comparison


def desk_for_a_draw(draw: Draw, sides: int, reader: ReplyReader, path: Path, overlap: int) -> Desk:
    """Hand out the rows of a draw, apart from those that the file at `path` has already."""
    earlier = _earlier_entries(path, draw.record.task.criteria, reader)
    return Desk(path, BlindRows(draw, sides, earlier), Plan(draw.rows.tolist()), overlap)


def desk_for_a_decision(contest: Contest, path: Path, overlap: int) -> Desk:
    """Hand out the rows that bear on a comparison."""
    earlier = _earlier_entries(path, [LABEL], contest.judge.label_reader)
    draw = contest.compare_files(path, earlier).draw(k=None)
    rows = BlindRows(draw, contest.columns.sides, earlier)
    with_rows = {entry.line for entry in rows.earlier}
    compare = partial(contest.compare, path, [entry for entry in earlier if entry.line not in with_rows])
    needs_own_process = len(contest.table.cells) > MAX_ROWS_IN_A_THREAD
    return Desk(path, rows, UntilSettled(draw.rows.tolist(), compare, needs_own_process), overlap)


def _earlier_entries(path: Path, criteria: Sequence[str], reader: ReplyReader) -> list[Entry]:
    """Read the file, if there is one. Lines are added only to the page's own, and only for the same task."""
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
    for record in read_records(entry.draw for entry in entries).values():
        check_task(path, record, reader)
    return entries
