"""Giving a model faster matrix products on a CPU. It must be ours to change, and will not be trained."""

import copy
import math
import os
import platform
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from threading import Barrier, current_thread
from typing import Any, TypeVar

import torch
from peft.tuners import ia3, lora
from peft.tuners.tuners_utils import BaseTunerLayer
from scipy.linalg import hadamard
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.pytorch_utils import Conv1D

from ddbias_llm.errors import check_choice, warn
from ddbias_llm.scorers.local.adapters import adapted_layers, is_tokenwise

# A linear map that keeps its weights in the layout that oneDNN multiplies by, where PyTorch rearranges them each time.
#
# oneDNN picks the best instructions that the CPU has, such as AVX-512, bfloat16 or AMX. The operators are those that
# `torch.compile` emits. They are private, so a build may lack them, or a later release may change them.

# oneDNN compiles and keeps a kernel of some 2 MB for each number of rows, so only these occur. Packs are near the last.
ROW_COUNTS = (32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 336, 352, 368, 384)
MISSING_OPERATOR = (AttributeError, RuntimeError, TypeError)


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed, self.bias = torch.ops.mkldnn._reorder_linear_weight(weight, 256), bias

    def forward(self, inputs: Tensor) -> Tensor:
        multiply = torch.ops.mkldnn._linear_pointwise
        return in_blocks(lambda rows: multiply(rows, self._packed, self.bias, "none", [], ""), inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return exact_linear, (self._packed.to_dense(), self.bias)


def exact_linear(weight: Tensor, bias: Tensor | None) -> nn.Module:
    """Packed, or else PyTorch's public one."""
    if can_pack(weight.dtype):
        return PackedLinear(weight, bias)
    linear = nn.Linear(weight.shape[1], len(weight), bias=bias is not None, device="meta").requires_grad_(False)
    linear.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}), assign=True)
    return linear


@cache
def can_pack(dtype: torch.dtype) -> bool:
    inputs = torch.linspace(-1, 1, 32, dtype=dtype)[None]
    try:
        return torch.allclose(PackedLinear(torch.eye(32, dtype=dtype), None)(inputs), inputs)
    except MISSING_OPERATOR:
        return False


def in_blocks(apply: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Each has one of the `ROW_COUNTS`."""
    parts = []
    for rows in inputs.reshape(-1, inputs.shape[-1]).split(ROW_COUNTS[-1]):
        padding = next(count for count in ROW_COUNTS if count >= len(rows)) - len(rows)
        parts.append(apply(nn.functional.pad(rows, (0, 0, 0, padding)) if padding else rows)[: len(rows)])
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(*inputs.shape[:-1], -1)


# A linear map in 8-bit integers. oneDNN multiplies them with VNNI or AMX instructions where the CPU has those.

ROTATED_CHANNELS = 32
LEVELS = 127  # on each side of zero
ZERO = LEVELS + 1  # inputs are unsigned

Product = Callable[[Tensor], Tensor]  # of inputs' levels, with one matrix


class Int8Linear(nn.Module):
    """Each token has its own scale, so that no query affects another.

    A few channels are far larger than the rest and would take all the levels, so inputs and weights are both rotated
    first, which spreads them out and leaves the product as it is.
    """

    _last = threading.local()  # a layer's queries, keys and values are made from one input, which is rounded once

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        rotated = _rotate(weight)
        self._scales = rotated.abs().amax(1).clamp(min=1e-30) / (exact_levels() or LEVELS)
        self._levels, self.bias = (rotated / self._scales[:, None]).round().to(torch.int8), bias
        self._multiply = _product(self._levels, self._scales)

    def forward(self, inputs: Tensor) -> Tensor:
        if getattr(self._last, "inputs", None) is not inputs:
            rotated = _rotate(inputs)
            scale = rotated.abs().amax(-1, keepdim=True).clamp_(min=1e-30).div_(LEVELS)
            levels = rotated.div_(scale).add_(ZERO + 0.5).to(torch.uint8)
            self._last.inputs, self._last.rounded = inputs, (levels, scale)
        levels, scale = self._last.rounded
        outputs = in_blocks(self._multiply, levels).mul_(scale)
        return outputs if self.bias is None else outputs.add_(self.bias)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_multiply": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _multiply=_product(state["_levels"], state["_scales"]))


@cache
def exact_levels() -> int:
    """The largest weight that oneDNN multiplies exactly on this CPU, or 0 if PyTorch lacks the private operator.

    Without VNNI, two products of 8 bits by 8 overflow the 16 that hold their sum, and so a weight gets 7 bits.
    """
    inputs, scales = torch.full((32, 64), ZERO + LEVELS, dtype=torch.uint8), torch.ones(64).float()
    for levels in (LEVELS, LEVELS // 2):
        weights = torch.full((64, 64), levels, dtype=torch.int8)
        try:
            if torch.equal(_in_integers(weights, scales)(inputs), _in_floats(weights, scales)(inputs)):
                return levels
        except MISSING_OPERATOR:
            break
    warn("This build of PyTorch has no 8-bit products, so dtype='int8' saves memory and no time.")
    return 0


def _product(weights: Tensor, scales: Tensor) -> Product:
    """A pickle may bring weights from a CPU that has more levels."""
    return (_in_integers if 0 < weights.abs().max() <= exact_levels() else _in_floats)(weights, scales)


def _in_integers(weights: Tensor, scales: Tensor) -> Product:
    packed = torch.ops.onednn.qlinear_prepack(weights, None), scales, torch.zeros(len(weights), dtype=torch.long)
    plain_floats: Any = 1.0, 0, torch.float32, "none", [], ""
    return lambda levels: torch.ops.onednn.qlinear_pointwise(levels, 1.0, ZERO, *packed, None, *plain_floats)


def _in_floats(weights: Tensor, scales: Tensor) -> Product:
    return lambda levels: nn.functional.linear(levels.float() - ZERO, weights.float()) * scales


def _rotate(values: Tensor) -> Tensor:
    """Blocks of the last axis, by a matrix that is its own inverse."""
    size = math.gcd(values.shape[-1], ROTATED_CHANNELS)
    return (values.reshape(-1, size) @ _rotation(size)).view(values.shape)


@cache
def _rotation(size: int) -> Tensor:
    return torch.tensor(hadamard(size) / math.sqrt(size), dtype=torch.float32)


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


# Whether this CPU is fast in bfloat16, and how to round an adapter's updates to it.

OVERRIDE = "DDBIAS_CPU_BFLOAT16"  # This variable answers in place of the CPU: 1 for yes, and 0 for no.
INSTRUCTIONS = ("amx_bf16", "avx512_bf16")
DROPPED_BITS = 16  # A bfloat16 is the upper half of a float32.


def cpu_has_bfloat16() -> bool:
    if answer := os.environ.get(OVERRIDE):
        check_choice(OVERRIDE, answer, ("0", "1"))
        return answer == "1"
    if not torch.backends.mkldnn.is_available():  # Only oneDNN's products use the instructions.
        return False
    if hasattr(torch.cpu, "get_capabilities"):
        return any(map(torch.cpu.get_capabilities().get, INSTRUCTIONS))
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()  # An older PyTorch has only this.


def round_without_bias(weight: Tensor, generator: torch.Generator) -> Tensor:
    """Round float32 up or down to bfloat16 at random, with the chances that keep each weight's expected value.

    Rounding to the nearest would undo every update of less than half a step. This way such updates survive in the sums
    that a product forms. A weight that bfloat16 can hold stays as it is.
    """
    noise = torch.randint(1 << DROPPED_BITS, weight.shape, generator=generator, dtype=torch.int32)
    bits = (weight.view(torch.int32) + noise) >> DROPPED_BITS << DROPPED_BITS
    return bits.view(torch.float32).bfloat16()


# Attention that skips what a pack's mask hides. On a CPU, PyTorch's kernel computes it all and masks afterwards.

BLOCK_TOKENS = 64
GATHER_BELOW = 0.6  # of the keys up to a block's end; above it, copying the visible ones costs more than it saves


class SparseMask(Tensor):
    """An additive causal mask [1, 1, tokens, keys] that runs attention block by block, each on the keys that it sees.

    To anything but `scaled_dot_product_attention` it is an ordinary tensor, so the model needs no change.
    """

    blocks: list[tuple[slice, slice | Tensor, Tensor]]

    @classmethod
    def of(cls, mask: Tensor) -> "SparseMask":
        tokens, prefix = mask.shape[-2], (mask[0, 0, 0] == 0).sum()
        size = BLOCK_TOKENS if prefix <= tokens else 3 * BLOCK_TOKENS  # behind a long prefix there is little to skip
        sparse = mask.as_subclass(cls)
        sparse.blocks = []
        for rows in (slice(start, start + size) for start in range(0, tokens, size)):
            seen = (mask[0, 0, rows] == 0).any(0).nonzero()[:, 0]
            end = int(seen[-1]) + 1
            columns = seen if len(seen) < GATHER_BELOW * end else slice(end)
            sparse.blocks.append((rows, columns, mask[:, :, rows, columns].contiguous()))
        return sparse

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = dict(kwargs or {})
        if func is scaled_dot_product_attention and len(args) == 3 and isinstance(options.get("attn_mask"), cls):
            (query, key, value), mask = args, options.pop("attn_mask")
            parts = [
                func(query[:, :, rows], key[:, :, columns], value[:, :, columns], attn_mask=own, **options)
                for rows, columns, own in mask.blocks
            ]
            return torch.cat([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)  # as the next step wants it
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **options)


# Two forward passes side by side, each on half of PyTorch's CPU threads.
#
# Within one pass, only the large operations use every thread, and the others wait while Python makes the next call.

WORKERS = 2
MIN_ITEMS = 3

Item = TypeVar("Item")
Result = TypeVar("Result")


def side_by_side(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Like `map`, for work that needs no gradients. Within a worker it is `map`."""
    threads = torch.get_num_threads()
    if threads % WORKERS or len(items) < MIN_ITEMS or current_thread().name.startswith(__name__):
        yield from map(function, items)
        return
    paired = (len(items) - 1) // WORKERS * WORKERS  # the last is often small, and would leave a worker idle
    with ThreadPoolExecutor(WORKERS, thread_name_prefix=__name__) as pool:
        ready = Barrier(WORKERS)  # so that each thread takes one of these tasks
        list(pool.map(_set_up, [threads // WORKERS] * WORKERS, [ready] * WORKERS))
        torch.set_num_threads(threads)  # a thread's count is its own, but the last one set is also the default
        running: deque[Future[Result]] = deque()
        for item in items[:paired]:
            running.append(pool.submit(function, item))
            if len(running) > WORKERS:
                yield running.popleft().result()
        yield from (future.result() for future in running)
    yield from map(function, items[paired:])


def _set_up(threads: int, ready: Barrier) -> None:
    torch.get_num_threads()  # a thread's first call resets its count to the default
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    ready.wait()
