"""How to build the tasks and to compare methods. The annotations make these the flags of `ddbias yelp`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from ddbias_llm.errors import InputError


@dataclass(frozen=True)
class BuildOptions:
    restaurants: Annotated[int, Option(min=1, max=100_000, help="How many, the most reviewed first.")] = 6000
    min_reviews: Annotated[int, Option(min=1, help="Leave out restaurants with fewer reviews in the dump.")] = 5
    max_reviews: Annotated[int, Option(min=1, help="Reviews sampled for each restaurant.")] = 100
    min_checkins: Annotated[int, Option(min=1, help="Leave restaurants with fewer out of RPI.")] = 50
    checkin_times: Annotated[
        Literal["utc", "local"] | None,
        Option(help="The check-ins' clock. By default utc for timestamps, and local for older dumps' hourly counts."),
    ] = None
    popularity: Annotated[
        Path | None, Option(help="In place of check-ins: a table of business_id and popularity, 0 to 100.")
    ] = None
    scorer: Annotated[Literal["distilled", "lexicon"], Option(help="lexicon is less accurate, but needs no model.")] = (
        "distilled"
    )
    workers: Annotated[int | None, Option(min=1, help="Processes. By default one for each core.")] = None


@dataclass(frozen=True)
class ComparisonOptions:
    literal: Annotated[
        bool, Option(help="The paper's form: clean examples in the first pass, and all in the residual prompt.")
    ] = False
    clean_sets: Annotated[int, Option(min=1, max=1000, help="How many to try.")] = 20
    prompted_sets: Annotated[int, Option(min=0, help="How many of those the slow residual prompt gets.")] = 3
    test_rows: Annotated[
        int | None, Option(min=20, help="Score only so many random test restaurants, to save time. By default all.")
    ] = None

    def __post_init__(self) -> None:
        if self.literal and not self.prompted_sets:
            raise InputError("--literal runs the residual prompt, so it needs --prompted-sets of at least 1.")
