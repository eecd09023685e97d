"""Building the RPI and ROR tables from the dump."""

import bisect
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, cpu_count, delayed
from tzfpy import get_tz

from ddbias_llm.errors import InputError
from ddbias_llm.learner import Array, Indices
from ddbias_llm.paper.options import BuildOptions
from ddbias_llm.paper.yelp.aspects import (
    SCORES,
    TAUGHT_CLAUSES,
    Distilled,
    Sentiment,
    clauses,
    lexicon,
    restaurant_scores,
)
from ddbias_llm.paper.yelp.dump import (
    SATURDAY_7_PM,
    Dump,
    LineCount,
    Restaurant,
    read_checkins,
    read_restaurant,
    read_review,
)
from ddbias_llm.paper.yelp.task import DECILES, read_by_business, save_tables
from ddbias_llm.progress import progress

RESTAURANTS_AT_ONCE = 25


@dataclass
class BuildReport:
    """What a build read and wrote, for the command to print."""

    rows: dict[str, int] = field(default_factory=dict)
    lines: dict[str, LineCount] = field(default_factory=dict)
    reviews_scored: int = 0
    checkins_by_hour: Indices | None = None
    why_no_rpi: str | None = None


def build(source: Path, output: Path, options: BuildOptions) -> BuildReport:
    """Score the most reviewed restaurants of the dump at `source`, and save a table for each task that it allows."""
    if options.popularity and options.checkin_times:
        raise InputError("--checkin-times has no effect with --popularity, which replaces the check-ins.")
    popularity = read_by_business(options.popularity, "popularity", (0, 100)) if options.popularity else None
    dump = Dump(source, options.workers or cpu_count())
    output.mkdir(parents=True, exist_ok=True)
    report = BuildReport(lines=dump.counts)

    table = pd.DataFrame(dump.parse("business", read_restaurant), columns=list(Restaurant._fields))
    table = table.drop_duplicates("business_id").sort_values(["review_count", "business_id"], ascending=[False, True])
    table = table[: options.restaurants].set_index("business_id")
    if table.empty:
        raise InputError(
            f"{source} has no readable business in the category Restaurants; {_describe(dump, 'business')}."
        )
    reviews = _sample_reviews(dump, frozenset(table.index), options)
    table = table[table.index.isin(reviews)]
    if table.empty:
        raise InputError(
            f"No restaurant has {options.min_reviews} readable reviews (--min-reviews); {_describe(dump, 'review')}."
        )
    sampled = [reviews[business] for business in table.index]
    table = table.assign(reviews_scored=[len(texts) for texts in sampled])
    table[list(SCORES)] = _score(sampled, options.scorer, dump.workers).astype(int)
    table[list(DECILES)] = (10 * (table[list(SCORES)].rank() - 0.5) // len(table)).astype(int).to_numpy()
    report.reviews_scored = int(table["reviews_scored"].sum())

    if popularity is not None:
        reason = f"no business_id in {options.popularity} is one of the restaurants"
    elif dump.has("checkin"):
        popularity, report.checkins_by_hour = _popularity(dump, table, options)
        reason = f"no restaurant has {options.min_checkins} readable check-ins (--min-checkins)"
    else:
        reason = "the dump has no yelp_academic_dataset_checkin.json; add it, or give your own table with --popularity"
    tables = {"ror": table.assign(label=table["stars"])}
    if popularity is not None and table.index.isin(popularity.index).any():
        tables["rpi"] = table.join(popularity.rename("label"), how="inner")
    else:
        report.why_no_rpi = reason
    save_tables(
        {task: rows.drop(columns="stars").rename_axis("business_id").reset_index() for task, rows in tables.items()},
        output,
    )
    report.rows = {task: len(rows) for task, rows in tables.items()}
    return report


def _describe(dump: Dump, kind: str) -> str:
    count = dump.counts[kind]
    return f"{count.bad:,} of the {kind} file's {count.lines:,} lines are not JSON in UTF-8 with Yelp's fields"


def _sample_reviews(dump: Dump, wanted: frozenset[str], options: BuildOptions) -> dict[str, list[bytes]]:
    """Return a uniform sample of each restaurant's reviews. No more than the samples is ever held in memory."""
    kept: dict[str, list[bytes]] = defaultdict(list)  # each the key and then the text, to save memory
    seen: Counter[str] = Counter()
    for business, key, text in dump.parse("review", partial(read_review, wanted=wanted)):
        seen[business] += 1
        bisect.insort(kept[business], key + text)
        del kept[business][options.max_reviews :]
    enough = [business for business, count in seen.items() if count >= options.min_reviews]
    return {business: [entry[len(key) :] for entry in kept.pop(business)] for business in enough}


def _score(restaurants: list[list[bytes]], scorer: str, workers: int) -> Array:
    """Return the aspect scores of each restaurant's reviews, as an array [restaurants, scores]."""
    polarity: Sentiment = lexicon
    if scorer == "distilled":
        one_of_each_in_turn = filter(None, chain.from_iterable(zip_longest(*restaurants)))
        sample = islice(one_of_each_in_turn, TAUGHT_CLAUSES)
        polarity = Distilled([text for review in sample for text, _ in clauses(review.decode())] or ["."])
    starts = range(0, len(restaurants), RESTAURANTS_AT_ONCE)
    parts = ([[text.decode() for text in texts] for texts in restaurants[n : n + RESTAURANTS_AT_ONCE]] for n in starts)
    scored = Parallel(workers, return_as="generator", batch_size=1)(
        delayed(restaurant_scores)(part, polarity) for part in parts
    )
    return np.concatenate(list(progress("Scoring reviews", iterable=scored, total=len(starts), unit="batch")))


def _popularity(dump: Dump, table: pd.DataFrame, options: BuildOptions) -> tuple[pd.Series, Indices]:
    """Return Saturday's 7 PM as a percentage of each restaurant's busiest hour, and all check-ins by local hour."""
    zones = {row.Index: get_tz(row.longitude, row.latitude) or "UTC" for row in table.itertuples()}
    weeks: dict[str, Indices] = defaultdict(lambda: np.zeros((7, 24), dtype=int))
    for business, week in dump.parse("checkin", partial(read_checkins, zones=zones, clock=options.checkin_times)):
        weeks[business] += week
    busy = {business: week for business, week in weeks.items() if week.sum() >= options.min_checkins}
    popularity = pd.Series(
        {business: 100 * week[SATURDAY_7_PM] / week.max() for business, week in busy.items()}, dtype=float
    )
    return popularity.round(1), sum((week.sum(0) for week in weeks.values()), np.zeros(24, dtype=int))
