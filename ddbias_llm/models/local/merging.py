"""Merging an adapter into the weights of a model that was loaded here, which saves two products a layer."""

from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from ddbias_llm.models.local.cpu.bfloat16 import round_without_bias
from ddbias_llm.models.local.cpu.products import is_mergeable

ROUNDING_SEED = 0  # It is fixed, so that every load gives the same weights.


def can_merge_in_bfloat16(adapted: Any) -> bool:
    """An adapter on the embeddings or the head stays apart, since those two may share their weights."""
    ends = (adapted.get_input_embeddings(), adapted.get_output_embeddings())
    has_adapted_ends = any(isinstance(part, BaseTunerLayer) for end in ends for part in end.modules())
    return not has_adapted_ends and all(map(is_mergeable, _adapted_layers(adapted)))


def merge_in_bfloat16(adapted: Any) -> Any:
    """Merge one layer at a time in float32, and round it so that small updates are kept. Return the plain model."""
    generator = torch.Generator().manual_seed(ROUNDING_SEED)
    for layer in _adapted_layers(adapted):
        base = layer.get_base_layer()
        base.float()
        layer.merge()
        for weight in base.parameters():
            weight.data = round_without_bias(weight.data, generator)
    return adapted.unload()


def _adapted_layers(adapted: Any) -> list[Any]:
    return [layer for layer in adapted.modules() if isinstance(layer, BaseTunerLayer)]
