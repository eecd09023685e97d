"""Telling a wrong label from a rare true one."""

from collections.abc import Callable

import numpy as np
from scipy.ndimage import median_filter
from scipy.stats import norm, rankdata

from ddbias_llm.core.additive.averaged import Posterior
from ddbias_llm.core.additive.links import Observations
from ddbias_llm.core.learner import Array

# Gross errors hide one another. So the first round sets aside more than it can prove, and the later ones decide.
ROUNDS = (0.75, 1, 1, 1)  # as shares of the limit
NEGLIGIBLE = 0.03  # a change in the noise's variance that is not worth another fit
BULK = 0.8  # of the labels, which are taken to be right
GROSS = 1.5  # in deviations of the labels
EXTREME_SHARE = 0.1
CHANCE = 1.3  # even noise often seems this much wider on one side, or in one place
MOST_ROOM = 4.0


def fit_robustly(
    fit: Callable[[Observations], Posterior], seen: Observations, start: Array, limit: float
) -> tuple[Posterior, Array]:
    """The fit with wrong labels weighed down, and the trust in each label. `start` is the latent first pass."""
    posterior = fit(seen)
    trust: Array = np.ones(len(start))
    for share in ROUNDS:
        revised = _trust(seen, start, posterior, share * limit)
        errors = (seen.target - posterior.held_out) / posterior.deviation.clip(min=1e-100)
        if np.mean(np.abs(revised - trust) * errors**2) < NEGLIGIBLE:
            break
        trust, posterior = revised, fit(seen._replace(weight=seen.weight * revised))
    return posterior, _trust(seen, start, posterior, limit)


def _trust(seen: Observations, start: Array, posterior: Posterior, limit: float) -> Array:
    """It falls once the held-out error passes `limit` deviations, so that a label's pull is bounded."""
    missed = seen.target - posterior.held_out
    # A censored label agrees with anything beyond it, and several labels of one row are no slip.
    missed[(seen.side * missed < 0) | (seen.weight > 2)] = 0
    errors = missed / posterior.deviation.clip(min=1e-100)
    sizes = np.abs(errors)
    if seen.free_noise:  # several gross errors swell the deviation, so they are held against the bulk
        usual = np.clip(np.quantile(sizes, BULK) / norm.ppf((1 + BULK) / 2), 0.3, 1)
        sizes = np.where(np.abs(missed) > GROSS * (start + seen.target).std(), sizes / usual, sizes)
    guesses = np.stack([start, start + posterior.held_out])
    shape = np.maximum(_tail(errors), _local_noise(errors, guesses[1])) / CHANCE
    excess = (sizes / (limit * shape.clip(1, MOST_ROOM) * _foreseen(errors, guesses))).clip(1, 1e4)
    return 1 / (excess * np.maximum(excess / 1.5, 1)) ** 2


def _tail(errors: Array) -> Array:
    """Where the bulk of the errors reaches further to one side, as with prices, so may each error."""
    low, middle, high = np.quantile(errors, [1 - BULK, 0.5, BULK])
    below, above = middle - low + 0.1, high - middle + 0.1
    return np.where(errors < 0, below / above, above / below)


def _local_noise(errors: Array, predictions: Array) -> Array:
    """And so where the rows with like predictions have larger errors than the rest."""
    order, local = np.argsort(predictions), np.empty(len(errors))
    local[order] = median_filter(np.abs(errors[order]), size=2 * max(4, len(errors) // 10) + 1, mode="mirror")
    return (local + 0.1) / (np.median(np.abs(errors)) + 0.1)


def _foreseen(errors: Array, guesses: Array) -> Array:
    """Twice the room for a label at the end where the first pass, or the other examples, already put its row."""
    as_extreme = np.where(errors < 0, rankdata(guesses, "max", axis=1), rankdata(-guesses, "max", axis=1))
    return np.where(as_extreme.min(0) <= max(1, EXTREME_SHARE * len(errors)), 2, 1)
