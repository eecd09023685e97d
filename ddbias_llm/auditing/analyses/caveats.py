"""What to bear in mind when reading an audit: missing scores or labels, and what the labels cannot stand for."""

from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses.base import Result, Settings
from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.core.learner import Flags
from ddbias_llm.data.off_scale import is_off_scale

ENOUGH_LABELS = 15
NOTED_SHARE = 0.05  # of a system's rows, from which on it is noted that no label stands for them


def find_caveats(rows: ScoredRows, settings: Settings) -> Result:
    return Result(notes=list(_caveats(rows)))


def _caveats(rows: ScoredRows) -> Iterator[Finding]:
    if is_off_scale(rows.scores, *rows.label_range):
        yield Finding.of("off scale", scale=rows.label_range)

    has_scores = rows.count_by_system() > 0
    has_labels = rows.sheet.has_labels
    if (without_either := ~has_scores & ~has_labels).any():
        yield Finding.of("systems without scores", systems=list(compress(rows.system_names, without_either)))
    if (unlabelled := has_scores & ~has_labels).any():
        yield Finding.of("systems without labels", systems=list(compress(rows.system_names, unlabelled)))

    if len(rows.sheet.labelled) < ENOUGH_LABELS:
        yield Finding.of("few labels", count=len(rows.sheet.labelled), enough=ENOUGH_LABELS)
    unknown = _unknown_rows(rows)
    if rows.sampling.is_banded.any():
        by = "scores" if rows.sampling_by_score.is_banded.any() else "lengths"
        yield Finding.of("picked labels", by=by, systems=_most_affected(rows, rows.sampling.is_banded), unknown=unknown)
    elif unknown:
        yield unknown

    if rows.unscored_count:
        yield _unscored_rows(rows)
    counts = {
        "rows with stand-ins": int(np.isnan(rows.scores).sum()),
        "empty rows": int(rows.is_empty.sum()),
    }
    yield from (Finding.of(code, count=count) for code, count in counts.items() if count)


def _unknown_rows(rows: ScoredRows) -> Finding | None:
    """Count the rows for which no label counts, unless they are too few to matter."""
    if not len(rows.unknown) and _shares(rows, rows.is_unknown).max() <= NOTED_SHARE:
        return None
    return Finding.of("unknown rows", count=int(rows.is_unknown.sum()), systems=_most_affected(rows, rows.is_unknown))


def _unscored_rows(rows: ScoredRows) -> Finding:
    """Count the rows without a score and their labels, and name the systems that have most of them."""
    is_unscored = np.isnan(rows.on_sheet(rows.corrected))
    return Finding.of(
        "rows without scores",
        count=int(is_unscored.sum()),
        labelled=int(is_unscored[rows.sheet.labelled].sum()),
        systems=_most_affected(rows, is_unscored),
    )


def _most_affected(rows: ScoredRows, is_affected: Flags) -> list[Any]:
    """Name the systems with the largest shares of such rows, unless the sheet has only one."""
    shares = _shares(rows, is_affected)
    worst = shares[shares >= shares.max() / 2].sort_values(ascending=False, kind="stable")
    return worst.index.tolist() if len(shares) > 1 else []


def _shares(rows: ScoredRows, is_affected: Flags) -> pd.Series:
    counts = rows.sheet.count_by_system(np.flatnonzero(is_affected))
    return pd.Series(counts / rows.sheet.count_by_system(), rows.system_names)
