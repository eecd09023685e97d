"""Copies of a model that share its weights, and so cost no memory.

transformers reads hidden states with hooks that it installs on first use. They cannot be pickled, so a copy has none.
"""

import copy
from types import MethodType
from typing import Any

import torch

from ddbias_llm.models.local.adapters import unwrapped

_RECORDER, _INSTALLED = "output_capturing_hook", "_output_capturing_hooks_installed"


def shallow_copy(module: Any) -> Any:
    """A module that has a `forward` of its own, as one spread over devices has, would still run the original."""
    return module if any("forward" in vars(one) for one in module.modules()) else _copy(module, {})


def has_hooks(model: Any) -> bool:
    """Other than transformers' own."""
    hooks = (
        hook for one in model.modules() for hook in (*one._forward_hooks.values(), *one._forward_pre_hooks.values())
    )
    return not all(map(_is_recorder, hooks))


def register_class(model: Any) -> None:
    """A process learns where a class has its hidden states when it builds one, which unpickling does not."""
    with torch.device("meta"):
        type(unwrapped(model))(copy.deepcopy(model.config))


def _copy(module: Any, done: dict[int, Any]) -> Any:
    if module is None or id(module) in done:
        return done.get(id(module))
    done[id(module)] = new = object.__new__(type(module))
    state = vars(new)
    state |= {
        name: copy.copy(part) if isinstance(part, dict | list | set) else part for name, part in vars(module).items()
    }
    state["_modules"] |= {name: _copy(child, done) for name, child in module._modules.items()}
    for name, part in vars(module).items():
        if isinstance(part, MethodType) and id(part.__self__) in done:  # PEFT's wrapper keeps one of its model's.
            state[name] = MethodType(part.__func__, done[id(part.__self__)])
    for key in [key for key, hook in module._forward_hooks.items() if _is_recorder(hook)]:
        del state["_forward_hooks"][key]
    state.pop(_INSTALLED, None)
    return new


def _is_recorder(hook: Any) -> bool:
    return getattr(hook, "__name__", "") == _RECORDER
