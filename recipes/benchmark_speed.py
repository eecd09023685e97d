"""Time the tuned path against the usual ways to get a number from a model, all in one run.

python recipes/benchmark_speed.py --reviews FILE.csv
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import transformers
from typer import Option

from ddbias_llm.cli.running import new_app, run
from ddbias_llm.errors import InputError
from ddbias_llm.inputs import as_inputs
from ddbias_llm.lm.learner import NumberLearner
from ddbias_llm.lm.loading import load_model
from ddbias_llm.lm.scale import Scale
from ddbias_llm.lm.wording import Wording
from ddbias_llm.tables import read_table
from ddbias_llm.tasks.usage import peak_gigabytes

TEMPLATE = "Review: {text}\nScore: "
QUERIES, EXAMPLES, SAMPLED = 128, 60, 8

app = new_app()


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@app.command()
def main(
    reviews: Annotated[Path, Option(help=f"CSV with text and label columns, {QUERIES + EXAMPLES} rows or more.")],
    model: str = "HuggingFaceTB/SmolLM2-135M",
    repeats: Annotated[int, Option(min=1, help="The sides take turns, and each one's median counts.")] = 3,
) -> None:
    table = read_table(reviews, ["text", "label"])
    rows = [(text,) for text in table.column("text").drop_duplicates()]
    if len(rows) < QUERIES + EXAMPLES:
        raise InputError(f"{reviews} has {len(rows)} different texts; {QUERIES + EXAMPLES} are needed.")
    queries, examples = rows[:QUERIES], rows[QUERIES : QUERIES + EXAMPLES]
    labels = table.numbers("label").to_numpy()[None, :EXAMPLES]

    local = load_model(model)
    wording, scale = Wording.of(TEMPLATE, None, 1, 5), Scale.of((1, 5))
    learner = NumberLearner(local, wording, scale)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    transformers.logging.set_verbosity_error()
    generator = transformers.pipeline("text-generation", local.model, tokenizer=tokenizer, device=local.model.device)
    shown = list(zip(examples, map(scale.write, labels[0]), strict=True))

    def ours(count: int) -> None:
        learner(as_inputs(examples[:count]), labels[:, :count], as_inputs(queries))

    def batched() -> None:
        prompts = [wording.render(tokenizer, [], query) + " " for query in queries]
        generator(prompts, batch_size=16, max_new_tokens=1, do_sample=False)

    @torch.no_grad()
    def full_prompts() -> None:
        for query in queries[:: QUERIES // SAMPLED]:
            tokens = tokenizer(wording.render(tokenizer, shown, query) + " ", return_tensors="pt")
            local.model(**tokens.to(local.model.device), use_cache=False, logits_to_keep=1).logits.cpu()

    ours(0)  # warms up
    behind = seconds(lambda: ours(EXAMPLES))
    peak = peak_gigabytes()  # before the other sides add theirs
    full = seconds(full_prompts) * QUERIES / SAMPLED
    first, pipeline = np.median([(seconds(lambda: ours(0)), seconds(batched)) for _ in range(repeats)], axis=0)

    print(f"{model}, {local.model.dtype}, {local.model.device}, {torch.get_num_threads()} threads, {QUERIES} queries\n")
    print("| work | DDbias | other | ratio |\n|---|---|---|---|")
    print(f"| first pass | {first:.1f} s | {pipeline:.1f} s, pipeline at batch 16 | {pipeline / first:.2f} |")
    print(
        f"| behind {EXAMPLES} examples | {behind:.1f} s | {full:.0f} s, a full prompt per query "
        f"(extrapolated from {SAMPLED}) | {full / behind:.1f} |"
    )
    print(f"\nPeak memory of the process through DDbias's work: {peak:.2f} GB")


if __name__ == "__main__":
    run(app)
