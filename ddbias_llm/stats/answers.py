"""A sheet's rows as arrays, the distinct answers among them, and weights that compare systems fairly."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ddbias_llm.learner import Array, Flags, Indices
from ddbias_llm.stats.sampling import Sampling
from ddbias_llm.variance import TINY, averaging, indicators, scaled_rows


@dataclass(frozen=True, kw_only=True)
class JudgedRows:
    """The rows of a sheet, as the models of systems' means and differences take them.

    Each array has an entry for each row, with NaN for what is not known. Codes count from 0.
    """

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


class LabelReach(NamedTuple):
    """Which rows the labels stand for. Each array has an entry for each row."""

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
class DistinctAnswers:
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
        """The number of rows that give each answer."""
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


# Systems that did not all answer the same questions

LEAST_SHARED = 0.5  # of a system's questions that others must have answered, for those to show how hard they are
MANY_SKIPPED = 0.15  # A system that lacks a greater share of the questions is always adjusted.
SMALL_ADJUSTMENT = 0.02  # of the range; one that lacks fewer is adjusted if that moves its mean by more
MAX_WEIGHTS = 20_000_000  # systems times rows; beyond that the means are not adjusted


class Weighting(NamedTuple):
    """The weights that make each system's mean of the rows."""

    weights: sparse.csr_array  # [systems, rows]
    answered: Array  # the share of the questions, for each system
    is_unlike: Flags  # whether a system's own rows would be unfair to it or to the others
    is_adjusted: bool  # whether the weights make up for that


def like_with_like(systems: Indices, questions: Indices, values: Array) -> Weighting:
    """Weight the rows for each system's mean, allowing for the questions that it did not answer.

    A system that skipped the hard questions has a flattering mean. So a value is taken to be its system's effect plus
    its question's, fitted by least squares, and the system's mean is that over all questions. These are least-squares
    means (Searle, Speed and Milliken 1980). They are linear in the values, so they are given as weights. The `values`
    only decide whether a few missing questions matter.
    """
    own_rows = averaging(systems)
    counts = sparse.csr_array(indicators(questions).T @ indicators(systems))  # [questions, systems]
    has_answered = (counts > 0).astype(float)
    answered = has_answered.mean(0)
    shared = has_answered.T @ (has_answered.sum(1) > 1) / has_answered.sum(0)
    can_be_adjusted = (answered < 1) & (shared >= LEAST_SHARED)
    is_unlike = can_be_adjusted & (answered < 1 - MANY_SKIPPED)

    is_connected = connected_components(has_answered.T @ has_answered)[0] == 1
    if not (can_be_adjusted.any() and is_connected and len(systems) * len(answered) <= MAX_WEIGHTS):
        return Weighting(own_rows, answered, is_unlike, is_adjusted=False)
    adjusted = _least_squares_weights(systems, questions, counts)
    is_unlike |= can_be_adjusted & (np.abs(adjusted @ values - own_rows @ values) > SMALL_ADJUSTMENT)
    if not is_unlike.any():
        return Weighting(own_rows, answered, is_unlike, is_adjusted=False)
    return Weighting(sparse.csr_array(adjusted), answered, is_unlike, is_adjusted=True)


def like_with_like_in_slices(cells: Indices, questions: Indices, values: Array, slices: Indices) -> sparse.csr_array:
    """Return the weights [cells, rows] that compare the systems of each slice on that slice's questions."""
    parts = []
    for code in np.unique(slices):
        rows = np.flatnonzero(slices == code)
        own_cells, systems = np.unique(cells[rows], return_inverse=True)
        _, own_questions = np.unique(questions[rows], return_inverse=True)
        weights = like_with_like(systems, own_questions, values[rows]).weights.tocoo()
        parts.append((weights.data, own_cells[weights.row], rows[weights.col]))
    data, *places = map(np.concatenate, zip(*parts, strict=True))
    return sparse.csr_array((data, tuple(places)))


def _least_squares_weights(systems: Indices, questions: Indices, counts: sparse.csr_array) -> Array:
    """Return the weights [systems, rows] of the least-squares means. `counts` [questions, systems] counts rows."""
    sizes = counts.sum(1)
    shares = scaled_rows(counts, 1 / sizes)  # of each question's rows that each system has
    # The systems' effects are fitted to the values less their questions' means.
    information = np.diag(counts.sum(0)) - (counts.T @ shares).toarray()
    effects = np.linalg.pinv(information, rcond=1e-10, hermitian=True)
    effects -= shares.mean(0) @ effects
    weights = effects @ indicators(systems).T
    weights -= (effects @ shares.T)[:, questions]
    weights += 1 / (len(sizes) * sizes[questions])  # the mean of the questions
    weights[np.abs(weights) < TINY] = 0
    return weights
