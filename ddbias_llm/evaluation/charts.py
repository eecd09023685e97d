"""The report's charts, as images that need no other file."""

import base64
import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ddbias_llm.core import DDbias
from ddbias_llm.core.intervals import examples_needed
from ddbias_llm.core.learner import Array
from ddbias_llm.evaluation.cases import FIRST_PASS, OURS, Cases, refits

BEFORE, AFTER = "#D55E00", "#0072B2"
LEVELS = (0.5, 0.7, 0.8, 0.9, 0.95)
MIN_GROUPS_TO_SUBSET = 9
MAX_SUBSET = 240


def against_truth(cases: Cases, method: str, label_range: tuple[float, float]) -> str:
    axes = _axes(xlabel="label", ylabel="prediction")
    axes.plot(label_range, label_range, color="0.6", linewidth=1)
    colour = AFTER if method == OURS else BEFORE
    axes.scatter(cases.labels, cases.predictions[method], s=22, alpha=0.6, color=colour, linewidths=0)
    return _image(axes)


def error_by_labels(core: DDbias) -> str | None:
    largest = _largest_subset(core)
    if largest is None:
        return None
    sizes = np.unique(np.linspace(3, largest, 5).round().astype(int))
    errors = [np.mean([np.abs(values - labels).mean() for _, values, labels in refits(core, size)]) for size in sizes]
    first = np.abs(core.labels_ - core.proxy_effect_ - core.first_.values).mean()
    axes = _axes(xlabel="labels used", ylabel="mean absolute error", ylim=(0, 1.15 * max(first, *errors, 1e-9)))
    axes.axhline(first, color=BEFORE, linestyle="--", label=FIRST_PASS)
    rows_each = len(core.groups_) / (core.groups_.max() + 1)
    axes.plot(sizes * rows_each, errors, "o-", color=AFTER, label="corrected")
    axes.legend(frameon=False, loc="lower left")
    return _image(axes)


def coverage(core: DDbias, cases: Cases) -> str | None:
    """On the test set, or else on rows left out of refits: on the clean set itself it is exact by construction."""
    trials: list[tuple[DDbias, Array, Array]] = [(core, cases.predictions[OURS][None], cases.labels[None])]
    if cases.cross_fitted:
        size = _largest_subset(core)
        trials = list(refits(core, size)) if size else []
    levels = [level for level in LEVELS if trials and examples_needed(level) <= trials[0][0].labels_.size]
    if not levels:
        return None

    def covered(level: float) -> Any:
        bounds = ((*fit.interval(values, level), labels) for fit, values, labels in trials)
        return np.mean([np.mean((lower <= labels) & (labels <= upper)) for lower, upper, labels in bounds])

    axes = _axes(xlabel="the interval's level (%)", ylabel="labels inside it (%)")
    axes.plot([40, 100], [40, 100], color="0.6", linewidth=1)
    axes.plot(100 * np.array(levels), [100 * covered(level) for level in levels], "o-", color=AFTER)
    return _image(axes)


def _largest_subset(core: DDbias) -> int | None:
    groups = int(core.groups_.max()) + 1
    if groups < MIN_GROUPS_TO_SUBSET:
        return None
    return min(round(0.8 * groups), MAX_SUBSET * groups // len(core.groups_)) or None


def _axes(**settings: Any) -> Axes:
    axes = Figure(figsize=(4.2, 3.3), layout="constrained").subplots()
    axes.set(**settings)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _image(axes: Axes) -> str:
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(buffer := io.BytesIO(), format="png", dpi=200)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
