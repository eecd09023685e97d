"""Put many rows through `ddbias predict` with a tiny random model, and kill it again and again.

python -m benchmarks.streaming
"""

import filecmp
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from typer import Option

from benchmarks.usage import Usage, measured
from ddbias_llm.cli.demo import MODEL, REVIEWS
from ddbias_llm.cli.running import new_app, run

VOCABULARY, WORDS = 600, 5

app = new_app()


@app.command(help="Time and memory at a tenth of the rows and at all of them, and whether kills change the output.")
def main(rows: Annotated[int, Option(min=10_000)] = 1_000_000, kills: Annotated[int, Option(min=0)] = 20) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        prepare(folder, [rows // 10, rows])
        few, many = (whole_run(folder, count) for count in (rows // 10, rows))
        for count, usage in ((rows // 10, few), (rows, many)):
            print(f"{count:,} rows: {usage.seconds:.0f} s, {usage.gigabytes:.2f} GB")
        print(
            f"Ratios: {many.seconds / few.seconds:.1f} in time, {many.gigabytes / few.gigabytes:.2f} in memory",
            flush=True,
        )
        killed = killed_run(folder, rows // 10, kills, longest=few.seconds / max(kills, 1))
        same = filecmp.cmp(folder / "resumed.csv", folder / f"out-{rows // 10}.csv", shallow=False)
        print(f"Killed {killed} times and resumed: the output is {'the same, byte for byte' if same else 'DIFFERENT'}.")
        sys.exit(not same)


def prepare(folder: Path, counts: list[int]) -> None:
    reviews = pd.read_csv(REVIEWS)["text"]
    tokenizer = AutoTokenizer.from_pretrained(MODEL).train_new_from_iterator(
        [list(reviews)], VOCABULARY, show_progress=False
    )
    size = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **size)).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    words = np.array(" ".join(reviews).split(), dtype=object)
    for count in counts:
        texts = map(" ".join, np.random.default_rng(0).choice(words, (count, WORDS)))
        pd.DataFrame({"text": texts}).to_csv(folder / f"in-{count}.csv", index_label="id")


def start(folder: Path, count: int, output: str) -> subprocess.Popen[bytes]:
    options = ["--model", "model", "--clean", str(REVIEWS), "--template", "{text}:", "--scale", "1", "5"]
    files = ["--second-pass", "solve", "--input", f"in-{count}.csv", "--output", output, "--resume"]
    return subprocess.Popen([sys.executable, "-m", "ddbias_llm", "predict", *options, *files], cwd=folder)


def whole_run(folder: Path, count: int) -> Usage:
    with start(folder, count, f"out-{count}.csv") as process, measured(process.pid) as usage:
        process.wait()
    ids = pd.read_csv(folder / f"out-{count}.csv").dropna()["id"]
    if not np.array_equal(ids, np.arange(count)):
        sys.exit("Rows were lost, doubled or moved.")
    return usage


def killed_run(folder: Path, count: int, kills: int, longest: float) -> int:
    """Each kill comes a random time after the run has begun to write. Returns how many found it still running."""
    journal = folder / "resumed.csv.partial"

    def size() -> int:
        return journal.stat().st_size if journal.exists() else 0

    killed = 0
    for delay in np.random.default_rng(0).uniform(0, longest, kills):
        before = size()
        with start(folder, count, "resumed.csv") as process:
            while size() == before and process.poll() is None:
                time.sleep(0.01)
            time.sleep(delay)
            killed += process.poll() is None
            process.kill()
    start(folder, count, "resumed.csv").wait()
    return killed


if __name__ == "__main__":
    run(app)
