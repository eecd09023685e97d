"""python -m benchmarks.audit --data FOLDER"""

import warnings
from pathlib import Path
from typing import Annotated

import pandas as pd
from typer import Option

from benchmarks.audit.alarms import alarms
from benchmarks.judges.sets import load_sets
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.tables.formats import as_markdown

app = new_app()


@app.command(help="Measure an audit's biases and drift, and print the table.")
def main(
    data: Annotated[Path, Option(help="The folder of the sets' Parquet files.")],
    alarm_draws: Annotated[int, Option(min=1, help="Of the labelled rows.")] = 40,
) -> None:
    warnings.simplefilter("ignore")
    shares = pd.DataFrame({one.name: alarms(one, alarm_draws) for one in load_sets(data)}).T.rename_axis("set")
    shares.loc["mean"] = shares.mean()
    print(as_markdown(shares.map("{:.0%}".format)))


if __name__ == "__main__":
    run(app)
