"""On which rows two systems are compared, and what is missing for a fair comparison.

A run that crashes or times out loses rows, and those are seldom a random part. So an answer that one system gave and
the other did not is unknown, and may be anything in the labels' range (Manski 1989).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ddbias_llm.core.leaderboard.answers import JudgedRows
from ddbias_llm.core.learner import Array, Flags

LEAST_SHARED = 0.5  # Where less of the smaller system's questions are shared, all questions are used, unpaired.
ODD_QUESTIONS = 0.1  # Up to this share of the questions may have equal repeats by accident, where the others do not.


@dataclass(frozen=True)
class Missing:
    """The answers that only one of the two systems has a counterpart for."""

    of_candidate: int = 0  # how many answers it lacks
    of_baseline: int = 0
    share: float = 0.0  # of the whole comparison
    least: float = 0.0  # that they can add to the difference
    most: float = 0.0
    deviation: float = 0.0  # of their share, had other questions been asked


@dataclass(frozen=True)
class Pairing:
    of_candidate: Array  # [rows], the weights of its mean over what both answered
    of_baseline: Array
    is_paired: bool  # whether both are compared on the same questions
    missing: Missing

    @classmethod
    def of(cls, rows: JudgedRows, labels: Array, baseline: int, candidate: int, has_questions: bool) -> Self:
        """`labels` has the label of each row's answer, and `has_questions` says whether the sheet names questions."""
        is_candidate, is_baseline = rows.systems == candidate, rows.systems == baseline
        counts = np.array([np.bincount(rows.questions, is_own) for is_own in (is_candidate, is_baseline)], float)
        is_shared = counts.all(0)
        if is_shared.sum() < LEAST_SHARED * np.count_nonzero(counts, axis=1).min():
            # Systems may have been asked different questions. But where none are named, fewer rows may be lost ones.
            missing = Missing() if has_questions else _shortfall(is_candidate, is_baseline)
            return cls(is_candidate / is_candidate.sum(), is_baseline / is_baseline.sum(), False, missing)

        lacking = _full_repeats(counts) - counts
        lost = (lacking / (lacking + counts).clip(min=1)).max(0)
        kept = is_shared * (1 - lost)
        of_candidate, of_baseline = (
            is_own * (kept / kept.sum() / count.clip(min=1))[rows.questions]
            for is_own, count in zip((is_candidate, is_baseline), counts, strict=True)
        )

        # A lost answer is set against the other system's answers to its question, whose labels may be known.
        shares = lost / counts.any(0).sum()
        against = (shares * (lacking[::-1] > 0) / counts.clip(min=1))[:, rows.questions]
        weights = is_candidate * against[0] - is_baseline * against[1]
        middle = weights @ np.nan_to_num(labels - 0.5)
        reach = (shares.sum() + np.abs(weights[np.isnan(labels)]).sum()) / 2
        answers = np.ceil(lacking.sum(1)).astype(int).tolist()
        ends = float(middle - reach), float(middle + reach)
        missing = Missing(answers[0], answers[1], float(shares.sum()), *ends, float(np.linalg.norm(shares)))
        return cls(of_candidate, of_baseline, True, missing)


def _full_repeats(counts: Array) -> Array:
    """Return how many answers each system would have given to each question [systems, questions] without a loss.

    One system may have been run more often than the other, which shows in nearly all of their questions alike.
    """
    candidate, baseline = counts
    is_shared = counts.all(0)
    usual = np.quantile(
        candidate[is_shared] / baseline[is_shared], [ODD_QUESTIONS, 1 - ODD_QUESTIONS], method="nearest"
    )
    ratio = np.clip(1, *usual)
    by_the_other = np.round([baseline * ratio, candidate / ratio]).clip(min=counts.any(0))
    return np.maximum(counts, by_the_other)


def _shortfall(is_candidate: Flags, is_baseline: Flags) -> Missing:
    """Take the rows by which one system falls short of the other as lost."""
    sizes = int(is_candidate.sum()), int(is_baseline.sum())
    full = max(sizes)
    share = 1 - min(sizes) / full
    return Missing(full - sizes[0], full - sizes[1], share, -share, share, float(np.sqrt(share / full)))
