"""The rows of a sheet that have a score, with all that an audit's statistics need of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.data.stand_ins import STAND_IN

BLIND = "blind"  # the prediction of a fit that does not know the systems


@dataclass(frozen=True)
class Judged:
    positions: Indices  # in the sheet
    # first_pass, prediction, BLIND, far, STAND_IN and the `traits`. The predictions of labelled rows are held out.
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
    def scores(self) -> Array:
        """The audited judge's own score of each row, which is NaN where other judges stood in for it."""
        return self.measures["first_pass"].mask(self.measures[STAND_IN] == 1).to_numpy()

    @property
    def errors(self) -> Array:
        """By how much the judge overrates each row, which is NaN unless the row has its score and a label."""
        return self.scores - self.labels

    @property
    def compared(self) -> Indices:
        """The rows in which the judge's error is known."""
        return np.flatnonzero(~np.isnan(self.errors))

    @property
    def paired(self) -> bool:
        return self.sides.shape[1] == 2

    @property
    def strata(self) -> Indices:
        """Within which labels are drawn at random."""
        return pd.factorize(self.sides.min(1) * len(self.names) + self.sides.max(1))[0]
