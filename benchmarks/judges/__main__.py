"""Compare every method on the judge sets, and write the tables.

python -m benchmarks.judges --data FOLDER
"""

import sys
from pathlib import Path
from typing import Annotated

import pandas as pd
from joblib import Parallel, delayed
from typer import Option

from benchmarks.encoders import embed
from benchmarks.judges.protocol import run_set
from benchmarks.judges.report import results_page
from benchmarks.judges.sets import SCALES, load_sets
from ddbias_llm.cli.running import new_app, run

app = new_app()


@app.command(help="Compare every method on real LLM judges.")
def main(
    data: Annotated[Path, Option(help="The folder of the sets' Parquet files.")],
    output: Annotated[Path, Option(help="Where the page goes.")] = Path("benchmarks/results/judges.md"),
    embedder: Annotated[str, Option(help="A sentence encoder, or none.")] = "sentence-transformers/all-MiniLM-L6-v2",
    runs: Annotated[Path, Option(help="Where its vectors are kept.")] = Path("runs/judges"),
    draws: Annotated[int, Option(min=1, help="Of the clean set, at each size.")] = 20,
    workers: Annotated[int, Option(help="Processes. By default one for each core.")] = -1,
) -> None:
    sets = load_sets(data, SCALES)
    texts = sorted({text for one in sets for text in one.table["text"]})
    vectors = None if embedder == "none" else embed(embedder, texts, runs)
    results = Parallel(workers)(delayed(run_set)(one, draws, vectors) for one in sets)
    output.write_text(results_page(pd.DataFrame([record for own in results for record in own])), encoding="utf-8")
    print(f"Wrote {output}.", file=sys.stderr)


if __name__ == "__main__":
    run(app)
