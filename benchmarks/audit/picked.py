"""python -m benchmarks.audit.picked --data FOLDER"""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from typer import Option

from benchmarks.audit.boards import Board
from benchmarks.audit.means import LEVEL, our_means, scored
from benchmarks.judges.sets import load_sets
from ddbias_llm.auditing.analyses.biases import find_leniency
from ddbias_llm.auditing.scored import Settings
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.tables.formats import as_markdown

SETS = ("nq301", "xstest", "summaries-coherence")
LABELS = 10  # of each system

# Each takes the scores' percentiles within a system, and uniform random numbers. The lowest keys get the labels.
PICKINGS: dict[str, Callable[[pd.Series, np.ndarray], pd.Series]] = {
    "lowest first": lambda percentiles, _: percentiles,
    "highest first": lambda percentiles, _: -percentiles,
    "both ends": lambda percentiles, _: -(percentiles - 0.5).abs(),
    "low ones more often": lambda percentiles, chance: -np.log(chance) * np.exp(3 * percentiles),
}

app = new_app()


@app.command(help="Measure an audit's intervals where labels were picked by the judge's score, and print the table.")
def main(
    data: Annotated[Path, Option(help="The folder of the sets' Parquet files.")],
    draws: Annotated[int, Option(min=1, help="Of the labelled rows.")] = 20,
) -> None:
    warnings.simplefilter("ignore")
    boards = [Board.of(one) for one in load_sets(data, SETS)]
    results = {(board.name, picking): _measure(board, picking, draws) for board in boards for picking in PICKINGS}
    table = pd.DataFrame(results).T.rename_axis(["set", "labels"])
    shares = table.filter(like="coverage").map("{:.0%}".format)
    print(as_markdown(table.map("{:.3f}".format).assign(**shares)))


def _measure(board: Board, picking: str, draws: int) -> dict[str, float]:
    boards = [_picked(board, picking, np.random.default_rng(draw)) for draw in range(draws)]
    means = scored([our_means(one, "sheet") for one in boards], board.truth)
    offset = np.nanmean(board.rows.scores - board.table["label"])
    leniencies = [find_leniency(one.rows, Settings(LEVEL, 0)).facts for one in boards]
    of_leniency = float(np.mean([found["lower"] <= offset <= found["upper"] for found in leniencies]))
    return {name: means[name] for name in ("error", "width", "coverage")} | {"leniency's coverage": of_leniency}


def _picked(board: Board, picking: str, rng: np.random.Generator) -> Board:
    """Keep the labels of the rows that are picked. Ties in the score are broken at random."""
    shuffled = board.table.sample(frac=1, random_state=rng)
    by_system = shuffled.groupby("system")["judge"]
    percentiles = (by_system.rank(method="first") - 0.5) / by_system.transform("size")
    keys = PICKINGS[picking](percentiles, rng.random(len(shuffled)))
    return board.labelled(shuffled.assign(key=keys).sort_values("key").groupby("system").head(LABELS).index.to_numpy())


if __name__ == "__main__":
    run(app)
