"""python -m benchmarks.audit --data FOLDER [--cje PYTHON]"""

import warnings
from pathlib import Path
from typing import Annotated

import pandas as pd
from typer import Option

from benchmarks.audit.alarms import alarms
from benchmarks.audit.means import compare
from benchmarks.judges.sets import load_sets
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.io.tables.markdown import as_markdown

LABELS = (5, 10)

app = new_app()


@app.command(help="Measure an audit's means, biases and drift, and print the tables.")
def main(
    data: Annotated[Path, Option(help="The folder of the sets' Parquet files.")],
    cje: Annotated[Path | None, Option(help="The Python of an environment that has cje-eval.")] = None,
    draws: Annotated[int, Option(min=0, help="Of the labelled rows, for the means.")] = 100,
    alarm_draws: Annotated[int, Option(min=0, help="The same for biases and drift.")] = 40,
) -> None:
    warnings.simplefilter("ignore")
    sets = load_sets(data)
    for labels in LABELS if draws else ():
        tables = {one.name: compare(one, labels, draws, cje) for one in sets if one.source == "summaries"}
        table = pd.concat(tables, names=[f"{labels} labels for each system", "method"])
        shown = table.map("{:.3f}".format).assign(**table[["coverage", "worst system"]].map("{:.0%}".format))
        print(as_markdown(shown), "\n", flush=True)
    if alarm_draws:
        shares = pd.DataFrame({one.name: alarms(one, alarm_draws) for one in sets}).T.rename_axis("set")
        shares.loc["mean"] = shares.mean()
        print(as_markdown(shares.map("{:.0%}".format)))


if __name__ == "__main__":
    run(app)
