"""The labelled rows by answer and by label, laid out so that the cells that agree add up to the stated agreement."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ddbias_llm.learner import Array, Flags, Indices


class Tally(NamedTuple):
    """Each table has a row for each answer and a column for each label."""

    counts: pd.DataFrame
    shares: Array  # of all rows, with each label weighted by the rows that it stands for
    agrees: Flags

    @classmethod
    def of(cls, answers: pd.Categorical, labels: pd.DataFrame, agrees: Flags, weights: Array | None) -> Self:
        """Count some rows. `labels` says which part of each row counts for each of its columns."""
        said = np.eye(len(answers.categories))[answers.codes].T
        totals = (said if weights is None else said * weights) @ labels.to_numpy(float)
        counts = pd.DataFrame(said @ labels.to_numpy(float), answers.categories, labels.columns)
        return cls(counts, totals / (totals.sum() or 1), agrees)

    @classmethod
    def of_classes(cls, classes: pd.Index, answers: Indices, labels: Indices, weights: Array | None) -> Self:
        """Count answers and labels that are positions among the `classes`."""
        same = np.eye(len(classes), dtype=bool)
        return cls.of(
            pd.Categorical.from_codes(answers, classes), pd.DataFrame(same[labels], None, classes), same, weights
        )

    @property
    def agreement(self) -> float:
        return float(self.shares[self.agrees].sum())

    @property
    def is_weighted(self) -> bool:
        """Whether the shares differ from the counts' own."""
        return not np.allclose(self.shares * self.counts.to_numpy().sum(), self.counts)
