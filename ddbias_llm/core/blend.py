"""The `auto` second pass: candidates, and no correction, weighed by their out-of-sample error."""

from collections.abc import Mapping

import numpy as np
from scipy.special import softmax

from ddbias_llm.core.learner import Array, Indices, Inputs, Output, SecondPass

NO_CORRECTION_PRIOR = 0.1
MIN_WEIGHT = 0.15  # a candidate with less is not run


def rivals(challenger: Array, holder: Array, residuals: Array) -> Array:
    """Whether held-out predictions beat both `holder`'s and zero by a standard error, [batch]."""
    verdicts = []
    for other in (holder, 0):
        gain = np.abs(residuals - other) - np.abs(residuals - challenger)
        verdicts.append(gain.mean(1) > gain.std(1) / np.sqrt(gain.shape[1]) + 1e-12)
    return verdicts[0] & verdicts[1]


class Blend:
    """Weights are the held-out errors' likelihood under Laplace noise, which suits the absolute error.

    `candidates` maps a name to a second pass and the problems [batch] for which it may be used.
    """

    def __init__(self, candidates: Mapping[str, tuple[SecondPass, Array]], residuals: Array, groups: Indices) -> None:
        self._passes = {name: second for name, (second, _) in candidates.items()}
        predictions = np.stack([np.zeros_like(residuals), *(second.held_out for second in self._passes.values())])
        prior = np.stack([np.full(len(residuals), NO_CORRECTION_PRIOR), *(used for _, used in candidates.values())])
        errors = np.abs(residuals - predictions)  # [candidates, batch, n]
        total = errors.sum(-1, keepdims=True)
        self.weights = dict(zip(["none", *candidates], _weigh(total, len(groups), prior)[..., 0], strict=True))
        # Choosing weights is part of the fit, so each example is scored under weights chosen without its group.
        together = (groups[:, None] == groups).astype(float)
        nested = _weigh(total - errors @ together, len(groups) - together.sum(0), prior)
        self.held_out: Array = (nested * predictions).sum(0)

    def predict(self, queries: Inputs, first: Output, /) -> Array:
        total = np.zeros(first.values.shape)
        for name, second in self._passes.items():
            if self.weights[name].any():
                total += self.weights[name][:, None] * second.predict(queries, first)
        return total


def _weigh(total_error: Array, count: int | Array, prior: Array) -> Array:
    with np.errstate(divide="ignore"):
        weights = softmax(np.log(prior)[..., None] - count * np.log(total_error.clip(min=1e-300)), axis=0)
    weights[weights < MIN_WEIGHT] = 0
    return weights / weights.sum(0)
