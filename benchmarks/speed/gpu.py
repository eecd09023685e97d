"""Time DDbias at each pack size against the transformers pipeline at each batch size, on a GPU in bfloat16.

python -m benchmarks.speed.gpu [--data CEBaB-v1.1.zip] [--model HuggingFaceTB/SmolLM2-1.7B] [--random-weights]
"""

import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import pandas as pd
import torch
import transformers
from typer import Option

from benchmarks.speed.reviews import CLEAN, clean_examples, load_reviews, long_texts
from benchmarks.speed.sides import TEMPLATE, Work, generate, new_generator
from ddbias_llm import DDbiasPipeline
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.tables.formats import as_markdown
from ddbias_llm.scorers.local.loading import choose_device, load_model

LONG = 512
PACKS = (512, 1024, 2048, 4096, 8192)
BATCHES = (32, 64, 128, 256, 512, 1024)

app = new_app()


@app.command(help="Time DDbias's corrected prediction and the transformers pipeline on a GPU.")
def main(
    data: Annotated[Path | None, Option(help="CEBaB's zip. By default from the Hub.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    random_weights: Annotated[bool, Option(help="Needs only the model's config and tokenizer.")] = False,
    by_length: Annotated[bool, Option(help="Sort the texts, which spares the pipeline most of its padding.")] = False,
    pack: Annotated[list[int] | None, Option(min=1, help="A pack size to try, in tokens. Repeatable.")] = None,
    batch: Annotated[list[int] | None, Option(min=1, help="A batch size for the pipeline. Repeatable.")] = None,
    turns: Annotated[int, Option(min=1, help="Runs of each side after its first.")] = 3,
) -> None:
    device = choose_device("cuda")
    reviews = load_reviews(data)
    texts = tuple(reviews["text"][CLEAN:])
    weights = load_weights(model, device, random_weights)
    generator = new_generator(weights, model, device=device)
    print(
        f"{model}, {'random' if random_weights else 'pretrained'} weights in bfloat16, on "
        f"{torch.cuda.get_device_name(device)}; PyTorch {torch.__version__}, transformers {transformers.__version__}"
    )
    for name, queries in {"short": texts, "long": long_texts(texts, stride=1)[:LONG]}.items():
        if by_length:
            queries = tuple(sorted(queries, key=lambda text: len(generator.tokenizer.encode(text))))
        for low, high in ((1, 5), (0, 100)):
            work = Work(model, clean_examples(reviews), queries, (low, high))
            sides = {("DDbias", size): ddbias(weights, work, size) for size in pack or PACKS}
            for size in batch or BATCHES:
                if size <= len(queries):
                    sides["pipeline", size] = partial(generate, generator, batch_size=size)
            print(f"\n{len(queries):,} {name} texts, {low} to {high}\n\n{as_markdown(compare(sides, work, turns))}")


def load_weights(name: str, device: torch.device, random: bool) -> Any:
    if not random:
        return load_model(name, device=device, dtype="bfloat16").model
    torch.manual_seed(0)
    with device:
        config = transformers.AutoConfig.from_pretrained(name)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def ddbias(weights: Any, work: Work, pack_tokens: int) -> Callable[[Work], Any]:
    """A whole corrected prediction. Fitting is not timed."""
    pipe = DDbiasPipeline(
        weights, tokenizer=work.model, template=TEMPLATE, scale=work.scale, label_range=(1, 5), second_pass="solve"
    )
    with patch("ddbias_llm.scorers.local.model.GPU_PACK_TOKENS", pack_tokens):
        pipe.fit(*zip(*work.clean, strict=True))
    return lambda work: pipe.predict(work.queries)


def compare(sides: Mapping[tuple[str, int], Callable[[Work], Any]], work: Work, turns: int) -> pd.DataFrame:
    """The sides take turns, so that a noisy spell hits them all.

    A first run stands apart, since PyTorch may prepare kernels for each shape that it has not met before.
    """
    for side in sides.values():
        side(replace(work, queries=("A text that no query repeats.",)))
    runs = pd.DataFrame([{name: timed(side, work) for name, side in sides.items()} for _ in range(1 + turns)])
    later = runs[1:]
    table = {"first run, s": runs.iloc[0], "median, s": later.median(), "least": later.min(), "most": later.max()}
    table["texts a second"] = (len(work.queries) / later.median()).round()
    return pd.DataFrame(table).round(2).set_axis(pd.MultiIndex.from_tuples(sides, names=["side", "pack or batch"]))


def timed(side: Callable[[Work], Any], work: Work) -> float:
    """NaN where a batch does not fit the GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    try:
        side(work)
    except torch.OutOfMemoryError:
        return float("nan")
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    print(f"{len(work.queries)} queries: {seconds:.2f} s", file=sys.stderr)
    return seconds


if __name__ == "__main__":
    run(app)
