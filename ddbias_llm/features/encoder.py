"""A sentence encoder from the Hub or a folder."""

from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

from ddbias_llm.core.learner import Array
from ddbias_llm.errors import InputError
from ddbias_llm.models.local.loading import choose_device, explained, is_causal
from ddbias_llm.progress import progress

TEXTS_AT_ONCE = 256  # between updates of the progress bar


class SentenceEncoder:
    """Vectors of unit length, made as the encoder's publisher set out: its pooling, prompt and longest text.

    `mean_pooling` ignores all that and averages the last states, as the fits of format 1 did.
    """

    def __init__(self, name: str, device: Any = None, mean_pooling: bool = False) -> None:
        if is_causal(name):
            raise InputError(f"embedder={name!r} is a causal language model; pass it as the model instead.")
        place, options = str(choose_device(device)), {"model_kwargs": {"dtype": "float32"}}
        with explained(name):
            if mean_pooling:
                states = Transformer(name, **options)
                self._model = SentenceTransformer(
                    modules=[states, Pooling(states.get_embedding_dimension())], device=place
                )
            else:
                self._model = SentenceTransformer(name, device=place, **options)
        self._model.tokenizer.split_special_tokens = True  # users' text stays text

    def __call__(self, texts: list[str]) -> Array:
        starts = progress("Embedding", iterable=range(0, len(texts), TEXTS_AT_ONCE), unit="part")
        parts = (texts[start : start + TEXTS_AT_ONCE] for start in starts)
        return np.concatenate(
            [self._model.encode(part, normalize_embeddings=True, show_progress_bar=False) for part in parts]
        )
