"""Whether a candidate may replace a baseline, from an audit or straight from sheets and logs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses.decision import ComparisonFigures, Evidence, compare
from ddbias_llm.auditing.analyses.scorecard import list_notes
from ddbias_llm.auditing.history import PastDecision, last_looks
from ddbias_llm.auditing.scored import Settings
from ddbias_llm.auditing.scoring import Judge
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.auditing.sources import stack
from ddbias_llm.data.rows import as_text
from ddbias_llm.data.tables import Table
from ddbias_llm.findings import Finding
from ddbias_llm.labels.blind_sheet import LABEL
from ddbias_llm.labels.columns import SheetColumns, as_key
from ddbias_llm.labels.draw import Draw, Queue
from ddbias_llm.labels.filled import Entry, label_table
from ddbias_llm.labels.join import no_such_column
from ddbias_llm.labels.record import Task
from ddbias_llm.learner import Indices
from ddbias_llm.report.history import HistoryChart
from ddbias_llm.report.sentences import say
from ddbias_llm.report.text import as_json, as_markdown
from ddbias_llm.report.wording import wording_for

CHANCE_DECIMALS = 6


class Comparison(ComparisonFigures):
    """What `Audit.compare` found. Figures are in the labels' units, or win rates for pairs.

    Attributes
    ----------
    decision, sentence, notes
        "pass" if the `candidate` is at most the `margin` worse than the `baseline`. "fail" if it is worse, and not
        shown to be within the margin. Otherwise "undecided". Then the same in words, and what to bear in mind.
    difference, lower, upper
        The candidate less the baseline. The interval holds even if you look again after every ten labels. It holds all
        that is possible for missing answers, and for those that fewer than three labels stand for. While those are
        most of a system's, the difference is the `judge_difference`.
    differing, labelled
        How many answers only one of the two gave, and how many of those have labels.
    labels_needed, can_be_settled
        About how many more labels bring a decision. If even all that are left may not, it is their number.
    disagreeing_runs, rater_notes
        The answers on which repeated runs of the judge disagree, and those on which raters wrote something.
    """

    sentence: str
    notes: list[str]

    def __init__(
        self,
        evidence: Evidence,
        settings: Settings,
        baseline: Any,
        candidate: Any,
        margin: float | None,
        notes: Sequence[Finding] = (),
        order: str = "",
        sheet: Sheet | None = None,
    ) -> None:
        self._result, self._settings = compare(evidence, settings, baseline, candidate, margin), settings
        super().__init__(**vars(self._result.figures))
        self._sheet, self._unit = sheet, evidence.unit
        self._positions = np.arange(len(evidence.systems)) if sheet is None else sheet.runs.firsts
        if sheet is not None and sheet.ratings.retired and self.decision == "undecided":
            notes = [*notes, Finding.of("retired labels", count=sheet.ratings.retired)]
        self._wording = wording_for(evidence.layout, evidence.label_range)
        self.sentence = say(self._result.headline, self._wording)
        self.notes = [say(note, self._wording) for note in (*self._result.notes, *notes)]
        self.notes += filter(None, [order])

    @property
    def queue(self) -> Queue:
        """All rows that are left to label, in their order. However many are taken, they cover both systems."""
        return replace(self._result.queue, rows=self._positions[self._result.queue.rows])

    @property
    def pools(self) -> list[Indices]:
        """What the `queue` is drawn from: for each system, a row of every differing answer, labelled or not."""
        return [self._positions[pool] for pool in self._result.pools]

    @property
    def disagreeing_runs(self) -> pd.DataFrame:
        """The answers on which the judge's runs disagree, the worst first, with their `rows`, `scores` and `spread`."""
        return pd.DataFrame() if self._sheet is None else self._sheet.disagreeing_runs

    @property
    def rater_notes(self) -> pd.DataFrame:
        """The rows on which a rater wrote a note or that one skipped: their `position`, texts and `notes`."""
        return pd.DataFrame() if self._sheet is None else self._sheet.with_users_positions(list_notes(self._sheet))

    def to_label(self, k: int = 30) -> Indices:
        """Return the positions of `k` rows to label next, which are random differing answers of both systems."""
        return self.queue.draw(k)

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes in JSON's types."""
        about = {"sentence": self.sentence, "notes": self.notes, "level": self._settings.level}
        listed = as_json({"disagreeing_runs": self.disagreeing_runs, "rater_notes": self.rater_notes})
        return {**vars(self._result.figures), **about, **listed}

    def to_markdown(self) -> str:
        """Return a summary for a pull request."""
        return as_markdown(self, self._settings.level, self._wording)

    def _as_past(self, sheets: Sequence[Path], labels: Sequence[Path], flags: dict[str, Any]) -> PastDecision:
        about = {"sentence": self.sentence, "level": self._settings.level, "unit": self._unit}
        names = {"baseline": as_text(self.baseline), "candidate": as_text(self.candidate)}
        return PastDecision.now(vars(self._result.figures) | about | names, sheets, labels, flags)

    def __str__(self) -> str:
        return "\n".join([self.sentence, *self.notes])

    __repr__ = __str__


@dataclass(frozen=True)
class Contest:
    """Two systems, with the files that hold their answers and their labels. It takes no fit to compare them."""

    judge: Judge
    sources: Sequence[Table]
    columns: SheetColumns
    filled_sheets: Sequence[Table]
    settings: Settings
    baseline: str
    candidate: str
    margin: float | None

    def compare(self, *further_labels: Table) -> "ComparedFiles":
        """Join the labels to the answers, and decide."""
        columns, filled_sheets = self.columns, [*self.filled_sheets, *further_labels]
        files = [*self.sources, *filled_sheets]
        for name in (*columns.chosen_raters, *filter(None, [columns.rater])):
            if not any(file.has(name) for file in files):
                raise no_such_column(files, name)
        baseline, candidate = as_key(self.baseline), as_key(self.candidate)
        judge, reader = self.judge, self.judge.label_reader
        table = stack(self.sources, columns, reader, compared=(baseline, candidate))
        sheet = Sheet.of(table, columns, reader, filled_sheets, judge.score_reader, must_be_certain=True)
        about = sheet.ratings.notes_for_a_decision, judge.order_remark, sheet
        comparison = Comparison(judge.evidence(sheet), self.settings, baseline, candidate, self.margin, *about)
        return ComparedFiles(sheet, comparison, Task.of([LABEL], reader))

    def compare_with_entries(self, path: Path, earlier: Sequence[Entry], entries: Sequence[Entry]) -> Comparison:
        """Decide with the labelling page's entries too."""
        return self.compare(label_table(path, [*earlier, *entries])).comparison


@dataclass(frozen=True)
class ComparedFiles:
    """A decision with the sheet of all its files' rows, from which more labels can be drawn."""

    sheet: Sheet
    comparison: Comparison
    task: Task

    def draw(self, k: int | None) -> Draw:
        """Draw `k` rows to label next. Without `k`, all are put in order, for raters who stop at a decision."""
        sheet, queue, pools = self.sheet, self.comparison.queue, self.comparison.pools
        rows = queue.rows if k is None else queue.draw(k)

        def chance(pool: Indices) -> float | None:
            open_rows = np.isin(pool, queue.rows).sum()
            return None if k is None else round(np.isin(pool, rows).sum() / max(open_rows, 1), CHANCE_DECIMALS)

        chances, next_round = list(map(chance, pools)), sheet.ratings.next_round
        return Draw.of(sheet.whole, sheet.columns, rows, pools, chances, self.task, queue.seed, next_round)

    def chart(
        self, earlier: Sequence[PastDecision], sheets: Sequence[Path], labels: Sequence[Path], flags: dict[str, Any]
    ) -> HistoryChart:
        """Chart the earlier decisions, and last this one, which was made from these files and with these flags."""
        present = self.comparison._as_past(sheets, labels, flags)
        return HistoryChart(last_looks([*earlier, present]), self.comparison._wording)
