"""Attention within a pack of prompts on a CPU.

It skips the keys that a token cannot see, and gives a short prompt the same bits whatever else is in its pack.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

BLOCK_TOKENS = 64
MIN_BLOCK_TOKENS = 4  # A product of fewer rows rounds in another way.
GATHER_BELOW = 0.6  # Where a block sees a larger share of the keys, copying those costs more than it saves.
MAX_ORDERED_KEYS = 192  # Past so many terms, MKL's product on AVX2 was seen to add them in parts, and not in order.
LEAST_SCORE = -60  # A masked key's weight is then far below rounding, and `exp` is ten times slower on lower scores.


class Block(NamedTuple):
    """Some rows of a mask, the columns that they see, and that part of the mask."""

    rows: slice
    columns: slice | Tensor
    mask: Tensor


class SparseMask(Tensor):
    """An additive causal mask [1, 1, tokens, keys] that runs attention block by block, each on the keys that it sees.

    On a CPU, PyTorch's kernel would compute all of the attention and mask it afterwards. To anything but
    `scaled_dot_product_attention` this is an ordinary tensor, so the model needs no change.
    """

    blocks: list[Block]

    @classmethod
    def of(cls, mask: Tensor) -> Tensor:
        """Divide a mask into blocks. That of one token stays as it is, since transformers then makes rows of heads."""
        if (tokens := mask.shape[-2]) == 1:
            return mask
        prefix = (mask[0, 0, 0] == 0).sum()
        # Behind a long prefix there is little to skip, so fewer and larger blocks are faster.
        size = BLOCK_TOKENS if prefix <= tokens else 3 * BLOCK_TOKENS
        count = math.ceil(tokens / size)
        sparse = mask.as_subclass(cls)
        edges = pairwise(tokens * number // count for number in range(count + 1))
        sparse.blocks = [block for start, stop in edges for block in _blocks(mask, start, stop)]
        return sparse

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = dict(kwargs or {})
        if func is scaled_dot_product_attention and len(args) == 3 and isinstance(options.get("attn_mask"), cls):
            query, key, value = args
            blocks = options.pop("attn_mask").blocks
            parts = [
                _attend(query[:, :, rows], key[:, :, columns], value[:, :, columns], mask, **options)
                for rows, columns, mask in blocks
            ]
            # The model transposes the result next, and finds it contiguous if the parts are joined that way round.
            return torch.cat([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **options)


def _blocks(mask: Tensor, start: int, stop: int) -> Iterator[Block]:
    """Make a block of these rows, or halve them if they are of several short prompts that have too many keys in all."""
    rows = slice(start, stop)
    visible = mask[0, 0, rows] == 0
    seen = visible.any(0).nonzero()[:, 0]
    if len(seen) > MAX_ORDERED_KEYS >= visible.sum(1).max() and stop - start >= 2 * MIN_BLOCK_TOKENS:
        middle = (start + stop) // 2
        yield from _blocks(mask, start, middle)
        yield from _blocks(mask, middle, stop)
        return
    end = int(seen[-1]) + 1
    gathers = len(seen) < GATHER_BELOW * end or len(seen) <= MAX_ORDERED_KEYS < end
    columns = seen if gathers else slice(end)
    yield Block(rows, columns, mask[:, :, rows, columns].contiguous())


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: Any) -> Tensor:
    """Attend in order where that is possible and as quick, and else through PyTorch's kernel."""
    scale = options.pop("scale", None) or query.shape[-1] ** -0.5
    is_plain = query.dtype == torch.float32 and not torch.is_grad_enabled() and not any(options.values())
    if is_plain and key.shape[-2] <= MAX_ORDERED_KEYS:
        return _attend_in_order(query[0], key[0], value[0], mask[0], scale)[None]
    return scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale, **options)


def _attend_in_order(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Compute attention so that its last bit does not depend on where the masked keys lie.

    PyTorch's kernel adds up the weights in an order that depends on their places, and so on the other prompts of the
    pack. Products in bfloat16 blow that last bit up. Here the matrix product adds them, through a column of ones.
    """
    scores = torch.baddbmm(mask, query, key.mT, alpha=scale)
    weights = scores.sub_(scores.amax(-1, keepdim=True)).clamp_(min=LEAST_SCORE).exp_()
    sums = weights @ pad(value, (0, 1), value=1.0)
    return sums[..., :-1] / sums[..., -1:]
