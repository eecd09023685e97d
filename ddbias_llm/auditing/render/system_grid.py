"""Each system's figure in each part of a sheet, such as a slice or a criterion, as a page's table."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

Record = Mapping[str, Any]  # a row of a table of means, as in an audit's JSON
Show = Callable[[float], str]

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
