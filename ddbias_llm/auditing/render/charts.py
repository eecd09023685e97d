"""Where the marks of an audit's charts go, in percent of a chart's size. The template draws them as inline SVG."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ddbias_llm.auditing.analyses.traits import EFFECT_QUANTILES, Trait
from ddbias_llm.auditing.render.sentences import say
from ddbias_llm.auditing.render.wording import Wording
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.evaluation.axis import Axis

MAX_POINTS = 300
MAX_CATEGORIES = 3  # A trait with more values is an amount.
JITTER = 0.25  # of a category's width, on either side
HALF_LINE = 0.3  # of a category's width: how far the line reaches where there is only one


class BiasPlot(NamedTuple):
    """The judge's errors against a trait. Heights count from the top, as in SVG."""

    points: Array  # [labelled rows, 2]
    line: Array  # [2, 2], the ends of the effect
    levels: list[tuple[float, float]]  # the errors that are ticked, and their heights
    categories: Sequence[str]  # that share the width evenly; none for an amount
    ends: Sequence[str]  # of an amount: what the line's ends stand for


def bias_plot(trait: Trait, effect: float, rows: ScoredRows, wording: Wording) -> BiasPlot:
    """Plot the labelled rows, and a line through their middle that rises by the `effect`."""
    values, errors = trait.values[rows.compared], rows.judge_errors[rows.compared]
    subject = say(trait.subject, wording)
    if trait.family in ("overall", "position"):  # Every row has it, so the line is level.
        return _level_plot(f"all {wording.row}s", errors, effect)
    intercept = errors.mean() - effect * values.mean() / trait.span
    if trait.family == "system" and not rows.layout.systems_have_scores:
        # A system's value is 1 where it is second in a pair, and -1 where it is first. Its effect is the mean error
        # in its favour, once the error that all pairs share is taken out.
        in_its_favour = (values * (errors - intercept))[values != 0]
        return _level_plot(f"the error in favour of {subject}, on whichever side they stand", in_its_favour, effect)

    is_category = values.dtype.kind == "i"
    ends = np.array([0, 1]) if is_category else _effect_span(trait)
    line = np.column_stack([ends, intercept + effect * ends / trait.span])
    if is_category:
        return _plot(values, errors, line, categories=["the other rows", subject])
    return _plot(values, errors, line, ends=_end_names(trait, ends, wording))


def _level_plot(name: str, errors: Array, effect: float) -> BiasPlot:
    line = np.array([[1 - HALF_LINE, effect], [1 + HALF_LINE, effect]])
    return _plot(np.ones(len(errors)), errors, line, categories=[name])


def _plot(
    values: Array, errors: Array, line: Array, categories: Sequence[str] = (), ends: Sequence[str] = ()
) -> BiasPlot:
    rng = np.random.default_rng(0)
    shown = _sample(values, rng)
    jitter = rng.uniform(-JITTER, JITTER, len(shown)) if categories else 0
    places = values[shown] + jitter
    line_places, line_heights = line.T
    # Categories stand at whole numbers, of which the last is 1.
    across = Axis(1.5 - len(categories), 1.5) if categories else Axis.around([*places, *line_places])
    up = Axis.around([0, *errors[shown], *line_heights])
    return BiasPlot(
        points=np.column_stack([across(places), 100 - up(errors[shown])]).round(1),
        line=np.column_stack([across(line_places), 100 - up(line_heights)]).round(1),
        levels=[(tick, round(100 - up(tick), 1)) for tick in up.ticks],
        categories=categories,
        ends=ends,
    )


def _sample(values: Array, rng: np.random.Generator) -> Indices:
    """Choose the rows to show. Each category gets as many, so that a rare one still shows."""
    order = rng.permutation(len(values))
    categories = np.unique(values)
    if len(values) <= MAX_POINTS or len(categories) > MAX_CATEGORIES:
        return order[:MAX_POINTS]
    of_each = MAX_POINTS // len(categories)
    return np.concatenate([order[values[order] == category][:of_each] for category in categories])


def _effect_span(trait: Trait) -> Array:
    """Return the two values of an amount between which its effect is given."""
    low, high = np.quantile(trait.values, EFFECT_QUANTILES)
    return np.array([low, high] if low < high else [trait.values.min(), trait.values.max()])


def _end_names(trait: Trait, ends: Array, wording: Wording) -> Sequence[str]:
    if trait.family == "covariate":
        return [f"{end:z,.0f}" if abs(end) >= 1000 else f"{end:z.3g}" for end in ends]
    return wording.length_ends(ends) if trait.family == "length" else wording.style_ends
