"""Time DDbias and its peers on a CPU, each in the precision that it chooses when the user sets nothing.

python -m benchmarks.speed.defaults [--data CEBaB-v1.1.zip] [--openvino PYTHON]

OpenVINO is a peer and no dependency. It needs an environment of its own, with optimum-intel.
"""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import pandas as pd
from typer import Option

from benchmarks.speed import sides as speed
from benchmarks.speed.__main__ import TURNS, cells, compare
from benchmarks.speed.results import describe_cpu, write_section
from benchmarks.speed.reviews import CLEAN, clean_examples, load_reviews, long_texts
from benchmarks.speed.sides import InProcess, OpenVino, Side, Work
from benchmarks.usage import Usage
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.tables.formats import as_markdown
from ddbias_llm.scorers.local.products import cpu_has_bfloat16

SAMPLED_SHARE = 0.2  # of one call's texts, on which an emulated side is timed

app = new_app()


@app.command(help="Time DDbias, the transformers pipeline and OpenVINO at their defaults.")
def main(
    data: Annotated[Path | None, Option(help="CEBaB's zip. By default from the Hub.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    openvino: Annotated[Path | None, Option(help="The Python of an environment that has optimum-intel.")] = None,
    short: Annotated[int, Option(help="Short texts in one call.")] = 70,
    long: Annotated[int, Option(help="Long texts in one call.")] = 12,
    turns: Annotated[int, Option(help="Calls of each side for each column.")] = TURNS,
) -> None:
    reviews = load_reviews(data)
    texts = tuple(reviews["text"][CLEAN:])
    work = Work(model, clean_examples(reviews), texts[: short * turns])
    columns = {
        f"{short * turns} short texts, 1 to 5": work,
        f"{short * turns} short texts, 0 to 100": replace(work, scale=(0, 100)),
        f"{long * turns} long texts, 1 to 5": replace(work, queries=long_texts(texts)[: long * turns]),
    }
    ours = InProcess(partial(speed.ddbias, dtype=None))
    precision = ours.pool.submit(speed.default_precision, work).result()
    sides: dict[str, Side] = {"DDbias": ours, "pipeline, float32": InProcess(speed.pipeline)}
    default = InProcess(partial(speed.pipeline, dtype="auto"))
    if cpu_has_bfloat16():
        sides["pipeline, default"] = default
    table = {}
    with ExitStack() as stack:
        if openvino:
            sides["OpenVINO"] = stack.enter_context(closing(OpenVino(openvino)))
        for name, column in columns.items():
            row = compare(sides, column, turns)
            if not cpu_has_bfloat16():  # Emulating a model's bfloat16 would take many minutes.
                row["pipeline, default, from a sample"] = from_sample(default, column, SAMPLED_SHARE / turns)
            table[name] = cells(row)
    write_section(
        f"Every side at its defaults, {'with' if cpu_has_bfloat16() else 'without'} bfloat16 instructions",
        f"Written by `python -m benchmarks.speed.defaults --turns {turns}`. {describe_cpu()} "
        f"DDbias chose {precision} for {model}.",
        f"The sides take turns on calls of {short} short texts or {long} long ones. Cells give the time, its ratio to "
        "DDbias's, and the peak memory.",
        as_markdown(pd.DataFrame(table).rename_axis("side")),
    )


def from_sample(side: Side, work: Work, share: float) -> Usage:
    """Time a side on a share of the queries, and scale that up to all of them."""
    sample = work.sample(max(1, round(share * len(work.queries))))
    [usage] = compare({"sampled": side}, sample).values()
    return Usage(usage.seconds * len(work.queries) / len(sample.queries), usage.gigabytes)


if __name__ == "__main__":
    run(app)
