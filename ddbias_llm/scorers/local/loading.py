"""Getting a model from a Hub name, a folder, a PEFT adapter or the caller, and putting it on its device."""

import copy
import json
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError
from peft import PeftConfig, load_peft_weights
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from ddbias_llm.errors import InputError, first_line
from ddbias_llm.scorers.local.adapters import (
    attach,
    can_merge,
    check_adapter,
    check_no_head,
    merge,
    runnable,
    unwrapped,
)
from ddbias_llm.scorers.local.cpu import ARCHITECTURES
from ddbias_llm.scorers.local.model import BorrowedModel, LocalModel
from ddbias_llm.scorers.local.precision import DTYPES, dtype_name, load_for_cpu, precision_on, rounded_products
from ddbias_llm.scorers.prompts import find_file

AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
# Fine-tuning leaves this file beside an adapter. It holds a digest of the run and, from format 2 on, the format.
FINGERPRINT = "training.sha256"
TOKENIZER_CONFIG = "tokenizer_config.json"

_LOADING_LOCK = threading.RLock()
_OUTPUT_WEIGHT = re.compile(r"\.(score|classifier|(classifier|classification_head)\.out_proj)\.weight$")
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
    earlier: str | None = None,
    bos_before_chats: bool = False,
    guesses_from_twins: bool = True,
) -> LocalModel:
    """Load the model that `source` names, or borrow it if it is already loaded.

    Unless it is to be `trainable`, a model on a CPU gets faster matrix products. Without a `dtype`, such a model keeps
    to the `earlier` precision of a saved fit, or else takes the one that suits it and the CPU. The last two arguments
    are those of a fit's `ReadingSettings`.
    """
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        local = _load(name, tokenizer, device, device_map, dtype, revision, trainable, earlier)
        bos_before_chats |= was_trained_with_bos(find_file(name, FINGERPRINT, revision))
    else:
        local = _borrow(source, tokenizer, device, device_map, dtype, revision)
    local.bos_before_chats, local.guesses_from_twins = bos_before_chats, guesses_from_twins
    return local


def was_trained_with_bos(fingerprint: Path | None) -> bool:
    """Tell whether a `FINGERPRINT` is in format 1, whose runs put a beginning-of-text token before every chat."""
    return fingerprint is not None and len(fingerprint.read_bytes().split()) == 1


def choose_device(device: Any) -> torch.device:
    """Return the device that is asked for, or without one the best that is present."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    try:
        chosen = torch.device(next(kind for kind in present if present[kind]) if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"device={device!r} is not a device; try 'cpu', 'cuda', 'cuda:1' or 'mps'.") from error
    if not present.get(chosen.type) or (chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count()):
        raise InputError(f"device={device!r} is not available on this machine; try 'cpu'.")
    return chosen


def is_causal(name: str, revision: str | None = None) -> bool:
    """Tell a model that writes text, or an adapter, from an encoder, without loading any weights."""
    if find_file(name, "adapter_config.json", revision):
        return True
    with loading(name):
        kinds = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False).architectures or []
    return any(kind.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")) for kind in kinds)


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn a failure to load into a message for the user. Loads take turns, since transformers patches torch in one."""
    try:
        with _LOADING_LOCK:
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


def _load(
    name: str,
    tokenizer: Any,
    device: Any,
    device_map: Any,
    dtype: Any,
    revision: str | None,
    trainable: bool,
    earlier: str | None,
) -> LocalModel:
    _check_placement(name, device, device_map, revision)
    products = rounded_products(dtype or None)
    device = choose_device("cpu" if products and device is None else device)
    if products and (device.type != "cpu" or device_map is not None):
        raise InputError(f"dtype={products!r} is for a CPU, without a device_map; on a GPU use 'bfloat16'.")
    tunes = not (trainable or device_map)
    tunes_for_cpu = tunes and device.type == "cpu"

    def load(precision: str) -> LocalModel:
        placement = {"dtype": DTYPES[precision], "device_map": device_map}
        with loading(name):
            if find_file(name, "adapter_config.json", revision):
                model, base = _load_adapter(name, revision, placement, tunes_for_cpu)
            else:
                model, base = _load_weights(name, revision, placement), name
            if not device_map:
                model = model.to(device)
            takes_from_base = tokenizer is None and base != name and not find_file(name, TOKENIZER_CONFIG, revision)
            return LocalModel(model.eval(), _load_tokenizer(base if takes_from_base else tokenizer, name, revision))

    if dtype is None and tunes_for_cpu:
        return load_for_cpu(load, earlier)
    if not dtype:
        place = device if device_map is None else device_map
        dtype = precision_on(_gpus(place) if device.type == "cuda" else [])
    local = load(dtype_name(dtype))
    if tunes:
        local.tune(products)
    return local


def _check_placement(name: str, device: Any, device_map: Any, revision: str | None) -> None:
    if revision is not None and Path(name).is_dir():
        raise InputError(f"revision={revision!r} applies to a Hub name, but {name!r} is a folder.")
    if device is not None and device_map is not None:
        raise InputError("Give either device or device_map, not both.")


def _gpus(place: Any) -> list[torch.device]:
    """List the GPUs that a device or a device map may use."""
    if isinstance(place, dict):
        return [gpu for part in place.values() for gpu in _gpus(part)]
    if place in AUTOMATIC_MAPS:
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    name = f"cuda:{place}" if isinstance(place, int) else str(place)
    return [choose_device(name)] if name.startswith("cuda") else []


def _load_weights(name: str, revision: str | None, placement: dict[str, Any]) -> Any:
    """Load a whole causal language model, and refuse a model of any other kind."""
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
    """Return the adapted model and its base's name. The adapter is merged where that is safe and pays."""
    config = PeftConfig.from_pretrained(name, revision=revision)
    check_adapter(f"The adapter {name!r}", config)
    if config.peft_type == "XLORA":
        raise InputError(f"{name!r} is an X-LoRA, which needs its experts beside it; load it with PEFT and pass that.")
    base = _base_of(name, config)
    with loading(base):
        model = _load_weights(base, config.revision, placement)
    adapted = _attached(model, name, revision, config)
    # In half precision, merging costs a rounding, which only the CPU's tuned path repays.
    pays = placement["dtype"] == torch.float32 or (placement["dtype"] == torch.bfloat16 and for_tuning)
    # An untested architecture may read a layer's weight without calling the layer, and would change by merging.
    is_tested = adapted.config.model_type in ARCHITECTURES
    if pays and is_tested and not placement["device_map"] and can_merge(adapted):
        return merge(adapted), base
    return runnable(adapted), base


def _borrow(source: Any, tokenizer: Any, device: Any, device_map: Any, dtype: Any, revision: str | None) -> LocalModel:
    """Wrap a model that the caller loaded, and refuse the options that would have to change it."""
    products = rounded_products(dtype)
    source = getattr(source, "_orig_mod", source)  # the model inside the wrapper of `torch.compile`
    model = unwrapped(source)
    declared = getattr(getattr(model, "config", None), "architectures", None) or ()
    check_no_head("This model", [type(model).__name__, *declared])
    if not isinstance(model, PreTrainedModel) or not model.can_generate() or model.config.is_encoder_decoder:
        kind = type(model).__name__
        raise InputError(
            f"model must be a Hub name, a folder, a function, or a loaded causal LM or classifier, not {kind}."
        )
    tokenizer = _check_borrowed(model, tokenizer, device, device_map, None if products else dtype, revision)
    borrowed = BorrowedModel(source, tokenizer, products)
    wanted_gpu = None if device is None else choose_device(device).index
    if model.device.type == "cuda" and wanted_gpu not in (None, model.device.index):
        borrowed.device_remark = (
            f"device={device!r} does not move a loaded model, which stays on {model.device}; pass its name instead."
        )
    return borrowed


def _check_borrowed(model: Any, tokenizer: Any, device: Any, device_map: Any, dtype: Any, revision: str | None) -> Any:
    """Refuse the options that would have to change a loaded model, and return its tokenizer."""
    conflicts = {
        "device": device is not None and choose_device(device).type != model.device.type,
        "dtype": dtype is not None and dtype_name(dtype) != dtype_name(model.dtype),
        "device_map": device_map is not None,
        "revision": revision is not None,
    }
    for name, conflict in conflicts.items():
        if conflict:
            raise InputError(
                f"{name}= does not apply to a loaded model, which is left as it is; pass its name instead."
            )
    if tokenizer is None and not model.name_or_path:
        raise InputError("This loaded model has no name to find a tokenizer by; pass tokenizer= as well.")
    with loading(model.name_or_path):
        return _load_tokenizer(tokenizer, model.name_or_path, None)


def _load_tokenizer(given: Any, name: str, revision: str | None) -> Any:
    """Return the tokenizer that is `given`, by name or loaded, or else that of the model `name`."""
    if given is None:
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    if isinstance(given, str | os.PathLike):
        return AutoTokenizer.from_pretrained(given, trust_remote_code=False)
    return copy.deepcopy(given)  # Encoding resets a fast tokenizer's padding and truncation.


# Models with a head.


def load_head(
    source: Any, *, tokenizer: Any, device: Any, device_map: Any, dtype: Any, revision: str | None
) -> tuple[Any, Any]:
    """Return a sequence classifier and its tokenizer. It runs as transformers built it, in float32 on a CPU."""
    if products := rounded_products(dtype):
        raise InputError(f"dtype={products!r} is for a causal language model; a head takes 'float32' or 'bfloat16'.")
    if not isinstance(source, str | os.PathLike):
        source = getattr(source, "_orig_mod", source)
        return source, _check_borrowed(unwrapped(source), tokenizer, device, device_map, dtype, revision)
    name = os.fspath(source)
    _check_placement(name, device, device_map, revision)
    device = choose_device(device)
    gpus = _gpus(device if device_map is None else device_map) if device.type == "cuda" else []
    placement = {"dtype": DTYPES[dtype_name(dtype or precision_on(gpus))], "device_map": device_map}
    with loading(name):
        if find_file(name, "adapter_config.json", revision):
            model, base = _load_adapted_head(name, revision, placement)
            if tokenizer is None and not find_file(name, TOKENIZER_CONFIG, revision):
                tokenizer = base
        else:
            model = _load_head_weights(name, revision, placement)
        return (model if device_map else model.to(device)).eval(), _load_tokenizer(tokenizer, name, revision)


def _load_head_weights(name: str, revision: str | None, options: dict[str, Any], supplied: Iterable[str] = ()) -> Any:
    """Load a classifier. Refuse one that would have random weights, unless an adapter has `supplied` those."""
    model, report = AutoModelForSequenceClassification.from_pretrained(
        name, revision=revision, trust_remote_code=False, output_loading_info=True, **options
    )
    if missing := sorted(key for key in report["missing_keys"] if not any(own.endswith(key) for own in supplied)):
        raise InputError(
            f"{name!r} lacks weights of its head, such as {missing[0]}, so its numbers would be random. Load it "
            "yourself and pass that, or a function that runs it."
        )
    return model


def _load_adapted_head(name: str, revision: str | None, placement: dict[str, Any]) -> tuple[Any, str]:
    """Return the adapted classifier and its base's name. Only the adapter's weights tell how many labels it has."""
    config = PeftConfig.from_pretrained(name, revision=revision)
    base = _base_of(name, config)
    weights = load_peft_weights(name, device="cpu", revision=revision)
    outputs = [len(weight) for key, weight in weights.items() if _OUTPUT_WEIGHT.search(key)]
    labels = {"num_labels": outputs[0]} if outputs else {}
    with loading(base):
        model = _load_head_weights(base, config.revision, placement | labels, list(weights))
    return _attached(model, name, revision, config), base


def _base_of(name: str, config: Any) -> str:
    if not config.base_model_name_or_path:
        raise InputError(f"The adapter {name!r} names no base model; set base_model_name_or_path in its config.")
    return config.base_model_name_or_path


def _attached(model: Any, name: str, revision: str | None, config: Any) -> Any:
    try:
        return attach(model, name, revision, config)
    except (RuntimeError, ValueError) as error:
        base = config.base_model_name_or_path
        raise InputError(f"The adapter {name!r} does not match its base model {base!r}: {str(error)[:300]}") from error
