"""The words for every finding. Each topic has a module, which registers its words when it is imported."""

from ddbias_llm.report.sentences import judge, notes, systems  # noqa: F401
from ddbias_llm.report.wording import WORDS, listed, say

__all__ = ["WORDS", "listed", "say"]
