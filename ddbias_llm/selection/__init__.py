"""Choosing rows: those to trust, and those to label next."""
