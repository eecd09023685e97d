"""The shares of classes in the parts of a sheet, such as its systems, and the differences between two parts.

Each part gets the estimator of `correction/shares.py`, from its own rows and labels. The interval of a difference is
put together from the two parts' intervals and their correlation, as in Newcombe (1998), so that it stays honest for a
rare class.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtri

from ddbias_llm.correction.shares import LabelledErrors, Shares, best_reliance
from ddbias_llm.learner import Array, Flags, Indices
from ddbias_llm.stats.sampling import Sampling
from ddbias_llm.variance import TINY, group_totals

NO_CLASS = -1  # in the place of a label or an answer that a row lacks


class PartShares(NamedTuple):
    """The shares in one part. `below` and `above` are the two sides of their intervals, as arrays [classes]."""

    share: Array
    below: Array
    above: Array
    # How much further the rows for which no label counts can move each share. Unlike chance, that adds up in full.
    room_below: Array
    room_above: Array
    questions: Indices  # of the part's rows, each once
    influences: Array  # [questions, classes], each question's part in the error of the shares

    @property
    def with_ends(self) -> Shares:
        lower, upper = self.share - self.below - self.room_below, self.share + self.above + self.room_above
        return Shares(self.share, lower.clip(0, 1), upper.clip(0, 1))


@dataclass(frozen=True)
class ClassifiedRows:
    """All rows of a sheet, with the probabilities of the classes and a few labels."""

    probabilities: Array  # [rows, classes]; a labelled row's come from a fit that has not seen its label
    labels: Indices  # positions among the classes, or `NO_CLASS`
    questions: Indices  # Rows with the same code may be correlated.
    sampling: Sampling

    @cached_property
    def is_labelled(self) -> Flags:
        return self.labels != NO_CLASS

    @cached_property
    def reliance(self) -> float:
        """The weight on the probabilities. It is learned from all labels, since a part has few."""
        labelled = np.flatnonzero(self.is_labelled)
        weights = self.sampling.weights(self.is_labelled)[labelled]
        return best_reliance(self.probabilities[labelled], self._outcomes(labelled), weights)

    def shares_in(self, rows: Indices, level: float, is_finite: bool) -> PartShares:
        """Estimate the shares among some rows. Unless those are a finite population, they stand for others like them.

        Rows for which no label counts enter with their probabilities, and the intervals allow for any class there.
        """
        is_unknown = self.sampling.among(rows).is_unknown(self.is_labelled[rows])
        part = is_unknown.mean()
        guess = self.probabilities[rows[is_unknown]].sum(0) / len(rows)
        if is_unknown.all():
            nothing = np.zeros_like(guess)
            return PartShares(guess, nothing, nothing, guess, 1 - guess, rows[:0], np.zeros((0, len(guess))))
        (share, lower, upper), questions, influences = self._known_shares(rows[~is_unknown], level, is_finite)
        sides = (1 - part) * (share - lower), (1 - part) * (upper - share)
        return PartShares((1 - part) * share + guess, *sides, guess, part - guess, questions, (1 - part) * influences)

    def _known_shares(self, rows: Indices, level: float, is_finite: bool) -> tuple[Shares, Indices, Array]:
        probabilities, is_labelled = self.probabilities[rows], self.is_labelled[rows]
        questions, codes = np.unique(self.questions[rows], return_inverse=True)
        weights = self.sampling.among(rows).weights(is_labelled)[is_labelled]
        outcomes = self._outcomes(rows[is_labelled])
        errors = LabelledErrors.of(probabilities[is_labelled], outcomes, codes[is_labelled], weights, self.reliance)

        predicted = probabilities.mean(0)
        unlabelled = max(1 - weights.sum() / (weights @ weights), 0) if is_finite else 1
        influences = (0 if is_finite else self.reliance) * (probabilities - predicted) / len(rows)
        influences[is_labelled] += np.sqrt(unlabelled) * errors.influences
        totals = group_totals(influences, codes)
        return errors.shares(predicted, (totals**2).sum(0), level, unlabelled), questions, totals

    def _outcomes(self, labelled: Indices) -> Array:
        return 1.0 * (self.labels[labelled, None] == np.arange(self.probabilities.shape[1]))


def share_differences(parts: Sequence[PartShares], level: float) -> Array:
    """Return each part's shares less those of each later part, and the ends of their intervals.

    The array is [3, pairs, classes], with the pairs in the order of `numpy.triu_indices`.
    """
    share, below, above, room_below, room_above = np.stack([part[:5] for part in parts], axis=1)
    a, b = np.triu_indices(len(parts), 1)

    # Parts that answer the same questions err together. Doubt that the labels do not show is taken to be unrelated.
    variances, covariances = _covariances(parts, a, b)
    deviations = np.maximum(np.sqrt(variances), (below + above) / 2 / ndtri((1 + level) / 2))
    correlations = covariances / (deviations[a] * deviations[b]).clip(min=TINY)

    def margin(one: Array, other: Array) -> Array:
        return np.sqrt((one**2 + other**2 - 2 * correlations * one * other).clip(min=0))

    difference = share[a] - share[b]
    lower = difference - margin(below[a], above[b]) - room_below[a] - room_above[b]
    upper = difference + margin(above[a], below[b]) + room_above[a] + room_below[b]
    return np.array([difference, lower, upper]).clip(-1, 1)


def _covariances(parts: Sequence[PartShares], a: Indices, b: Indices) -> tuple[Array, Array]:
    """Return the variances [parts, classes], and the covariances [pairs, classes] between the parts `a` and `b`."""
    owners = np.repeat(np.arange(len(parts)), [len(part.questions) for part in parts])
    questions = np.concatenate([part.questions for part in parts])
    shape = len(parts), questions.max(initial=0) + 1
    variances, covariances = [], []
    for influences in np.concatenate([part.influences for part in parts]).T:
        by_question = sparse.csr_array((influences, (owners, questions)), shape=shape)
        products = (by_question @ by_question.T).toarray()
        variances.append(products.diagonal())
        covariances.append(products[a, b])
    return np.transpose(variances), np.transpose(covariances)
