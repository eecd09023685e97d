"""Linear maps that call oneDNN directly, in a model's own precision, in bfloat16 or in 8-bit integers.

oneDNN picks the best instructions that an x86 CPU has, such as AVX-512, VNNI or AMX. The operators are those that
`torch.compile` emits. They are private, so a build of PyTorch may lack them, and each has a fallback.
"""

import math
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn
from torch.nn.functional import silu

from ddbias_llm.errors import check_choice
from ddbias_llm.scorers.local.adapters import ROUNDING_SEED, round_without_bias

Product = Callable[[Tensor], Tensor]  # multiplies inputs by one matrix
LinearMaker = Callable[[Tensor, Tensor | None], nn.Module]  # makes a linear map of a weight and a bias

# oneDNN compiles and keeps a kernel of some 2 MB for each number of rows, so inputs are padded to one of these.
ROW_COUNTS = range(16, 384 + 1, 16)
MISSING_OPERATOR = (AttributeError, RuntimeError, TypeError)

OVERRIDE = "DDBIAS_CPU_BFLOAT16"  # This variable answers in place of the CPU: 1 for yes, and 0 for no.
BFLOAT16_INSTRUCTIONS = ("amx_bf16", "avx512_bf16")

ROTATED_CHANNELS = 32
LEVELS = 127  # of an 8-bit number, on each side of zero
ZERO = LEVELS + 1  # the level that stands for zero in inputs, which are unsigned


def cpu_has_bfloat16() -> bool:
    """Tell whether this CPU has bfloat16 instructions that PyTorch can use."""
    if answer := os.environ.get(OVERRIDE):
        check_choice(OVERRIDE, answer, ("0", "1"))
        return answer == "1"
    if not torch.backends.mkldnn.is_available():  # Only oneDNN's products use the instructions.
        return False
    if hasattr(torch.cpu, "get_capabilities"):
        return any(map(torch.cpu.get_capabilities().get, BFLOAT16_INSTRUCTIONS))
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()  # An older PyTorch has only this.


def in_blocks(apply: Product, inputs: Tensor) -> Tensor:
    """Apply a function to the rows of `inputs`, in blocks that are each padded to one of the `ROW_COUNTS`."""
    parts = []
    for rows in inputs.reshape(-1, inputs.shape[-1]).split(ROW_COUNTS[-1]):
        padding = next(count for count in ROW_COUNTS if count >= len(rows)) - len(rows)
        padded = nn.functional.pad(rows, (0, 0, 0, padding)) if padding else rows
        parts.append(apply(padded)[: len(rows)])
    outputs = torch.cat(parts) if len(parts) > 1 else parts[0]
    return outputs.view(*inputs.shape[:-1], -1)


class PackedLinear(nn.Module):
    """A linear map that keeps its weights in oneDNN's layout. PyTorch's own rearranges them for every product."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, 256)
        self.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        multiply = torch.ops.mkldnn._linear_pointwise
        return in_blocks(lambda rows: multiply(rows, self._packed, self.bias, "none", [], ""), inputs)

    def gated(self, rows: Tensor, gate: "PackedLinear") -> Tensor:
        """Return `silu(gate(rows)) * self(rows)` for one block of rows. Each step is part of a product's kernel."""
        multiply = torch.ops.mkldnn._linear_pointwise
        gates = multiply(rows, gate._packed, gate.bias, "swish", [], "")
        return multiply.binary(rows, gates, self._packed, self.bias, "mul")

    def __reduce__(self) -> tuple[Any, ...]:
        return exact_linear, (self._packed.to_dense(), self.bias)


def exact_linear(weight: Tensor, bias: Tensor | None) -> nn.Module:
    """Make a `PackedLinear` if this build of PyTorch can, and else an ordinary linear map."""
    if can_pack(weight.dtype):
        return PackedLinear(weight, bias)
    linear = nn.Linear(weight.shape[1], len(weight), bias=bias is not None, device="meta").requires_grad_(False)
    linear.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}), assign=True)
    return linear


@cache
def can_pack(dtype: torch.dtype) -> bool:
    """Tell whether `PackedLinear` works here, by trying it on the identity."""
    inputs = torch.linspace(-1, 1, 32, dtype=dtype)[None]
    try:
        identity = PackedLinear(torch.eye(32, dtype=dtype), None)
        is_gated = torch.allclose(identity.gated(inputs, identity), silu(inputs) * inputs, atol=0.01)
        return is_gated and torch.allclose(identity(inputs), inputs)
    except MISSING_OPERATOR:
        return False


class Bfloat16Linear(nn.Module):
    """A linear map from float32 to float32 whose product is in bfloat16.

    The weights, the inputs and the outputs are rounded, and oneDNN adds up in float32. Without the instructions, the
    rounded numbers are multiplied in float32, which is the same arithmetic and far quicker than PyTorch's fallback.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        rounded = weight.bfloat16()
        if not torch.equal(rounded.float(), weight):  # It may hold the small updates of an adapter or of fine-tuning.
            rounded = round_without_bias(weight, torch.Generator().manual_seed(ROUNDING_SEED))
        self._dtype = torch.bfloat16 if cpu_has_bfloat16() and can_pack(torch.bfloat16) else torch.float32
        self.product = exact_linear(rounded.to(self._dtype), None)
        self.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.product(self.rounded(inputs)).bfloat16().float()
        return outputs if self.bias is None else outputs.add_(self.bias)

    def rounded(self, values: Tensor) -> Tensor:
        """Round values to bfloat16, and return them in the type that `product` takes."""
        return values.bfloat16().to(self._dtype)


class Bfloat16Gate(nn.Module):
    """The first half of a gated feed-forward part, `silu(gate(x)) * up(x)`, in bfloat16 and without biases.

    oneDNN applies the SiLU and the multiplication before it rounds each product. So the part's wide inner states are
    rounded twice and never converted, where separate `Bfloat16Linear` maps round and convert them three times.
    """

    def __init__(self, gate: Tensor, up: Tensor) -> None:
        super().__init__()
        self.gate, self.up = Bfloat16Linear(gate, None), Bfloat16Linear(up, None)

    def forward(self, rows: Tensor) -> Tensor:
        gate, up, rounded = self.gate.product, self.up.product, self.up.rounded
        rows = rounded(rows)
        if rows.dtype == torch.bfloat16 and isinstance(gate, PackedLinear) and isinstance(up, PackedLinear):
            return up.gated(rows, gate)
        return rounded(rounded(silu(gate(rows))) * up(rows))


class Int8Linear(nn.Module):
    """A linear map in 8-bit integers. Each token has its own scale, so that no query affects another.

    A few channels are far larger than the rest and would take all the levels. So inputs and weights are both rotated
    first, which spreads those channels out and leaves the product as it is.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        rotated = _rotate(weight)
        self._scales = rotated.abs().amax(1).clamp(min=1e-30) / (exact_levels() or LEVELS)
        self._levels = (rotated / self._scales[:, None]).round().to(torch.int8)
        self._multiply = _product(self._levels, self._scales)
        self.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        rotated = _rotate(inputs)
        scale = rotated.abs().amax(-1, keepdim=True).clamp_(min=1e-30).div_(LEVELS)
        levels = rotated.div_(scale).add_(ZERO + 0.5).to(torch.uint8)
        outputs = in_blocks(self._multiply, levels).mul_(scale)
        return outputs if self.bias is None else outputs.add_(self.bias)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_multiply": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _multiply=_product(state["_levels"], state["_scales"]))


# In these precisions the model stays in float32, and only the products of its layers are rounded.
ROUNDED_PRODUCTS: dict[str, LinearMaker] = {"mixed": Bfloat16Linear, "int8": Int8Linear}


@cache
def exact_levels() -> int:
    """Find the largest weight that oneDNN multiplies exactly on this CPU. It is 0 if PyTorch lacks the operator.

    Without VNNI, two products of 8 bits by 8 overflow the 16 that hold their sum, and so a weight gets 7 bits.
    """
    inputs = torch.full((32, 64), ZERO + LEVELS, dtype=torch.uint8)
    scales = torch.ones(64).float()
    for levels in (LEVELS, LEVELS // 2):
        weights = torch.full((64, 64), levels, dtype=torch.int8)
        try:
            if torch.equal(_in_integers(weights, scales)(inputs), _in_floats(weights, scales)(inputs)):
                return levels
        except MISSING_OPERATOR:
            break
    return 0


def _product(weights: Tensor, scales: Tensor) -> Product:
    """Multiply in integers where that is exact. A pickle may bring weights from a CPU that has more levels."""
    is_exact = 0 < weights.abs().max() <= exact_levels()
    return _in_integers(weights, scales) if is_exact else _in_floats(weights, scales)


def _in_integers(weights: Tensor, scales: Tensor) -> Product:
    zero_points = torch.zeros(len(weights), dtype=torch.long)
    packed = torch.ops.onednn.qlinear_prepack(weights, None), scales, zero_points
    unscaled_floats: Any = 1.0, 0, torch.float32, "none", [], ""  # the output's scale, zero, type and activation
    return lambda levels: torch.ops.onednn.qlinear_pointwise(levels, 1.0, ZERO, *packed, None, *unscaled_floats)


def _in_floats(weights: Tensor, scales: Tensor) -> Product:
    return lambda levels: nn.functional.linear(levels.float() - ZERO, weights.float()) * scales


def _rotate(values: Tensor) -> Tensor:
    """Multiply blocks of the last axis by a Hadamard matrix, which is its own inverse."""
    size = math.gcd(values.shape[-1], ROTATED_CHANNELS)
    return (values.reshape(-1, size) @ _rotation(size)).view(values.shape)


@cache
def _rotation(size: int) -> Tensor:
    return torch.tensor(hadamard(size) / math.sqrt(size), dtype=torch.float32)
