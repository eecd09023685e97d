"""Which columns of a filled blind sheet hold labels, where the user has not said so."""

import re
from collections.abc import Sequence

import pandas as pd

from ddbias_llm.auditing.labelling.blind_sheet import ID, LABEL, NOTES
from ddbias_llm.errors import warn
from ddbias_llm.io.tables import Table
from ddbias_llm.io.tables.header import header_key

RATING = re.compile(r"[+\-\N{MINUS SIGN}]?[.,]?\d+([.,]\d+)?(\s*/\s*\d+)?")  # such as 4, 3,5 or 4/5
MAX_WORDS = 3  # in a label that is no number


def find_raters(filled: Table, shown_headers: Sequence[str]) -> list[str]:
    """Return the column `label` if it is filled in, and the added columns that look like it."""
    drawn_with = set(map(header_key, [ID, LABEL, NOTES, *shown_headers]))
    # A column without a header holds a program's row numbers.
    named = [name for name in filled.cells.columns if header_key(name) and not str(name).startswith("Unnamed: ")]
    added = [name for name in named if header_key(name) not in drawn_with and filled.filled(name).any()]

    labels = _entries(filled, LABEL) if filled.has(LABEL) else pd.Series([], dtype=str)
    raters = [LABEL] if len(labels) else []
    raters += [name for name in added if _looks_like_labels(_entries(filled, name), labels)]
    if added:
        others = [name for name in added if name not in raters]
        passed = f", and passed over {others} as free text" if others else ""
        warn(f"Took the columns {raters} of {filled.path} as raters{passed}. To choose, name each with --label-column.")
    return raters


def _entries(filled: Table, name: str) -> pd.Series:
    return filled.column(name)[filled.filled(name)].str.strip().str.casefold()


def _looks_like_labels(entries: pd.Series, labels: pd.Series) -> bool:
    """Labels are mostly numbers. Or they are a few words each, which `labels` has too or else which vary and recur."""
    if entries.map(_is_rating).mean() > 0.5:
        return True
    if entries.str.split().str.len().max() > MAX_WORDS:
        return False
    if len(labels):
        return any(not _is_rating(word) for word in set(labels) & set(entries))
    return 1 < entries.nunique() < len(entries)


def _is_rating(text: str) -> bool:
    return bool(RATING.fullmatch(text))
