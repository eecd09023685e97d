"""Time DDbias against the usual ways to get a number from a model, on a CPU, all in one run.

python -m benchmarks.speed [--data CEBaB-v1.1.zip]      with llama-server on the PATH
"""

import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from typer import Option

from benchmarks.llama_cpp import serving, write_gguf
from benchmarks.speed import sides as speed
from benchmarks.speed.results import describe_cpu
from benchmarks.speed.reviews import CLEAN, clean_examples, load_reviews, long_texts
from benchmarks.speed.sides import LLAMA_SETTINGS, InProcess, LlamaServer, LlamaSetting, Side, Work
from benchmarks.usage import Usage, measured
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.tables.formats import as_markdown

SHORT, LONG, BEHIND, MANY, SCORED = 210, 36, 128, 500, 1000
TURNS = 3  # the sides take turns on parts of the work, so that a noisy spell hits them all
SAMPLED = 8  # queries of a slow side are timed, and the rest extrapolated

app = new_app()


@app.command(help="Time DDbias, the transformers pipeline, llama.cpp and the bare matrix products.")
def main(
    data: Annotated[Path | None, Option(help="CEBaB's zip. By default from the Hub.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    neighbours: Annotated[bool, Option(help="Also time second_pass='prompt', for 5 more minutes.")] = True,
) -> None:
    print(describe_cpu(), flush=True)
    reviews = load_reviews(data)
    texts, truth = tuple(reviews["text"][CLEAN:]), reviews["label"].to_numpy()[CLEAN : CLEAN + SCORED]
    short = Work(model, clean_examples(reviews), texts[:SHORT])
    joined = long_texts(texts)
    # llama.cpp's settings are tried on further texts, since it would remember the timed ones.
    lengths = {"short": (texts[:SHORT], texts[-32:]), "long": (joined[:LONG], joined[-6:])}

    rows = {}
    with ExitStack() as stack:
        weights = write_gguf(model, Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.gguf"))
        llamas = {str(setting): llama(stack, weights, setting) for setting in LLAMA_SETTINGS}
        quantised = weights.with_name("q8.gguf")
        subprocess.run(["llama-quantize", weights, quantised, "Q8_0"], check=True, capture_output=True)
        rounded_llamas = {str(setting): llama(stack, quantised, setting) for setting in LLAMA_SETTINGS}
        ours = {"DDbias": InProcess(speed.ddbias), "DDbias, int8": InProcess(partial(speed.ddbias, dtype="int8"))}
        adapted = InProcess(partial(speed.ddbias, adapted=True))
        pipeline, products = InProcess(speed.pipeline), InProcess(speed.products)
        for name, (queries, further) in lengths.items():
            best, best_rounded = (fastest(own, replace(short, queries=further)) for own in (llamas, rounded_llamas))
            sides = {**ours, "loaded, with an adapter": adapted, "pipeline": pipeline, "llama.cpp": best}
            sides |= {"llama.cpp, Q8_0": best_rounded, "products alone": products}
            for low, high in ((1, 5), (0, 100)):
                work = replace(short, queries=queries, scale=(low, high))
                rows[f"{len(queries)} {name} texts, {low} to {high}"] = compare(sides, work, TURNS)

        behind = replace(short, queries=texts[:BEHIND], shown=True)
        row = rows[f"{BEHIND} behind {CLEAN} examples"] = compare(ours, behind)
        row["pipeline"] = extrapolated(InProcess(speed.full_prompts), behind)
        # Each further slot would read the examples again.
        singles = (llamas[str(setting)] for setting in LLAMA_SETTINGS if setting.slots == 1)
        row["llama.cpp"] = min((extrapolated(side, behind) for side in singles), key=lambda usage: usage.seconds)
        print(
            as_markdown(pd.DataFrame({work: cells(row) for work, row in rows.items()}).rename_axis("side")), flush=True
        )
        exact, rounded = (side(replace(short, queries=texts[:SCORED])) for side in ours.values())

    errors = np.abs(np.array([exact, rounded]) - truth)
    print(
        f"\nint8 moves a prediction by {np.abs(exact - rounded).mean():.3f} stars, and the error from "
        f"{errors[0].mean():.3f} to {errors[1].mean():.3f} (± {2 * np.diff(errors, axis=0).std() / SCORED**0.5:.3f}).",
        flush=True,
    )
    if neighbours:
        sides = {"prompt": InProcess(partial(speed.ddbias, second_pass="prompt")), "first": InProcess(speed.first_pass)}
        prompt, first = (usage.seconds for usage in compare(sides, replace(short, queries=texts[:MANY])).values())
        print(f"{MANY:,} queries: first pass {first:.0f} s, with `prompt` {prompt:.0f} s ({prompt / first:.2f} times).")


def timed(side: Side, work: Work) -> Usage:
    with measured(side.pid) as usage:
        side(work)
    print(f"{len(work.queries)} queries: {usage.seconds:.1f} s, {usage.gigabytes:.2f} GB", file=sys.stderr)
    return usage


def warm_up(side: Side, work: Work) -> None:
    """Loading and fitting are not timed."""
    side(replace(work, queries=("A text that no query repeats.",), shown=False))


def compare(sides: Mapping[str, Side], work: Work, turns: int = 1) -> dict[str, Usage]:
    totals: dict[str, Usage] = defaultdict(Usage)
    for turn in range(turns):
        for name, side in sides.items():
            warm_up(side, work)
            total, part = totals[name], timed(side, replace(work, queries=work.queries[turn::turns]))
            totals[name] = Usage(total.seconds + part.seconds, max(total.gigabytes, part.gigabytes))
    return dict(totals)


def extrapolated(side: Side, work: Work) -> Usage:
    """The first query fills a prompt cache, if the side has one, and so counts once."""
    warm_up(side, work)
    first, later = timed(side, replace(work, queries=work.queries[-1:])), timed(side, work.sample(SAMPLED))
    return Usage(first.seconds + later.seconds * (len(work.queries) - 1) / SAMPLED, later.gigabytes)


def llama(stack: ExitStack, weights: Path, setting: LlamaSetting) -> Side:
    return LlamaServer(stack.enter_context(serving(weights, *setting.options())), setting.slots)


def fastest(sides: Mapping[str, Side], trial: Work) -> Side:
    seconds = {name: round(usage.seconds, 2) for name, usage in compare(sides, trial).items()}
    print(seconds, file=sys.stderr)
    return sides[min(seconds, key=seconds.__getitem__)]


def cells(row: dict[str, Usage]) -> dict[str, str]:
    ours = row["DDbias"].seconds
    return {
        name: f"{one.seconds:.1f} s ({one.seconds / ours:.2f}), {one.gigabytes:.1f} GB" for name, one in row.items()
    }


if __name__ == "__main__":
    run(app)
