"""A leaderboard's rows, and the distinct answers among them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from ddbias_llm.core.learner import Array, Flags, Indices
from ddbias_llm.core.sampling import Sampling


@dataclass(frozen=True, kw_only=True)
class JudgedRows:
    """Each array has an entry for each row, with NaN for what is not known. Codes count from 0."""

    labels: Array  # as shares of their range
    scores: Array  # the judge's, as shares of that range
    other_scores: Array  # [rows, further judges], each on its own scale
    lengths: Array
    traits: Array  # [rows, traits], anything else by which the judge may be biased
    systems: Indices
    questions: Indices  # Rows of one question may err together.
    answers: Indices  # Rows with equal codes give the same answer to the same question.
    rater_loadings: Array  # [rows, factors]; the raters add these times standard normal numbers to the labels
    nesting: Indices | None = None  # [rows, 2], the slice and the true system, where the `systems` are their cells


class Reach(NamedTuple):
    """What the labels stand for. Each array has an entry for each row."""

    is_drawn: Flags  # whether a row's label says anything about other answers
    is_unknown: Flags  # whether no label counts for a row
    # A system's largest stratum with labels is part 0, as are those without. Each of its others has a code of its own.
    parts: Indices

    @classmethod
    def of(cls, sampling: Sampling, systems: Indices, is_labelled: Flags, is_unknown: Flags) -> Self:
        strata, is_drawn = sampling.strata, sampling.is_drawn & is_labelled
        sizes = np.bincount(strata) * (np.bincount(strata, is_drawn) > 0)
        largest = strata[pd.Series(sizes[strata]).groupby(systems).transform("idxmax").to_numpy()]
        is_apart = (sizes[strata] > 0) & (strata != largest)
        parts = np.zeros(len(strata), int)
        parts[is_apart] = 1 + pd.factorize(strata[is_apart])[0]
        # The model needs some labels. If none was drawn, it only gives the figures, and the intervals ignore it.
        return cls(is_drawn if is_drawn.any() else is_labelled, is_unknown, parts)


@dataclass(frozen=True)
class Answers:
    """The distinct answers. One that several systems gave has one label, and belongs in part to each of them."""

    rows: JudgedRows
    copies: sparse.csr_array  # [rows, answers], 1 where a row gives that answer
    authors: sparse.csr_array  # [answers, systems], the share of an answer's rows that each system has
    questions: Indices

    @classmethod
    def of(cls, rows: JudgedRows) -> Self:
        copies = indicators(rows.answers)
        authors = averaging(rows.answers) @ indicators(rows.systems)
        _, first_rows = np.unique(rows.answers, return_index=True)
        return cls(rows, copies, authors, rows.questions[first_rows])

    def __len__(self) -> int:
        return len(self.questions)

    @property
    def counts(self) -> Array:
        """In how many rows each answer is given."""
        return self.copies.sum(0)

    @property
    def labels(self) -> Array:
        return self.mean_of(self.rows.labels)

    @property
    def is_labelled(self) -> Flags:
        return ~np.isnan(self.labels)

    @property
    def rater_loadings(self) -> Array:
        is_unlabelled = np.isnan(self.rows.labels)[:, None]
        return np.nan_to_num(self.mean_of(np.where(is_unlabelled, np.nan, self.rows.rater_loadings)))

    def mean_of(self, values: Array) -> Array:
        """Average the known values of each answer's rows. The mean of none is NaN."""
        is_known = ~np.isnan(values)
        totals = self.copies.T @ np.where(is_known, values, 0)
        counts = self.copies.T @ is_known.astype(float)
        return totals / np.where(counts > 0, counts, np.nan)


def indicators(codes: Indices, count: int = 0) -> sparse.csr_array:
    """Return a matrix [rows, codes] that has a 1 at each row's code, and at least `count` columns."""
    shape = len(codes), max(count, codes.max(initial=-1) + 1)
    return sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)), shape=shape)


def averaging(codes: Indices, count: int | None = None) -> sparse.csr_array:
    """Return a matrix [codes, rows] that averages the rows of each of `count` codes."""
    sizes = np.bincount(codes, minlength=count or 0)
    return sparse.csr_array((1 / sizes[codes], (codes, np.arange(len(codes)))), shape=(len(sizes), len(codes)))


def scaled_rows(matrix: sparse.csr_array, factors: Array) -> sparse.csr_array:
    return sparse.csr_array(sparse.diags_array(factors) @ matrix)
