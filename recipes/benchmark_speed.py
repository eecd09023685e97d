"""Time DDbias against the usual ways to get a number from a model, on a CPU, all in one run.

python recipes/benchmark_speed.py [--data CEBaB-v1.1.zip]      with llama-server on the PATH
"""

import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from typer import Option

from ddbias_llm.cli.running import new_app, run
from ddbias_llm.tasks import speed
from ddbias_llm.tasks.cebab import load_split
from ddbias_llm.tasks.llama_cpp import serving, write_gguf
from ddbias_llm.tasks.markdown import as_markdown
from ddbias_llm.tasks.speed import InProcess, LlamaServer, Side, Work
from ddbias_llm.tasks.usage import Usage, measured

CLEAN, SHORT, LONG, BEHIND, MANY = 60, 128, 16, 256, 2000
JOINED = 10  # reviews make a long text
SAMPLED = 8  # queries of a slow side are timed, and the rest extrapolated
LLAMA_SETTINGS = [(1, "on"), (1, "off"), (8, "on"), (8, "off")]  # slots, and flash attention

app = new_app()


@app.command(help="Time DDbias, the transformers pipeline, llama.cpp and the bare matrix products.")
def main(
    data: Annotated[Path | None, Option(help="CEBaB's zip. By default from the Hub.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    rounds: Annotated[int, Option(min=1, help="Of short texts. The sides take turns, and the median counts.")] = 3,
    neighbours: Annotated[bool, Option(help="Also time second_pass='prompt', which doubles the run.")] = True,
) -> None:
    # One review of each original, since its edits open alike and would flatter the sharing of openings.
    splits = [load_split(split, data).sample(frac=1, random_state=0) for split in ("train_inclusive", "dev", "test")]
    reviews = pd.concat(splits).drop_duplicates("original_id").drop_duplicates("text")
    texts, truth = tuple(reviews["text"][CLEAN:]), reviews["label"].to_numpy()[CLEAN : CLEAN + SHORT]
    short = Work(model, tuple(zip(reviews["text"][:CLEAN], reviews["label"][:CLEAN], strict=True)), texts[:SHORT])
    long = replace(short, queries=tuple(" ".join(texts[start : LONG * JOINED : LONG]) for start in range(LONG)))
    behind = replace(short, queries=texts[:BEHIND], shown=True)

    with ExitStack() as stack:
        weights = write_gguf(model, Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.gguf"))
        sides: dict[str, Side] = {
            "DDbias": InProcess(speed.ddbias),
            "DDbias, int8": InProcess(partial(speed.ddbias, dtype="int8")),
            "pipeline": InProcess(speed.pipeline),
            "llama.cpp": best_llama(stack, weights, replace(short, queries=texts[-32:]), LLAMA_SETTINGS),
            "products alone": InProcess(speed.products),
        }
        rows = {
            f"{len(work.queries)} {name} texts, {low} to {high}": compare(
                sides, replace(work, scale=(low, high)), rounds if work is short and high == 5 else 1
            )
            for name, work in (("short", short), ("long", long))
            for low, high in ((1, 5), (0, 100))
        }
        exact, rounded = (sides[name](short) for name in ("DDbias", "DDbias, int8"))
        row = rows[f"{BEHIND} behind {CLEAN} examples"] = compare(
            {name: sides[name] for name in list(sides)[:2]}, behind, 1
        )
        row["pipeline"] = extrapolated(InProcess(speed.full_prompts), behind)
        # Each further slot would read the examples again.
        singles = (llama(stack, weights, *setting) for setting in LLAMA_SETTINGS[:2])
        row["llama.cpp"] = min((extrapolated(side, behind) for side in singles), key=lambda usage: usage.seconds)

    print(as_markdown(pd.DataFrame({work: cells(row) for work, row in rows.items()}).T.rename_axis("work")))
    errors = np.abs(np.array([exact, rounded]) - truth)
    print(
        f"\nint8 moves a prediction by {np.abs(exact - rounded).mean():.3f} stars, and the error from "
        f"{errors[0].mean():.3f} to {errors[1].mean():.3f} (± {2 * np.diff(errors, axis=0).std() / SHORT**0.5:.3f}).",
        flush=True,
    )
    if neighbours:
        sides = {"prompt": InProcess(partial(speed.ddbias, second_pass="prompt")), "first": InProcess(speed.first_pass)}
        prompt, first = (usage.seconds for usage in compare(sides, replace(short, queries=texts[:MANY]), 1).values())
        print(f"{MANY:,} queries: first pass {first:.0f} s, with `prompt` {prompt:.0f} s ({prompt / first:.2f} times).")


def timed(side: Side, work: Work) -> Usage:
    with measured(side.pid) as usage:
        side(work)
    print(f"{len(work.queries)} queries: {usage.seconds:.1f} s, {usage.gigabytes:.2f} GB", file=sys.stderr)
    return usage


def warm_up(side: Side, work: Work) -> None:
    """Loading and fitting are not timed."""
    side(replace(work, queries=("A text that no query repeats.",), shown=False))


def compare(sides: dict[str, Side], work: Work, rounds: int) -> dict[str, Usage]:
    usages = defaultdict(list)
    for _ in range(rounds):
        for name, side in sides.items():
            warm_up(side, work)
            usages[name].append(timed(side, work))
    return {name: sorted(runs, key=lambda usage: usage.seconds)[rounds // 2] for name, runs in usages.items()}


def extrapolated(side: Side, work: Work) -> Usage:
    """The first query fills a prompt cache, if the side has one, and so counts once."""
    warm_up(side, work)
    first, later = timed(side, replace(work, queries=work.queries[-1:])), timed(side, work.sample(SAMPLED))
    return Usage(first.seconds + later.seconds * (len(work.queries) - 1) / SAMPLED, later.gigabytes)


def llama(stack: ExitStack, weights: Path, slots: int, flash: str) -> Side:
    # The cache of whole earlier prompts is off, or it would remember the queries from one round to the next.
    options = ["--parallel", str(slots), "-fa", flash, "--ctx-size", "4096", "--cache-ram", "0"]
    return LlamaServer(stack.enter_context(serving(weights, *options)), slots)


def best_llama(stack: ExitStack, weights: Path, trial: Work, settings: list[tuple[int, str]]) -> Side:
    sides = {str(setting): llama(stack, weights, *setting) for setting in settings}
    seconds = {name: round(usage.seconds, 2) for name, usage in compare(sides, trial, 1).items()}
    print(f"llama.cpp by slots and flash attention: {seconds}", file=sys.stderr)
    return sides[min(seconds, key=seconds.__getitem__)]


def cells(row: dict[str, Usage]) -> dict[str, str]:
    ours = row["DDbias"].seconds
    return {
        name: f"{one.seconds:.1f} s ({one.seconds / ours:.2f}), {one.gigabytes:.1f} GB" for name, one in row.items()
    }


if __name__ == "__main__":
    run(app)
