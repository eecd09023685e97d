"""An evaluation as one HTML page."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from ddbias_llm.correction.clean_set import Geometry
from ddbias_llm.correction.intervals import examples_needed
from ddbias_llm.correction.two_passes import Fit
from ddbias_llm.correction.verdict import FIRST_PASS, OURS, Cases, Measure, Trial, refits
from ddbias_llm.data.rows import Rows, is_blank
from ddbias_llm.learner import Array
from ddbias_llm.report.page import Axis, decimal_places, write_page
from ddbias_llm.report.verdict import METHODS

# Where the marks of the report's charts go, in percent of a chart's size. The template draws them as inline SVG.

LEVELS = (0.5, 0.7, 0.8, 0.9, 0.95)
PERCENT_RANGE = (40, 100)  # that the chart of coverage always shows
MAX_POINTS = 2000  # Of more rows, a sample is shown.
FEW_VALUES = 5  # Dots of labels with so few values are moved sideways, lest they hide each other.
JITTER = 0.04  # of the range

# The solver is fitted again on parts of the clean set, of so many sizes.
SUBSET_SIZES = 5
MIN_GROUPS_TO_SUBSET = 9
SMALLEST_SUBSET = 3  # groups
LARGEST_SHARE = 0.8  # of the groups
MAX_SUBSET_ROWS = 240


class Series(NamedTuple):
    """Some marks. The template gives each `role` its colour."""

    role: Literal["before", "after", "ideal"]
    x: Sequence[float] | Array
    y: Sequence[float] | Array
    has_dots: bool = True
    has_line: bool = False


class Chart(NamedTuple):
    x_name: str
    y_name: str
    across: Axis
    up: Axis
    series: Sequence[Series]

    @classmethod
    def around(cls, x_name: str, y_name: str, *series: Series, y_from: Sequence[float] = ()) -> "Chart":
        """Make a chart whose axes hold all the series, and the values `y_from`."""
        across = Axis.around(np.concatenate([one.x for one in series]))
        up = Axis.around(np.concatenate([y_from, *(one.y for one in series)]))
        return cls(x_name, y_name, across, up, series)

    def places(self, series: Series) -> list[list[float]]:
        """Return each mark's place. Heights count from the top, as in SVG."""
        x, y = self.across(np.asarray(series.x)), 100 - self.up(np.asarray(series.y))
        return np.column_stack([x, y]).round(1).tolist()


def against_truth(cases: Cases, method: str, label_range: tuple[float, float]) -> Chart:
    """Plot a method's predictions against the labels."""
    rng = np.random.default_rng(0)
    shown = rng.permutation(len(cases.labels))[:MAX_POINTS]
    places = cases.labels[shown]
    if len(np.unique(places)) <= FEW_VALUES:
        places = places + np.ptp(label_range) * rng.uniform(-JITTER, JITTER, len(shown))
    dots = Series("after" if method == OURS else "before", places, cases.predictions[method][shown])
    return Chart.around("label", "score", _diagonal(label_range), dots)


def error_by_labels(fit: Fit, measure: Measure) -> Chart | None:
    """Plot a correction's error against the number of labels that it is fitted on, if there are enough to split."""
    largest = _largest_subset(fit)
    if largest is None:
        return None
    sizes = np.unique(np.linspace(SMALLEST_SUBSET, largest, SUBSET_SIZES).round().astype(int))
    mean_error = partial(measure.of, label_range=fit.clean.label_range)
    errors = [np.mean([mean_error(trial.values - trial.labels) for trial in refits(fit, size)]) for size in sizes]
    labels_used = sizes * len(fit.clean.groups) / fit.clean.group_count
    uncorrected = mean_error(fit.clean.residuals - fit.corrector.proxy_effect)
    before = Series("before", labels_used[[0, -1]], [uncorrected, uncorrected], has_dots=False, has_line=True)
    after = Series("after", labels_used, np.array(errors), has_line=True)
    return Chart.around("labels used", measure.name, before, after, y_from=[0])


def coverage(fit: Fit, cases: Cases) -> Chart | None:
    """Plot how often intervals hold, on the test set or else on rows left out of refits.

    On the clean set itself that would be exact by construction.
    """
    trials = [Trial(fit, cases.first, cases.predictions[OURS][None], cases.labels[None])]
    if cases.cross_fitted:
        size = _largest_subset(fit)
        trials = list(refits(fit, size)) if size else []
    levels = [level for level in LEVELS if trials and examples_needed(level) <= trials[0].fit.clean.labels.size]
    if not levels:
        return None
    covered = [np.mean([_covered_share(trial, level) for trial in trials]) for level in levels]
    measured = Series("after", 100 * np.array(levels), 100 * np.array(covered), has_line=True)
    return Chart.around("the interval's level (%)", "labels inside it (%)", _diagonal(PERCENT_RANGE), measured)


def _covered_share(trial: Trial, level: float) -> float:
    lower, upper = trial.fit.interval(trial.first, trial.values, level)
    return float(np.mean((lower <= trial.labels) & (trial.labels <= upper)))


def _diagonal(ends: tuple[float, float]) -> Series:
    return Series("ideal", ends, ends, has_dots=False, has_line=True)


def _largest_subset(fit: Fit) -> int | None:
    """Return the most groups to fit again on, or None if there are too few to split."""
    groups = fit.clean.group_count
    if groups < MIN_GROUPS_TO_SUBSET:
        return None
    return min(round(LARGEST_SHARE * groups), MAX_SUBSET_ROWS * groups // len(fit.clean.groups)) or None


# The correction beside the simple baselines, as the reports show it.

BRIER_PLACES = 3


@dataclass(frozen=True)
class BaselineTable:
    measure: Measure
    rows: list[dict[Any, Any]]  # best first; None stands for a figure that is not known
    has_accuracy: bool
    places: int
    level: float  # of the intervals on the gains

    @classmethod
    def of(cls, errors: pd.DataFrame, accuracy: pd.Series | None, measure: Measure, places: int, level: float) -> Self:
        """Take each method's `error` by the `measure`, and the `gain` over it between `lower` and `upper`."""
        table = errors.where(np.isfinite(errors))
        table = table.assign(method=table.index.map(METHODS), is_ours=table.index == OURS, accuracy=accuracy)
        table = table.sort_values("error", kind="stable")
        rows = table.astype(object).where(table.notna(), None).to_dict("records")
        return cls(measure, rows, accuracy is not None, BRIER_PLACES if measure.is_of_probabilities else places, level)

    def show(self, value: float) -> str:
        return f"{value:z,.{self.places}f}"


CORRECTIONS_SHOWN, EXAMPLES_SHOWN = 5, 3
FIELD_SEPARATOR = "\n\n"  # between the texts of a row that has several


def write_report(
    path: Path, summary: dict[str, Any], baselines: BaselineTable, fit: Fit, cases: Cases, clean: Rows, judged: Rows
) -> None:
    groups = summary["groups"] or {}
    sizes = [abs(group[when]) for group in groups.values() for when in ("before", "after")]
    write_page(
        path,
        "report.html",
        decimal_places(fit.clean.label_range),
        [*groups, *summary["suspects"]],
        **summary,
        baseline_table=baselines,
        cross_fitted=cases.cross_fitted,
        before=against_truth(cases, FIRST_PASS, fit.clean.label_range),
        after=against_truth(cases, OURS, fit.clean.label_range),
        curve=error_by_labels(fit, baselines.measure),
        coverage=coverage(fit, cases),
        largest_bias=max([*sizes, 1e-12]),
        corrections=_largest_corrections(fit, cases, clean, judged),
    )


def _shown(rows: Rows, row: int) -> str:
    if is_blank(rows.texts[row]):
        return f"(The saved fit does not keep the text of row {rows.names[row]}.)"
    return FIELD_SEPARATOR.join(rows.texts[row])


def _largest_corrections(fit: Fit, cases: Cases, clean: Rows, judged: Rows) -> list[dict[str, Any]]:
    first, ours = cases.predictions[FIRST_PASS], cases.predictions[OURS]
    largest = np.argsort(-np.abs(ours - first))[:CORRECTIONS_SHOWN]
    apart = Geometry(fit.clean.first).distances(cases.first.take(largest)).mean(0)[0]
    if cases.cross_fitted:
        apart[cases.groups[largest, None] == cases.groups] = np.inf
    return [
        {
            "name": judged.names[row],
            "text": _shown(judged, row),
            "before": first[row],
            "after": ours[row],
            "label": cases.labels[row],
            "behind": [
                {
                    "text": _shown(clean, near),
                    "before": fit.clean.first.values[0, near],
                    "label": fit.clean.labels[0, near],
                }
                for near in np.argsort(distances)[:EXAMPLES_SHOWN]
                if np.isfinite(distances[near])
            ],
        }
        for row, distances in zip(largest, apart, strict=True)
        if ours[row] != first[row]
    ]
