"""The labelling page's file as a filled blind sheet, which is how the rest of the audit knows it."""

from collections import Counter
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import pandas as pd

from ddbias_llm.auditing.labelling.blind_sheet import ID, NOTES
from ddbias_llm.auditing.labelling.label_file import Entry, read_entries
from ddbias_llm.errors import warn
from ddbias_llm.io.tables import Table

RATER = "rater"
REASONS_NAMED = 4


class LabelTable(Table):
    """A filled sheet with a row for each rater's answer. Its column `rater` counts without being asked for."""


def read_label_table(path: Path) -> LabelTable | None:
    """Read the page's file, and warn of its skips. Returns None if it has no labels yet."""
    entries = read_entries(path)
    if skips := describe_skips(entries):
        warn(f"{path}: {skips} The intervals assume that skipped rows are like the others.")
    if labelled := [entry for entry in entries if entry.labels]:
        return label_table(path, labelled)
    warn(f"{path} holds no labels yet.")
    return None


def label_table(path: Path, entries: Sequence[Entry]) -> LabelTable:
    """Make a table of entries that have labels. Its rows have their lines' numbers, and new entries the next ones."""
    new_numbers = count(max(entry.line for entry in entries) + 1)
    numbers = [entry.line or next(new_numbers) for entry in entries]
    rows = [{ID: entry.id, **entry.labels, RATER: entry.rater, NOTES: entry.note} for entry in entries]
    cells = pd.DataFrame(rows, index=numbers, dtype=object)
    return LabelTable(path, cells.where(cells.notna(), None))


def describe_skips(entries: Sequence[Entry]) -> str:
    """Count the skips and their commonest reasons in a sentence, which is empty if there are none."""
    reasons = Counter(entry.skip for entry in entries if entry.skip)
    if not reasons:
        return ""
    named = [f"{times:,} {reason[:60]!r}" for reason, times in reasons.most_common(REASONS_NAMED)]
    others = ", and others" if len(reasons) > REASONS_NAMED else ""
    return f"Raters skipped {reasons.total():,} of the {len(entries):,} rows shown ({', '.join(named)}{others})."
