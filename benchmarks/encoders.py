"""A sentence encoder's vectors, kept on disk."""

from pathlib import Path

from joblib import Memory

from ddbias_llm.learner import Array


def embed(encoder: str, texts: list[str], folder: Path) -> dict[str, Array]:
    return dict(zip(texts, Memory(folder, verbose=0).cache(_encode)(encoder, texts), strict=True))


def _encode(encoder: str, texts: list[str]) -> Array:
    from ddbias_llm.features.encoder import SentenceEncoder

    return SentenceEncoder(encoder)(texts)
