"""A model that the caller loaded. It is left as it is, and a copy that shares its weights is what runs."""

from typing import Any

import psutil

from ddbias_llm.errors import InputError
from ddbias_llm.models.local.adapters import adapted_layers, runnable
from ddbias_llm.models.local.copies import has_hooks, register_class, shallow_copy
from ddbias_llm.models.local.model import LocalModel

SPARE_MEMORY = 2  # times the weights, of which tuning makes one more copy
SAMPLED_WEIGHTS = 64  # of each tensor, to notice a change that PyTorch has not counted

_ADAPTER_STATE = (
    "active_adapter",
    "_active_adapter",
    "_adapters_disabled",
    "_disable_adapters",
    "merged_adapters",
    "scaling",
)


class BorrowedModel(LocalModel):
    """The copy is made again whenever the caller has trained the model, moved it, or switched its adapter."""

    def __init__(self, source: Any, tokenizer: Any, int8: bool) -> None:
        super().__init__(runnable(source), tokenizer)
        self._source, self._int8 = source, int8
        self._seen: list[Any] = []
        self.refresh()

    def refresh(self) -> None:
        for layer in adapted_layers(self._source):
            if layer.disable_adapters and layer.merged:
                # PEFT does this in the next forward pass. In the copy it would change the caller's weights unnoticed.
                layer.unmerge()
        if (state := _state_of(self._source)) == self._seen:
            return
        source = runnable(self._source)
        copy = LocalModel(shallow_copy(source), self.tokenizer)
        size = sum(weight.nbytes for weight in source.parameters())
        if copy.model is not source and not has_hooks(source) and (self._int8 or _has_room(size)):
            copy.tune(self._int8)
        elif self._int8:
            raise InputError("dtype='int8' does not apply to a loaded model that has hooks; pass its name instead.")
        self._packed_reach = None
        vars(self).update(vars(copy), _seen=state)

    def __getstate__(self) -> dict[str, Any]:
        arguments = {"source": self._source, "tokenizer": self.tokenizer, "int8": self._int8}
        return arguments | {"bos_before_chats": self.bos_before_chats}

    def __setstate__(self, state: dict[str, Any]) -> None:
        register_class(state["source"])
        self.bos_before_chats = state.pop("bos_before_chats", True)
        BorrowedModel.__init__(self, **state)


def _has_room(size: int) -> bool:
    return psutil.virtual_memory().available > SPARE_MEMORY * size


def _state_of(model: Any) -> list[Any]:
    state: list[Any] = []
    for module, own in ((module, vars(module)) for module in model.modules()):
        state += [id(module), "forward" in own, *module._forward_hooks, *module._forward_pre_hooks]
        state += [repr(own[name]) for name in _ADAPTER_STATE if name in own]
    for weight in (*model.parameters(), *model.buffers()):
        state.append((id(weight), weight.dtype, weight.device, weight.is_inference() or weight._version))
        if weight.device.type == "cpu":
            state.append(weight.detach().ravel()[:: weight.numel() // SAMPLED_WEIGHTS | 1].float().numpy().tobytes())
    return state
