"""Time the commands that need no model on large sheets, as whole processes, beside pandas and CJE.

python -m benchmarks.big_sheets [--cje PYTHON]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from typer import Option

from benchmarks.usage import Usage, measured
from ddbias_llm import DDbiasPipeline
from ddbias_llm.cli.demo import REVIEWS
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.tables.formats import as_markdown

CHARACTERS, CLEAN, LABELS_EACH = 500, 60, 10
SINGLE_ROWS = 500
COPY = "import pandas; pandas.read_csv('rows.csv').to_csv('copy.csv', index=False)"
DDBIAS = [sys.executable, "-m", "ddbias_llm"]

app = new_app()


@app.command(help="Time `ddbias predict --fitted` beside pandas, `ddbias audit` beside CJE, and single rows.")
def main(
    rows: Annotated[int, Option(min=100_000)] = 1_000_000,
    cje: Annotated[Path | None, Option(help="A Python that has cje-eval.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, results = Path(scratch), {}
        write_sheet(folder / "clean.csv", CLEAN, systems=CLEAN // LABELS_EACH)
        scale = ["--scale", "1", "5", "--score-column", "judge"]
        timed([*DDBIAS, "fit", "--clean", "clean.csv", *scale, "--save", "fit"], folder)
        predict = [
            *DDBIAS,
            "predict",
            "--fitted",
            "fit",
            "--score-column",
            "judge",
            "--input",
            "rows.csv",
            "--output",
            "out.csv",
        ]
        audit = [*DDBIAS, "audit", "rows.csv", *scale, "--system-column", "system", "--group", "group"]
        for count, systems in ((1200, 12), (rows // 10, 50), (rows, 50)):
            write_sheet(folder / "rows.csv", count, systems)
            commands = {"predict": predict, "pandas": [sys.executable, "-c", COPY], "audit": audit}
            if cje and count < rows:
                commands["CJE"] = [str(cje), str(Path(__file__).parent / "audit" / "cje_means.py"), "rows.csv"]
            results[f"{count:,} rows, {systems} systems"] = {
                name: str(timed(command, folder)) for name, command in commands.items()
            }
        single = single_row_milliseconds(folder)
    print(as_markdown(pd.DataFrame(results).T.rename_axis("sheet")))
    print()
    for name, milliseconds in single.items():
        print(f"One row through {name}: {milliseconds:.1f} ms")


def single_row_milliseconds(folder: Path) -> dict[str, float]:
    """Return the median time of a call with one row, in a process that has loaded the fit."""
    pipe, sheet = DDbiasPipeline.load(folder / "fit"), pd.read_csv(folder / "rows.csv", nrows=SINGLE_ROWS)
    seconds: dict[str, list[float]] = {"predict": [], "predict_details": []}
    for text, score in zip(sheet["text"], sheet["judge"], strict=True):
        for name, times in seconds.items():
            start = time.perf_counter()
            getattr(pipe, name)([text], scores=[score])
            times.append(time.perf_counter() - start)
    return {name: 1000 * float(np.median(times)) for name, times in seconds.items()}


def write_sheet(path: Path, count: int, systems: int) -> None:
    """Texts of random words from the bundled reviews, and a judge that likes long ones."""
    random, words = np.random.default_rng(0), np.array(" ".join(pd.read_csv(REVIEWS)["text"]).split(), dtype=object)
    stream = " ".join(random.choice(words, 200_000))
    lengths, system = random.integers(CHARACTERS // 2, CHARACTERS * 3 // 2, count), np.arange(count) % systems
    starts = random.integers(len(stream) - 2 * CHARACTERS, size=count)
    label = random.normal(2.5 + system / systems, 0.8).round().clip(1, 5)
    columns = {
        "system": [f"model {number}" for number in system],
        "group": np.arange(count) // systems,
        "text": [stream[start : start + length] for start, length in zip(starts, lengths, strict=True)],
        "judge": (label + 2 * (lengths / CHARACTERS - 1) + random.normal(0, 0.5, count)).round().clip(1, 5),
        "label": np.where(pd.Series(random.random(count)).groupby(system).rank() <= LABELS_EACH, label, np.nan),
    }
    pd.DataFrame(columns).to_csv(path, index=False, float_format="%g")


def timed(command: list[str], folder: Path) -> Usage:
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process, measured(process.pid) as usage:
        if process.wait():
            sys.exit(f"This failed: {' '.join(command)}")
    return usage


if __name__ == "__main__":
    run(app)
