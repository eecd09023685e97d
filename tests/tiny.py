"""Real architectures and tokenizer types, tiny and randomly initialised."""

from functools import cache

import pandas as pd
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ddbias_llm.cli.demo import REVIEWS

DEMO = pd.read_csv(REVIEWS)
TEXTS, LABELS = list(DEMO["text"]), list(DEMO["label"])
TEMPLATE = "Review: {text}\nStars: "
CHAT = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

_COMMON = {"hidden_size": 32, "num_hidden_layers": 3, "initializer_range": 0.15}
_DENSE = {**_COMMON, "num_attention_heads": 4, "intermediate_size": 48, "max_position_embeddings": 2048}
_GROUPED = {**_DENSE, "num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": 64},
    "gemma": _GROUPED,
    "gemma2": {**_GROUPED, "sliding_window": 64, "attn_logit_softcapping": None, "final_logit_softcapping": 3.0},
    "gemma3_text": {**_GROUPED, "sliding_window": 64},
    "gpt2": {**_COMMON, "num_attention_heads": 4, "max_position_embeddings": 2048},
    "gpt_neox": _DENSE,
    "phi": _DENSE,
    "phi3": _GROUPED,
    "smollm3": {**_GROUPED, "no_rope_layer_interval": 2},
    "bloom": {**_COMMON, "num_attention_heads": 4},
    "mamba": {**_COMMON, "state_size": 4},
}


def tokenizer(digits="single", bos=False, chat=None):
    """`digits`: "single" as in SmolLM2, "triples" as in Llama 3, "merged" with the space as in GPT-2, or "pieces"
    for a SentencePiece-style tokenizer."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained(digits, bos)),
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=["<|turn|>"],
        chat_template=chat,
    )


def model(architecture="llama", seed=0, **settings):
    torch.manual_seed(seed)
    special = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = AutoConfig.for_model(architecture, vocab_size=700, **special, **ARCHITECTURES[architecture] | settings)
    return AutoModelForCausalLM.from_config(config).eval()


def untuned(architecture="llama", **settings):
    """A model with a hook runs as transformers built it."""
    return with_hook(model(architecture, **settings))


def with_hook(module):
    module.register_forward_hook(lambda *_: None)
    return module


def save(folder, architecture="llama", **settings):
    model(architecture, **settings).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@cache
def _trained(digits, bos):
    result = Tokenizer(models.BPE())
    split = [pre_tokenizers.Split(Regex(r"\d{1,3}" if digits == "triples" else r"\d"), "isolated")]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if digits == "pieces":
        steps, result.decoder = [pre_tokenizers.Metaspace(prepend_scheme="first"), *split], decoders.Metaspace()
        alphabet = [*map(chr, range(33, 127)), "\n"]
    else:
        steps = [*(split if digits != "merged" else []), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        result.decoder = decoders.ByteLevel()
    result.pre_tokenizer = pre_tokenizers.Sequence(steps)
    numbers = [f"Stars: {n}\n\n{n}" for n in [*range(13), 100, 120, 123, 45, "000", "00"]] * 20
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=["<s>", "</s>", "<|turn|>"], initial_alphabet=alphabet, show_progress=False
    )
    result.train_from_iterator(TEXTS + numbers, trainer)
    if bos:
        result.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return result.to_str()
