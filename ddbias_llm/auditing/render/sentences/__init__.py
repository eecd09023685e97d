"""The words for every finding. Each topic has a module, which registers its words when it is imported."""

from ddbias_llm.auditing.render.sentences import (  # noqa: F401
    arena,
    biases,
    caveats,
    comparison,
    correction,
    drift,
    judges,
    labels,
    ranking,
    raters,
    slices,
    trust,
)
from ddbias_llm.auditing.render.sentences.base import WORDS, listed, say

__all__ = ["WORDS", "listed", "say"]
