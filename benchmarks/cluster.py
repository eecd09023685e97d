"""Measure `ddbias predict --ray local`, as whole processes: its speed with a local model, and its memory without one.

python -m benchmarks.cluster speed [--rows 1500] [--data FOLDER]
python -m benchmarks.cluster memory [--rows 1000000 --rows 10000000]
"""

import os
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from pyarrow import parquet
from typer import Option

from benchmarks.big_sheets import CLEAN, DDBIAS, LABELS_EACH, timed, write_sheet
from benchmarks.speed.reviews import load_reviews
from ddbias_llm.cli.running import new_app, run

FILE_ROWS = 100_000
PREDICT = [*DDBIAS, "predict", "--fitted", "fit", "--input", "rows"]
ON_RAY = ["--output", "out", "--ray", "local"]

app = new_app()


@app.command(help="Time plain `predict` and `predict --ray local` with a local model, on the same cores.")
def speed(
    rows: Annotated[int, Option(min=1, help="Of CEBaB's reviews, which repeat if they are too few.")] = 1500,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    data: Annotated[Path | None, Option(help="A folder with CEBaB's files.")] = None,
) -> None:
    os.environ.pop("OMP_NUM_THREADS", None)  # Each side chooses its own threads.
    reviews = load_reviews(data)[["text", "label"]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "rows").mkdir()
        reviews[:CLEAN].to_csv(folder / "clean.csv", index=False)
        texts = np.resize(reviews["text"][CLEAN:].to_numpy(object), rows)
        pd.DataFrame({"text": texts}).to_parquet(folder / "rows" / "all.parquet")
        prompt = ["--template", "Review: {text}\nStars from 1 to 5:", "--scale", "1", "5", "--second-pass", "solve"]
        timed([*DDBIAS, "fit", "--model", model, "--clean", "clean.csv", *prompt, "--save", "fit"], folder)
        plain = timed([*PREDICT, "--output", "plain.parquet"], folder)
        on_ray = timed([*PREDICT, *ON_RAY], folder)
        one, other = (pd.read_parquet(folder / name)["prediction"] for name in ("plain.parquet", "out"))
    print(f"{rows:,} rows. Plain: {plain}. On Ray: {on_ray}, which is {plain.seconds / on_ray.seconds:.0%} as fast.")
    print(f"Predictions differ by at most {(one - other).abs().max(skipna=False):.2g}.")


@app.command(help="Give the peak memory of all processes of `predict --ray local`, without a model, at each size.")
def memory(rows: Annotated[list[int] | None, Option(min=FILE_ROWS, help="May be repeated.")] = None) -> None:
    for count in rows or [1_000_000, 10_000_000]:
        with tempfile.TemporaryDirectory() as scratch:
            folder, scores = Path(scratch), ["--score-column", "judge"]
            write_sheet(folder / "clean.csv", CLEAN, systems=CLEAN // LABELS_EACH)
            timed([*DDBIAS, "fit", "--clean", "clean.csv", "--scale", "1", "5", *scores, "--save", "fit"], folder)
            write_sheet(folder / "sheet.csv", FILE_ROWS, systems=1)
            pd.read_csv(folder / "sheet.csv").to_parquet(folder / "sheet.parquet")
            (folder / "rows").mkdir()
            for number in range(count // FILE_ROWS):
                (folder / "rows" / f"{number:04d}.parquet").hardlink_to(folder / "sheet.parquet")
            usage = timed([*PREDICT, *scores, *ON_RAY], folder)
            written = sum(parquet.read_metadata(file).num_rows for file in (folder / "out").glob("part-*"))
        print(f"{written:,} rows: {usage}", flush=True)


if __name__ == "__main__":
    run(app)
