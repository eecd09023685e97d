"""python -m benchmarks.audit.slices --data FOLDER"""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from typer import Option

from benchmarks.audit.boards import Board, load_boards
from benchmarks.audit.means import LEVEL
from ddbias_llm.auditing.analyses.ranking import rank_slices
from ddbias_llm.auditing.scored import Settings
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.tables.formats import as_markdown

LABELS = 10  # for each system, over all its slices
RANDOM_SLICES = 5

app = new_app()


def measure(board: Board, draws: int, own_slices: bool) -> dict[str, float]:
    """Random slices of the questions do not differ, so their truth is the overall mean and any reversal is false."""
    cells, reversals = [], []
    for draw in range(draws):
        rng = np.random.default_rng(draw)
        full = board if own_slices else board.resampled(rng)
        slices = full.table["slice"] if own_slices else (full.table["group"] % RANDOM_SLICES).rename("slice")
        labelled = full.with_random_labels(LABELS, rng)
        rows = replace(labelled.rows, sheet=replace(labelled.rows.sheet, slices=pd.Categorical(slices)))
        found = rank_slices(rows, Settings(LEVEL, 0, "sheet" if own_slices else "questions"))
        assert found.slices is not None and found.reversals is not None

        in_cells = [slices, full.table["system"]]
        own = labelled.table["label"].groupby(in_cells).mean()
        table = found.slices.assign(own=own)
        table["own"] = table["own"].fillna(table.groupby("system")["own"].transform("mean"))
        truth = full.table["label"].groupby(in_cells).mean() if own_slices else board.truth
        cells.append(table.join(truth.rename("truth")))
        reversals.append(len(found.reversals) > 0)

    table = pd.concat(cells)
    return {
        "the judge's error": _error(table["judge"], table["truth"]),
        "the labels' error": _error(table["own"], table["truth"]),
        "DDbias's error": _error(table["mean"], table["truth"]),
        "coverage": table["truth"].between(table["lower"], table["upper"]).mean(),
        "any reversal": float(np.mean(reversals)),
    }


def _error(estimates: pd.Series, truth: pd.Series) -> float:
    return float(np.sqrt(np.mean((estimates - truth) ** 2)))


@app.command(help="Measure the systems' means within slices, and print the table.")
def main(
    data: Annotated[Path, Option(help="The folder of the sets' Parquet files.")],
    draws: Annotated[int, Option(min=1, help="Of the labelled rows.")] = 30,
) -> None:
    warnings.simplefilter("ignore")
    results = {}
    for board in load_boards(data):
        results[f"{board.name}, random slices"] = measure(board, draws, own_slices=False)
        if "slice" in board.table:
            results[f"{board.name}, its own slices"] = measure(board, draws, own_slices=True)
    table = pd.DataFrame(results).T.rename_axis("set")
    shares = table[["coverage", "any reversal"]].map("{:.0%}".format)
    print(as_markdown(table.map("{:.3f}".format).assign(**shares)))


if __name__ == "__main__":
    run(app)
