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
    rng = np.random.default_rng(0)
    values, errors = trait.values[rows.compared], rows.judge_errors[rows.compared]
    shown = _sample(values, rng)
    categories = _categories(trait, wording)
    jitter = rng.uniform(-JITTER, JITTER, len(shown)) if categories else 0
    places = values[shown] + jitter

    if trait.family == "position":  # Every row has it, so the line is level.
        ends = np.array([1 - HALF_LINE, 1 + HALF_LINE])
        heights = np.array([effect, effect])
    else:
        ends = np.array([0, 1]) if categories else _effect_span(trait)
        heights = errors.mean() + effect * (ends - values.mean()) / trait.span
    # Categories stand at whole numbers, of which the last is 1.
    across = Axis(1.5 - len(categories), 1.5) if categories else Axis.around([*places, *ends])
    up = Axis.around([0, *errors[shown], *heights])
    return BiasPlot(
        points=np.column_stack([across(places), 100 - up(errors[shown])]).round(1),
        line=np.column_stack([across(ends), 100 - up(heights)]).round(1),
        levels=[(tick, round(100 - up(tick), 1)) for tick in up.ticks],
        categories=categories,
        ends=[] if categories else _end_names(trait, ends, wording),
    )


def _sample(values: Array, rng: np.random.Generator) -> Indices:
    """Choose the rows to show. Each category gets as many, so that a rare one still shows."""
    order = rng.permutation(len(values))
    categories = np.unique(values)
    if len(values) <= MAX_POINTS or len(categories) > MAX_CATEGORIES:
        return order[:MAX_POINTS]
    of_each = MAX_POINTS // len(categories)
    return np.concatenate([order[values[order] == category][:of_each] for category in categories])


def _categories(trait: Trait, wording: Wording) -> list[str]:
    """Name a trait's whole values, up to 1. An amount has none."""
    subject = say(trait.subject, wording)
    if trait.family == "position":
        return ["all pairs"]
    if trait.family == "system":
        return wording.system_categories(subject)
    return ["the other rows", subject] if trait.values.dtype.kind == "i" else []


def _effect_span(trait: Trait) -> Array:
    """Return the two values of an amount between which its effect is given."""
    low, high = np.quantile(trait.values, EFFECT_QUANTILES)
    return np.array([low, high] if low < high else [trait.values.min(), trait.values.max()])


def _end_names(trait: Trait, ends: Array, wording: Wording) -> Sequence[str]:
    if trait.family == "covariate":
        return [f"{end:z,.0f}" if abs(end) >= 1000 else f"{end:z.3g}" for end in ends]
    return wording.length_ends(ends) if trait.family == "length" else wording.style_ends
