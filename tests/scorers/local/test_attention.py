"""Attention block by block equals PyTorch's, and does not depend on the other prompts of a pack."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from ddbias_llm.scorers.local.attention import MAX_ORDERED_KEYS, SparseMask
from ddbias_llm.scorers.local.forward import Pack
from tests import tiny

HEADS, WIDTH = 3, 64


def pack_of(lengths, opening=0):
    """A pack of prompts that share only their opening, with its mask and a query, key and value for every node."""
    pack = Pack([(0,) * opening + (number + 1,) * length for number, length in enumerate(lengths)], [])
    mask = torch.where(torch.from_numpy(pack.ancestry()), 0, torch.finfo(torch.float32).min)[None, None]
    states = torch.randn(3, 1, HEADS, len(pack.tokens), WIDTH, generator=torch.Generator().manual_seed(0))
    return pack, mask, states


@pytest.mark.parametrize("lengths", [[1], [30] * 12, [150, 150], [400]])
@pytest.mark.parametrize("opening", [0, 140])
@pytest.mark.parametrize("scale", [None, 1.0])
@torch.no_grad()
def test_it_equals_pytorchs_attention(lengths, opening, scale):
    _, mask, states = pack_of(lengths, opening)
    ours, theirs = (
        scaled_dot_product_attention(*states, attn_mask=own, scale=scale) for own in (SparseMask.of(mask), mask)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@torch.no_grad()
def test_a_single_token_whose_heads_share_their_keys_gets_every_head():
    model, tokens = tiny.model(num_attention_heads=4, num_key_value_heads=2), torch.tensor([[5]])
    found = model(tokens, attention_mask=SparseMask.of(torch.zeros(1, 1, 1, 1))).logits
    torch.testing.assert_close(found, model(tokens).logits)


def test_short_prompts_get_blocks_that_can_be_added_in_order():
    _, mask, _ = pack_of([40] * 6, opening=110)
    assert max(block.mask.shape[-1] for block in SparseMask.of(mask).blocks) <= MAX_ORDERED_KEYS


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="the order of a product's terms is MKL's")
@torch.no_grad()
def test_a_prompt_gets_the_same_bits_in_a_pack_as_alone():
    pack, mask, states = pack_of([37, 21, 45, 30], opening=3)
    together = scaled_dot_product_attention(*states, attn_mask=SparseMask.of(mask))
    for nodes in pack.paths:
        own_mask = SparseMask.of(mask[:, :, nodes][..., nodes])
        assert torch.equal(
            scaled_dot_product_attention(*states[..., nodes, :], attn_mask=own_mask), together[:, :, nodes]
        )
