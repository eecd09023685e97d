"""Measure how far products in bfloat16 move a prediction from float32, and how far its batch then moves it.

python -m benchmarks.speed.accuracy [--data CEBaB-v1.1.zip]

A CPU without bfloat16 instructions rounds the same numbers and multiplies them in float32.
"""

import tempfile
import warnings
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer import Option

from benchmarks.speed.results import describe_cpu, write_section
from benchmarks.speed.reviews import CLEAN, load_reviews
from benchmarks.speed.sides import TEMPLATE
from ddbias_llm import DDbiasPipeline
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.tables.formats import as_markdown
from ddbias_llm.scorers.local.products import cpu_has_bfloat16

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHERS = ("openai-community/gpt2", "EleutherAI/pythia-160m", "EleutherAI/pythia-70m")
STARS, HUNDRED = (1, 5), (0, 100)
FITTED = 30  # clean examples
SHOWN = (2, 8)  # examples with which whole prompts open
COLUMNS = ["text", "label"]
TRAINING_STEPS, TRAINING_BATCH, LEARNING_RATE = 12, 4, 1e-3

app = new_app()


@app.command(help="Compare dtype='mixed' with float32, and one batch with single rows.")
def main(
    data: Annotated[Path | None, Option(help="CEBaB's zip. By default from the Hub.")] = None,
    queries: Annotated[int, Option(help="Reviews that are predicted.")] = 100,
) -> None:
    warnings.simplefilter("ignore")
    reviews = load_reviews(data)
    clean, texts = reviews[:FITTED], list(reviews["text"][CLEAN : CLEAN + queries])
    rows = {}
    with tempfile.TemporaryDirectory() as adapter:
        train_adapter(reviews[-TRAINING_STEPS * TRAINING_BATCH :], adapter)
        cases = [(model, STARS) for model in (BASE, INSTRUCT, adapter, *OTHERS)]
        for model, scale in [*cases, (BASE, HUNDRED), (INSTRUCT, HUNDRED)]:
            name = "SmolLM2-135M with a LoRA" if model == adapter else model.partition("/")[2]
            rows[f"{name}, {scale[0]} to {scale[1]}"] = shifts(model, scale, clean, texts, TEMPLATE)
    for count in SHOWN:
        shown = "".join(
            TEMPLATE.format(text=text) + f"{label:.0f}\n\n" for text, label in reviews[-count:][COLUMNS].values
        )
        prompts = [shown + TEMPLATE.format(text=text) for text in [*clean["text"], *texts]]
        whole = shifts(BASE, STARS, clean.assign(text=prompts[:FITTED]), prompts[FITTED:], None)
        rows[f"SmolLM2-135M, 1 to 5, whole prompts with {count} examples"] = whole
    write_section(
        "Products in bfloat16",
        f"Written by `python -m benchmarks.speed.accuracy`. {describe_cpu()} "
        f"The products are {'real' if cpu_has_bfloat16() else 'emulated'}.",
        f'Each model is fitted on {FITTED} CEBaB reviews with `dtype="mixed"` and in float32, and predicts {queries} '
        "others. Shifts are in stars on either scale, as the mean and the largest. The last two columns compare one "
        f"call for all reviews with a call for each. The LoRA is trained for {TRAINING_STEPS} steps on other reviews.",
        as_markdown(pd.DataFrame(rows).T.rename_axis("model and scale")),
    )


def shifts(
    model: str, scale: tuple[int, int], clean: pd.DataFrame, texts: list[str], template: str | None
) -> dict[str, str]:
    exact, mixed = (
        DDbiasPipeline(model, template=template, scale=scale, label_range=STARS, dtype=dtype, device="cpu")
        for dtype in ("float32", "mixed")
    )
    right, together = (pipe.fit(clean["text"], clean["label"]).predict_details(texts) for pipe in (exact, mixed))
    singly = pd.concat([mixed.predict_details([text]) for text in texts])
    cells = {}
    for comparison, other in {"from float32": right, "by its batch": singly}.items():
        for column in ("first_pass", "prediction"):
            moved = np.abs(together[column].to_numpy() - other[column].to_numpy())
            cells[f"{column.replace('_', ' ')}, {comparison}"] = f"{moved.mean():.3f}, {moved.max():.3f}"
    return cells


def train_adapter(reviews: pd.DataFrame, folder: str) -> None:
    """Teach a LoRA to write the reviews' stars."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype="float32")
    model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    optimiser = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], LEARNING_RATE)
    for number, (text, label) in enumerate(zip(reviews["text"], reviews["label"], strict=True), start=1):
        tokens = tokenizer(TEMPLATE.format(text=text) + str(round(label)), return_tensors="pt")["input_ids"]
        logits = model(input_ids=tokens[:, :-1], logits_to_keep=1).logits[:, -1]
        torch.nn.functional.cross_entropy(logits, tokens[:, -1]).backward()
        if number % TRAINING_BATCH == 0:
            optimiser.step()
            optimiser.zero_grad()
    model.save_pretrained(folder)


if __name__ == "__main__":
    run(app)
