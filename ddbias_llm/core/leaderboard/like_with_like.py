"""Means of systems that did not all answer the same questions.

A system that skipped the hard questions has a flattering mean. So a value is taken to be its system's effect plus its
question's, fitted by least squares, and the system's mean is that over all questions. These are least-squares means
(Searle, Speed and Milliken 1980). They are linear in the values, so they are given as weights.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ddbias_llm.core.leaderboard.answers import averaging, indicators, scaled_rows
from ddbias_llm.core.learner import Array, Flags, Indices

LEAST_SHARED = 0.5  # of a system's questions that others must have answered, for those to show how hard they are
MANY_SKIPPED = 0.15  # A system that lacks a greater share of the questions is always adjusted.
SMALL_ADJUSTMENT = 0.02  # of the range; one that lacks fewer is adjusted if that moves its mean by more
MAX_WEIGHTS = 20_000_000  # systems times rows; beyond that the means are not adjusted


class Weighting(NamedTuple):
    weights: sparse.csr_array  # [systems, rows]
    answered: Array  # the share of the questions, for each system
    is_unlike: Flags  # whether a system's own rows would be unfair to it or to the others
    is_adjusted: bool  # whether the weights make up for that


def like_with_like(systems: Indices, questions: Indices, values: Array) -> Weighting:
    """Weight the rows for each system's mean. The `values` only decide whether a few missing questions matter."""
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
    sizes = counts.sum(1)
    shares = scaled_rows(counts, 1 / sizes)  # of each question's rows that each system has
    # The systems' effects are fitted to the values less their questions' means.
    centred_systems = (indicators(systems) - shares[questions]).T.toarray()
    information = np.diag(counts.sum(0)) - (counts.T @ shares).toarray()
    effects = np.linalg.pinv(information, rcond=1e-10, hermitian=True) @ centred_systems
    mean_of_questions = 1 / (len(sizes) * sizes[questions])
    weights = effects - shares.mean(0) @ effects + mean_of_questions
    return np.where(np.abs(weights) < 1e-12, 0, weights)
