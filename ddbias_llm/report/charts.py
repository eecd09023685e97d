"""Where the marks of an audit's charts go, in percent of a chart's size. The template draws them as inline SVG."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses.biases import EFFECT_QUANTILES, Trait
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.learner import Array, Indices
from ddbias_llm.report.page import Axis
from ddbias_llm.report.sentences import say
from ddbias_llm.report.wording import Wording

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


# The head-to-head table as a page shows it: a matrix of the best systems, and each system's nearest opponents.

MAX_SYSTEMS = 20  # in the matrix, and among one system's opponents
EVEN = 0.5


class Duel(NamedTuple):
    """How a system fares against one opponent."""

    opponent: Any
    votes: int
    win_rate: float
    lower: float
    upper: float

    @property
    def outcome(self) -> str:
        return "wins" if self.lower > EVEN else "loses" if self.upper < EVEN else "open"


class Opponents(NamedTuple):
    met: int
    nearest: list[Duel]  # in rank, best first


class Duels(NamedTuple):
    best: Sequence[Any]
    by_pair: dict[tuple[Any, Any], Duel]
    opponents: dict[Any, Opponents]


def duels(head_to_head: Sequence[Mapping[str, Any]], ranked: Sequence[Any]) -> Duels:
    """Give each pair that met from both sides. The systems are `ranked` best first."""
    by_pair = {}
    for pair in head_to_head:
        a, b, votes = pair["a"], pair["b"], pair["votes"]
        by_pair[a, b] = Duel(b, votes, pair["win_rate"], pair["lower"], pair["upper"])
        by_pair[b, a] = Duel(a, votes, 1 - pair["win_rate"], 1 - pair["upper"], 1 - pair["lower"])

    opponents = {}
    for place, system in enumerate(ranked):
        met = [other_place for other_place, other in enumerate(ranked) if (system, other) in by_pair]
        nearest = sorted(met, key=lambda other_place: abs(other_place - place))[:MAX_SYSTEMS]
        if met:
            opponents[system] = Opponents(len(met), [by_pair[system, ranked[other]] for other in sorted(nearest)])
    return Duels(ranked[:MAX_SYSTEMS], by_pair, opponents)


# The scorecard and the confusion table as a page shows them, with each measure in plain words.

Show = Callable[[float], str]


class MeasureRow(NamedTuple):
    heading: str
    meaning: str
    show: Show
    estimates: list[list[float | None]]  # for each judge: the value, and the ends of its interval


class ScoreTable(NamedTuple):
    judges: list[Any]
    measures: list[MeasureRow]


class ConfusionTable(NamedTuple):
    labels: list[str]
    rows: list[tuple[str, list[int]]]  # each of the judge's answers, with its count under each label


def score_table(scorecard: pd.DataFrame, wording: Wording) -> ScoreTable:
    """Give a row for each measure, and a column for each judge."""
    rows = []
    for measure, (heading, meaning, show) in _measures(wording).items():
        if measure in scorecard:
            estimates = scorecard[[measure, f"{measure}_lower", f"{measure}_upper"]].to_numpy(float)
            known = [[value if np.isfinite(value) else None for value in estimate] for estimate in estimates]
            rows.append(MeasureRow(heading, meaning, show, known))
    return ScoreTable(list(scorecard.index), rows)


def confusion_table(confusion: pd.DataFrame) -> ConfusionTable | None:
    if not confusion.to_numpy().any():
        return None
    rows = list(zip(map(_class_name, confusion.index), confusion.to_numpy().tolist(), strict=True))
    return ConfusionTable(list(map(_class_name, confusion.columns)), rows)


def _measures(wording: Wording) -> dict[str, tuple[str, str, Show]]:
    percent, coefficient = "{:.0%}".format, "{:z.2f}".format
    return {
        "accuracy": ("Agrees with the label", "accuracy", percent),
        "tpr": (wording.right_when_high, "true positive rate", percent),
        "tnr": (wording.right_when_low, "true negative rate", percent),
        "kappa": ("Agreement beyond chance", "Cohen's kappa: 0 is chance, and 1 is perfect", coefficient),
        "offset": ("Offset", f"above zero, it {wording.overrates}", wording.number),
        "error": ("Mean error", "how far a score lies from its label", wording.number),
        "correlation": ("Correlation", "1 if the scores rise in step with the labels", coefficient),
    }


def _class_name(value: Any) -> str:
    """A class is a value, or the name of a bin."""
    return value if isinstance(value, str) else f"{round(value, 2):z,g}"


# Each system's figure in each part of a sheet, such as a slice or a criterion, as a page's table.

Record = Mapping[str, Any]  # a row of a table of means, as in an audit's JSON

MAX_COLUMNS = 8  # Of more parts, each gets a row, unless the systems are more still.


class Cell(NamedTuple):
    mean: float | None = None
    lower: float | None = None
    upper: float | None = None
    leads: bool = False
    could_lead: bool = False


class SystemGrid(NamedTuple):
    has_systems_in_rows: bool
    columns: list[Any]
    rows: list[tuple[Any, list[Cell]]]


def system_grid(parts: Mapping[Any, Sequence[Record]], systems: Sequence[Any], show: Show) -> SystemGrid:
    """Set out each part's means for the `systems`, in their order. Means that `show` alike are level."""
    cells = {part: _cells(means, show) for part, means in parts.items()}
    if len(systems) == 1:
        return SystemGrid(False, ["All rows"], [(part, [cells[part].get(systems[0], Cell())]) for part in parts])
    if len(parts) > max(MAX_COLUMNS, len(systems)):
        rows = [(part, [cells[part].get(system, Cell()) for system in systems]) for part in parts]
        return SystemGrid(False, list(systems), rows)
    rows = [(system, [cells[part].get(system, Cell()) for part in parts]) for system in systems]
    return SystemGrid(True, list(parts), rows)


def _cells(means: Sequence[Record], show: Show) -> dict[Any, Cell]:
    """Give a cell for each system that has a figure. Each league has its own leader."""
    leagues = defaultdict(list)
    for row in means:
        if row["mean"] is not None:
            leagues[row.get("league")].append(row)
    return {system: cell for league in leagues.values() for system, cell in _cells_of_league(league, show).items()}


def _cells_of_league(league: Sequence[Record], show: Show) -> dict[Any, Cell]:
    is_contest = len(league) > 1
    highest = max(row["mean"] for row in league)
    return {
        row["system"]: Cell(
            row["mean"],
            row["lower"],
            row["upper"],
            leads=is_contest and show(row["mean"]) == show(highest),
            could_lead=is_contest and row["best_rank"] == 1,
        )
        for row in league
    }
