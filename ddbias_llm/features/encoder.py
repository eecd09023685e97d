"""A sentence encoder from the Hub or a folder."""

from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

from ddbias_llm.data.rows import MAX_TEXT_CHARACTERS
from ddbias_llm.errors import InputError
from ddbias_llm.features.vectors import Embedder
from ddbias_llm.findings import Diagnostic, about_rows
from ddbias_llm.learner import Array
from ddbias_llm.progress import progress
from ddbias_llm.scorers.local.loading import choose_device, is_causal, loading
from ddbias_llm.scorers.prompts import find_file

TEXTS_AT_ONCE = 256  # between updates of the progress bar
UNKNOWN_SHARE = 0.4  # A text with more of its tokens unknown counts as unread.

_FLOATS = {"dtype": "float32"}


class SentenceEncoder(Embedder):
    """Vectors of unit length, made as the encoder's publisher set out: its pooling, prompt and longest text.

    `mean_pooling` ignores all that and averages the last states.
    """

    def __init__(self, name: str, device: Any = None, mean_pooling: bool = False, revision: str | None = None) -> None:
        if not find_file(name, "modules.json", revision) and is_causal(name, revision):
            raise InputError(f"embedder={name!r} is a causal language model; pass it as the model instead.")
        place, pinned = str(choose_device(device)), {"revision": revision}
        with loading(name):
            if mean_pooling:
                options = {
                    "model_kwargs": pinned | _FLOATS,
                    "processor_kwargs": {**pinned},
                    "config_kwargs": {**pinned},
                }
                states = Transformer(name, **options)
                self._model = SentenceTransformer(
                    modules=[states, Pooling(states.get_embedding_dimension())], device=place
                )
            else:
                self._model = SentenceTransformer(name, device=place, model_kwargs={**_FLOATS}, **pinned)
        self._states = next((module for module in self._model if isinstance(module, Transformer)), None)
        if self._states is not None:
            _check_whole(name, self._states.auto_model)
            _prepare(self._states.tokenizer, self._states.auto_model)

    def embed(self, texts: list[str]) -> tuple[Array, list[Diagnostic]]:
        starts = progress("Embedding", iterable=range(0, len(texts), TEXTS_AT_ONCE), unit="part")
        parts = (texts[start : start + TEXTS_AT_ONCE] for start in starts)
        vectors = [self._model.encode(part, normalize_embeddings=True, show_progress_bar=False) for part in parts]
        if self._states is None:
            return np.concatenate(vectors), []
        prompt = self._model.prompts.get(self._model.default_prompt_name)
        return np.concatenate(vectors), _diagnose_texts(self._states.tokenizer, texts, prompt)


def _check_whole(name: str, model: Any) -> None:
    """Refuse a model that lacks weights, which transformers would fill at random. It marks each weight that it loads.

    A pooler's weights are never used, so they may be missing.
    """
    marks = {key: hasattr(weight, "_is_hf_initialized") for key, weight in model.named_parameters()}
    missing = [key for key, loaded in marks.items() if not (loaded or key.startswith("pooler."))]
    if missing and any(marks.values()):
        raise InputError(f"{name!r} is not a whole sentence encoder: it lacks weights such as {missing[0]}.")


def _prepare(tokenizer: Any, model: Any) -> None:
    """Set a tokenizer up to pad its batches, and to give the model no more tokens than it has positions."""
    tokenizer.split_special_tokens = True  # users' text stays text
    if tokenizer.pad_token is None:  # any will do, since the mask hides it
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    positions = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    if getattr(positions, "padding_idx", None) is not None:  # RoBERTa's positions start after that one
        usable = positions.num_embeddings - positions.padding_idx - 1  # type: ignore[union-attr]
        tokenizer.model_max_length = min(tokenizer.model_max_length, usable)


def _diagnose_texts(tokenizer: Any, texts: list[str], prompt: str | None) -> list[Diagnostic]:
    """Report the texts that the encoder cuts short, and those whose script it does not know."""
    limit = min(tokenizer.model_max_length, MAX_TEXT_CHARACTERS)
    room = limit - len(tokenizer(prompt or "")["input_ids"])
    encoded = tokenizer(texts, add_special_tokens=False, truncation=True, max_length=room + 1)["input_ids"]
    cut, unknown = [], []
    for position, tokens in enumerate(encoded):
        if len(tokens) > room:
            cut.append(position)
        if tokens.count(tokenizer.unk_token_id) > UNKNOWN_SHARE * len(tokens):
            unknown.append(position)
    too_long = f"{{count}} of {{total}} texts were too long for the embedder's {limit} tokens, and were cut."
    unreadable = (
        "The embedder cannot read {count} of {total} texts, which are mostly unknown tokens to it. Use one that knows "
        "their script, such as sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2."
    )
    return about_rows("cut for the embedder", too_long, cut) + about_rows("unknown tokens", unreadable, unknown)
