"""An evaluation as one HTML page. templates/evaluation.html lays out the charts and rows that are gathered here."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.correction.clean_set import Geometry
from ddbias_llm.correction.intervals import examples_needed
from ddbias_llm.correction.two_passes import Fit
from ddbias_llm.correction.verdict import FIRST_PASS, OURS, Cases, Judgement, Trial, refits
from ddbias_llm.data.rows import Rows, is_blank
from ddbias_llm.report.charts import Chart, Series
from ddbias_llm.report.page import CORRECTIONS_SHOWN, QuotedRow, write_page
from ddbias_llm.report.tables import baseline_table
from ddbias_llm.report.verdict import next_step, outcome
from ddbias_llm.report.wording import Wording, decimal_places

LEVELS = (0.5, 0.7, 0.8, 0.9, 0.95)
PERCENT_RANGE = (40, 100)  # that the chart of coverage always shows
MAX_POINTS = 2000  # Of more rows, a sample is shown.
FEW_VALUES = 5  # Dots of labels with so few values are moved sideways, lest they hide each other.
JITTER = 0.04  # of the range
NEIGHBOURS_SHOWN = 3

# The solver is fitted again on parts of the clean set, of so many sizes.
SUBSET_SIZES = 5
MIN_GROUPS_TO_SUBSET = 9
SMALLEST_SUBSET = 3  # groups
LARGEST_SHARE = 0.8  # of the groups
MAX_SUBSET_ROWS = 240


@dataclass(frozen=True, eq=False)
class EvaluationPage:
    """The page on a fit to the `clean` rows. Its `cases` are the `judged` rows."""

    fit: Fit
    cases: Cases
    judgement: Judgement
    clean: Rows
    judged: Rows

    def write(
        self,
        path: Path,
        subject: str | None,
        sentence: str,
        findings: Sequence[str],
        groups: pd.DataFrame | None,
        worsened: Sequence[Any],
        suspects: Sequence[Any],
    ) -> None:
        wording = Wording(decimal_places(self.fit.clean.label_range))
        write_page(
            path,
            "evaluation.html",
            suspects if groups is None else [*groups.index, *suspects],
            title=f"Does correcting {subject or 'the scores'} help?",
            page=self,
            wording=wording,
            sentence=sentence,
            outcome=outcome(self.judgement),
            next_step=next_step(self.judgement),
            findings=findings,
            before=self._against_labels(FIRST_PASS),
            after=self._against_labels(OURS),
            baseline_table=baseline_table(self.judgement, wording),
            curve=self._error_by_labels(),
            coverage=self._coverage(),
            groups=groups,
            worsened=worsened,
            corrected_rows=self._most_corrected(),
        )

    def _against_labels(self, method: str) -> Chart:
        """Plot a method's predictions against the labels."""
        rng, label_range = np.random.default_rng(0), self.fit.clean.label_range
        shown = rng.permutation(len(self.cases.labels))[:MAX_POINTS]
        places = self.cases.labels[shown]
        if len(np.unique(places)) <= FEW_VALUES:
            places = places + np.ptp(label_range) * rng.uniform(-JITTER, JITTER, len(shown))
        dots = Series("after" if method == OURS else "before", places, self.cases.predictions[method][shown])
        return Chart.around(diagonal(label_range), dots, x_name="label", y_name="score")

    def _error_by_labels(self) -> Chart | None:
        """Plot the error against the number of labels that the correction is fitted on, if they can be split."""
        fit, measure = self.fit, self.judgement.measure
        largest = _largest_subset(fit)
        if largest is None:
            return None
        sizes = np.unique(np.linspace(SMALLEST_SUBSET, largest, SUBSET_SIZES).round().astype(int))
        mean_error = partial(measure.of, label_range=fit.clean.label_range)
        errors = [
            np.mean([mean_error(one.values - one.labels, weights=one.weights) for one in refits(fit, size)])
            for size in sizes
        ]
        labels_used = sizes * len(fit.clean.groups) / fit.clean.group_count
        uncorrected = mean_error(fit.clean.residuals - fit.corrector.proxy_effect, weights=fit.clean.weights)
        before = Series("before", labels_used[[0, -1]], [uncorrected, uncorrected]).as_line()
        after = Series("after", labels_used, np.array(errors), has_line=True)
        return Chart.around(before, after, x_name="labels used", y_name=measure.name, from_zero=True)

    def _coverage(self) -> Chart | None:
        """Plot how often intervals hold, on the test set or else on rows left out of refits.

        On the clean set itself that would be exact by construction.
        """
        fit, cases = self.fit, self.cases
        trials = [Trial(fit, cases.first, cases.predictions[OURS][None], cases.labels[None], cases.weights)]
        if cases.cross_fitted:
            size = _largest_subset(fit)
            trials = list(refits(fit, size)) if size else []
        levels = [level for level in LEVELS if trials and examples_needed(level) <= trials[0].fit.clean.labels.size]
        if not levels:
            return None
        covered = [np.mean([_covered_share(trial, level) for trial in trials]) for level in levels]
        measured = Series("after", 100 * np.array(levels), 100 * np.array(covered), has_line=True)
        ideal = diagonal(PERCENT_RANGE)
        return Chart.around(ideal, measured, x_name="the interval's level (%)", y_name="labels inside it (%)")

    def _most_corrected(self) -> list[QuotedRow]:
        """Quote the rows whose scores changed most, each with the clean examples that are nearest to it."""
        cases, clean = self.cases, self.fit.clean
        first, ours = cases.predictions[FIRST_PASS], cases.predictions[OURS]
        largest = np.argsort(-np.abs(ours - first))[:CORRECTIONS_SHOWN]
        apart = Geometry(clean.first).distances(cases.first.take(largest)).mean(0)[0]
        if cases.cross_fitted:
            apart[cases.groups[largest, None] == cases.groups] = np.inf
        quoted = []
        for row, distances in zip(largest, apart, strict=True):
            nearest = [near for near in np.argsort(distances)[:NEIGHBOURS_SHOWN] if np.isfinite(distances[near])]
            like = [quote_row(self.clean, near, clean.first.values[0, near], clean.labels[0, near]) for near in nearest]
            quote = quote_row(self.judged, row, first[row], cases.labels[row])
            quoted.append(quote._replace(corrected=ours[row], neighbours=like))
        return [row for row in quoted if row.corrected != row.first_pass]


def quote_row(rows: Rows, row: int, first_pass: Any, label: Any) -> QuotedRow:
    """Quote a labelled row, or say that its text was not kept."""
    text = "\n\n".join(rows.texts[row])
    if is_blank(rows.texts[row]):
        text = f"(The saved fit does not keep the text of row {rows.names[row]}.)"
    return QuotedRow(rows.names[row], [("", text)], first_pass, label)


def _covered_share(trial: Trial, level: float) -> float:
    lower, upper = trial.fit.interval(trial.first, trial.values, level)
    return float(np.average(((lower <= trial.labels) & (trial.labels <= upper))[0], weights=trial.weights))


def diagonal(ends: tuple[float, float]) -> Series:
    """Return the line on which a chart's two axes agree."""
    return Series("ideal", ends, ends).as_line()


def _largest_subset(fit: Fit) -> int | None:
    """Return the most groups to fit again on, or None if there are too few to split."""
    groups = fit.clean.group_count
    if groups < MIN_GROUPS_TO_SUBSET:
        return None
    return min(round(LARGEST_SHARE * groups), MAX_SUBSET_ROWS * groups // len(fit.clean.groups)) or None
