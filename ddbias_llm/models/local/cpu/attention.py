"""Attention that skips what a pack's mask hides. On a CPU, PyTorch's kernel computes it all and masks afterwards."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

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
