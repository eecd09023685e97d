"""The `auto` second pass: candidates, and no correction, weighed by their out-of-sample error."""

from collections.abc import Mapping

import numpy as np
from scipy.special import softmax

from ddbias_llm.core.learner import Array, Flags, Indices

NO_CORRECTION_PRIOR = 0.1
MEDIAN_PRIOR = 0.5
MIN_WEIGHT = 0.15  # a candidate with less is not run
RIVAL_STANDARD_ERRORS = 2  # at one, most challengers were lucky, and lost on new texts


def rivals(challenger: Array, holder: Array, residuals: Array) -> Flags:
    """Whether held-out predictions beat both `holder`'s and zero clearly, [batch]."""
    verdicts = []
    for other in (holder, 0):
        gain = np.abs(residuals - other) - np.abs(residuals - challenger)
        verdicts.append(gain.mean(1) > RIVAL_STANDARD_ERRORS * gain.std(1) / np.sqrt(gain.shape[1]) + 1e-12)
    return verdicts[0] & verdicts[1]


def held_out_median(labels: Array, groups: Indices) -> Array:
    """Of the labels outside each example's group, [batch, n]. There must be two groups or more."""
    return np.stack([np.median(labels[:, groups != group], axis=1) for group in range(groups.max() + 1)], 1)[:, groups]


def blend(
    candidates: Mapping[str, tuple[Array, Array]], residuals: Array, groups: Indices
) -> tuple[dict[str, Array], Array]:
    """Each candidate's weight [batch], and the blend's held-out predictions [batch, n].

    `candidates` maps a name to its held-out predictions and its prior [batch], zero where it may not be used. Weights
    are the held-out errors' likelihood under Laplace noise, which suits the absolute error.
    """
    predictions = np.stack([np.zeros_like(residuals), *(held_out for held_out, _ in candidates.values())])
    prior = np.stack([np.full(len(residuals), NO_CORRECTION_PRIOR), *(prior for _, prior in candidates.values())])
    errors = np.abs(residuals - predictions)  # [candidates, batch, n]
    total = errors.sum(-1, keepdims=True)
    weights = dict(zip(["none", *candidates], _weigh(total, len(groups), prior)[..., 0], strict=True))
    # Choosing weights is part of the fit, so each example is scored under weights chosen without its group.
    together = (groups[:, None] == groups).astype(float)
    nested = _weigh(total - errors @ together, len(groups) - together.sum(0), prior)
    return weights, (nested * predictions).sum(0)


def _weigh(total_error: Array, count: int | Array, prior: Array) -> Array:
    with np.errstate(divide="ignore"):
        weights = softmax(np.log(prior)[..., None] - count * np.log(total_error.clip(min=1e-300)), axis=0)
    weights[weights < MIN_WEIGHT] = 0
    return weights / weights.sum(0)
