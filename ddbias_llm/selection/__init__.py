"""Choosing rows: those to trust, and those whose labels would teach a correction most."""

from ddbias_llm.selection.unbiased import select_unbiased

__all__ = ["select_unbiased"]
