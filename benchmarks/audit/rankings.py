"""python -m benchmarks.audit.rankings --data FOLDER [--cje PYTHON]"""

import warnings
from pathlib import Path
from typing import Annotated

import pandas as pd
from typer import Option

from benchmarks.audit.boards import FAIR, load_boards
from benchmarks.audit.constants import leave_sources_out
from benchmarks.audit.equal import SYSTEM_COUNTS, false_winners
from benchmarks.audit.means import compare
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.tables.formats import as_markdown

CASES = ((10, "sheet"), (5, "sheet"), (10, "questions"))
SHARES = ["coverage", "worst system"]

app = new_app()


@app.command(help="Measure the systems' means beside other methods', and print the tables.")
def main(
    data: Annotated[Path, Option(help="The folder of the sets' Parquet files.")],
    cje: Annotated[Path | None, Option(help="The Python of an environment that has cje-eval.")] = None,
    draws: Annotated[int, Option(min=1, help="Of the labelled rows.")] = 100,
    slow_draws: Annotated[int, Option(min=1, help="The same for CJE, and for each setting of the constants.")] = 20,
) -> None:
    warnings.simplefilter("ignore")
    boards = load_boards(data)
    for labels, over in CASES:
        tables = {board.name: compare(board, labels, draws, over, cje, slow_draws) for board in boards}
        table = pd.concat(tables, names=[f"{labels} labels a system, over the {over}", "method"])
        shown = table.map("{:.3f}".format).assign(**table[SHARES].map("{:.0%}".format))
        print(as_markdown(shown), "\n", flush=True)

    real = [board for board in boards if board.name != FAIR]
    large = [board for board in real if len(board.truth) >= max(SYSTEM_COUNTS)]
    winners = pd.DataFrame({board.name: false_winners(board, draws) for board in large})
    print(as_markdown(winners.rename_axis("equal systems").map("{:.0%}".format)), "\n", flush=True)
    print(as_markdown(leave_sources_out(real, slow_draws).map("{:.3f}".format)))


if __name__ == "__main__":
    run(app)
