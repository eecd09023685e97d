"""python -m benchmarks.audit.criteria --data FOLDER

Each criterion's means from a joint audit, beside those from an audit of that criterion alone.
"""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from typer import Option

from benchmarks.audit.boards import FAIR, FAIR_NOISE, Board
from benchmarks.audit.means import judge_alone, our_means, scored
from benchmarks.judges.sets import JudgeSet, load_sets
from ddbias_llm.auditing.criteria import with_related_scores
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.tables.formats import as_markdown

HANNA = ("relevance", "coherence", "empathy", "surprise", "engagement", "complexity")
SUMMARIES = ("coherence", "consistency", "relevance")
SHOWN = ["text", "context", "group", "system"]
LABELS = 10  # of each system
OVER = "sheet"
MEASURES = {"ranking's error": "{:.3f}", "error": "{:.3f}", "width": "{:.3f}", "coverage": "{:.0%}"}

Criteria = Mapping[str, JudgeSet]  # Each has the same rows, with its own `judge` and `label`.

app = new_app()


@app.command(help="Measure the means of a joint audit of several criteria, and print the table.")
def main(
    data: Annotated[Path, Option(help="The folder of the sets' Parquet files.")],
    draws: Annotated[int, Option(min=2, help="Of the labelled rows.")] = 40,
) -> None:
    warnings.simplefilter("ignore")
    for case, criteria in cases(data):
        table, differences = compare(criteria, draws)
        print(as_markdown(table.rename_axis([case, "method"])), "\n")
        print(
            f"The joint error less the separate one is {differences.mean():+.4f}, "
            f"with a standard error of {differences.sem():.4f} over {draws} draws.\n",
            flush=True,
        )


def cases(folder: Path) -> Iterator[tuple[str, Criteria]]:
    [hanna] = load_sets(folder, ["hanna"])
    stories = hanna.table
    real = {name: _with(hanna, stories[f"judge_{name}"], stories[f"label_{name}"]) for name in HANNA}
    yield "hanna", real

    rng = np.random.default_rng(0)
    yield f"hanna, {FAIR}", {name: _with_fair_judge(one, rng) for name, one in real.items()}

    summaries = dict(zip(SUMMARIES, load_sets(folder, [f"summaries-{name}" for name in SUMMARIES]), strict=True))
    summaries = {name: _in_order(one) for name, one in summaries.items()}
    yield "summaries", summaries
    yield f"summaries, {FAIR}", {name: _with_fair_judge(one, rng) for name, one in summaries.items()}


def compare(criteria: Criteria, draws: int) -> tuple[pd.DataFrame, pd.Series]:
    """Score each method against the systems' mean labels over the whole set. All get the same labelled rows.

    Also return, for each draw, the joint audit's error less the separate audits', averaged over the criteria.
    """
    separate = {name: Board.of(one) for name, one in criteria.items()}
    joint_rows = with_related_scores({name: board.rows for name, board in separate.items()})
    figures, errors = {}, {}
    for name, board in separate.items():
        figures[name, "the judge alone"] = scored([judge_alone(board.table.dropna(subset="judge"))], board.truth)
        for method, one in {"separate": board, "joint": replace(board, rows=joint_rows[name])}.items():
            rngs = (np.random.default_rng([LABELS, draw]) for draw in range(draws))
            means = [our_means(one.with_random_labels(LABELS, rng), OVER) for rng in rngs]
            figures[name, method] = scored(means, board.truth)
            errors[method, name] = [scored([drawn], board.truth)["error"] for drawn in means]
    table = pd.DataFrame(figures).T
    table = pd.concat([table, pd.concat({"mean": table.groupby(level=1, sort=False).mean()})])
    shown = pd.DataFrame({measure: table[measure].map(form.format) for measure, form in MEASURES.items()})
    by_draw = pd.DataFrame(errors)
    return shown, (by_draw["joint"] - by_draw["separate"]).mean(axis=1)


def _with(data: JudgeSet, scores: pd.Series, labels: pd.Series) -> JudgeSet:
    """Keep one judge and one column of labels."""
    return JudgeSet(data.name, data.table[SHOWN].assign(judge=scores, label=labels))


def _with_fair_judge(data: JudgeSet, rng: np.random.Generator) -> JudgeSet:
    labels = data.table["label"]
    return _with(data, (labels + rng.normal(0, FAIR_NOISE, len(labels))).clip(*data.scale), labels)


def _in_order(data: JudgeSet) -> JudgeSet:
    """Sort the rows, so that the sets of one source line up."""
    table = data.table.sort_values(["context", "system"]).reset_index(drop=True)
    return _with(JudgeSet(data.name, table), table["judge"], table["label"])


if __name__ == "__main__":
    run(app)
