"""Judging a correction against simple rivals."""
