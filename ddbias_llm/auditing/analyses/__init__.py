"""The analyses. Each is a function from scored rows and settings to a frozen `Result` with typed fields.

Those in `ANALYSES` are part of every audit. `decision`, `drift` and `regression` need further arguments, and run on
request. An audit of classes has its own in `classes`.
"""

from collections.abc import Callable, Iterator
from typing import TypeVar, cast

from ddbias_llm.auditing.analyses import biases, ranking, raters, scorecard, trust
from ddbias_llm.auditing.scored import Result, ScoredRows, Settings

Analysis = Callable[[ScoredRows, Settings], Result]
Found = TypeVar("Found", bound=Result)

# The order is that of the summary and of the printed remarks.
ANALYSES: list[Analysis] = [
    trust.find_caveats,
    ranking.rank_systems,
    ranking.rank_slices,
    biases.find_biases,
    scorecard.score_judges,
    scorecard.compare_judges,
    trust.judge_correction,
    raters.compare_raters,
]


class Results:
    """The results of all analyses on some rows. Each is worked out when it is first needed."""

    def __init__(self, rows: ScoredRows, settings: Settings) -> None:
        self._rows, self.settings = rows, settings
        self._known: dict[Analysis, Result] = {}

    def __iter__(self) -> Iterator[Result]:
        return map(self.of, ANALYSES)

    def of(self, analysis: Callable[[ScoredRows, Settings], Found]) -> Found:
        """Return the result of one analysis."""
        if analysis not in self._known:
            self._known[analysis] = analysis(self._rows, self.settings)
        return cast(Found, self._known[analysis])
