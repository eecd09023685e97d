"""The labelling page's file as a filled blind sheet, which is how the rest of the audit knows it."""

from collections import Counter
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import pandas as pd

from ddbias_llm.auditing.labelling.blind_sheet import DRAW, ID, NOTES
from ddbias_llm.auditing.labelling.label_file import Entry
from ddbias_llm.io.tables import Table

RATER, TIME, SKIP = "rater", "(time)", "(skip)"
REASONS_NAMED = 4


class LabelTable(Table):
    """A filled sheet with a row for each rater's answer, which also says who gave it, when, and why it was skipped."""


def label_table(path: Path, entries: Sequence[Entry]) -> LabelTable:
    """Make a table of the page's entries. Its rows have their lines' numbers, and new entries the next ones."""
    new_numbers = count(max((entry.line for entry in entries), default=0) + 1)
    numbers = [entry.line or next(new_numbers) for entry in entries]
    about = [(entry.id, entry.rater, entry.note, entry.draw, entry.time.timestamp(), entry.skip) for entry in entries]
    cells = pd.DataFrame(about, numbers, [ID, RATER, NOTES, DRAW, TIME, SKIP], dtype=object)
    cells = cells.join(pd.DataFrame([entry.labels for entry in entries], numbers, dtype=object))
    return LabelTable(path, cells.where(cells.notna(), None))


def describe_skips(skips: Sequence[str]) -> str:
    """Count the skips and their commonest reasons in a sentence, which is empty if there are none.

    `skips` has each answer's reason, or else an empty text.
    """
    reasons = Counter(filter(None, skips))
    if not reasons:
        return ""
    named = [f"{times:,} {reason[:60]!r}" for reason, times in reasons.most_common(REASONS_NAMED)]
    others = ", and others" if len(reasons) > REASONS_NAMED else ""
    return f"Raters skipped {reasons.total():,} of the {len(skips):,} rows shown ({', '.join(named)}{others})."
