"""The difference between two systems, as a weighted sum of the labels of distinct answers.

An answer that both systems gave has no weight, so only the answers in which they differ need labels.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from ddbias_llm.core.leaderboard.answers import Answers, JudgedRows, indicators
from ddbias_llm.core.learner import Array, Flags, Indices

CANDIDATE, BASELINE = 0, 1  # the strata of the answers that only one of them gave
FIRST_OTHER = 2  # The strata from here on hold labels that were drawn for something else.
LEAST_SHARED = 0.5  # Where less of the smaller system's questions are shared, all questions are used, unpaired.


@dataclass(frozen=True, kw_only=True)
class Contrast:
    """Arrays have an entry for each answer that has a weight or a label, and labels are shares of their range."""

    weights: Array
    constant: float  # that is added to the weighted sum
    # A stratum's labels are a random draw of its answers. A label from elsewhere is known, but stands for no others.
    strata: Indices
    labels: Array
    scores: Array  # [answers, judges], with the audited judge first
    lengths: Array
    rater_loadings: Array
    questions: Indices
    positions: Indices  # of one row that gives the answer
    question_weights: Array  # [questions], of those in which the two are compared, also where they agree
    is_paired: bool  # whether both are compared on the same questions
    left_out: int  # questions that only one of them answered

    @classmethod
    def of_answers(cls, rows: JudgedRows, baseline: int, candidate: int) -> Self:
        """Make the candidate's mean label less the baseline's."""
        is_baseline, is_candidate = rows.systems == baseline, rows.systems == candidate
        asked = np.unique(rows.questions[is_baseline]), np.unique(rows.questions[is_candidate])
        shared = np.intersect1d(*asked)
        is_paired = len(shared) >= LEAST_SHARED * min(map(len, asked))
        is_used = np.isin(rows.questions, shared) | (not is_paired)
        of_candidate = _mean_weights(is_candidate & is_used, rows.questions, is_paired)
        of_baseline = _mean_weights(is_baseline & is_used, rows.questions, is_paired)

        answers = Answers.of(rows)
        weights = answers.copies.T @ (of_candidate - of_baseline)
        weights[np.isclose(weights, 0, atol=1e-14)] = 0
        is_own_label = ~np.isnan(rows.labels) & (is_baseline | is_candidate)
        strata = np.where(weights > 0, CANDIDATE, BASELINE)
        is_other = (weights == 0) | (answers.is_labelled & (answers.copies.T @ is_own_label == 0))
        authors = pd.Series(rows.systems).groupby(rows.answers).first().to_numpy()
        strata[is_other] = FIRST_OTHER + authors[is_other]

        # The row that stands for an answer is one of the two systems', if they gave it.
        own_first = np.argsort(~(is_baseline | is_candidate), kind="stable")
        positions = own_first[np.unique(rows.answers[own_first], return_index=True)[1]]
        question_weights = np.bincount(rows.questions, of_candidate + of_baseline) / 2
        left_out = len(np.union1d(*asked)) - len(shared) if is_paired else 0
        return cls._of(answers, weights, 0.0, strata, positions, question_weights, is_paired, left_out)

    @classmethod
    def of_matches(cls, rows: JudgedRows, opponents: Indices, baseline: int, candidate: int) -> Self:
        """Make the candidate's win rate in its matches with the baseline, less the baseline's.

        A row's `systems` is its first side and `opponents` its second, which a high label favours.
        """
        is_turned = (rows.systems == candidate) & (opponents == baseline)
        is_match = is_turned | ((rows.systems == baseline) & (opponents == candidate))
        sign = np.where(is_turned, -1, 1)
        middles = np.nan_to_num(pd.DataFrame(rows.other_scores).agg(["min", "max"]).mean().to_numpy())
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
        strata = np.where(is_match, CANDIDATE, FIRST_OTHER)
        question_weights = np.bincount(rows.questions, shares).astype(float)
        return cls._of(Answers.of(oriented), 2 * shares, -1.0, strata, oriented.answers, question_weights, True, 0)

    @classmethod
    def _of(
        cls,
        answers: Answers,
        weights: Array,
        constant: float,
        strata: Indices,
        positions: Indices,
        question_weights: Array,
        is_paired: bool,
        left_out: int,
    ) -> Self:
        rows = answers.rows
        kept = (weights != 0) | answers.is_labelled
        return cls(
            weights=weights[kept],
            constant=constant,
            strata=strata[kept],
            labels=answers.labels[kept],
            scores=answers.mean_of(np.column_stack([rows.scores, rows.other_scores]))[kept],
            lengths=answers.mean_of(rows.lengths)[kept],
            rater_loadings=answers.rater_loadings[kept],
            questions=answers.questions[kept],
            positions=positions[kept],
            question_weights=question_weights,
            is_paired=is_paired,
            left_out=left_out,
        )

    @property
    def is_labelled(self) -> Flags:
        return ~np.isnan(self.labels)

    @property
    def in_question(self) -> sparse.csr_array:
        """A matrix [answers, questions] with a 1 at each answer's question."""
        return indicators(self.questions, len(self.question_weights))

    @property
    def judge_difference(self) -> float:
        """The difference by the audited judge alone. An answer without a score gets the mean one."""
        scores = self.scores[:, 0]
        if np.isnan(scores).all():
            return 0.0
        return float(self.weights @ np.where(np.isnan(scores), np.nanmean(scores), scores) + self.constant)

    def total_by_stratum(self, values: Array | Flags) -> Array:
        """Add up some values over the candidate's own answers, and over the baseline's."""
        return np.bincount(self.strata, values, FIRST_OTHER)[:FIRST_OTHER].astype(float)


def _mean_weights(is_own: Flags, questions: Indices, by_question: bool) -> Array:
    """Return the weights of a mean over some rows, in which each row counts alike, or each question."""
    weights = is_own / np.bincount(questions, is_own).clip(min=1)[questions] if by_question else 1.0 * is_own
    return weights / weights.sum()
