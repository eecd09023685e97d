"""Judges that answer in words: a small model from the command line, six judges of pairs, and written replies.

python -m benchmarks.answers --data FOLDER
"""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from typer import Option

from benchmarks.judges.sets import SCALES, JudgeSet
from ddbias_llm import DDbiasPipeline
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.tables.formats import as_markdown

LABELS, MOST_TESTED, DRAWS = 40, 500, 20
PAIR = "Question: {context}\n\nAnswer A: {text_a}\n\nAnswer B: {text_b}\n\nWhich answer is better, A or B?"
TASKS = {
    "politeness": ["--instruction", "Is this request polite? {text}", "--choices", "no,yes"],
    "pairs": ["--instruction", PAIR, "--choices", "A,B", "--swap", "text_a", "text_b"],
}
VERDICTS = {"model_a": 0, "tie": 0.5, "model_b": 1}

app = new_app()


@app.command(help="Measure judges that answer in words, and print the tables.")
def main(
    data: Annotated[Path, Option(help="The folder of the sets' Parquet files.")],
    model: Annotated[str, Option(help="The small judge.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    sets = {
        name: JudgeSet(name, pd.read_parquet(data / f"{name}.parquet")) for name in (*TASKS, "essays-4", "essays-5")
    }
    agreements = pd.DataFrame({name: agreement(sets[name]) for name in sets if "essays" in name})
    print(as_markdown(agreements.T.rename_axis("set")), "\n")
    print(as_markdown(given_verdicts(sets["pairs"]).map("{:.3f}".format)), "\n", flush=True)
    results = pd.DataFrame({name: small_judge(sets[name], model) for name in TASKS})
    print(as_markdown(results.map("{:.3g}".format, na_action="ignore").rename_axis("figure")))


def agreement(essays: JudgeSet) -> dict[str, int]:
    """Of the reader with the script that made the column `judge`."""
    read = ReplyReader(*SCALES[essays.name]).column(essays.table["reply"])
    return {"replies": len(read), "agree": (read == essays.table["judge"]).sum(), "unread": np.isnan(read).sum()}


def given_verdicts(pairs: JudgeSet) -> pd.DataFrame:
    """The RMSE with each judge as the first pass, averaged over draws."""
    judges, records = list(pairs.table.filter(like="judge_")), []
    warnings.simplefilter("ignore", UserWarning)
    for draw in range(DRAWS):
        clean, test = pairs.draw(LABELS, draw)
        for judge in judges:
            known, new = clean[judge].map(VERDICTS), test[judge].map(VERDICTS)
            line = np.polyval(np.polyfit(known, clean["label"], 1), new).clip(0, 1)
            predictions = {"always a tie": 0.5, "as it is": new, "affine": line}
            for name, columns in {"DDbias": [judge], "DDbias, six judges": [*dict.fromkeys([judge, *judges])]}.items():
                pipe = DDbiasPipeline(None, choices=VERDICTS, swap=("text_a", "text_b"))
                pipe.fit(clean, clean["label"], groups=clean["group"], scores=clean[columns])
                predictions[name] = pipe.predict(test, scores=test[columns])
            errors = {name: _rmse(values, test["label"]) for name, values in predictions.items()}
            records.append({"judge": judge.removeprefix("judge_"), **errors})
    return pd.DataFrame(records).groupby("judge", sort=False).mean()


def small_judge(data: JudgeSet, model: str) -> dict[str, float]:
    clean, test = data.draw(LABELS, 0)
    with tempfile.TemporaryDirectory() as scratch:
        files = {flag: Path(scratch, f"{flag}.parquet") for flag in ("clean", "input", "output")}
        clean.to_parquet(files["clean"])
        test[:MOST_TESTED].to_parquet(files["input"])
        flags = [f"--model={model}", "--group=group", *(f"--{flag}={path}" for flag, path in files.items())]
        subprocess.run([sys.executable, "-m", "ddbias_llm", "predict", *flags, *TASKS[data.name]], check=True)
        rows = pd.read_parquet(files["output"])
    figures = {
        "rows": len(rows),
        "RMSE, the labels' mean": _rmse(clean["label"].mean(), rows["label"]),
        "RMSE, before": _rmse(rows["first_pass"], rows["label"]),
        "RMSE, after": _rmse(rows["prediction"], rows["label"]),
    }
    return figures | ({"mean position bias": rows["position_bias"].mean()} if "position_bias" in rows else {})


def _rmse(values: pd.Series | float, labels: pd.Series) -> float:
    return float(np.sqrt(np.mean((labels - values) ** 2)))


if __name__ == "__main__":
    run(app)
