"""The systems' means or win rates as tables, and the labels that would sharpen them most."""

from functools import cached_property

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.core.system_means import system_means, win_rates
from ddbias_llm.evaluation.audit.judged import BLIND, Judged


class Ranking:
    def __init__(self, judged: Judged, label_range: tuple[float, float], level: float, seed: int) -> None:
        self._judged, self._level, self._seed = judged, level, seed
        self._tails, low, span = ((1 - level) / 2, (1 + level) / 2), label_range[0], float(np.ptp(label_range))
        present, sides = np.unique(judged.sides, return_inverse=True)
        self._sides = sides.reshape(judged.sides.shape)
        measures = judged.scores, judged.measures[BLIND], judged.labels
        scores, predictions, labels = ((np.asarray(values) - low) / span for values in measures)
        if judged.paired:
            self._posterior = win_rates(predictions, labels, self._sides, judged.groups, seed)
            scores, low, span = np.c_[1 - scores, scores], 0, 1
        else:
            self._posterior = system_means(predictions, labels, self._sides[:, 0], judged.groups, seed)
        self._draws, self._span = low + span * self._posterior.draws, span

        rows = np.bincount(self._sides.ravel())
        known = {
            "rows": rows,
            "labelled": np.bincount(self._sides[judged.labelled].ravel(), minlength=len(rows)),
            "judge": low + span * pd.Series(scores.ravel()).groupby(self._sides.ravel()).mean().to_numpy(),
        }
        names = pd.Index(judged.names, name="system")
        means = pd.DataFrame(known | self._estimates(), names[present])
        self.differences = self._differences(means["mean"])
        if len(means) < len(names):  # a system without a scored row
            means = means.reindex(names).fillna({"rows": 0, "labelled": 0}).astype({"rows": int, "labelled": int})
        self.means = means.sort_values("mean", ascending=False, kind="stable")

    @cached_property
    def queue(self) -> tuple[Indices, Array]:
        """The unlabelled rows in the order to label them, and the width of the interval that each then narrows."""
        free = np.random.default_rng(self._seed).permutation(np.flatnonzero(np.isnan(self._judged.labels)))
        systems = self._sides[free].ravel()
        before = pd.Series(systems).groupby(systems).cumcount().to_numpy()
        widths = self._posterior.widths(systems, before, self._level).reshape(self._sides[free].shape).max(1)
        order = np.argsort(-widths, kind="stable")
        return free[order], self._span * widths[order]

    def _estimates(self) -> dict[str, Array | Indices]:
        """Rank 1 has the highest mean."""
        lower, upper = np.quantile(self._draws, self._tails, axis=0)
        means, losses = self._draws.mean(0).clip(lower, upper), pd.DataFrame(-self._draws)
        ranks = pd.Series(-means).rank(method="min").to_numpy()
        best = np.quantile(losses.rank(axis=1, method="min"), self._tails[0], axis=0, method="lower")
        worst = np.quantile(losses.rank(axis=1, method="max"), self._tails[1], axis=0, method="higher")
        ends = {"best_rank": np.minimum(best, ranks).astype(int), "worst_rank": np.maximum(worst, ranks).astype(int)}
        return {"mean": means, "lower": lower, "upper": upper, **ends}

    def _differences(self, means: pd.Series) -> pd.DataFrame:
        """Each system `a` less each system `b` with a lower mean."""
        order, draws = np.argsort(-means.to_numpy(), kind="stable"), np.ascontiguousarray(self._draws.T)
        a, b = (order[side] for side in np.triu_indices(len(order), 1))
        bounds = [
            np.quantile(draws[one] - draws[order[n + 1 :]], self._tails, axis=1) for n, one in enumerate(order[:-1])
        ]
        lower, upper = np.hstack([np.zeros((2, 0)), *bounds])
        difference = means.to_numpy()[a] - means.to_numpy()[b]
        pairs = {"a": means.index[a], "b": means.index[b], "difference": difference}
        return pd.DataFrame(pairs | {"lower": np.minimum(lower, difference), "upper": np.maximum(upper, difference)})
