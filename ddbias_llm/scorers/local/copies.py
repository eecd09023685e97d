"""Copies of a model that share its weights and so cost no memory, and how to tell when one is out of date.

A copy's layers can be replaced without changing the original. transformers reads hidden states with hooks that it
installs on first use. Those cannot be pickled, so a copy has none.
"""

import copy
from types import MethodType
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from ddbias_llm.scorers.local.adapters import unwrapped

SAMPLED_WEIGHTS = 64  # So many of each tensor are compared, to notice a change that PyTorch has not counted.

_STATES_HOOK = "output_capturing_hook"
_STATES_HOOKS_INSTALLED = "_output_capturing_hooks_installed"
_ADAPTER_STATE = (
    "active_adapter",
    "_active_adapter",
    "_adapters_disabled",
    "_disable_adapters",
    "merged_adapters",
    "scaling",
)


def shallow_copy(model: Any) -> Any:
    """Copy a model's modules, but not its weights.

    A model is returned as it is if one of its modules has a `forward` of its own, as when it is spread over devices,
    since a copy would still run the original.
    """
    return model if any("forward" in vars(module) for module in model.modules()) else _copy(model, {})


def snapshot(model: Any) -> list[Any]:
    """Describe a model in a list that changes when it is trained, moved or hooked, or its adapter is switched.

    A merged adapter that has been switched off is unmerged first. PEFT would do that in the next forward pass, and in
    a copy it would change the caller's weights unnoticed.
    """
    state: list[Any] = []
    for module in model.modules():
        if isinstance(module, BaseTunerLayer) and module.disable_adapters and module.merged:
            module.unmerge()
        own = vars(module)
        state += [id(module), "forward" in own, *module._forward_hooks, *module._forward_pre_hooks]
        state += [repr(own[name]) for name in _ADAPTER_STATE if name in own]
    for weight in (*model.parameters(), *model.buffers()):
        state.append((id(weight), weight.dtype, weight.device, weight.is_inference() or weight._version))
        if weight.device.type == "cpu":
            odd_stride = weight.numel() // SAMPLED_WEIGHTS | 1
            state.append(weight.detach().ravel()[::odd_stride].float().numpy().tobytes())
    return state


def has_hooks(model: Any) -> bool:
    """Tell whether a model has forward hooks other than transformers' own."""
    return any(
        not _is_states_hook(hook)
        for module in model.modules()
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    )


def register_class(model: Any) -> None:
    """Build an empty model of an unpickled one's class, which is how transformers learns where its states are."""
    with torch.device("meta"):
        type(unwrapped(model))(copy.deepcopy(model.config))


def _copy(module: Any, copies: dict[int, Any]) -> Any:
    """Copy a module and its children. `copies` holds those that were made so far, by the original's id."""
    if module is None or id(module) in copies:
        return copies.get(id(module))
    copies[id(module)] = new = object.__new__(type(module))
    state = vars(new)
    for name, part in vars(module).items():
        state[name] = copy.copy(part) if isinstance(part, dict | list | set) else part
    state["_modules"] |= {name: _copy(child, copies) for name, child in module._modules.items()}
    for name, part in vars(module).items():
        if isinstance(part, MethodType) and id(part.__self__) in copies:  # PEFT's wrapper keeps one of its model's.
            state[name] = MethodType(part.__func__, copies[id(part.__self__)])
    for key, hook in module._forward_hooks.items():
        if _is_states_hook(hook):
            del state["_forward_hooks"][key]
    state.pop(_STATES_HOOKS_INSTALLED, None)
    return new


def _is_states_hook(hook: Any) -> bool:
    return getattr(hook, "__name__", "") == _STATES_HOOK
