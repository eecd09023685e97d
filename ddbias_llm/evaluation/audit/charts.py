"""Where the marks of an audit's charts go, in percent of a chart's size. The template draws them as inline SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.evaluation.audit.judged import Judged
from ddbias_llm.evaluation.audit.terms import Term

MAX_POINTS = 300
MARGIN = 0.06  # of an axis, on either side
JITTER = 0.25  # of a category's width, on either side


@dataclass(frozen=True)
class Axis:
    """Call it for a value's place.

    >>> axis = Axis.around([1.2, None, 4.6])
    >>> axis.ticks, float(axis(2.9))
    ([1.0, 2.0, 3.0, 4.0], 50.0)
    """

    low: float
    high: float

    @classmethod
    def around(cls, values: Any, least: float = 0) -> Self:
        """It spans the `values`, and no less than `least`."""
        low, high = np.nanmin(values := np.asarray(values, float)), np.nanmax(values)
        margin = max(MARGIN * (high - low), (least - (high - low)) / 2)
        margin = margin if margin > 1e-9 * max(abs(high), 1) else 0.5
        return cls(float(low - margin), float(high + margin))

    def __call__(self, values: Any) -> Any:
        return np.round(100 * (values - self.low) / (self.high - self.low), 1)

    @property
    def ticks(self) -> list[float]:
        """Two to five round values."""
        least = (self.high - self.low) / 4.9
        step = next(step for step in 10 ** np.floor(np.log10(least)) * np.array([1, 2, 5, 10]) if step >= least)
        counts = np.arange(np.ceil(self.low / step), np.floor(self.high / step) + 1)
        return [round(float(step * count), 12) for count in counts]


class BiasPlot(NamedTuple):
    """The judge's errors against a term. Heights count from the top, as in SVG."""

    points: Array  # [labelled rows, 2]
    line: Array  # [2, 2], the ends of the effect
    levels: list[tuple[float, float]]  # the errors that are ticked, and their heights
    categories: Sequence[str]  # that share the width evenly; none for a numeric term
    ends: Sequence[str]  # of a numeric term: what the line's ends stand for


def bias_plot(term: Term, effect: float, judged: Judged, pairs: bool) -> BiasPlot:
    """The line goes through the middle of the labelled rows, and rises by the `effect`."""
    rng, values, errors = np.random.default_rng(0), term.values[judged.compared], judged.errors[judged.compared]
    shown, categories = _sample(values, rng), _categories(term, pairs)
    places = values[shown] + rng.uniform(-JITTER, JITTER, len(shown)) * bool(categories)
    if term.family == "position":
        across, ends, heights = Axis(0.5, 1.5), np.array([0.7, 1.3]), np.array([effect, effect])
    else:
        ends = np.array([0, 1]) if categories else _span(term)
        across = Axis(1.5 - len(categories), 1.5) if categories else Axis.around([*places, *ends])
        heights = errors.mean() + effect * (ends - values.mean()) / term.span
    up = Axis.around([0, *errors[shown], *heights])
    return BiasPlot(
        np.c_[across(places), 100 - up(errors[shown])].round(1),
        np.c_[across(ends), 100 - up(heights)].round(1),
        [(tick, round(100 - up(tick), 1)) for tick in up.ticks],
        categories,
        [] if categories else _end_names(term, ends, pairs),
    )


def _sample(values: Array, rng: np.random.Generator) -> Indices:
    """Of a category, as many rows inside it as outside, so that a rare one still shows."""
    order = rng.permutation(len(values))
    if len(values) <= MAX_POINTS or len(kinds := np.unique(values)) > 3:
        return order[:MAX_POINTS]
    return np.concatenate([order[values[order] == kind][: MAX_POINTS // len(kinds)] for kind in kinds])


def _categories(term: Term, pairs: bool) -> list[str]:
    """The names of a term's whole values, up to 1."""
    if term.family == "position":
        return ["all pairs"]
    if term.family == "system" and pairs:
        return ["it is first", "it is absent", "it is second"]
    return ["the other rows", term.phrase] if term.values.dtype.kind == "i" else []


def _span(term: Term) -> Array:
    """The values between which the effect is given."""
    low, high = np.quantile(term.values, [0.1, 0.9])
    return np.array([low, high] if low < high else [term.values.min(), term.values.max()])


def _end_names(term: Term, ends: Array, pairs: bool) -> list[str]:
    if term.family == "covariate":
        return [f"{end:z,.0f}" if abs(end) >= 1000 else f"{end:z.3g}" for end in ends]
    if term.family == "length":
        return (
            ["first is longer", "second is longer"] if pairs else [f"{np.expm1(end):,.0f} characters" for end in ends]
        )
    return ["more in the first", "more in the second"] if pairs else ["low", "high"]
