"""The sides of the speed benchmark: ways to get a number for each query. Each runs in a process of its own."""

import json
import os
import subprocess
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import httpx
import numpy as np

from benchmarks.llama_cpp import Running
from benchmarks.speed import openvino_peer
from ddbias_llm import DDbiasPipeline
from ddbias_llm.data.rows import as_inputs
from ddbias_llm.scorers.language_model import LanguageModel
from ddbias_llm.scorers.prompts import Wording

TEMPLATE = "Review: {text}\nScore: "
PIPELINE_BATCH = 16


@dataclass(frozen=True)
class Work:
    model: str
    clean: tuple[tuple[str, float], ...]  # labelled from 1 to 5
    queries: tuple[str, ...]
    scale: tuple[int, int] = (1, 5)
    shown: bool = False  # whether each prompt shows the clean examples

    def sample(self, count: int) -> "Work":
        return replace(self, queries=self.queries[:: max(1, len(self.queries) // count)][:count])

    def prompts(self) -> list[str]:
        """For the peers, which then generate as many digits as the scale's numbers have."""
        examples = [((text,), str(round(label))) for text, label in self.clean] if self.shown else []
        return [Wording(TEMPLATE.rstrip()).plain(examples, (query,)) + " " for query in self.queries]

    @property
    def digits(self) -> int:
        return len(str(self.scale[1]))


class Side(Protocol):
    pid: int

    def __call__(self, work: Work) -> Any: ...


class InProcess:
    """Whatever `method` loads or fits is kept for its next call."""

    def __init__(self, method: Callable[[Work], Any]) -> None:
        self._method, self.pool = method, ProcessPoolExecutor(1, get_context("spawn"), initializer=_hush)
        self.pid = self.pool.submit(os.getpid).result()

    def __call__(self, work: Work) -> Any:
        return self.pool.submit(self._method, work).result()


class OpenVino:
    """It runs under another Python, whose environment has optimum-intel."""

    def __init__(self, python: Path) -> None:
        command = [str(python), openvino_peer.__file__]
        environment = os.environ | {"CI": "true"}  # This turns OpenVINO's telemetry off.
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.pid = self._process.pid

    def __call__(self, work: Work) -> None:
        assert self._process.stdin and self._process.stdout
        request = {"name": work.model, "prompts": work.prompts(), "digits": work.digits}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not self._process.stdout.readline():
            raise RuntimeError("OpenVINO's side has stopped; its message is above.")

    def close(self) -> None:
        self._process.communicate()


class LlamaSetting(NamedTuple):
    slots: int
    flash_attention: str
    cache_type: str

    def options(self) -> list[str]:
        """Without one cache for all slots, texts of different lengths are hardly batched.

        Each slot keeps its last prompt. The store of older ones is off, as no text repeats.
        """
        cache = ["--kv-unified", "-ctk", self.cache_type, "-ctv", self.cache_type, "--cache-ram", "0"]
        return ["--parallel", str(self.slots), "-fa", self.flash_attention, "--ctx-size", "8192", *cache]


LLAMA_SETTINGS = [
    LlamaSetting(16, "on", "f32"),
    LlamaSetting(16, "on", "f16"),
    LlamaSetting(1, "on", "f16"),
    LlamaSetting(1, "off", "f32"),
]


class LlamaServer:
    def __init__(self, server: Running, slots: int) -> None:
        self._url, self.pid, self._slots = server.url, server.pid, slots

    def __call__(self, work: Work) -> None:
        options = {"n_predict": work.digits, "n_probs": 20, "temperature": 0, "cache_prompt": True}
        with httpx.Client(base_url=self._url, timeout=None) as client, ThreadPoolExecutor(self._slots) as pool:
            for answer in pool.map(
                lambda text: client.post("completion", json={"prompt": text, **options}), work.prompts()
            ):
                answer.raise_for_status()


def ddbias(work: Work, dtype: str | None = "float32", second_pass: str = "solve", adapted: bool = False) -> Any:
    """A whole corrected prediction; behind examples, the one pass that the peers make too."""
    pipe = _fitted(work.model, work.clean, work.scale, dtype, second_pass, adapted)
    if not work.shown:
        return pipe.predict(work.queries)
    texts, labels = zip(*work.clean, strict=True)
    # No public call makes this pass alone: first_pass="context" makes a second one, for the hidden states.
    model = pipe.passes().model
    assert isinstance(model, LanguageModel)
    return model.learn(_inputs(texts), np.array([labels]), _inputs(work.queries)).values


def default_precision(work: Work) -> str | None:
    return _fitted(work.model, work.clean, work.scale, None, "solve", False).dtype_


def first_pass(work: Work) -> Any:
    return _unfitted(work.model, "float32").predict(work.queries)


def pipeline(work: Work, dtype: str | None = "float32") -> None:
    """The dtype "auto" is the pipeline's default, which keeps the precision that the weights were published in."""
    generate(_generator(work.model, dtype), work, PIPELINE_BATCH)


def full_prompts(work: Work) -> None:
    generate(_generator(work.model, "float32"), work, 1)


def products(work: Work, dtype: str | None = "float32") -> None:
    """Only PyTorch's matrix products in the layers, for every token of every prompt."""
    import torch

    generator = _generator(work.model, dtype)
    tokens = sum(map(len, generator.tokenizer(work.prompts())["input_ids"]))
    layers = [module for module in generator.model.base_model.modules() if isinstance(module, torch.nn.Linear)]
    with torch.no_grad():
        for rows in np.array_split(np.arange(tokens), max(1, tokens // 1024)):
            widths = {layer.in_features for layer in layers}
            inputs = {width: torch.ones(len(rows), width, dtype=generator.model.dtype) for width in widths}
            for layer in layers:
                layer(inputs[layer.in_features])


def new_generator(model: Any, name: str, **placement: Any) -> Any:
    """The transformers pipeline around a model or its name, ready for batches."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    transformers.logging.set_verbosity_error()
    return transformers.pipeline("text-generation", model, tokenizer=tokenizer, **placement)


def generate(generator: Any, work: Work, batch_size: int) -> None:
    generator(work.prompts(), batch_size=batch_size, max_new_tokens=work.digits, do_sample=False)


@cache
def _unfitted(model: str, dtype: str | None, adapted: bool = False) -> DDbiasPipeline:
    source = _with_adapter(model) if adapted else model
    return DDbiasPipeline(source, template=TEMPLATE, scale=(1, 5), label_range=(1, 5), dtype=dtype, device="cpu")


@cache
def _fitted(
    model: str, clean: Any, scale: tuple[int, int], dtype: str | None, second_pass: str, adapted: bool
) -> DDbiasPipeline:
    pipe = _unfitted(model, dtype, adapted).__sklearn_clone__().set_params(scale=scale, second_pass=second_pass)
    return pipe.fit(*zip(*clean, strict=True))


def _with_adapter(name: str) -> Any:
    """Loaded, with a LoRA adapter on every layer. It is untrained, so the answers stay those of the other sides."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))


@cache
def _generator(model: str, dtype: str | None) -> Any:
    return new_generator(model, model, dtype=dtype, device="cpu")


def _inputs(texts: Sequence[str]) -> Any:
    return as_inputs((text,) for text in texts)


def _hush() -> None:
    warnings.simplefilter("ignore")
