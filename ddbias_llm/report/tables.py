"""The tables of a page that take some laying out: baselines, the scorecard, systems by parts, and head to head."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.correction.verdict import OURS, Judgement
from ddbias_llm.learner import Array
from ddbias_llm.report.page import records
from ddbias_llm.report.verdict import METHODS
from ddbias_llm.report.wording import Show, Wording, fixed, percent
from ddbias_llm.tally import Tally

BRIER_PLACES = 3
MAX_COLUMNS = 8  # Of more parts of a sheet, each gets a row, unless the systems are more still.
MAX_SYSTEMS = 20  # in the head-to-head matrix, and among one system's opponents
EVEN = 0.5  # the win rate of two systems that are equally good

Record = Mapping[str, Any]  # a row of a table, as `records` gives it


class BaselineTable(NamedTuple):
    judgement: Judgement
    rows: Sequence[Record]  # best first
    show: Show


def baseline_table(judgement: Judgement, wording: Wording) -> BaselineTable:
    """Set the correction beside the simple baselines, by the one measure that the verdict goes by."""
    errors = judgement.errors
    table = errors.assign(name=errors.index.map(METHODS), is_ours=errors.index == OURS, accuracy=judgement.accuracy)
    places = BRIER_PLACES if judgement.measure.is_of_probabilities else wording.places
    return BaselineTable(judgement, records(table.sort_values("error", kind="stable")), partial(fixed, places=places))


class MeasureRow(NamedTuple):
    column: str  # of the scorecard
    heading: str
    meaning: str
    show: Show


def scorecard_measures(scorecard: pd.DataFrame, wording: Wording) -> list[MeasureRow]:
    """Name each measure that the scorecard has in plain words."""
    coefficient = partial(fixed, places=2)
    measures = [
        MeasureRow("accuracy", "Agrees with the label", "accuracy", percent),
        MeasureRow("tpr", wording.right_when_high, "true positive rate", percent),
        MeasureRow("tnr", wording.right_when_low, "true negative rate", percent),
        MeasureRow("kappa", "Agreement beyond chance", "Cohen's kappa: 0 is chance, and 1 is perfect", coefficient),
        MeasureRow("offset", "Offset", f"above zero, it {wording.overrates}", wording.number),
        MeasureRow("error", "Mean error", "how far a score lies from its label", wording.number),
        MeasureRow("correlation", "Correlation", "1 if the scores rise in step with the labels", coefficient),
    ]
    return [measure for measure in measures if measure.column in scorecard]


def in_words(tally: Tally, wording: Wording) -> Tally | None:
    """Name each answer and label, which is a value or has a name already. A tally without rows gives None."""

    def name(value: Any) -> str:
        return value if isinstance(value, str) else wording.word(value) or f"{round(value, 2):z,g}"

    return tally._replace(counts=tally.counts.rename(index=name, columns=name)) if tally.shares.any() else None


class TextTable(NamedTuple):
    """A table whose cells are all texts. The first few columns hold names, and the others figures."""

    table: pd.DataFrame
    name_columns: int


def with_intervals(
    table: pd.DataFrame, formats: Callable[[Any, float], Show], form: str, escape: Callable[[Any], str], unknown: str
) -> TextTable:
    """Write a table as texts, with each figure and the two ends of its interval in one cell of this `form`.

    The ends are in `NAME_lower` and `NAME_upper`, or else in the two columns `lower` and `upper` that follow the
    figure. `formats` takes a column's name and the size of a cell's largest number. An outer name is not repeated.
    """
    index = table.index.to_frame(index=False)
    is_repeat = index.eq(index.shift()).cummin(axis=1)
    columns = [
        (name, [*index[name].map(escape).mask(is_repeat[name], "")]) for name in index if name in table.index.names
    ]
    name_columns, headers = len(columns), list(table.columns)
    is_figure = [dtype.kind == "f" for dtype in table.dtypes]

    def figure(column: Any, numbers: Array) -> str:
        show = formats(column, np.abs(numbers[np.isfinite(numbers)]).max(initial=0))
        if np.isnan(numbers).any() or len(numbers) == 1:
            return unknown if np.isnan(numbers[0]) else show(numbers[0])
        return form.format(*map(show, numbers))

    place = 0
    while place < len(headers):
        name, cells = headers[place], table.iloc[:, place]
        has_ends = headers[place + 1 : place + 3] in (["lower", "upper"], [f"{name}_lower", f"{name}_upper"])
        width = 3 if has_ends and is_figure[place] else 1
        if is_figure[place]:
            texts = [figure(name, numbers) for numbers in table.iloc[:, place : place + width].to_numpy(float)]
        else:
            texts = [unknown if pd.isna(cell) else escape(cell) for cell in cells]
            name_columns += len(columns) == name_columns and table.columns.name is None and name != "labelled"
        columns.append((name, texts))
        place += width
    return TextTable(pd.DataFrame([texts for _, texts in columns], [name for name, _ in columns]).T, name_columns)


class Cell(NamedTuple):
    mean: float | None = None
    lower: float | None = None
    upper: float | None = None
    leads: bool = False
    could_lead: bool = False
    is_weak: bool = False


class SystemGrid(NamedTuple):
    has_systems_in_rows: bool
    columns: list[Any]
    rows: list[tuple[Any, list[Cell]]]


def system_grid(
    parts: Mapping[Any, Sequence[Record]], systems: Sequence[Any], show: Show, weaknesses: pd.DataFrame
) -> SystemGrid:
    """Set out the means of the `systems`, in their order, in each part of a sheet, such as a slice or a criterion.

    Means that `show` alike are level. The first two columns of the `weaknesses` are a part and a system.
    """
    cells = {part: _cells(means, show) for part, means in parts.items()}
    for part, system, *_ in weaknesses.itertuples(index=False):
        cells[part][system] = cells[part][system]._replace(is_weak=True)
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
    """A matrix of the best systems, and each system's nearest opponents."""

    best: Sequence[Any]
    by_pair: dict[tuple[Any, Any], Duel]
    opponents: dict[Any, Opponents]


def duels(head_to_head: Sequence[Record], ranked: Sequence[Any]) -> Duels:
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
