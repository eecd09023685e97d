"""Choosing rows: those to trust, and those to label next."""

from ddbias_llm.selection.unbiased import select_unbiased

__all__ = ["select_unbiased"]
