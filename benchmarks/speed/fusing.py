"""Find where a prediction's time goes on a CPU, and what `torch.compile` saves of the work between the products.

python -m benchmarks.speed.fusing [--data CEBaB-v1.1.zip] [--dtype mixed]      with a C++ compiler on the PATH
"""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import torch
from transformers.models.llama import modeling_llama as llama
from typer import Option

from benchmarks.speed import sides as speed
from benchmarks.speed.reviews import CLEAN, clean_examples, load_reviews
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.scorers.local import attention

MODEL = "HuggingFaceTB/SmolLM2-135M"
QUERIES, TURNS = 70, 3
CPU_TIMES = ("user", "system", "children_user", "children_system")
OPERATORS = {"products": ("mkldnn::_linear_pointwise", "aten::mm", "aten::addmm"), "attention": ("attention",)}

app = new_app()


@app.command(help="Profile a prediction, and time it with the steps between the products compiled.")
def main(
    data: Annotated[Path | None, Option(help="CEBaB's zip. By default from the Hub.")] = None, dtype: str = "float32"
) -> None:
    torch.set_num_threads(1)  # The profiler sees one thread.
    reviews = load_reviews(data)
    work = speed.Work(MODEL, clean_examples(reviews), tuple(reviews["text"][CLEAN : CLEAN + QUERIES]))
    predict = partial(speed.ddbias, work, dtype)
    predict()
    print_shares(predict)
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty_cache
        fused = fusing(predict)
        print(f"The first compiled call takes {seconds(fused):.1f} s.", flush=True)
        for _ in range(TURNS):
            print(f"As it is: {seconds(predict):.2f} s. Compiled: {seconds(fused):.2f} s.", flush=True)


def print_shares(predict: Callable[[], Any]) -> None:
    marked = torch.profiler.record_function("attention")(attention._attend)
    with patch.object(attention, "_attend", marked), torch.profiler.profile() as profile:
        start = time.perf_counter()
        predict()
        total = time.perf_counter() - start
    for kind, names in OPERATORS.items():
        microseconds = sum(event.cpu_time_total for event in profile.key_averages() if event.key.startswith(names))
        print(f"{kind}: {microseconds / 1e6 / total:.0%} of {total:.1f} s", flush=True)


def fusing(predict: Callable[[], Any]) -> Callable[[], Any]:
    """Return the same call with the norms, the rotary positions and the feed-forward gate each in one kernel."""
    compiled = partial(torch.compile, dynamic=True, options={"compile_threads": 1})
    gate = compiled(lambda gates, values: torch.nn.functional.silu(gates) * values)
    replacements = [
        (llama.LlamaRMSNorm, "forward", compiled(llama.LlamaRMSNorm.forward)),
        (llama, "apply_rotary_pos_emb", compiled(llama.apply_rotary_pos_emb)),
        (llama.LlamaMLP, "forward", lambda mlp, rows: mlp.down_proj(gate(mlp.gate_proj(rows), mlp.up_proj(rows)))),
    ]

    def fused() -> Any:
        with ExitStack() as stack:
            for owner, name, replacement in replacements:
                stack.enter_context(patch.object(owner, name, replacement))
            return predict()

    return fused


def seconds(call: Callable[[], Any]) -> float:
    """Count the processor's time, with the compiler's, which other work changes less than the clock's."""
    before = os.times()
    call()
    after = os.times()
    return sum(getattr(after, name) - getattr(before, name) for name in CPU_TIMES)


if __name__ == "__main__":
    run(app)
