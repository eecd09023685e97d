"""Measure what guessing the unlikely digits of a scale to 100 saves, and how far it moves the first pass.

python -m benchmarks.speed.pruning [--data CEBaB-v1.1.zip]
"""

from pathlib import Path
from typing import Annotated

import pandas as pd
import torch
from torch import Tensor
from typer import Option

from benchmarks.speed.accuracy import BASE, HUNDRED, INSTRUCT
from benchmarks.speed.results import write_section
from benchmarks.speed.reviews import CLEAN, load_reviews
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.answers import Scale
from ddbias_llm.data.tables.formats import as_markdown
from ddbias_llm.scorers.local.forward import Budget, run_packed
from ddbias_llm.scorers.local.loading import load_model
from ddbias_llm.scorers.local.model import CPU_PACK_TOKENS, LocalModel
from ddbias_llm.scorers.local.pruning import Pruning
from ddbias_llm.scorers.local.tokens import RequestEncoder
from ddbias_llm.scorers.prompts import Wording

TEMPLATES = ("Review: {text}\nScore:", "{text}\nSatisfaction from 0 to 100:", "text='{text}'\npercent_positive =")

app = new_app()


@app.command(help="Compare the first pass with guesses and without.")
def main(
    data: Annotated[Path | None, Option(help="CEBaB's zip. By default from the Hub.")] = None,
    queries: Annotated[int, Option(help="Reviews that are scored.")] = 40,
) -> None:
    texts = list(load_reviews(data)["text"][CLEAN : CLEAN + queries])
    rows = {}
    for name in (BASE, INSTRUCT):
        local = load_model(name, dtype="float32", device="cpu")
        for template in TEMPLATES:
            rows[name.partition("/")[2], template.rpartition("\n")[2]] = compare(local, template, texts)
    write_section(
        "Guessed digits",
        "Written by `python -m benchmarks.speed.pruning`.",
        f"Each model scores {queries} CEBaB reviews from 0 to 100 in float32. Weighing every number takes 20 tokens a "
        "row after the first digit. Cells give how many of those are computed, and then the mean and the largest "
        "shift of the first pass, in points of the 100.",
        as_markdown(pd.DataFrame(rows).T.rename_axis(["model", "the prompt's end"])),
    )


def compare(local: LocalModel, template: str, texts: list[str]) -> dict[str, str]:
    encoder = RequestEncoder(local.tokenizer, Wording(template), Scale.of(HUNDRED), local.window)
    trie, requests = encoder.trie, encoder.requests([], [(text,) for text in texts])
    budget = Budget(CPU_PACK_TOKENS, len(texts))

    def score(pruning: Pruning | None) -> Tensor:
        batches = list(run_packed(local.model, requests, trie, budget, features=False, pruning=pruning))
        order = torch.tensor([index for batch in batches for index in batch.indices]).argsort()
        return torch.cat([batch.log_probabilities for batch in batches])[order]

    cells = {}
    with local.inference():
        whole = score(None)
        for name, pruning in {"strict guesses only": Pruning(trie, twins=False), "DDbias": Pruning(trie)}.items():
            shifts = (trie.read(score(pruning)).values - trie.read(whole).values).abs()
            cells[name] = f"{len(pruning.needed(whole)) / len(texts):.1f}; {shifts.mean():.3f}, {shifts.max():.3f}"
    return cells


if __name__ == "__main__":
    run(app)
