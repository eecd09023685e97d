"""What every analysis takes besides the scored rows, and what it gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.core.intervals import check_level
from ddbias_llm.core.leaderboard.noise import unseen_square
from ddbias_llm.errors import InputError

POPULATIONS = ("questions", "sheet")


@dataclass(frozen=True)
class Settings:
    level: float  # the probability with which each interval holds
    seed: int
    over: str = "questions"  # Intervals allow for other questions like the sheet's, or hold for the "sheet" alone.

    def __post_init__(self) -> None:
        check_level(self.level)
        if self.over not in POPULATIONS:
            raise InputError(f"over={self.over!r} must be 'questions' or 'sheet'.")

    @property
    def allows_for_other_questions(self) -> bool:
        return self.over == "questions"

    @property
    def tails(self) -> tuple[float, float]:
        """The quantiles at which an interval ends."""
        return (1 - self.level) / 2, (1 + self.level) / 2


@dataclass(frozen=True, kw_only=True)
class Result:
    """The `attributes` become those of the audit, and fields of its JSON.

    Each may be a plain value, a dataclass or a table. Findings among them, also in a table's column `finding`, get
    their words on the way.
    """

    attributes: Mapping[str, Any] = field(default_factory=dict)
    headline: Finding | None = None  # for the summary
    remarks: Sequence[Finding] = ()  # that are printed below it
    notes: Sequence[Finding] = ()  # to bear in mind, of which the caller is warned


def unseen_error(rows: ScoredRows) -> float:
    """Return the size of an error that an interval allows for although no label has shown one, in the labels' units."""
    shares = rows.as_shares(rows.labels[rows.labelled])
    return float(np.ptp(rows.label_range) * np.sqrt(unseen_square(shares))) if len(shares) else 0.0
