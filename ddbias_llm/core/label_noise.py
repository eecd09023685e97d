"""How noisy each system's labels are around their fitted values, and how far related rows err together.

Labels are shares of the range. A dispersion is a label's variance over that of a yes or no with the same mean, and is
estimated from squared errors as in a quasi-binomial model (Wedderburn 1974). The design effect is Kish's (1965).
"""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Array, Indices

PRIOR_LABELS = 8  # A system's dispersion starts as the common one, as if so many of its labels had shown it.
LARGEST_STEP = 0.25  # that labels are taken to have between their values
KNOWN_FREEDOM = 1e6  # of a dispersion that needs no estimate
TINY = 1e-12


class LabelNoise(NamedTuple):
    common_dispersion: float
    dispersions: Array  # [systems]
    freedom: Array  # [systems], of those
    design_effect: float  # by how much related rows of one system raise the variance of its mean
    group_deviation: float  # that groups which span systems add to every system's mean
    group_freedom: int

    @classmethod
    def of(cls, labels: Array, fitted: Array, systems: Indices, groups: Indices, system_count: int) -> Self:
        errors = labels - fitted
        by_cell = pd.Series(errors).groupby([systems, groups]).sum()  # A cell is one system's rows in one group.
        by_group = by_cell.groupby(level=1).sum()
        cell_squares, group_squares = (by_cell**2).sum(), (by_group**2).sum()
        design_effect = max(cell_squares / max(errors @ errors, TINY), 1)
        group_deviation = np.sqrt(max(group_squares - cell_squares, 0)) / len(labels)
        group_freedom = max(len(by_group) - 1, 1)

        common, dispersions, freedom = _dispersions(labels, fitted, systems, system_count)
        return cls(common, dispersions, freedom, design_effect, group_deviation, group_freedom)


def _dispersions(labels: Array, fitted: Array, systems: Indices, system_count: int) -> tuple[float, Array, Array]:
    """Return the common dispersion, each system's, and the degrees of freedom of each system's."""
    if np.isin(labels, (0, 1)).all():
        return 1.0, np.ones(system_count), np.full(system_count, KNOWN_FREEDOM)
    counts = np.bincount(systems, minlength=system_count)
    squared_errors = np.bincount(systems, (labels - fitted) ** 2, system_count)
    binomial_variances = np.bincount(systems, fitted * (1 - fitted), system_count)
    freedom = (counts - 1).clip(min=0)
    all_freedom = max(freedom.sum(), 1)

    # Labels that all agree with the predictions have only missed the errors, so one of the smallest step is added.
    smallest_step = np.diff(np.unique(np.r_[labels, 0, 1])).min()
    step = min(smallest_step, LARGEST_STEP) if freedom.any() else LARGEST_STEP
    common = min((squared_errors.sum() + step**2) / binomial_variances.sum() * len(labels) / all_freedom, 1.0)

    pearson = squared_errors * counts / binomial_variances.clip(min=TINY)
    dispersions = (pearson + PRIOR_LABELS * common) / (freedom + PRIOR_LABELS)
    return common, dispersions, np.minimum(freedom + PRIOR_LABELS, all_freedom)
