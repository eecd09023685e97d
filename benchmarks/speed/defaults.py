"""Time DDbias and its peers on a CPU, each in the precision that it chooses when the user sets nothing.

python -m benchmarks.speed.defaults [--data CEBaB-v1.1.zip] [--openvino PYTHON]
"""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import pandas as pd
from typer import Option

from benchmarks.speed import sides as speed
from benchmarks.speed.__main__ import TURNS, cells, compare, describe_cpu
from benchmarks.speed.reviews import CLEAN, clean_examples, load_reviews, long_texts
from benchmarks.speed.sides import InProcess, OpenVino, Side, Work
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.tables.formats import as_markdown

app = new_app()


@app.command(help="Time DDbias, the transformers pipeline and OpenVINO at their defaults.")
def main(
    data: Annotated[Path | None, Option(help="CEBaB's zip. By default from the Hub.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    openvino: Annotated[Path | None, Option(help="The Python of an environment that has optimum-intel.")] = None,
    short: Annotated[int, Option(help="Short texts in one call.")] = 70,
    long: Annotated[int, Option(help="Long texts in one call.")] = 12,
    turns: Annotated[int, Option(help="Calls of each side for each column.")] = TURNS,
    default_pipeline: Annotated[bool, Option(help="It takes minutes on a CPU without bfloat16 instructions.")] = True,
) -> None:
    print(describe_cpu(), flush=True)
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
    sides: dict[str, Side] = {
        "DDbias": ours,
        f"pipeline, {precision}": InProcess(partial(speed.pipeline, dtype=precision)),
        f"products alone, {precision}": InProcess(partial(speed.products, dtype=precision)),
    }
    if default_pipeline:
        sides["pipeline, default"] = InProcess(partial(speed.pipeline, dtype="auto"))
    with ExitStack() as stack:
        if openvino:
            sides["OpenVINO"] = stack.enter_context(closing(OpenVino(openvino)))
        table = {name: cells(compare(sides, column, turns)) for name, column in columns.items()}
    print(f"DDbias chose {precision}.\n")
    print(as_markdown(pd.DataFrame(table).rename_axis("side")))


if __name__ == "__main__":
    run(app)
