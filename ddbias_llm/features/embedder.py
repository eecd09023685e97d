"""A text as a vector, from the user's function, a server or a sentence encoder."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ddbias_llm.core.learner import Array, Output
from ddbias_llm.data.rows import Rows
from ddbias_llm.errors import InputError
from ddbias_llm.features.base import Featurizer
from ddbias_llm.models.backend import ROUNDING
from ddbias_llm.models.served.embedder import ServedEmbedder
from ddbias_llm.models.served.model import ServedModel


@dataclass
class Embedder(Featurizer):
    encode: Callable[[list[str]], Any]
    rounding: float = ROUNDING["float32"]

    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        given = self.encode(rows.joined)
        vectors = np.asarray(given.detach().float().cpu() if hasattr(given, "detach") else given, dtype=np.float32)
        if vectors.ndim != 2 or len(vectors) != len(rows) or not np.isfinite(vectors).all():
            raise InputError(
                f"The embedder must give one finite vector for each of {len(rows)} texts, not {vectors.shape}."
            )
        return {"embedding": vectors[None]}


def load_embedder(source: Any, device: Any = None, mean_pooling: bool = False) -> Embedder:
    """From a sentence encoder's name, a server, an object with `encode`, or a function of a list of texts."""
    if isinstance(source, str | os.PathLike):
        from ddbias_llm.features.encoder import SentenceEncoder

        return Embedder(SentenceEncoder(os.fspath(source), device, mean_pooling))
    if isinstance(source, ServedModel):
        return Embedder(ServedEmbedder(source), ROUNDING["half"])
    if not callable(encode := getattr(source, "encode", source)):
        raise InputError(f"embedder must be a sentence encoder's name or a function, not {type(source).__name__}.")
    return Embedder(encode)
