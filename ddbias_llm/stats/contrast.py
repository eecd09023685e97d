"""The difference between two systems, as a weighted sum of the labels of distinct answers.

An answer that both systems gave has no weight, so only the answers in which they differ need labels.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ddbias_llm.learner import Array, Flags, Indices
from ddbias_llm.stats.answers import DistinctAnswers, JudgedRows
from ddbias_llm.stats.sampling import Pool, Sampling

# The contrast


CANDIDATE, BASELINE = 0, 1  # the sides of the answers that only one of them gave
FIRST_OTHER = 2  # The sides from here on hold the answers that have no weight, by their authors.
LEAST_LABELS = 3  # that were drawn in a stratum, before they stand for its other answers
# The chance that random labels in a sheet's own column are taken to be picked by the score. It is high, since that
# mistake only costs labels, while the opposite one can pass a worse candidate.
FALSE_BANDING = 0.1


@dataclass(frozen=True)
class Missing:
    """The answers that only one of the two systems has a counterpart for."""

    of_candidate: int = 0  # how many answers it lacks
    of_baseline: int = 0
    share: float = 0.0  # of the whole comparison
    least: float = 0.0  # that they can add to the difference
    most: float = 0.0
    deviation: float = 0.0  # of their share, had other questions been asked


@dataclass(frozen=True, kw_only=True)
class Contrast:
    """The candidate's mean less the baseline's, as `weights @ labels + constant`.

    Arrays have an entry for each answer that has a weight or a label, and labels are shares of their range.
    """

    weights: Array
    constant: float  # that is added to the weighted sum
    sides: Indices
    sampling: Sampling  # whose strata divide the sides
    labels: Array
    scores: Array  # [answers, judges], with the audited judge first
    lengths: Array
    rater_loadings: Array
    questions: Indices
    positions: Indices  # of one row that gives the answer
    question_weights: Array  # [questions], of those in which the two are compared, also where they agree
    is_paired: bool = True  # whether both are compared on the same questions
    missing: Missing = field(default_factory=Missing)  # The weights are those of the rest.

    @classmethod
    def of_answers(
        cls, rows: JudgedRows, pools: Sequence[Pool], baseline: int, candidate: int, has_questions: bool = True
    ) -> Self:
        """Make the candidate's mean label less the baseline's. `has_questions` says whether the sheet names those."""
        answers = DistinctAnswers.of(rows)
        pairing = Pairing.of(rows, answers.labels[rows.answers], baseline, candidate, has_questions)
        weights = answers.copies.T @ (pairing.of_candidate - pairing.of_baseline)
        weights[np.isclose(weights, 0, atol=1e-14)] = 0

        # The row that stands for an answer is one of the two systems', if they gave it.
        own_first = np.argsort(~np.isin(rows.systems, [baseline, candidate]), kind="stable")
        positions = own_first[np.unique(rows.answers[own_first], return_index=True)[1]]
        sides = np.select([weights > 0, weights < 0], [CANDIDATE, BASELINE], FIRST_OTHER + rows.systems[positions])
        question_weights = np.bincount(rows.questions, pairing.of_candidate + pairing.of_baseline) / 2
        pools = list(_each_system_apart(pools, rows.systems))
        contrast = cls._of(answers, pools, weights, 0.0, sides, positions, question_weights)
        return replace(contrast, is_paired=pairing.is_paired, missing=pairing.missing)

    @classmethod
    def of_matches(
        cls, rows: JudgedRows, pools: Sequence[Pool], opponents: Indices, baseline: int, candidate: int
    ) -> Self:
        """Make the candidate's win rate in its matches with the baseline, less the baseline's.

        A row's `systems` is its first side and `opponents` its second, which a high label favours.
        """
        is_turned = (rows.systems == candidate) & (opponents == baseline)
        is_match = is_turned | ((rows.systems == baseline) & (opponents == candidate))
        sign = np.where(is_turned, -1, 1)
        others = pd.DataFrame(rows.other_scores)
        middles = np.nan_to_num(((others.min() + others.max()) / 2).to_numpy(float))
        oriented = replace(
            rows,
            labels=0.5 + sign * (rows.labels - 0.5),
            scores=0.5 + sign * (rows.scores - 0.5),
            other_scores=sign[:, None] * (rows.other_scores - middles),
            lengths=sign * rows.lengths,
            rater_loadings=sign[:, None] * rows.rater_loadings,
            answers=np.arange(len(sign)),
        )
        shares = is_match / is_match.sum()
        sides = np.where(is_match, CANDIDATE, FIRST_OTHER)
        question_weights = np.bincount(rows.questions, shares).astype(float)
        return cls._of(DistinctAnswers.of(oriented), pools, 2 * shares, -1.0, sides, oriented.answers, question_weights)

    @classmethod
    def _of(
        cls,
        answers: DistinctAnswers,
        pools: Sequence[Pool],
        weights: Array,
        constant: float,
        sides: Indices,
        positions: Indices,
        question_weights: Array,
    ) -> Self:
        """Keep the answers that have a weight or a label, and find which labels stand for which of them."""
        rows, labels = answers.rows, answers.labels
        kept = (weights != 0) | ~np.isnan(labels)
        scores = answers.mean_of(np.column_stack([rows.scores, rows.other_scores]))[kept]
        places = np.where(weights != 0, np.cumsum(kept) - 1, -1)[rows.answers]
        sampling = Sampling.of(list(_of_answers(pools, places, ~np.isnan(rows.labels))), sides[kept])
        return cls(
            weights=weights[kept],
            constant=constant,
            sides=sides[kept],
            sampling=sampling.banded(scores[:, 0], FALSE_BANDING, answers.questions[kept]),
            labels=labels[kept],
            scores=scores,
            lengths=answers.mean_of(rows.lengths)[kept],
            rater_loadings=answers.rater_loadings[kept],
            questions=answers.questions[kept],
            positions=positions[kept],
            question_weights=question_weights,
        )

    @property
    def is_drawn(self) -> Flags:
        """Whether an answer's label stands for the unlabelled answers of its stratum."""
        return self.sampling.is_drawn & self.is_labelled

    @property
    def is_skipped(self) -> Flags:
        return self.sampling.is_skipped & ~self.is_labelled

    @cached_property
    def is_unknown(self) -> Flags:
        """Whether an answer has no label, and too few stand for it."""
        return ~self.is_labelled & (self.total_by_stratum(self.is_drawn) < LEAST_LABELS)[self.sampling.strata]

    @property
    def is_labelled(self) -> Flags:
        return ~np.isnan(self.labels)

    @property
    def judged(self) -> Array:
        """The audited judge's scores. An answer without one gets the mean."""
        scores = self.scores[:, 0]
        return np.nan_to_num(scores, nan=0.5 if np.isnan(scores).all() else float(np.nanmean(scores)))

    @property
    def judge_difference(self) -> float:
        return float(self.weights @ self.judged + self.constant)

    @property
    def pools(self) -> list[Indices]:
        """For each system that has any, the baseline first, a row of every answer that differs."""
        return [self.positions[self.sides == side] for side in (BASELINE, CANDIDATE) if side in self.sides]

    def total_by_side(self, values: Array | Flags) -> Array:
        """Add up some values over the candidate's own answers, and over the baseline's."""
        return np.bincount(self.sides, values, FIRST_OTHER)[:FIRST_OTHER].astype(float)

    def total_by_stratum(self, values: Array | Flags) -> Array:
        return np.bincount(self.sampling.strata, values).astype(float)

    def with_skipped_as(self, favouring_candidate: bool) -> Self:
        """Give each skipped answer the label that is best or worst for the candidate, as if a rater had."""
        is_skipped = self.is_skipped & ~self.is_unknown
        labels = np.where(is_skipped, (self.weights > 0) == favouring_candidate, self.labels)
        return replace(self, labels=labels, sampling=replace(self.sampling, is_drawn=self.is_drawn | is_skipped))


def _each_system_apart(pools: Sequence[Pool], systems: Indices) -> Iterator[Pool]:
    """Split the assumed pools by system, since people may have labelled some systems more than others."""
    for pool in pools:
        if pool.origin == "record":
            yield pool
            continue
        for system in np.unique(systems[pool.drawn]):
            members, drawn, skipped = (
                rows[systems[rows] == system] for rows in (pool.members, pool.drawn, pool.skipped)
            )
            yield Pool(members, drawn, pool.origin, skipped)


def _of_answers(pools: Sequence[Pool], places: Indices, is_labelled: Flags) -> Iterator[Pool]:
    """Turn pools of rows into pools of answers. `places` has each row's answer, or -1 if that has no weight.

    Rounds with the same members become one pool. A file without a record cannot show its pool, so its labels count
    for their own answers only.
    """
    rounds = defaultdict(list)
    for pool in pools:
        if pool.origin != "file":
            rounds[pool.origin, pool.members.tobytes()].append(pool)
    for (origin, _), alike in rounds.items():
        drawn, skipped = (
            np.concatenate([pool.drawn for pool in alike]),
            np.concatenate([pool.skipped for pool in alike]),
        )
        parts = alike[0].members, drawn[is_labelled[drawn]], skipped
        members, drawn, skipped = (np.unique(places[rows][places[rows] >= 0]) for rows in parts)
        if len(drawn) + len(skipped):
            yield Pool(members, drawn, origin, skipped)


# The rows on which the two are compared

LEAST_SHARED = 0.5  # Where less of the smaller system's questions are shared, all questions are used, unpaired.
ODD_QUESTIONS = 0.1  # Up to this share of the questions may have equal repeats by accident, where the others do not.


@dataclass(frozen=True)
class Pairing:
    """On which rows two systems are compared, and what is missing for a fair comparison.

    A run that crashes or times out loses rows, and those are seldom a random part. So an answer that one system gave
    and the other did not is unknown, and may be anything in the labels' range (Manski 1989).
    """

    of_candidate: Array  # [rows], the weights of its mean over what both answered
    of_baseline: Array
    is_paired: bool  # whether both are compared on the same questions
    missing: Missing

    @classmethod
    def of(cls, rows: JudgedRows, labels: Array, baseline: int, candidate: int, has_questions: bool) -> Self:
        """Pair two systems by their questions.

        `labels` has the label of each row's answer, and `has_questions` says whether the sheet names questions.
        """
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


# The judge's record

LEAST_RECORD_LABELS = 5  # of a system that counts
LEAST_SYSTEMS = 3


class Record(NamedTuple):
    """The judge's record on earlier systems, which says how far to trust it on a new one before that has labels."""

    systems: int
    miss: float  # the root mean square of the judge's errors in their differences, with the labels' noise left in


def judges_record(rows: JudgedRows, candidate: int) -> Record | None:
    """Measure the judge's record on the systems other than the candidate. Return None if too few have labels."""
    errors = pd.Series(rows.scores - rows.labels).groupby(rows.systems).agg(["mean", "count"]).drop(candidate)
    means = errors.loc[errors["count"] >= LEAST_RECORD_LABELS, "mean"]
    return Record(len(means), float(np.sqrt(2) * means.std())) if len(means) >= LEAST_SYSTEMS else None
