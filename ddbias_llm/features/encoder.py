"""Rows as vectors: a causal LM's first-pass features, or a sentence encoder's embeddings."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from ddbias_llm.core.learner import Array
from ddbias_llm.errors import InputError
from ddbias_llm.models.language_model import NumberLearner
from ddbias_llm.models.local.loading import choose_device, explained, load_model
from ddbias_llm.models.prompts.settings import DEFAULT_SCALE, PromptSettings, find_file
from ddbias_llm.models.prompts.wording import Row
from ddbias_llm.models.scorers import Embed, read_alone
from ddbias_llm.models.served.model import ServedModel
from ddbias_llm.models.served.server import ServedEmbedder
from ddbias_llm.progress import progress

BATCH_TEXTS = 32
ANY_TEXT = PromptSettings("Text: {text}\nScore: ", scale=DEFAULT_SCALE)


class SentenceEncoder:
    """The mean of an encoder's last states, at unit length. Texts are cut at the encoder's limit."""

    def __init__(self, name: str, device: Any = None) -> None:
        with explained(name):
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self._model = AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
        self._model.to(choose_device(device)).eval()
        self._limit = min(self._tokenizer.model_max_length, getattr(self._model.config, "max_position_embeddings", 512))

    @torch.no_grad()
    def __call__(self, rows: Sequence[Row]) -> Array:
        texts = ["\n".join(row) for row in rows]
        vectors = np.zeros((len(texts), self._model.config.hidden_size), np.float32)
        by_length = np.argsort([len(text) for text in texts])
        for start in progress("Embedding", iterable=range(0, len(texts), BATCH_TEXTS), unit="batch"):
            batch = by_length[start : start + BATCH_TEXTS]
            tokens = self._tokenizer(
                [texts[index] for index in batch],
                padding=True,
                truncation=True,
                max_length=self._limit,
                split_special_tokens=True,
                return_tensors="pt",
            ).to(self._model.device)
            total = (self._model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
            vectors[batch] = torch.nn.functional.normalize(total, dim=-1).cpu().numpy()
        return vectors


def load_embedder(model: Any) -> tuple[tuple[str, ...], Embed]:
    """The fields that a row must have, and the function from rows to vectors."""
    if isinstance(model, str | os.PathLike) and not _is_causal(os.fspath(model)):
        return ("text",), SentenceEncoder(os.fspath(model))
    wording, scale, _ = PromptSettings.recorded(model).over(ANY_TEXT).resolve()
    learner = NumberLearner(load_model(model), wording, scale)
    return wording.fields, lambda rows: np.asarray(read_alone(learner, rows).features)[0]


def as_embed(embedder: Any, device: Any = None) -> Embed:
    """From a sentence encoder's name, a server, an object with `encode`, or a function of a list of texts."""
    if isinstance(embedder, str | os.PathLike):
        if _is_causal(os.fspath(embedder)):
            raise InputError(f"embedder={embedder!r} is a causal language model; pass it as the model instead.")
        return SentenceEncoder(os.fspath(embedder), device)
    encode = ServedEmbedder(embedder) if isinstance(embedder, ServedModel) else getattr(embedder, "encode", embedder)
    if not callable(encode):
        raise InputError(f"embedder must be a sentence encoder's name or a function, not {type(embedder).__name__}.")

    def embed(rows: Sequence[Row]) -> Array:
        given = encode(["\n".join(row) for row in rows])
        vectors = torch.as_tensor(np.array(given) if isinstance(given, list) else given)
        if vectors.ndim != 2 or len(vectors) != len(rows) or not vectors.isfinite().all():
            raise InputError(
                f"The embedder must give one finite vector for each of {len(rows)} texts, not {vectors.shape}."
            )
        return vectors.detach().float().cpu().numpy()

    return embed


def _is_causal(name: str) -> bool:
    if find_file(name, "adapter_config.json"):
        return True
    with explained(name):
        architectures = AutoConfig.from_pretrained(name, trust_remote_code=False).architectures or []
    return any(kind.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")) for kind in architectures)
