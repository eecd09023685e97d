"""A server as an embedder."""

from collections.abc import Sequence

import numpy as np

from ddbias_llm.core.learner import Array
from ddbias_llm.errors import warn
from ddbias_llm.models.served.api import BYTES_PER_TOKEN, DEFAULT_WINDOW
from ddbias_llm.models.served.client import Client, Refused, TooLong
from ddbias_llm.models.served.model import ServedModel
from ddbias_llm.models.served.openai_style import OpenAiStyle
from ddbias_llm.progress import progress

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
