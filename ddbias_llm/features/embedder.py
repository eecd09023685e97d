"""A text as a vector, from the user's function, a server or a sentence encoder."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from ddbias_llm.core.learner import Array, Output
from ddbias_llm.data.rows import Rows
from ddbias_llm.errors import InputError, first_line, require
from ddbias_llm.features.base import Featurizer
from ddbias_llm.models.backend import ROUNDING
from ddbias_llm.models.served.embedder import ServedEmbedder
from ddbias_llm.models.served.model import ServedModel

MAX_SPARSE_WIDTH = 16_384  # they are made dense


@dataclass
class Embedder(Featurizer):
    encode: Callable[[list[str]], Any]
    rounding: float = ROUNDING["float32"]

    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        vectors = _as_array(self.encode(rows.joined))
        if vectors.ndim != 2 or len(vectors) != len(rows) or not np.isfinite(vectors).all():
            raise InputError(
                f"The embedder must give one finite vector for each of {len(rows)} texts, not {vectors.shape}."
            )
        return {"embedding": vectors[None]}


def load_embedder(source: Any, device: Any = None, mean_pooling: bool = False, revision: str | None = None) -> Embedder:
    """From a sentence encoder's name, a server, an object with `encode`, or a function of a list of texts."""
    if isinstance(source, str | os.PathLike):
        require("sentence_transformers", "A local encoder of texts")
        from ddbias_llm.features.encoder import SentenceEncoder

        return Embedder(SentenceEncoder(os.fspath(source), device, mean_pooling, revision))
    if revision is not None:
        raise InputError("embedder_revision applies to a sentence encoder that is given by its name on the Hub.")
    if isinstance(source, ServedModel):
        return Embedder(ServedEmbedder(source), ROUNDING["half"])
    if not callable(encode := getattr(source, "encode", source)):
        raise InputError(f"embedder must be a sentence encoder's name or a function, not {type(source).__name__}.")
    return Embedder(encode)


def _as_array(given: Any) -> Array:
    if sparse.issparse(given) and given.shape[-1] > MAX_SPARSE_WIDTH:
        raise InputError(
            f"The embedder gives sparse vectors of {given.shape[-1]:,} numbers, and the limit is {MAX_SPARSE_WIDTH:,}; "
            "set its n_features lower."
        )
    given = given.toarray() if sparse.issparse(given) else list(given) if isinstance(given, Iterator) else given
    try:
        return np.asarray(given.detach().float().cpu() if hasattr(given, "detach") else given, dtype=np.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The embedder must give a vector of numbers for each text: {first_line(error)}") from error
