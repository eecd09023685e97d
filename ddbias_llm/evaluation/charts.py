"""The report's charts, as images that need no other file."""

import base64
import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ddbias_llm.core.intervals import examples_needed
from ddbias_llm.core.two_passes import Fit
from ddbias_llm.evaluation.cases import FIRST_PASS, OURS, Cases, Trial, refits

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


def error_by_labels(fit: Fit) -> str | None:
    largest = _largest_subset(fit)
    if largest is None:
        return None
    sizes = np.unique(np.linspace(3, largest, 5).round().astype(int))
    errors = [np.mean([np.abs(one.values - one.labels).mean() for one in refits(fit, size)]) for size in sizes]
    first = np.abs(fit.clean.labels - fit.corrector.proxy_effect - fit.clean.first.values).mean()
    axes = _axes(xlabel="labels used", ylabel="mean absolute error", ylim=(0, 1.15 * max(first, *errors, 1e-9)))
    axes.axhline(first, color=BEFORE, linestyle="--", label=FIRST_PASS)
    rows_each = len(fit.clean.groups) / fit.clean.group_count
    axes.plot(sizes * rows_each, errors, "o-", color=AFTER, label="corrected")
    axes.legend(frameon=False, loc="lower left")
    return _image(axes)


def coverage(fit: Fit, cases: Cases) -> str | None:
    """On the test set, or else on rows left out of refits: on the clean set itself it is exact by construction."""
    trials: list[Trial] = [Trial(fit, cases.first, cases.predictions[OURS][None], cases.labels[None])]
    if cases.cross_fitted:
        size = _largest_subset(fit)
        trials = list(refits(fit, size)) if size else []
    levels = [level for level in LEVELS if trials and examples_needed(level) <= trials[0].fit.clean.labels.size]
    if not levels:
        return None

    def covered(level: float) -> Any:
        bounds = ((*one.fit.interval(one.first, one.values, level), one.labels) for one in trials)
        return np.mean([np.mean((lower <= labels) & (labels <= upper)) for lower, upper, labels in bounds])

    axes = _axes(xlabel="the interval's level (%)", ylabel="labels inside it (%)")
    axes.plot([40, 100], [40, 100], color="0.6", linewidth=1)
    axes.plot(100 * np.array(levels), [100 * covered(level) for level in levels], "o-", color=AFTER)
    return _image(axes)


def _largest_subset(fit: Fit) -> int | None:
    groups = fit.clean.group_count
    if groups < MIN_GROUPS_TO_SUBSET:
        return None
    return min(round(0.8 * groups), MAX_SUBSET * groups // len(fit.clean.groups)) or None


def _axes(**settings: Any) -> Axes:
    axes = Figure(figsize=(4.2, 3.3), layout="constrained").subplots()
    axes.set(**settings)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _image(axes: Axes) -> str:
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(buffer := io.BytesIO(), format="png", dpi=200)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
