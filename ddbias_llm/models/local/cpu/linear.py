"""A linear map that keeps its weights in the layout that oneDNN multiplies by, where PyTorch rearranges them each time.

oneDNN picks the best instructions that the CPU has, such as AVX-512, bfloat16 or AMX. The operators are those that
`torch.compile` emits. They are private, so a build may lack them, or a later release may change them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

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
