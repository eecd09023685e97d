"""Getting a model from a Hub name, a folder, a PEFT adapter or the caller."""

import copy
import json
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from huggingface_hub.errors import GatedRepoError
from peft import PeftConfig
from peft.utils import ModulesToSaveWrapper
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from ddbias_llm.data.rows import Rows
from ddbias_llm.errors import InputError, check_choice, first_line, warn
from ddbias_llm.learner import Output
from ddbias_llm.scorers.backend import ROUNDING, EarlierPrecision
from ddbias_llm.scorers.language_model import PromptedModel
from ddbias_llm.scorers.local.adapters import (
    adapted_layers,
    attach,
    check_adapter,
    check_no_head,
    has_hooks,
    is_tokenwise,
    register_class,
    runnable,
    shallow_copy,
    unwrapped,
)
from ddbias_llm.scorers.local.cpu import ARCHITECTURES, cpu_has_bfloat16, is_mergeable, round_without_bias, tunable
from ddbias_llm.scorers.local.model import LocalModel
from ddbias_llm.scorers.prompts import PromptSettings, find_file

# A model that the caller loaded. It is left as it is, and a copy that shares its weights is what runs.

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


# Merging an adapter into the weights of a model that was loaded here, which saves two products a layer.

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


# A short trial of whether a model reads texts in bfloat16 as it does in float32.

LOW, HIGH = 1, 5
PROMPT = PromptSettings(template="Review: {text}\nScore from 1 to 5: ", scale=(LOW, HIGH))
TEXTS = (
    "Wonderful food, and the kindest staff in town.",
    "Cold soup, a rude waiter and a wrong bill.",
    "It was fine, though nothing that I will remember.",
    "The answer is correct, but it skips two steps.",
    "This summary invents facts and misses the point.",
    "Clear, short and well argued.",
    "Arrived late. Works well so far.",
    "I wanted to like it, and I did not.",
)


class Drift(NamedTuple):
    answers: float  # their mean shift, as a share of the scale's range
    states: float  # their shift, relative to their length


# The states keep well within what a saved fit allows, so that it loads in float32 without a warning.
MOST_DRIFT = Drift(answers=0.01, states=ROUNDING["half"] / 2)


def accurate_in_bfloat16(load: Callable[[str], LocalModel]) -> LocalModel | None:
    """Return the model in bfloat16 if it passes the trial. Only one precision is in memory at a time."""
    if (exact := read_trial(load("float32"))) is None:
        return None
    model = load("bfloat16")
    if (rounded := read_trial(model)) is None:
        return None
    drift = drift_between(exact, rounded)
    return model if drift.answers <= MOST_DRIFT.answers and drift.states <= MOST_DRIFT.states else None


def read_trial(model: LocalModel) -> Output | None:
    """Return None if the model cannot take the trial, as when it cannot write digits or its numbers overflow."""
    try:
        return PromptedModel(model, PROMPT.resolve()).read(Rows.of_texts([(text,) for text in TEXTS]))
    except InputError:
        return None


def drift_between(exact: Output, rounded: Output) -> Drift:
    answers = np.abs(rounded.values - exact.values).mean() / (HIGH - LOW)
    states = np.linalg.norm(rounded.vectors - exact.vectors) / np.linalg.norm(exact.vectors)
    return Drift(float(answers), float(states))


DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "int8": torch.float32}
AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
# Fine-tuning leaves this file beside an adapter: a digest of the run, and from format 2 on, the format.
FINGERPRINT = "training.sha256"

_TURN = threading.RLock()
_ONLY_WITH_IMAGES = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys() - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()


def load_model(
    source: Any,
    *,
    tokenizer: Any = None,
    device: Any = None,
    device_map: Any = None,
    dtype: Any = None,
    revision: str | None = None,
    trainable: bool = False,
    earlier: EarlierPrecision | None = None,
    bos_before_chats: bool = False,
) -> LocalModel:
    """Unless it is to be `trainable`, a model on a CPU gets faster matrix products.

    Without a `dtype`, such a model keeps to an `earlier` precision, or else takes the one that suits it and the CPU.
    `bos_before_chats` is for earlier work that put a BOS before a chat whose template has none.
    """
    if isinstance(source, str | os.PathLike):
        local = _load(os.fspath(source), tokenizer, device, device_map, dtype, revision, trainable, earlier)
        bos_before_chats |= was_trained_with_bos(find_file(os.fspath(source), FINGERPRINT, revision))
    else:
        local = _adopt(source, tokenizer, device, device_map, dtype, revision)
    local.bos_before_chats = bos_before_chats
    return local


def was_trained_with_bos(fingerprint: Path | None) -> bool:
    """Tell whether a `FINGERPRINT` is in format 1, whose runs put a BOS before every chat."""
    return fingerprint is not None and len(fingerprint.read_bytes().split()) == 1


def _load(
    name: str,
    tokenizer: Any,
    device: Any,
    device_map: Any,
    dtype: Any,
    revision: str | None,
    trainable: bool,
    earlier: EarlierPrecision | None,
) -> LocalModel:
    if revision is not None and Path(name).is_dir():
        raise InputError(f"revision={revision!r} applies to a Hub name, but {name!r} is a folder.")
    if device is not None and device_map is not None:
        raise InputError("Give either device or device_map, not both.")
    int8 = _dtype_name(dtype or "float32") == "int8"
    device = choose_device("cpu" if int8 and device is None else device)
    if int8 and (device.type != "cpu" or device_map is not None):
        raise InputError("dtype='int8' is for a CPU, without a device_map; on a GPU use 'bfloat16'.")
    tunes = not (trainable or device_map)
    load = partial(_load_named, name, revision, tokenizer, device, device_map, tunes)
    if dtype is None and tunes and device.type == "cpu":
        return _load_as_before(load, earlier) if earlier else _load_to_suit_the_cpu(load)
    return _tuned(load(_dtype_name(dtype or _default_dtype(device, device_map))), int8, tunes)


def _load_to_suit_the_cpu(load: Callable[[str], LocalModel]) -> LocalModel:
    def load_for_trial(dtype: str) -> LocalModel:
        return _tuned(load(dtype), tunes=dtype == "bfloat16")  # The float32 one is only read once.

    if cpu_has_bfloat16() and (accurate := accurate_in_bfloat16(load_for_trial)):
        return accurate
    return _tuned(load("float32"))


def _load_as_before(load: Callable[[str], LocalModel], earlier: EarlierPrecision) -> LocalModel:
    """Where the earlier precision would be slow or cannot run, float32 stands in for it."""
    if earlier.name == "int8":
        local = load("float32")
        return _tuned(local, int8=tunable(local.model, int8=True))
    is_fast = earlier.name == "bfloat16" and cpu_has_bfloat16()
    is_kept = earlier.name in DTYPES and (earlier.binding or is_fast)
    return _tuned(load(earlier.name if is_kept else "float32"))


def _tuned(local: LocalModel, int8: bool = False, tunes: bool = True) -> LocalModel:
    if tunes:
        local.tune(int8)
    return local


def _load_named(
    name: str, revision: str | None, tokenizer: Any, device: torch.device, device_map: Any, tunes: bool, dtype: str
) -> LocalModel:
    placement = {"dtype": DTYPES[dtype], "device_map": device_map}
    with loading(name):
        if find_file(name, "adapter_config.json", revision):
            model, base = _load_adapter(name, revision, placement, for_tuning=tunes and device.type == "cpu")
        else:
            model, base = _load_weights(name, revision, placement), name
        if tokenizer is None and base != name and not find_file(name, "tokenizer_config.json", revision):
            tokenizer = base
        return LocalModel((model if device_map else model.to(device)).eval(), _tokenizer(tokenizer, name, revision))


def _default_dtype(device: torch.device, device_map: Any) -> str:
    """It is bfloat16 if the model goes to GPUs, and each of them has the instructions for it."""
    gpus = _gpus(device if device_map is None else device_map) if device.type == "cuda" else []
    return "bfloat16" if gpus and all(map(_has_bfloat16, gpus)) else "float32"


def _gpus(place: Any) -> list[torch.device]:
    """List the GPUs that a device or a device map may use."""
    if isinstance(place, dict):
        return [gpu for part in place.values() for gpu in _gpus(part)]
    if place in AUTOMATIC_MAPS:
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    name = f"cuda:{place}" if isinstance(place, int) else str(place)
    return [choose_device(name)] if name.startswith("cuda") else []


def _has_bfloat16(gpu: torch.device) -> bool:
    with torch.cuda.device(gpu):  # PyTorch answers for the current one
        return torch.cuda.is_bf16_supported(including_emulation=False)


def is_causal(name: str, revision: str | None = None) -> bool:
    if find_file(name, "adapter_config.json", revision):
        return True
    with loading(name):
        kinds = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False).architectures or []
    return any(kind.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")) for kind in kinds)


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Loads take turns, since transformers patches torch during one. A failure becomes a message for the user."""
    try:
        with _TURN:
            yield
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError, RuntimeError, ImportError) as error:
        response = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
        if isinstance(error.__cause__, GatedRepoError) or getattr(response, "status_code", None) == 403:
            raise InputError(
                f"Access to {name!r} was refused. Accept its licence at https://huggingface.co/{name} and run "
                "`hf auth login`, or choose an open model such as HuggingFaceTB/SmolLM2-135M."
            ) from error
        if Path(name).is_absolute() and not Path(name).exists():
            raise InputError(f"Cannot load the model {name!r}: there is no such folder.") from error
        raise InputError(f"Cannot load the model {name!r} from a folder or the Hub: {first_line(error)}") from error


def _load_weights(name: str, revision: str | None, placement: dict[str, Any]) -> Any:
    path = find_file(name, "config.json", revision)
    config = dict(json.loads(path.read_bytes())) if path else {}
    check_no_head(repr(name), config.get("architectures") or ())
    auto = AutoModelForImageTextToText if config.get("model_type") in _ONLY_WITH_IMAGES else AutoModelForCausalLM
    model, report = auto.from_pretrained(
        name, revision=revision, trust_remote_code=False, output_loading_info=True, **placement
    )
    check_no_head(repr(name), unused_weights=report["unexpected_keys"])
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name!r} is not a whole causal language model: it lacks weights such as {missing[0]}.")
    if model.config.is_encoder_decoder:
        raise InputError(f"{name!r} has an encoder and a decoder, and is not a causal language model.")
    return model


def _load_adapter(name: str, revision: str | None, placement: dict[str, Any], for_tuning: bool) -> tuple[Any, str]:
    config = PeftConfig.from_pretrained(name, revision=revision)
    check_adapter(f"The adapter {name!r}", config)
    if config.peft_type == "XLORA":
        raise InputError(f"{name!r} is an X-LoRA, which needs its experts beside it; load it with PEFT and pass that.")
    base = config.base_model_name_or_path
    if not base:
        raise InputError(f"The adapter {name!r} names no base model; set base_model_name_or_path in its config.")
    with loading(base):
        model = _load_weights(base, config.revision, placement)
    try:
        adapted = attach(model, name, revision, config)
    except (RuntimeError, ValueError) as error:
        raise InputError(f"The adapter {name!r} does not match its base model {base!r}: {str(error)[:300]}") from error
    # In half precision, merging costs a rounding, which only the CPU's tuned path repays.
    pays = placement["dtype"] == torch.float32 or (placement["dtype"] == torch.bfloat16 and for_tuning)
    merges = pays and not placement["device_map"] and can_merge(adapted)
    return merge(adapted) if merges else runnable(adapted), base


def _adopt(source: Any, tokenizer: Any, device: Any, device_map: Any, dtype: Any, revision: str | None) -> LocalModel:
    int8 = dtype is not None and _dtype_name(dtype) == "int8"
    source = getattr(source, "_orig_mod", source)
    model = unwrapped(source)
    declared = getattr(getattr(model, "config", None), "architectures", None) or ()
    check_no_head("This model", [type(model).__name__, *declared])
    if not isinstance(model, PreTrainedModel) or not model.can_generate() or model.config.is_encoder_decoder:
        raise InputError(f"model must be a Hub name, a folder or a loaded causal LM, not {type(model).__name__}.")
    conflicts = {
        "device": device is not None and choose_device(device).type != model.device.type,
        "dtype": dtype is not None and not int8 and _dtype_name(dtype) != _dtype_name(model.dtype),
        "device_map": device_map is not None,
        "revision": revision is not None,
    }
    for name, conflict in conflicts.items():
        if conflict:
            raise InputError(
                f"{name}= does not apply to a loaded model, which is left as it is; pass its name instead."
            )
    wanted = None if device is None else choose_device(device).index
    if model.device.type == "cuda" and wanted not in (None, model.device.index):
        warn(f"device={device!r} does not move a loaded model, which stays on {model.device}; pass its name instead.")
    if tokenizer is None and not model.name_or_path:
        raise InputError("This loaded model has no name to find a tokenizer by; pass tokenizer= as well.")
    with loading(model.name_or_path):
        tokenizer = _tokenizer(tokenizer, model.name_or_path, None)
    return BorrowedModel(source, tokenizer, int8)


def _tokenizer(given: Any, name: str, revision: str | None) -> Any:
    if given is None:
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    if isinstance(given, str | os.PathLike):
        return AutoTokenizer.from_pretrained(given, trust_remote_code=False)
    return copy.deepcopy(given)  # encoding resets a fast tokenizer's padding and truncation


def choose_device(device: Any) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    try:
        chosen = torch.device(next(kind for kind in present if present[kind]) if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"device={device!r} is not a device; try 'cpu', 'cuda', 'cuda:1' or 'mps'.") from error
    if not present.get(chosen.type) or (chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count()):
        raise InputError(f"device={device!r} is not available on this machine; try 'cpu'.")
    return chosen


def _dtype_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    check_choice("dtype", name, DTYPES)
    return name
