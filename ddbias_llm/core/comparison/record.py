"""The judge's record on earlier systems, which says how far to trust it on a new one before that has labels."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.core.leaderboard.answers import JudgedRows

LEAST_LABELS = 5  # of a system that counts
LEAST_SYSTEMS = 3


class Record(NamedTuple):
    systems: int
    miss: float  # the root mean square of the judge's errors in their differences, with the labels' noise left in


def judges_record(rows: JudgedRows, candidate: int) -> Record | None:
    """Return None if too few other systems have labels."""
    errors = pd.Series(rows.scores - rows.labels).groupby(rows.systems).agg(["mean", "count"]).drop(candidate)
    means = errors.loc[errors["count"] >= LEAST_LABELS, "mean"]
    return Record(len(means), float(np.sqrt(2) * means.std())) if len(means) >= LEAST_SYSTEMS else None
