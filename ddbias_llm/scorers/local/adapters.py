"""PEFT adapters: attaching one to its base, merging it, and finding how it must run to give PEFT's own numbers."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from peft import PeftModel, PeftModelForCausalLM, load_peft_weights
from peft.tuners import ia3, lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ddbias_llm.errors import InputError

# These kinds live in the model's layers and treat each token by itself, so prompts may share a forward pass. Each is
# tested against PEFT. Any other kind, including one that PEFT adds later, runs through PEFT on one sequence at a time.
TOKENWISE = frozenset(
    "ADALORA ADAMSS BEFT BOFT C3A DEFT DELORA FOURIERFT FROD GLORA GRALORA HIRA HRA IA3 LN_TUNING LOHA LOKR LORA MISS "  # noqa: SIM905
    "OFT OSF PACA PEANUT PSOFT RANDLORA ROAD SHIRA SUPERTUNING TINYLORA TRAINABLE_TOKENS UNILORA VBLORA VERA "
    "WAVEFT".split()
)
NEED_TASK_IDS = ("MULTITASK_PROMPT_TUNING", "POLY")
LINEAR_LAYERS = (nn.Linear, Conv1D)

ROUNDING_SEED = 0  # It is fixed, so that every load gives the same merged weights.
DROPPED_BITS = 16  # A bfloat16 is the upper half of a float32.

# This matches transformers' classes with a head, the usual names of custom ones, and PEFT's task types.
_HEAD_KIND = re.compile(r"Classifi|Reward|Regression|ForScore|QuestionAnswering|MultipleChoice|_CLS$|^QUESTION_ANS$")
_HEAD_WEIGHT = re.compile(r"(score|score_head|classifier|reward_head|regression_layer)\.")
_EMBEDDING_WEIGHT = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$"
)


def check_adapter(name: str, config: Any) -> None:
    """Refuse a kind of adapter that cannot give a language model's answer to a prompt alone."""
    task = getattr(config.task_type, "value", config.task_type) or ""
    base_class = (config.auto_mapping or {}).get("base_model_class", "")
    check_no_head(name, [task, base_class])
    if config.peft_type in NEED_TASK_IDS:
        raise InputError(
            f"{name} is of the kind {config.peft_type.value}, which needs a task's number beside each prompt. "
            "Run it yourself, and pass its outputs as scores= (--score-column), with no model."
        )


def check_no_head(name: str, kinds: Iterable[str] = (), unused_weights: Iterable[str] = ()) -> None:
    """Refuse a reward model or a classifier, which transformers would load as a language model without its head.

    `kinds` are the model's class names and task types. `unused_weights` are those that a language model left out.
    """
    signs = [*filter(_HEAD_KIND.search, kinds), *sorted(filter(_HEAD_WEIGHT.match, unused_weights))]
    if signs:
        raise InputError(
            f"{name} is a reward model or a classifier ({signs[0]}), and no language model. A pipeline runs such a "
            "head if it is one of transformers' sequence classifiers, declared or loaded as that. Wrap any other in a "
            "function from inputs to numbers, or pass its outputs as scores= (--score-column)."
        )


def attach(model: Any, name: str, revision: str | None, config: Any) -> Any:
    """Return PEFT's wrapper around `model`, whose vocabulary is resized if the adapter brings its own embeddings."""
    weights = load_peft_weights(name, device="cpu", revision=revision)
    rows = max((len(weights[key]) for key in filter(_EMBEDDING_WEIGHT.search, weights)), default=0)
    if rows and rows != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(rows, mean_resizing=False)
    if not getattr(config, "modules_to_save", None):
        return PeftModel.from_pretrained(model, name, revision=revision, strict_adapter_check="error")
    # PEFT saves resized embeddings that were trained whole under two names, and its own check refuses the second.
    adapted = PeftModel.from_pretrained(model, name, revision=revision, strict_adapter_check="ignore")
    report = adapted.load_adapter(name, "default", revision=revision, strict_adapter_check="ignore")
    unexpected = [key for key in report.unexpected_keys if ".modules_to_save." not in key]
    if unmatched := [*report.missing_keys, *unexpected]:
        raise ValueError(f"only one of them has {unmatched[0]}.")
    return adapted


def runnable(model: Any) -> Any:
    """Return the module to call: the model inside PEFT's wrapper, unless an adapter needs that wrapper."""
    for config in _configs(model):
        check_adapter("The model's adapter", config)
        if (config.is_prompt_learning or _is_activated_lora(config)) and not isinstance(model, PeftModelForCausalLM):
            raise InputError(
                "A learned prompt or an activated LoRA acts only through PEFT's PeftModelForCausalLM, and would have "
                f"no effect in this {type(model).__name__}. Pass the whole PeftModel, with task_type='CAUSAL_LM'."
            )
        if getattr(config, "layer_replication", None):
            _check_layer_types(model.config.get_text_config())
    return unwrapped(model) if is_tokenwise(model) else model


def unwrapped(model: Any) -> Any:
    """Return the model inside PEFT's wrapper, or the model itself if it has none."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def is_tokenwise(model: Any) -> bool:
    """Tell whether every adapter treats each token by itself. That is true of a model that has none."""
    return all(config.peft_type in TOKENWISE and not _is_activated_lora(config) for config in _configs(model))


def virtual_tokens(model: Any) -> int:
    """Count the positions that a learned prompt takes before the text."""
    return max((config.num_virtual_tokens for config in _configs(model) if config.is_prompt_learning), default=0)


def adapted_layers(model: Any) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]


def is_mergeable(layer: Any) -> bool:
    """Tell whether PEFT's `merge` is known to give a linear map that does what the adapted layer does.

    That holds for IA3, LoRA and a single DoRA on a plain linear map, if that has a bias for any that LoRA adds.
    """
    if type(layer) not in (lora.Linear, ia3.Linear) or type(layer.base_layer) not in LINEAR_LAYERS:
        return False
    if type(layer) is ia3.Linear:
        return True
    variants = {type(variant).__name__ for variant in layer.lora_variant.values()}
    is_one_dora = variants == {"DoraLinearVariant"} and len(layer.active_adapters) == 1
    has_room_for_bias = layer.base_layer.bias is not None or not any(layer.lora_bias.values())
    return (is_one_dora or not variants) and has_room_for_bias


def can_merge(adapted: Any) -> bool:
    """Tell whether every adapted layer can be merged in place.

    One cannot if it shares its weight, as a tied head or a replicated layer does, since both users would change.
    """
    uses = Counter(weight.data_ptr() for _, weight in adapted.named_parameters(remove_duplicate=False))
    return is_tokenwise(adapted) and all(
        is_mergeable(layer) and uses[layer.get_base_layer().weight.data_ptr()] == 1 for layer in adapted_layers(adapted)
    )


def merge(adapted: Any) -> Any:
    """Merge an adapter into its base's weights, which saves two products a layer, and return the plain model.

    Each layer is merged in float32. One that was in bfloat16 is then rounded in a way that keeps small updates.
    """
    generator = torch.Generator().manual_seed(ROUNDING_SEED)
    for layer in adapted_layers(adapted):
        base = layer.get_base_layer()
        was_bfloat16 = base.weight.dtype == torch.bfloat16
        base.float()
        layer.merge()
        if was_bfloat16:
            for weight in base.parameters():
                weight.data = round_without_bias(weight.data, generator)
    for name, module in list(adapted.named_modules()):
        if isinstance(module, ModulesToSaveWrapper):  # `unload` would put back the module as it was before training.
            adapted.set_submodule(name, module.modules_to_save[adapted.active_adapter])
    return adapted.unload()


def round_without_bias(weight: Tensor, generator: torch.Generator) -> Tensor:
    """Round float32 up or down to bfloat16 at random, with the chances that keep each weight's expected value.

    Rounding to the nearest would undo every update of less than half a step. This way such updates survive in the sums
    that a product forms. A weight that bfloat16 can hold stays as it is.
    """
    noise = torch.randint(1 << DROPPED_BITS, weight.shape, generator=generator, dtype=torch.int32)
    bits = (weight.view(torch.int32) + noise) >> DROPPED_BITS << DROPPED_BITS
    return bits.view(torch.float32).bfloat16()


def _check_layer_types(config: Any) -> None:
    if 0 < len(getattr(config, "layer_types", None) or ()) < config.num_hidden_layers:
        raise InputError(
            f"PEFT cannot run layer_replication on {config.model_type}: it gives the model {config.num_hidden_layers} "
            f"layers, and leaves {len(config.layer_types)} in config.layer_types. Load the adapter with PEFT, extend "
            "that list, and pass the loaded model."
        )


def _configs(model: Any) -> list[Any]:
    return list(getattr(model, "peft_config", {}).values())


def _is_activated_lora(config: Any) -> bool:
    """An activated LoRA acts from the last occurrence of some tokens on, which PEFT's wrapper looks for."""
    return bool(getattr(config, "alora_invocation_tokens", None))
