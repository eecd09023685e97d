"""A linear map in 8-bit integers. oneDNN multiplies them with VNNI or AMX instructions where the CPU has those."""

import math
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn

from ddbias_llm.errors import warn
from ddbias_llm.models.local.cpu.linear import MISSING_OPERATOR, in_blocks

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
