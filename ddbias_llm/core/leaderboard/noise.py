"""How noisy each system's labels are around their fitted values.

Labels are shares of the range. A system near an end of it cannot be noisy, so a system's variance starts as a common
dispersion times m (1 - m) at its mean m, as in a quasi-binomial model (Wedderburn 1974). Its own errors then move it.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from ddbias_llm.core.learner import Array

PRIOR_LABELS = 25  # A system's variance starts as the common one, as if so many of its labels had shown that.
CAUTIOUS_PRIOR_LABELS = 2  # the same for its interval, where that makes it wider
END_MARGIN = 0.03  # A system's mean is taken to lie at least this far inside the range.
FIRST_GUESS = 0.2  # of the noise's deviation, and the largest step that labels are taken to have between their values
PILE_POWER = 4  # of the share of labels at the ends, which says how far a rare label may lie from them
UNSEEN_FLIPS = 1.0  # that the intervals allow for among labels of yes and no
LEAST_UNEXPLAINED = 0.1


@dataclass(frozen=True)
class Noise:
    deviation: float  # of a label, over all systems
    system_deviations: Array
    doubts: Array  # by which each system's own errors show it to be noisier than that, or 1
    unexplained: float  # the share of the labels' variance that the fitted values leave
    label_deviation: float  # of the labels themselves
    unseen_square: float  # the squared errors that the labels may have missed, for which the intervals allow

    @classmethod
    def guessed(cls, system_count: int) -> Self:
        return cls(FIRST_GUESS, np.full(system_count, FIRST_GUESS), np.ones(system_count), 1.0, FIRST_GUESS, 0.0)

    @classmethod
    def of(cls, labels: Array, errors: Array, freedom: float, authors: sparse.csr_array, system_means: Array) -> Self:
        """Estimate it from a fit's errors, which have so many degrees of `freedom`. `authors` is [labels, systems]."""
        unseen = _unseen_error(labels) ** 2
        variance = float(errors @ errors + unseen) / (freedom + 1)
        label_variance = (len(labels) * labels.var() + unseen) / len(labels)

        means = system_means.clip(END_MARGIN, 1 - END_MARGIN)
        room = means * (1 - means)
        expected = variance * room / (authors @ room).mean()
        squares = authors.T @ errors**2 * len(labels) / (freedom + 1)
        counts = authors.sum(0)
        variances = (squares + PRIOR_LABELS * expected) / (counts + PRIOR_LABELS)
        own_variances = (squares + CAUTIOUS_PRIOR_LABELS * expected) / (counts + CAUTIOUS_PRIOR_LABELS)
        doubts = np.sqrt(own_variances / variances).clip(min=1)

        unexplained = np.clip(variance / label_variance, LEAST_UNEXPLAINED, 1)
        deviations = np.sqrt(variances)
        return cls(np.sqrt(variance), deviations, doubts, unexplained, np.sqrt(label_variance), unseen_square(labels))


def unseen_square(labels: Array) -> float:
    """Return the sum of the squared errors that an interval allows for, beyond those that the labels show."""
    flips = UNSEEN_FLIPS * np.isin(labels, (0, 1)).mean() ** (2 * PILE_POWER)
    return float(max(_unseen_error(labels) ** 2, flips))


def _unseen_error(labels: Array) -> float:
    """Return the size of one error that the labels may have missed, which is added to those that they show.

    It is the smallest step between labels. But labels that pile up at one end of the range may hide a rare one at the
    other end, so there it grows to the whole range.
    """
    within = labels.clip(0, 1)
    smallest_step = np.diff(np.unique(np.r_[within, 0, 1])).min() if len(labels) > 1 else FIRST_GUESS
    piled = max(np.mean(within == 0), np.mean(within == 1))
    return float(max(min(smallest_step, FIRST_GUESS), piled**PILE_POWER, FIRST_GUESS / np.sqrt(len(labels))))
