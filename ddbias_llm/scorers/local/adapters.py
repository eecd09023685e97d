"""PEFT adapters: attaching one to its base, and finding how each kind must run to give PEFT's own numbers."""

import copy
import re
from collections.abc import Iterable
from types import MethodType
from typing import Any

import torch
from peft import PeftModel, PeftModelForCausalLM, load_peft_weights
from peft.tuners.tuners_utils import BaseTunerLayer

from ddbias_llm.errors import InputError

# Telling a reward model or a classifier from a language model. transformers would load it with its head dropped.

# This matches transformers' classes, the usual names of custom ones, and PEFT's task types.
_KIND = re.compile(r"Classifi|Reward|Regression|ForScore|QuestionAnswering|MultipleChoice|_CLS$|^QUESTION_ANS$")
_WEIGHT = re.compile(r"(score|score_head|classifier|reward_head|regression_layer)\.")


def check_no_head(name: str, kinds: Iterable[str] = (), unused_weights: Iterable[str] = ()) -> None:
    """`kinds` are the model's class names and task types. `unused_weights` are those that a language model left out."""
    signs = [*filter(_KIND.search, kinds), *sorted(filter(_WEIGHT.match, unused_weights))]
    if signs:
        raise InputError(
            f"{name} is a reward model or a classifier ({signs[0]}): its number comes from a head, and only a model "
            "that writes its number can be run here. Run it yourself, and pass its outputs as scores= "
            "(--score-column), with no model."
        )


# These kinds live in the model's layers and treat each token by itself, so prompts may share a forward pass. Each is
# tested against PEFT. Any other kind, including one that PEFT adds later, runs through PEFT on one sequence at a time.
TOKENWISE = frozenset(
    "ADALORA ADAMSS BEFT BOFT C3A DEFT DELORA FOURIERFT FROD GLORA GRALORA HIRA HRA IA3 LN_TUNING LOHA LOKR LORA MISS "  # noqa: SIM905
    "OFT OSF PACA PEANUT PSOFT RANDLORA ROAD SHIRA SUPERTUNING TINYLORA TRAINABLE_TOKENS UNILORA VBLORA VERA "
    "WAVEFT".split()
)
NEED_TASK_IDS = ("MULTITASK_PROMPT_TUNING", "POLY")

_EMBEDDINGS = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$"
)


def check_adapter(name: str, config: Any) -> None:
    """Refuse a kind that cannot give a language model's answer to a prompt alone."""
    base_class = (config.auto_mapping or {}).get("base_model_class", "")
    check_no_head(name, [getattr(config.task_type, "value", config.task_type) or "", base_class])
    if config.peft_type in NEED_TASK_IDS:
        raise InputError(
            f"{name} is of the kind {config.peft_type.value}, which needs a task's number beside each prompt. "
            "Run it yourself, and pass its outputs as scores= (--score-column), with no model."
        )


def attach(model: Any, name: str, revision: str | None, config: Any) -> Any:
    """Return PEFT's wrapper around `model`, whose vocabulary is resized if the adapter brings its own embeddings."""
    weights = load_peft_weights(name, device="cpu", revision=revision)
    rows = max((len(weights[key]) for key in filter(_EMBEDDINGS.search, weights)), default=0)
    if rows and rows != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(rows, mean_resizing=False)
    if not getattr(config, "modules_to_save", None):
        return PeftModel.from_pretrained(model, name, revision=revision, strict_adapter_check="error")
    # PEFT saves resized embeddings that were trained whole under two names, and its own check refuses the second.
    adapted = PeftModel.from_pretrained(model, name, revision=revision, strict_adapter_check="ignore")
    report = adapted.load_adapter(name, "default", revision=revision, strict_adapter_check="ignore")
    if faults := [*report.missing_keys, *(key for key in report.unexpected_keys if ".modules_to_save." not in key)]:
        raise ValueError(f"only one of them has {faults[0]}.")
    return adapted


def runnable(model: Any) -> Any:
    """Return the module to call: the model inside PEFT's wrapper, unless an adapter needs that wrapper."""
    for config in _configs(model):
        check_adapter("The model's adapter", config)
        if (config.is_prompt_learning or _is_activated(config)) and not isinstance(model, PeftModelForCausalLM):
            raise InputError(
                "A learned prompt or an activated LoRA acts only through PEFT's PeftModelForCausalLM, and would have "
                f"no effect in this {type(model).__name__}. Pass the whole PeftModel, with task_type='CAUSAL_LM'."
            )
        if getattr(config, "layer_replication", None):
            _check_layer_types(model.config.get_text_config())
    return unwrapped(model) if is_tokenwise(model) else model


def unwrapped(model: Any) -> Any:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def is_tokenwise(model: Any) -> bool:
    """Tell whether every adapter treats each token by itself. That is true of a model that has none."""
    return all(config.peft_type in TOKENWISE and not _is_activated(config) for config in _configs(model))


def virtual_tokens(model: Any) -> int:
    """Count the positions that a learned prompt takes before the text."""
    return max((config.num_virtual_tokens for config in _configs(model) if config.is_prompt_learning), default=0)


def adapted_layers(model: Any) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]


def _check_layer_types(config: Any) -> None:
    if 0 < len(getattr(config, "layer_types", None) or ()) < config.num_hidden_layers:
        raise InputError(
            f"PEFT cannot run layer_replication on {config.model_type}: it gives the model {config.num_hidden_layers} "
            f"layers, and leaves {len(config.layer_types)} in config.layer_types. Load the adapter with PEFT, extend "
            "that list, and pass the loaded model."
        )


def _configs(model: Any) -> list[Any]:
    return list(getattr(model, "peft_config", {}).values())


def _is_activated(config: Any) -> bool:
    """An activated LoRA acts from the last occurrence of some tokens on, which PEFT's wrapper looks for."""
    return bool(getattr(config, "alora_invocation_tokens", None))


# Copies of a model that share its weights, and so cost no memory.
#
# transformers reads hidden states with hooks that it installs on first use. They cannot be pickled, so a copy has none.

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
