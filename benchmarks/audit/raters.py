"""python -m benchmarks.audit.raters [--data FOLDER]

Whether the judge is blamed for the raters' offsets, and how often a spoilt or an honest rater is named as a suspect.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
from typer import Option

from benchmarks.audit.criteria import HANNA
from benchmarks.judges.sets import JudgeSet, load_sets
from ddbias_llm.auditing.analyses.biases import find_biases
from ddbias_llm.auditing.analyses.raters import compare_raters
from ddbias_llm.auditing.scored import ScoredRows, Settings
from ddbias_llm.auditing.scoring import Judge
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.tables.formats import as_markdown
from ddbias_llm.labels.arguments import as_table
from ddbias_llm.learner import Array, Flags, Indices
from ddbias_llm.stats.raters import check_raters

SETTINGS = Settings(level=0.9, seed=0)
SCALE = (1, 5)
MIDDLE = 3

# Two equal systems, of which a lenient rater labels the first and a strict one the second.
ROWS, LABELLED_ROWS = 200, 60
OFFSETS = (0.5, -0.5)
TRUTH_SPREAD, RATING_NOISE, JUDGE_NOISE = 0.7, 0.4, 0.5
CONFOUNDED = "raters follow systems"  # the code of the note
CASES = ((8, 0.0), (3, 0.0), (0, 0.0), (8, 1.4))  # rows in common, and by how much the judge favours the first system

# A panel of raters on three systems, of whom the first may be spoilt.
PANEL_SYSTEMS = 3
PANEL_TRUTH_SPREAD, PANEL_OFFSET_SPREAD, PANEL_RATING_NOISE, PANEL_JUDGE_NOISE = 0.9, 0.3, 0.6, 0.8
PASS_MARKS = {"half pass": 3.0, "over 90% pass": 1.4}

REAL_LABELS = 10  # of each system


class Panel(NamedTuple):
    raters: int
    rows: int
    ratings_of_a_row: int
    labels: str


PANELS = [
    Panel(3, 60, 3, "1 to 5"),
    Panel(3, 60, 1, "1 to 5"),
    Panel(2, 30, 2, "1 to 5"),
    Panel(10, 200, 2, "1 to 5"),
    Panel(3, 60, 3, "half pass"),
    Panel(3, 60, 3, "over 90% pass"),
    Panel(10, 200, 2, "over 90% pass"),
]

# Each takes a rater's ratings and all the values that a rating can have.
FAULTS: dict[str, Callable[[Array, Array, np.random.Generator], Array]] = {
    "reversed": lambda ratings, values, rng: values.min() + values.max() - ratings,
    "random": lambda ratings, values, rng: rng.choice(values, len(ratings)),
    "constant": lambda ratings, values, rng: np.full(len(ratings), rng.choice(values)),
}

app = new_app()


@app.command(help="Measure what an audit makes of several raters, and print the tables.")
def main(
    data: Annotated[Path | None, Option(help="The folder of the sets' Parquet files, for real raters.")] = None,
    draws: Annotated[int, Option(min=1, help="Sheets for each figure.")] = 100,
) -> None:
    warnings.simplefilter("ignore")
    tables = [lenient_and_strict(draws), suspects(draws), *([real_raters(data, draws)] if data else [])]
    for table in tables:
        print(as_markdown(table.map("{:.0%}".format)), "\n")


def lenient_and_strict(draws: int) -> pd.DataFrame:
    """Give the shares of sheets in which the judge is said to favour a system, and in which the note is given."""
    shares = {}
    for shared, favour in CASES:
        outcomes = []
        for rows in _two_rater_sheets(shared, favour, draws):
            no_loadings = rows.sheet.rater_loadings[:, :0]
            averaged = replace(rows, sheet=replace(rows.sheet, labels=rows.labels, rater_loadings=no_loadings))
            codes = [note.code for note in compare_raters(rows, SETTINGS).notes]
            outcomes.append([_blames_judge(averaged), _blames_judge(rows), CONFOUNDED in codes])
        shares[shared, favour] = np.mean(outcomes, axis=0)
    columns = ["a bias is found in plain averages", "in the audit", "the note on raters and systems"]
    return pd.DataFrame(shares, columns).T.rename_axis(["rows in common", "the judge's true bias"])


def _two_rater_sheets(shared: int, favour: float, draws: int) -> Iterator[ScoredRows]:
    """The correction of single scores plays no part in the biases, so it is fitted on the first sheet alone."""
    judge = Judge(None, scale=SCALE)
    columns = judge.columns(None, "judge", "system", None, None, None, ["lenient", "strict"])
    positions = np.arange(ROWS)[:, None]
    systems = np.arange(ROWS) % len(OFFSETS)
    is_own_system = systems[:, None] == np.arange(len(OFFSETS))
    is_given = (positions < LABELLED_ROWS) & is_own_system | (positions < shared)
    first = None
    for draw in range(draws):
        rng = np.random.default_rng(draw)
        truth = rng.normal(MIDDLE, TRUTH_SPREAD, ROWS)
        ratings = (truth[:, None] + OFFSETS + rng.normal(0, RATING_NOISE, is_given.shape)).round().clip(*SCALE)
        scores = (truth + favour * (systems == 0) + rng.normal(0, JUDGE_NOISE, ROWS)).clip(*SCALE)
        table = pd.DataFrame(ratings, columns=columns.raters).where(is_given).assign(judge=scores, system=systems)
        sheet = Sheet.of(as_table(table, []), columns, judge.label_reader)
        first = first or judge.fit(sheet).score(sheet, None).rows
        yield replace(first, labels=sheet.labels, first_pass=scores, scores=scores, sheet=sheet.rows(scores, SCALE))


def _blames_judge(rows: ScoredRows) -> bool:
    return bool(find_biases(rows, SETTINGS).table["found"].any())


def suspects(draws: int) -> pd.DataFrame:
    """Give the shares of sheets in which the spoilt rater is named, and in which anyone is if all are honest."""
    shares = {}
    for panel in PANELS:
        named = pd.DataFrame([_named_in(panel, np.random.default_rng(draw)) for draw in range(draws)])
        shares[tuple(panel)] = named.mean()
    return pd.DataFrame(shares).T.rename_axis(["raters", "rows", "ratings of a row", "labels"])


def _named_in(panel: Panel, rng: np.random.Generator) -> dict[str, bool]:
    truth = rng.normal(MIDDLE, PANEL_TRUTH_SPREAD, panel.rows)
    scores = truth + rng.normal(0, PANEL_JUDGE_NOISE, panel.rows)
    offsets = rng.normal(0, PANEL_OFFSET_SPREAD, panel.raters)
    opinions = truth[:, None] + offsets + rng.normal(0, PANEL_RATING_NOISE, (panel.rows, panel.raters))
    if panel.labels in PASS_MARKS:
        ratings, values = (opinions > PASS_MARKS[panel.labels]).astype(float), np.array([0.0, 1.0])
    else:
        ratings, values = opinions.round().clip(*SCALE), np.arange(SCALE[0], SCALE[1] + 1.0)
    is_given = rng.random(ratings.shape).argsort(axis=1) < panel.ratings_of_a_row
    systems = np.arange(panel.rows) % PANEL_SYSTEMS

    named = {}
    for fault, spoil in FAULTS.items():
        spoilt = np.column_stack([spoil(ratings[:, 0], values, rng), ratings[:, 1:]])
        named[fault] = bool(_suspects(spoilt, is_given, scores, systems)[0])
    return named | {"anyone, if all are honest": bool(_suspects(ratings, is_given, scores, systems).any())}


def real_raters(folder: Path, draws: int) -> pd.DataFrame:
    """Give the shares of draws in which any real rater is named, and in which the first is once reversed."""
    hanna, *others = load_sets(folder, ["hanna", "nq301", "xstest"])
    panels = {f"hanna, {name}": (hanna, f"_{name}") for name in HANNA} | {one.name: (one, "") for one in others}
    shares = {}
    for name, (data, suffix) in panels.items():
        named = pd.DataFrame([_named_among_real(data, suffix, np.random.default_rng(draw)) for draw in range(draws)])
        shares[name] = named.mean()
    return pd.DataFrame(shares).T.rename_axis("data")


def _named_among_real(data: JudgeSet, suffix: str, rng: np.random.Generator) -> dict[str, bool]:
    table = data.table
    ratings = table.filter(regex=f"^rater_.*{suffix}$").to_numpy(float)
    scores, systems = table[f"judge{suffix}"].to_numpy(float), pd.factorize(table["system"])[0]
    drawn = table.sample(frac=1, random_state=rng).groupby("system").head(REAL_LABELS).index
    is_given = table.index.isin(drawn)[:, None]
    first_reversed = np.column_stack([sum(data.scale) - ratings[:, 0], ratings[:, 1:]])
    return {
        "anyone is named": bool(_suspects(ratings, is_given, scores, systems).any()),
        "the first rater is named once reversed": bool(_suspects(first_reversed, is_given, scores, systems)[0]),
    }


def _suspects(ratings: Array, is_given: Flags, scores: Array, systems: Indices) -> Flags:
    return check_raters(np.where(is_given, ratings, np.nan), scores, systems).is_suspect


if __name__ == "__main__":
    run(app)
