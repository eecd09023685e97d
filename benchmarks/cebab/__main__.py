"""Fine-tune the biased models, compare every method on the three CEBaB tasks, and write the table and the plot.

python -m benchmarks.cebab [--data CEBaB-v1.1.zip]
"""

import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import pandas as pd
from typer import Option

from benchmarks.cebab import calibration
from benchmarks.cebab.protocol import Benchmark, Record
from benchmarks.cebab.readers import readers
from benchmarks.cebab.report import write_prompts_report, write_report
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.paper.cebab import TASKS, load_task
from ddbias_llm.paper.finetune import finetune, training_set
from ddbias_llm.paper.options import TrainingOptions

LARGER_READERS = ("HuggingFaceTB/SmolLM2-360M", "HuggingFaceTB/SmolLM2-1.7B", "HuggingFaceTB/SmolLM3-3B")

app = new_app()


@app.command(help="Compare every method on the three CEBaB tasks. Run it again to resume.")
def main(
    data: Annotated[Path | None, Option(help="CEBaB's zip. By default from the Hub.")] = None,
    runs: Annotated[Path, Option(help="Where models and first passes are kept.")] = Path("runs/cebab"),
    output: Annotated[Path, Option(help="Where cebab.md and cebab.png go.")] = Path("benchmarks/results"),
    model: Annotated[str, Option(help="The model to fine-tune.")] = "HuggingFaceTB/SmolLM2-135M",
    zero_shot_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2",
    reader: Annotated[list[str] | None, Option(help="Other readers of the residual prompt. May be repeated.")] = None,
    draws: Annotated[int, Option(min=1, help="Of the clean set, at each size.")] = 40,
    prompts: Annotated[bool, Option("--prompts", help="Also the methods that run the model again.")] = False,
) -> None:
    studies: dict[str, list[Record]] = defaultdict(list)
    warnings.simplefilter("ignore", UserWarning)  # of single draws
    for name in TASKS:
        print(f"Task {name}", file=sys.stderr)
        task = load_task(name, data)
        if task.train is None:
            biased, confounded = zero_shot_model, load_task("diner", data).train
        else:
            rows = training_set(task.train[["text"]], task.train["label"], [task.dev, task.test])
            finetune(model, rows, task.settings, runs / name / "model", TrainingOptions())
            biased, confounded = str(runs / name / "model"), task.train
        benchmark = Benchmark(task, biased, embedder, runs / "cache", draws, confounded)
        studies["cheap"] += benchmark.cheap_methods()
        studies["calibration"] += benchmark.calibration()
        studies["suggestions"] += calibration.suggestions(benchmark)
        if task.train is None:
            studies["impossible"] += benchmark.impossible()
        if name == "planted":
            studies["false alarms"] += calibration.false_alarms(benchmark)
            studies["real labels"] += calibration.real_labels(benchmark)
            studies["selection"] += benchmark.selection()
        if prompts:
            studies["prompts"] += benchmark.prompt_methods()
        if prompts and name == "planted":
            studies["readers"] += readers(benchmark, [model, *(LARGER_READERS if reader is None else reader)])
    tables = {study: pd.DataFrame(records) for study, records in studies.items()}
    write_report(tables, draws, output)
    if prompts:
        write_prompts_report(tables, output)
    print(f"Wrote {output / 'cebab.md'} and {output / 'cebab.png'}.", file=sys.stderr)


if __name__ == "__main__":
    run(app)
