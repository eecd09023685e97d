"""Fine-tune the biased models, compare every method on the three CEBaB tasks, and write the table and the plot.

python recipes/benchmark_cebab.py [--data CEBaB-v1.1.zip]
"""

import sys
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import pandas as pd
from typer import Option

from ddbias_llm.cli.running import new_app, run
from ddbias_llm.finetune.data import training_set
from ddbias_llm.finetune.options import TrainingOptions
from ddbias_llm.finetune.training import finetune
from ddbias_llm.tasks import cebab_trust
from ddbias_llm.tasks.cebab import TASKS, load_task
from ddbias_llm.tasks.cebab_benchmark import Benchmark, Record
from ddbias_llm.tasks.cebab_report import write_report

app = new_app()


@app.command(help="Compare every method on the three CEBaB tasks. Run it again to resume.")
def main(
    data: Annotated[Path | None, Option(help="CEBaB's zip. By default from the Hub.")] = None,
    runs: Annotated[Path, Option(help="Where models and first passes are kept.")] = Path("runs/cebab"),
    output: Annotated[Path, Option(help="Where results.md and cebab.png go.")] = Path("docs"),
    model: Annotated[str, Option(help="The model to fine-tune.")] = "HuggingFaceTB/SmolLM2-135M",
    zero_shot_model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2",
    draws: Annotated[int, Option(min=1, help="Of the clean set, at each size.")] = 40,
) -> None:
    studies: dict[str, list[Record]] = defaultdict(list)
    for name in TASKS:
        print(f"Task {name}", file=sys.stderr)
        task, biased = load_task(name, data), zero_shot_model
        if task.train is not None:
            rows = training_set(task.train[["text"]], task.train["label"], [task.dev, task.test])
            finetune(model, rows, task.settings, runs / name / "model", TrainingOptions())
            biased = str(runs / name / "model")
        benchmark = Benchmark(task, biased, embedder, runs / "cache", draws)
        studies["cheap"] += benchmark.cheap_methods()
        studies["dear"] += benchmark.dear_methods()
        studies["calibration"] += benchmark.calibration()
        studies["suggestions"] += cebab_trust.suggestions(benchmark)
        if name == "planted":
            studies["false alarms"] += cebab_trust.false_alarms(benchmark)
            studies["real labels"] += cebab_trust.real_labels(benchmark)
            studies["selection"] += benchmark.selection()
    write_report({study: pd.DataFrame(records) for study, records in studies.items()}, draws, output)
    print(f"Wrote {output / 'results.md'} and {output / 'cebab.png'}.", file=sys.stderr)


if __name__ == "__main__":
    run(app)
