"""Giving a model faster matrix products on a CPU. It must be ours to change, and will not be trained."""

import copy
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from peft.tuners import ia3, lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ddbias_llm.models.local.adapters import adapted_layers, is_tokenwise
from ddbias_llm.models.local.cpu.int8 import Int8Linear
from ddbias_llm.models.local.cpu.linear import exact_linear, in_blocks

# These are tested. Others may read a layer's weights without calling it, or change its input in place.
ARCHITECTURES = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "gemma3_text",
    "phi",
    "phi3",
    "gpt2",
    "gpt_neox",
    "smollm3",
)

_LINEAR = (nn.Linear, Conv1D)
_positions: ContextVar[Tensor | None] = ContextVar("positions", default=None)


def tunable(model: Any, int8: bool = False) -> bool:
    kinds = (torch.float32,) if int8 else (torch.float32, torch.bfloat16)
    plain = all(weight.device.type == "cpu" and weight.dtype == model.dtype for weight in model.parameters())
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    is_known = model.config.model_type in ARCHITECTURES and is_tokenwise(model)
    return is_x86 and plain and model.dtype in kinds and is_known


def tune_products(model: Any, int8: bool) -> bool:
    """Replace the linear maps of the model's layers, with their adapters merged in. No weight is written to."""
    base = model.base_model
    adapted = set(adapted_layers(base))
    in_layers = adapted - set(adapted_layers(model.get_input_embeddings()))  # The embeddings are left as they are.
    if not all(map(is_mergeable, in_layers)) or (adapted and model.dtype != torch.float32):
        return False  # In half precision, merging would round small updates away.
    for name in [name for name, module in _outside_adapters(base) if type(module) in _LINEAR or module in in_layers]:
        module = _merged(base.get_submodule(name))
        weight = (module.weight.T if isinstance(module, Conv1D) else module.weight).detach().contiguous()
        bias = None if module.bias is None else module.bias.detach().clone()
        base.set_submodule(name, (Int8Linear if int8 else exact_linear)(weight, bias))
    feed_forwards = [name for name, _ in base.named_modules() if name.endswith(".mlp")]
    for name in feed_forwards:
        base.set_submodule(name, FeedForward(base.get_submodule(name), last=name == feed_forwards[-1]))
    # The head stays exact, and the memory saved pays for a packed copy of it.
    if int8 and type(head := model.get_output_embeddings()) is nn.Linear:
        model.set_output_embeddings(
            exact_linear(head.weight.detach(), None if head.bias is None else head.bias.detach())
        )
    return True


def _outside_adapters(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield prefix + name, child
        if not isinstance(child, BaseTunerLayer):
            yield from _outside_adapters(child, f"{prefix}{name}.")


def is_mergeable(layer: Any) -> bool:
    """Tell whether PEFT's `merge` is known to give a linear map that does what the adapted layer does.

    That holds for IA3, LoRA and a single DoRA on a plain linear map, if that has a bias for any that LoRA adds.
    """
    if type(layer) not in (lora.Linear, ia3.Linear) or type(layer.base_layer) not in _LINEAR:
        return False
    if type(layer) is ia3.Linear:
        return True
    variants = {type(variant).__name__ for variant in layer.lora_variant.values()}
    is_one_dora = variants == {"DoraLinearVariant"} and len(layer.active_adapters) == 1
    has_room_for_bias = layer.base_layer.bias is not None or not any(layer.lora_bias.values())
    return (is_one_dora or not variants) and has_room_for_bias


def _merged(module: Any) -> Any:
    """The plain layer that does what an adapted one does."""
    if not isinstance(module, BaseTunerLayer):
        return module
    layer = copy.deepcopy(module)
    if not (layer.disable_adapters or layer.merged):
        layer.merge()
    return layer.get_base_layer()


@contextmanager
def only_at(positions: Tensor) -> Iterator[None]:
    """Tell a tuned model that its last layer's output is read at these positions alone."""
    token = _positions.set(positions)
    try:
        yield
    finally:
        _positions.reset(token)


class FeedForward(nn.Module):
    """Runs block by block, which keeps its wide inner states in the processor's caches.

    No later token depends on the `last` layer's, so that one skips the positions that are not read.
    """

    def __init__(self, whole: nn.Module, last: bool) -> None:
        super().__init__()
        self.whole, self._last = whole, last

    def forward(self, inputs: Tensor) -> Tensor:
        if not self._last or (positions := _positions.get()) is None:
            return in_blocks(self.whole, inputs)
        outputs = torch.zeros_like(inputs)
        if len(positions):
            outputs[:, positions] = in_blocks(self.whole, inputs[:, positions])
        return outputs
