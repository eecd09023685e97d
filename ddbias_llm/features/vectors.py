"""A language model's hidden states."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.linear_model import RidgeCV

from ddbias_llm.correction.clean_set import views_of
from ddbias_llm.data.rows import Rows
from ddbias_llm.errors import InputError, first_line, require, warn
from ddbias_llm.features.base import Featurizer
from ddbias_llm.learner import Array, Output
from ddbias_llm.progress import progress
from ddbias_llm.scorers.backend import ROUNDING
from ddbias_llm.scorers.language_model import LanguageModel
from ddbias_llm.scorers.served.api import BYTES_PER_TOKEN, DEFAULT_WINDOW
from ddbias_llm.scorers.served.client import Client, Refused, TooLong
from ddbias_llm.scorers.served.model import ServedModel
from ddbias_llm.scorers.served.openai_style import OpenAiStyle


@dataclass
class HiddenStates(Featurizer):
    """They cost a pass of their own only where the first pass did not bring them."""

    model: LanguageModel

    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        return self._read(rows, first).views

    def add_to(self, first: Output, rows: Rows) -> Output:
        read = self._read(rows, first)
        return replace(first, features={**first.features, **read.views}, shortened=first.shortened | read.shortened)

    def _read(self, rows: Rows, first: Output) -> Output:
        return self.model.read(rows) if self.model.gives_states and not first.views else first


# A server as an embedder.

BATCH_TEXTS = 32
SHORTEST_CUT = 20  # characters


class ServedEmbedder:
    def __init__(self, served: ServedModel) -> None:
        self._served, self._api = served, OpenAiStyle(served, Client(served, "embedder"))
        self._most = BATCH_TEXTS  # in one request; it falls when the server refuses so many
        self._longest_checked = 0  # characters

    def __call__(self, texts: Sequence[str]) -> Array:
        room = BYTES_PER_TOKEN * (self._served.window or self._api.context or DEFAULT_WINDOW)
        sent = [text.encode()[:room].decode(errors="ignore") for text in texts]
        batches = [range(len(sent))[start : start + self._most] for start in range(0, len(sent), self._most)]
        parts = self._api.client.each(lambda batch: self._embed(sent, batch), batches)
        vectors = np.concatenate(list(progress("Embedding", iterable=parts, total=len(batches), unit="batch")))
        if count := sum(part != text for part, text in zip(sent, texts, strict=True)):
            warn(f"{count} of {len(texts)} texts were too long for the embedder, and were shortened at their end.")
        self._check_length(max(sent, key=len))
        return vectors

    def _check_length(self, longest: str) -> None:
        """Warn if the host cuts a text without refusing it, as Ollama does."""
        if len(longest) <= self._longest_checked:
            return
        self._longest_checked = len(longest)
        if self._api.embeds_in_part(longest):
            warn(
                "The embedder's server read only a part of the longest text, and perhaps of others. Raise its context "
                "length (for Ollama, OLLAMA_CONTEXT_LENGTH or num_ctx), or choose a model with a longer one."
            )

    def _embed(self, texts: list[str], batch: range) -> Array:
        """A batch that is refused is halved. A single text that is too long is shortened, in `texts`."""
        if len(batch) > (most := self._most):
            return np.concatenate([self._embed(texts, batch[:most]), self._embed(texts, batch[most:])])
        try:
            return self._api.embed([texts[index] for index in batch])
        except Refused as refusal:
            too_long = isinstance(refusal, TooLong)
            if len(batch) > 1 and (too_long or refusal.status in (400, 422)):
                half = (len(batch) + 1) // 2
                self._most = self._most if too_long else min(self._most, half)
                return np.concatenate([self._embed(texts, batch[:half]), self._embed(texts, batch[half:])])
            if not too_long or (length := len(texts[batch[0]]) * 2 // 3) < SHORTEST_CUT:
                raise
        texts[batch[0]] = texts[batch[0]][:length]
        return self._embed(texts, batch)


# A text as a vector, from the user's function, a server or a sentence encoder.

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


# What confounded labels can teach: the direction in which the features predict them.
#
# Those labels are biased, so the direction is only offered to the solver, and the clean examples say how much to use
# it.

PENALTIES = np.logspace(-2, 2, 9)  # for features of unit total variance
LATER_VIEW_SHARE = 0.3


@dataclass
class ConfoundedDirection(Featurizer):
    direction: Array  # ridge coefficients, [batch, h]

    @classmethod
    def learn(cls, confounded: Output, labels: Array) -> Self:
        """From labels [batch, rows] in any units."""
        views = views_of(confounded)
        later = views[1:]
        shares = [1 - LATER_VIEW_SHARE, *(LATER_VIEW_SHARE / len(later) for _ in later)]
        scales = [
            np.repeat(np.sqrt(share / view.var(1).sum(-1).clip(min=1e-18))[:, None], view.shape[-1], 1)
            for share, view in zip(shares, views, strict=True)
        ]
        problems = zip(np.concatenate(views, -1), np.concatenate(scales, -1), labels, strict=True)
        return cls(np.stack([scale * RidgeCV(PENALTIES).fit(rows * scale, y).coef_ for rows, scale, y in problems]))

    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        return {"confounded": first.vectors @ self.direction[..., None]}
