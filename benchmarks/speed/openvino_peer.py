"""OpenVINO's side of the benchmark. It needs an older transformers, and so runs in an environment of its own.

Each line of standard input is a request in JSON, and an empty line of standard output says that it is done.
"""

import json
import sys
from contextlib import redirect_stdout
from functools import cache
from importlib import import_module
from typing import Any

BATCH = 10  # texts, which are sorted by length so that a batch has little padding


@cache
def load(name: str) -> tuple[Any, Any]:
    """Convert the model, and leave its precision to OpenVINO. It gets as many threads as PyTorch has."""
    import torch
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    threads = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    model = import_module("optimum.intel").OVModelForCausalLM.from_pretrained(name, export=True, ov_config=threads)
    return model, tokenizer


def generate(name: str, prompts: list[str], digits: int) -> None:
    model, tokenizer = load(name)
    by_length = sorted(prompts, key=lambda prompt: len(tokenizer.encode(prompt)))
    for start in range(0, len(by_length), BATCH):
        batch = tokenizer(by_length[start : start + BATCH], padding=True, return_tensors="pt")
        model.generate(**batch, max_new_tokens=digits, do_sample=False, pad_token_id=tokenizer.pad_token_id)


if __name__ == "__main__":
    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            generate(**json.loads(line))
        print(flush=True)
