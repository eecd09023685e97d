"""Texts as vectors, from a user's function, a server or a sentence encoder; and what plentiful rows teach of them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from scipy import sparse
from sklearn.linear_model import Ridge, RidgeCV

from ddbias_llm.correction.clean_set import views_of
from ddbias_llm.data.rows import Rows
from ddbias_llm.errors import InputError, first_line, require
from ddbias_llm.features.base import Featurizer
from ddbias_llm.findings import Diagnostic, about_rows, warn_of
from ddbias_llm.learner import Array, Output
from ddbias_llm.progress import progress
from ddbias_llm.scorers.backend import ROUNDING
from ddbias_llm.scorers.served.api import BYTES_PER_TOKEN, DEFAULT_WINDOW
from ddbias_llm.scorers.served.client import Client, Refused, TooLong
from ddbias_llm.scorers.served.model import ServedModel
from ddbias_llm.scorers.served.openai_style import OpenAiStyle

MAX_SPARSE_WIDTH = 16_384  # Sparse vectors are made dense, so they may be no wider.
BATCH_TEXTS = 32  # in one request to a server
SHORTEST_CUT = 20  # characters, below which a text that a server refuses is shortened no further
PENALTIES = np.logspace(-2, 2, 9)  # of the ridge on confounded rows, for features of unit total variance
LATER_VIEW_SHARE = 0.3  # of that variance, for all blocks of vectors after the first
POOL_FOLDS = 5


class VectorSource(Protocol):
    """What gives rows the vectors by which they are near or far: an embedder, or a language model's hidden states."""

    rounding: float  # how far its vectors may move between runs, relative to their length

    def read(self, rows: Rows) -> Output:
        """Return the vectors as the features of a batch of one."""


class Embedder(ABC):
    """Turns each row, as one text, into a vector."""

    rounding = ROUNDING["float32"]

    @abstractmethod
    def embed(self, texts: list[str]) -> tuple[Array, list[Diagnostic]]:
        """Return the vectors [texts, width], and diagnostics that name the texts by their positions."""

    def read(self, rows: Rows) -> Output:
        vectors, diagnostics = self.embed(rows.joined)
        vectors = np.asarray(vectors, dtype=np.float32)
        if vectors.ndim != 2 or len(vectors) != len(rows) or not np.isfinite(vectors).all():
            raise InputError(
                f"The embedder must give one finite vector for each of {len(rows)} texts, not {vectors.shape}."
            )
        name_of: dict[Any, Any] = dict(enumerate(rows.names))
        named = [replace(one, rows=tuple(name_of[row] for row in one.rows)) for one in diagnostics]
        return Output(np.zeros((1, len(rows))), {"embedding": vectors[None]}, diagnostics=named)

    def __call__(self, texts: list[str]) -> Array:
        """Return the vectors alone, and warn of the rest. This is for use outside a pipeline."""
        vectors, diagnostics = self.embed(texts)
        warn_of(diagnostics, len(texts))
        return vectors


def load_embedder(source: Any, device: Any = None, mean_pooling: bool = False, revision: str | None = None) -> Embedder:
    """Make an embedder from a sentence encoder's name, a server, an object with `encode`, or a function of texts."""
    if isinstance(source, str | os.PathLike):
        require("sentence_transformers", "A local encoder of texts")
        from ddbias_llm.features.encoder import SentenceEncoder

        return SentenceEncoder(os.fspath(source), device, mean_pooling, revision)
    if revision is not None:
        raise InputError("embedder_revision applies to a sentence encoder that is given by its name on the Hub.")
    if isinstance(source, ServedModel):
        return ServedEmbedder(source)
    if not callable(encode := getattr(source, "encode", source)):
        raise InputError(f"embedder must be a sentence encoder's name or a function, not {type(source).__name__}.")
    return FunctionEmbedder(encode)


@dataclass
class FunctionEmbedder(Embedder):
    """A user's function from a list of texts to their vectors: an array, a tensor, a sparse matrix or lists."""

    encode: Callable[[list[str]], Any]

    def embed(self, texts: list[str]) -> tuple[Array, list[Diagnostic]]:
        return _as_array(self.encode(texts)), []


def _as_array(given: Any) -> Array:
    if sparse.issparse(given) and given.shape[-1] > MAX_SPARSE_WIDTH:
        raise InputError(
            f"The embedder gives sparse vectors of {given.shape[-1]:,} numbers, and the limit is {MAX_SPARSE_WIDTH:,}; "
            "set its n_features lower."
        )
    if sparse.issparse(given):
        given = given.toarray()
    elif isinstance(given, Iterator):
        given = list(given)
    try:
        return np.asarray(given.detach().float().cpu() if hasattr(given, "detach") else given, dtype=np.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The embedder must give a vector of numbers for each text: {first_line(error)}") from error


class ServedEmbedder(Embedder):
    """A server with OpenAI's endpoint for embeddings."""

    rounding = ROUNDING["half"]

    def __init__(self, served: ServedModel) -> None:
        self._served, self._api = served, OpenAiStyle(served, Client(served, "embedder"))
        self._most = BATCH_TEXTS  # in one request; it falls when the server refuses so many
        self._longest_checked = 0  # characters

    def embed(self, texts: list[str]) -> tuple[Array, list[Diagnostic]]:
        room = BYTES_PER_TOKEN * (self._served.window or self._api.context or DEFAULT_WINDOW)
        sent = [text.encode()[:room].decode(errors="ignore") for text in texts]
        batches = [range(len(sent))[start : start + self._most] for start in range(0, len(sent), self._most)]
        parts = self._api.client.each(lambda batch: self._embed(sent, batch), batches)
        vectors = np.concatenate(list(progress("Embedding", iterable=parts, total=len(batches), unit="batch")))
        shortened = [position for position, text in enumerate(texts) if sent[position] != text]
        words = "{count} of {total} texts were too long for the embedder, and were shortened at their end."
        return vectors, about_rows("cut for the embedder", words, shortened) + self._check_length(sent)

    def _check_length(self, sent: list[str]) -> list[Diagnostic]:
        """Say if the host cuts the longest text without refusing it, as Ollama does."""
        longest = max(sent, key=len)
        if len(longest) <= self._longest_checked:
            return []
        self._longest_checked = len(longest)
        words = (
            "The embedder's server read only a part of the longest text, and perhaps of others. Raise its context "
            "length (for Ollama, OLLAMA_CONTEXT_LENGTH or num_ctx), or choose a model with a longer one."
        )
        return (
            [Diagnostic("cut by the server", words, (sent.index(longest),))]
            if self._api.embeds_in_part(longest)
            else []
        )

    def _embed(self, texts: list[str], batch: range) -> Array:
        """Embed a batch, in halves if it is refused. A single text that is too long is shortened in `texts`."""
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


@dataclass
class ConfoundedDirection(Featurizer):
    """The direction in which the vectors predict confounded labels, as one more feature.

    Those labels are biased, so the direction is only offered to the solver. The clean examples say how much to use it.
    """

    direction: Array  # ridge coefficients, [batch, h]

    @classmethod
    def learn(cls, confounded: Output, labels: Array) -> Self:
        """Find it by ridge regression on labels [batch, rows] in any units."""
        problems = zip(*_with_scales(confounded), labels, strict=True)
        return cls(np.stack([scale * RidgeCV(PENALTIES).fit(rows * scale, y).coef_ for rows, scale, y in problems]))

    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        return {"confounded": first.vectors @ self.direction[..., None]}


class SimilarTexts(ConfoundedDirection):
    """What the first pass says of similar texts, as a further opinion on each class.

    It is a ridge regression of the first pass on the vectors of unlabelled rows, which averages a judge's slips away.
    A text's digest puts it in a fold, and it is read by the regression that has not seen that fold. So a labelled row,
    an unlabelled one and a new one all get the same kind of opinion. The `direction` is [folds, classes, h + 1].
    """

    @classmethod
    def of_pool(cls, rows: Rows, first: Output) -> Self:
        """Learn it from some rows' first pass and vectors."""
        (vectors,), (scale,) = _with_scales(first)
        folds = rows.text_digests % POOL_FOLDS
        penalty, directions = RidgeCV(PENALTIES).fit(vectors * scale, first.values.T).alpha_, []
        for fold in range(POOL_FOLDS):
            ridge = Ridge(penalty).fit(vectors[folds != fold] * scale, first.values.T[folds != fold])
            directions.append(np.c_[scale * ridge.coef_, ridge.intercept_])
        return cls(np.array(directions, dtype=np.float32))

    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        folds, vectors = rows.text_digests % len(self.direction), first.vectors[0]
        opinion = np.zeros((len(rows), self.direction.shape[1]))
        for fold, direction in enumerate(self.direction.astype(float)):
            opinion[folds == fold] = vectors[folds == fold] @ direction[:, :-1].T + direction[:, -1]
        return {"opinion: similar texts": opinion[None]}


def _with_scales(output: Output) -> tuple[Array, Array]:
    """Return the vectors [batch, rows, h], and the factors [batch, h] that give each view its share of the variance."""
    views = views_of(output)
    later = views[1:]
    shares = [1 - LATER_VIEW_SHARE, *(LATER_VIEW_SHARE / len(later) for _ in later)]
    scales = [
        np.repeat(np.sqrt(share / view.var(1).sum(-1).clip(min=1e-18))[:, None], view.shape[-1], 1)
        for share, view in zip(shares, views, strict=True)
    ]
    return np.concatenate(views, -1), np.concatenate(scales, -1)
