"""The rows of a sheet that have a score, with all that an audit's statistics need of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Array, Indices

BLIND = "blind"  # the prediction of a fit that does not know the systems


@dataclass(frozen=True)
class Judged:
    positions: Indices  # in the sheet
    # first_pass, prediction, BLIND, far and the `traits`. The predictions of labelled rows are held out.
    measures: pd.DataFrame
    traits: Sequence[str]  # of the texts, length first
    labels: Array  # NaN in most rows
    sides: Indices  # [rows, 1 or 2], each row's system or pair of systems, among the `names`
    names: Sequence[Any]
    groups: Indices
    clusters: Indices  # the groups, or failing those the contexts
    lost_share: float  # of the sheet's rows, that have no score

    @property
    def labelled(self) -> Indices:
        return np.flatnonzero(~np.isnan(self.labels))

    @property
    def errors(self) -> Array:
        """By how much the judge overrates each labelled row."""
        return self.measures["first_pass"].to_numpy() - self.labels

    @property
    def paired(self) -> bool:
        return self.sides.shape[1] == 2

    @property
    def strata(self) -> Indices:
        """Within which labels are drawn at random."""
        return pd.factorize(self.sides.min(1) * len(self.names) + self.sides.max(1))[0]
