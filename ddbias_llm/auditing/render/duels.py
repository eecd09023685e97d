"""The head-to-head table as a page shows it: a matrix of the best systems, and each system's nearest opponents."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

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
