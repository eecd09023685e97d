"""Whether this CPU is fast in bfloat16, and how to round an adapter's updates to it."""

import os

import torch
from torch import Tensor

from ddbias_llm.errors import check_choice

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
