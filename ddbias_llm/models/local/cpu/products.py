"""Faster matrix products on a CPU, for a model that is ours to change and will not be trained.

Both kinds keep their weights in the layout that oneDNN multiplies by, where PyTorch rearranges them at every call.
They use the operators that `torch.compile` emits.
"""

import copy
import math
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from peft.tuners.ia3 import IA3Layer
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from scipy.linalg import hadamard
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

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
# oneDNN compiles and keeps a kernel of some 2 MB for each number of rows, so only these occur. Packs are near the last.
ROW_COUNTS = (32, 64, 128, 192, 256, 288, 320, 336, 352, 368, 384)
ROTATED_CHANNELS = 32
# Without VNNI instructions, two products of 8 bits by 8 overflow the 16 that hold their sum.
WEIGHT_LEVELS, INPUT_LEVELS = 63, 127

_LINEAR = (nn.Linear, Conv1D)
_positions: ContextVar[Tensor | None] = ContextVar("positions", default=None)


def tunable(model: Any) -> bool:
    has_kernels = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
    plain = all(weight.device.type == "cpu" and weight.dtype == torch.float32 for weight in model.parameters())
    return has_kernels and plain and model.config.model_type in ARCHITECTURES


def has_operators(int8: bool) -> bool:
    """They are private to PyTorch, so a build or a CPU may lack them, or a later release may change them."""
    weight, inputs = torch.eye(ROTATED_CHANNELS), torch.linspace(-1, 1, ROTATED_CHANNELS)[None]
    try:
        kinds = [PackedLinear, Int8Linear] if int8 else [PackedLinear]
        return all(torch.allclose(kind(weight, None)(inputs), inputs, atol=0.1) for kind in kinds)
    except (AttributeError, RuntimeError, TypeError):
        return False


def tune_products(model: Any, int8: bool) -> bool:
    """Replace the linear maps of the model's layers, with their adapters merged in. No weight is written to."""
    base = model.base_model
    adapted = {name: module for name, module in base.named_modules() if isinstance(module, BaseTunerLayer)}
    if not (has_operators(int8) and all(map(_mergeable, adapted.values()))):
        return False
    for name in [name for name, module in _outside_adapters(base) if type(module) in _LINEAR or name in adapted]:
        module = _merged(base.get_submodule(name))
        if type(module) not in _LINEAR:  # an embedding
            continue
        weight = (module.weight.T if isinstance(module, Conv1D) else module.weight).detach().contiguous()
        bias = None if module.bias is None else module.bias.detach().clone()
        base.set_submodule(name, (Int8Linear if int8 else PackedLinear)(weight, bias))
    feed_forwards = [name for name, _ in base.named_modules() if name.endswith(".mlp")]
    for name in feed_forwards:
        base.set_submodule(name, FeedForward(base.get_submodule(name), last=name == feed_forwards[-1]))
    # The head stays exact, and the memory saved pays for a packed copy of it.
    if int8 and type(head := model.get_output_embeddings()) is nn.Linear:
        model.set_output_embeddings(
            PackedLinear(head.weight.detach(), None if head.bias is None else head.bias.detach())
        )
    return True


def _outside_adapters(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield prefix + name, child
        if not isinstance(child, BaseTunerLayer):
            yield from _outside_adapters(child, f"{prefix}{name}.")


def _mergeable(layer: Any) -> bool:
    """Other adapters depend on the input or the token, or are untested."""
    variants = {type(variant).__name__ for variant in getattr(layer, "lora_variant", {}).values()}
    return isinstance(layer, LoraLayer | IA3Layer) and all(name.startswith("Dora") for name in variants)


def _merged(module: Any) -> Any:
    """The plain layer that does what an adapted one does."""
    if not isinstance(module, BaseTunerLayer) or type(module.get_base_layer()) not in _LINEAR:
        return module
    layer = copy.deepcopy(module)
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    elif not (layer.disable_adapters or layer.merged):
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
            return _in_blocks(self.whole, inputs)
        outputs = torch.zeros_like(inputs)
        if len(positions):
            outputs[:, positions] = _in_blocks(self.whole, inputs[:, positions])
        return outputs


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(weight, 256), bias

    def forward(self, inputs: Tensor) -> Tensor:
        multiply = torch.ops.mkldnn._linear_pointwise
        return _in_blocks(lambda rows: multiply(rows, self._packed, self.bias, "none", [], ""), inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._packed.to_dense(), self.bias)


class Int8Linear(nn.Module):
    """Each token has its own scale, so that no query affects another.

    A few channels are far larger than the rest and would take all the levels, so inputs and weights are both rotated
    first, which spreads them out and leaves the product as it is.
    """

    _last = threading.local()  # a layer's queries, keys and values are made from one input, which is rounded once

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        rotated = _rotate(weight)
        self._scales = rotated.abs().amax(1).clamp(min=1e-30) / WEIGHT_LEVELS
        self._levels = (rotated / self._scales[:, None]).round().to(torch.int8)
        self._packed, self.bias = torch.ops.onednn.qlinear_prepack(self._levels, None), bias
        self._zeros = torch.zeros(len(weight), dtype=torch.long)

    def forward(self, inputs: Tensor) -> Tensor:
        if getattr(self._last, "inputs", None) is not inputs:
            rotated = _rotate(inputs)
            scale = rotated.abs().amax(-1, keepdim=True).clamp_(min=1e-30).div_(INPUT_LEVELS)
            levels = rotated.div_(scale).add_(INPUT_LEVELS + 1.5).to(torch.uint8)
            self._last.inputs, self._last.rounded = inputs, (levels, scale)
        levels, scale = self._last.rounded
        outputs = _in_blocks(self._multiply, levels).mul_(scale)
        return outputs if self.bias is None else outputs.add_(self.bias)

    def _multiply(self, levels: Tensor) -> Tensor:
        weights = self._packed, self._scales, self._zeros
        plain_floats: Any = 1.0, 0, torch.float32, "none", [], ""
        return torch.ops.onednn.qlinear_pointwise(levels, 1.0, INPUT_LEVELS + 1, *weights, None, *plain_floats)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_packed": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _packed=torch.ops.onednn.qlinear_prepack(state["_levels"], None))


def _in_blocks(apply: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    parts = []
    for rows in inputs.reshape(-1, inputs.shape[-1]).split(ROW_COUNTS[-1]):
        padding = next(count for count in ROW_COUNTS if count >= len(rows)) - len(rows)
        parts.append(apply(nn.functional.pad(rows, (0, 0, 0, padding)) if padding else rows)[: len(rows)])
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(*inputs.shape[:-1], -1)


def _rotate(values: Tensor) -> Tensor:
    """Blocks of the last axis, by a matrix that is its own inverse."""
    size = math.gcd(values.shape[-1], ROTATED_CHANNELS)
    return (values.reshape(-1, size) @ _rotation(size)).view(values.shape)


@cache
def _rotation(size: int) -> Tensor:
    return torch.tensor(hadamard(size) / math.sqrt(size), dtype=torch.float32)
