"""How well several raters agree, which sets a floor to any error that is measured against them.

The model is that each rating is the row's true label plus independent noise of one size. The difference of two ratings
then has √2 times that noise, and the mean of k ratings has 1/√k of it.
"""

from dataclasses import asdict, dataclass

import numpy as np

from ddbias_llm.auditing.analyses.base import Result, Settings
from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.scored import ScoredRows


@dataclass(frozen=True)
class RaterAgreement:
    rows: int  # that have several ratings
    difference: float  # the mean absolute one between two ratings of a row
    floor: float  # the mean absolute error that even a perfect judge would have against the averaged labels

    @property
    def finding(self) -> Finding:
        return Finding.of("agreement", **asdict(self))


def compare_raters(rows: ScoredRows, settings: Settings) -> Result:
    ratings = rows.sheet.ratings
    counts = np.isfinite(ratings).sum(1)
    shared = ratings[counts > 1]
    if not len(shared):
        return Result(attributes={"agreement": None})
    one, another = np.triu_indices(ratings.shape[1], 1)
    by_row = np.nanmean(np.abs(shared[:, one] - shared[:, another]), axis=1)
    difference = float(by_row.mean())
    floor = float(np.mean(difference / np.sqrt(2 * counts[counts > 0])))
    agreement = RaterAgreement(len(shared), difference, floor)
    return Result(attributes={"agreement": agreement}, remarks=[agreement.finding])
