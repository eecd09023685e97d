"""Which columns of a filled blind sheet hold labels, where the user has not said so.

People and labelling tools add other columns too, such as the time taken. Averaged in as a rater, one of those would
spoil every mean. So an added column counts only if its header, its form and its values could all be a rater's.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from ddbias_llm.auditing.labelling.blind_sheet import ID, LABEL, NOTES
from ddbias_llm.errors import warn
from ddbias_llm.io.tables import Table
from ddbias_llm.io.tables.header import header_key

RATING = re.compile(r"([+\-\N{MINUS SIGN}]?[.,]?\d+(?:[.,]\d+)?)(?:\s*/\s*\d+)?")  # such as 4, 3,5 or 4/5
MAX_WORDS = 3  # in a label that is no number

# A header is about the work, and not about the text, if it is the first of these or has a word of the second.
WHO_LABELLED = re.compile(r"annotator|rater|reviewer|labell?er|worker|user|name|(completed|labell?ed).by")
ABOUT_THE_WORK = re.compile(
    r"id|index|row|order|batch|round|version|time|timestamp|seconds|minutes|duration|date|created|updated"
    r"|confidence|certainty|difficulty|done|checked|reviewed|status|flag|flagged|skip|skipped"
)

MIN_ROWS_TO_VARY = 5  # Fewer labels may well be all the same.
MIN_ROWS_TO_COMPARE = 10
MIN_CORRELATION = 0.25  # in either direction, since a rater who reversed the scale should be kept and named
CLOSE_AGREEMENT = 0.9  # A column that equals the labels in this share of the rows needs no correlation.
FINEST_USUAL_STEP = 0.5  # of a rater on a scale where others give whole numbers


def find_raters(filled: Table, other_headers: Sequence[str]) -> list[str]:
    """Return the column `label` if it is filled in, and the added columns that behave like a rater's."""
    not_added = set(map(header_key, [ID, LABEL, NOTES, *other_headers]))
    # A column without a header holds a program's row numbers.
    named = [name for name in filled.cells.columns if header_key(name) and not str(name).startswith("Unnamed: ")]
    added = [name for name in named if header_key(name) not in not_added and filled.filled(name).any()]

    labels = _entries(filled, LABEL) if filled.has(LABEL) else pd.Series([], dtype=str)
    candidates = {name: _entries(filled, name) for name in added if not _is_about_the_work(name)}
    candidates = {name: entries for name, entries in candidates.items() if _has_form_of_labels(entries, labels)}
    reference = labels if len(labels) or not candidates else _most_typical(candidates)

    raters = [LABEL] if len(labels) else []
    raters += [name for name, entries in candidates.items() if _behaves_like(entries, reference)]
    if added:
        others = [name for name in added if name not in raters]
        passed = f", and passed over {others} as unlike a rater's labels" if others else ""
        warn(f"Took the columns {raters} of {filled.path} as raters{passed}. To choose, name each with --label-column.")
    return raters


def _entries(filled: Table, name: str) -> pd.Series:
    return filled.column(name)[filled.filled(name)].str.strip().str.casefold()


def _numbers(entries: pd.Series) -> pd.Series:
    """Return the entries that are ratings, as numbers."""
    numerals = entries.str.extract(f"^{RATING.pattern}$", expand=False)
    numerals = numerals.str.replace("\N{MINUS SIGN}", "-").str.replace(",", ".")
    return pd.to_numeric(numerals, errors="coerce").dropna().astype(float)


def _is_numeric(entries: pd.Series) -> bool:
    return len(_numbers(entries)) > len(entries) / 2


def _is_about_the_work(header: str) -> bool:
    key = header_key(header)
    return bool(WHO_LABELLED.fullmatch(key)) or any(map(ABOUT_THE_WORK.fullmatch, re.findall(r"[^\W\d_]+", key)))


def _has_form_of_labels(entries: pd.Series, labels: pd.Series) -> bool:
    """Labels are mostly numbers. Or they are a few words each, which `labels` has too or else which vary and recur."""
    if _is_numeric(entries):
        return True
    if entries.str.split().str.len().max() > MAX_WORDS:
        return False
    if len(labels):
        return any(not RATING.fullmatch(word) for word in set(labels) & set(entries))
    return 1 < entries.nunique() < len(entries)


def _most_typical(candidates: Mapping[str, pd.Series]) -> pd.Series:
    """Choose the column to compare with where `label` is empty: the first that varies and that most others are like."""

    def support(reference: pd.Series) -> tuple[bool, int]:
        alike = [_behaves_like(other, reference) and _behaves_like(reference, other) for other in candidates.values()]
        return reference.nunique() > 1, sum(alike)

    return max(candidates.values(), key=support)


def _behaves_like(entries: pd.Series, reference: pd.Series) -> bool:
    """Say whether a column could be a rater's, beside another that is. Where the rows are too few to tell, it could."""
    shared = entries.index.intersection(reference.index)
    if len(shared) and (entries[shared] == reference[shared]).mean() >= CLOSE_AGREEMENT:
        return True
    if len(entries) >= MIN_ROWS_TO_VARY and entries.nunique() == 1 < reference.nunique():
        return False
    if not (_is_numeric(entries) and _is_numeric(reference)):
        return True
    numbers, labels = _numbers(entries), _numbers(reference)
    return not (_is_on_another_scale(numbers, labels) or _is_unrelated(numbers, labels))


def _is_on_another_scale(numbers: pd.Series, labels: pd.Series) -> bool:
    """Say whether most numbers lie far outside the labels' span, or are fractions outside that of whole labels."""
    span = labels.max() - labels.min()
    if len(labels) < MIN_ROWS_TO_COMPARE or not span:
        return False
    is_odd = ~numbers.between(labels.min() - span, labels.max() + span)
    if (labels % 1 == 0).all():
        is_odd |= (numbers % FINEST_USUAL_STEP != 0) & ~numbers.between(labels.min(), labels.max())
    return bool(is_odd.mean() > 0.5)


def _is_unrelated(numbers: pd.Series, labels: pd.Series) -> bool:
    both = pd.concat([numbers, labels], axis=1, join="inner").to_numpy()
    if len(both) < MIN_ROWS_TO_COMPARE or not np.ptp(both, axis=0).all():
        return False
    return bool(abs(np.corrcoef(both.T)[0, 1]) < MIN_CORRELATION)
