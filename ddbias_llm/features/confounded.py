"""What confounded labels can teach: the direction in which the features predict them.

Those labels are biased, so the direction is only offered to the solver, and the clean examples say how much to use it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.linear_model import RidgeCV

from ddbias_llm.core.geometry import views_of
from ddbias_llm.core.learner import Array, Output
from ddbias_llm.data.rows import Rows
from ddbias_llm.features.base import Featurizer

PENALTIES = np.logspace(-2, 2, 9)  # for features of unit total variance
LATER_VIEW_SHARE = 0.3


@dataclass
class ConfoundedDirection(Featurizer):
    direction: Array  # ridge coefficients, [batch, h]

    @classmethod
    def learn(cls, confounded: Output, labels: Array) -> Self:
        """From labels [batch, rows] in any units."""
        views = views_of(confounded)
        later = views[1:]
        shares = [1 - LATER_VIEW_SHARE, *(LATER_VIEW_SHARE / len(later) for _ in later)]
        scales = [
            np.repeat(np.sqrt(share / view.var(1).sum(-1).clip(min=1e-18))[:, None], view.shape[-1], 1)
            for share, view in zip(shares, views, strict=True)
        ]
        problems = zip(np.concatenate(views, -1), np.concatenate(scales, -1), labels, strict=True)
        return cls(np.stack([scale * RidgeCV(PENALTIES).fit(rows * scale, y).coef_ for rows, scale, y in problems]))

    def __call__(self, rows: Rows, first: Output) -> Mapping[str, Array]:
        return {"confounded": first.vectors @ self.direction[..., None]}
