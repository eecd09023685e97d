"""Where the marks of the report's charts go, in percent of a chart's size. The template draws them as inline SVG."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from ddbias_llm.core.intervals import examples_needed
from ddbias_llm.core.learner import Array
from ddbias_llm.core.two_passes import Fit
from ddbias_llm.evaluation.axis import Axis
from ddbias_llm.evaluation.cases import OURS, Cases, Trial, refits
from ddbias_llm.evaluation.measures import Measure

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
