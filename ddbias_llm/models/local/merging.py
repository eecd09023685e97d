"""Merging an adapter into the weights of a model that was loaded here, which saves two products a layer."""

from collections import Counter
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper

from ddbias_llm.models.local.adapters import adapted_layers, is_tokenwise
from ddbias_llm.models.local.cpu.bfloat16 import round_without_bias
from ddbias_llm.models.local.cpu.products import ARCHITECTURES, is_mergeable

ROUNDING_SEED = 0  # It is fixed, so that every load gives the same weights.


def can_merge(adapted: Any) -> bool:
    """Tell whether merging in place is known to leave the model's numbers as they are.

    It is not where two layers share a weight, as a tied head or a replicated layer does, since both would change. Nor
    is it in an untested architecture, which may read a layer's weight without calling the layer and its adapter.
    """
    if not is_tokenwise(adapted) or adapted.config.model_type not in ARCHITECTURES:
        return False
    uses = Counter(weight.data_ptr() for _, weight in adapted.named_parameters(remove_duplicate=False))
    return all(
        is_mergeable(layer) and uses[layer.get_base_layer().weight.data_ptr()] == 1 for layer in adapted_layers(adapted)
    )


def merge(adapted: Any) -> Any:
    """Merge one layer at a time in float32, and return the plain model. Rounding to bfloat16 keeps small updates."""
    generator = torch.Generator().manual_seed(ROUNDING_SEED)
    for layer in adapted_layers(adapted):
        base = layer.get_base_layer()
        rounds = base.weight.dtype == torch.bfloat16
        base.float()
        layer.merge()
        if rounds:
            for weight in base.parameters():
                weight.data = round_without_bias(weight.data, generator)
    for name, module in list(adapted.named_modules()):
        if isinstance(module, ModulesToSaveWrapper):  # `unload` would put back the module as it was before training.
            adapted.set_submodule(name, module.modules_to_save[adapted.active_adapter])
    return adapted.unload()
