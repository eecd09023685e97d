"""Where the LoRA weights go."""

import re
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers.pytorch_utils import Conv1D

from ddbias_llm.errors import InputError

DEFAULT_LAYER_SHARE = 0.6  # gradients then stop short of the lowest layers, which saves their backward pass

# State-space layers use these weights directly, so an adapter around the module would never be called.
_BYPASSED_IN_MAMBA = ("dt_proj", "out_proj")
_MAMBA = re.compile("Mamba|FalconH1Mixer")


def add_adapter(model: Any, rank: int, layers: int | None) -> Any:
    """LoRA on every linear map of the top `layers`, in place. Returns the PEFT wrapper, which can save it."""
    stacks = [(name, module) for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)]
    path, stack = max(stacks, key=lambda named: sum(weight.numel() for weight in named[1].parameters()))
    if layers is not None and layers > len(stack):
        raise InputError(f"--layers {layers} is more than the model's {len(stack)}.")
    bypassed = _BYPASSED_IN_MAMBA if any(_MAMBA.search(type(module).__name__) for module in stack.modules()) else ()
    targets = {
        f"{path}.{index}.{name}": module
        for index in range(len(stack) - (layers or max(1, round(DEFAULT_LAYER_SHARE * len(stack)))), len(stack))
        for name, module in stack[index].named_modules()
        if _is_linear(module) and not name.endswith(bypassed)
    }
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=list(targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in targets.values()),
    )
    return get_peft_model(model, config)


def _is_linear(module: Any) -> bool:
    """A router of experts may derive from `Linear`, though it returns its choices too."""
    return isinstance(module, torch.nn.Linear | Conv1D) and "Router" not in type(module).__name__
