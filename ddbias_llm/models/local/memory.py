"""Running out of memory, which each kind of device reports in its own way."""

import re

import torch

_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an error of its own. MPS, the CPU and cuBLAS raise a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError) or bool(_NO_MEMORY.search(str(error)))


def release_memory() -> None:
    """Call this outside the `except` block, once the error has let go of the failed pass's tensors."""
    torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
