"""Telling a wrong label from a rare true one.

This is iteratively reweighted least squares, as for Huber's (1964) M-estimators, but on held-out errors. A label keeps
its whole weight up to a limit, in deviations of its error. Past that its weight falls faster than its error grows, so
that its pull on the fit is bounded. The limit is wider wherever a large error is to be expected.
"""

from collections.abc import Callable

import numpy as np
from scipy.ndimage import median_filter
from scipy.stats import norm, rankdata

from ddbias_llm.core.additive.links import Observations
from ddbias_llm.core.additive.posterior import Posterior
from ddbias_llm.core.learner import Array

# Gross errors hide one another. So the first round sets aside more than it can prove, and the later ones decide.
ROUNDS = (0.75, 1, 1, 1)  # as shares of the limit
NEGLIGIBLE = 0.03  # A change this small in the noise's variance is not worth another fit.
AGREEING_COPIES = 2  # A label that has more weight than this was given several times, and is no slip.

# Several gross errors swell the deviation, so those are held against the bulk of the errors.
BULK = 0.8  # the share of the labels that are taken to be right
GROSS = 1.5  # in deviations of the labels
LEAST_BULK_DEVIATION = 0.3

# Widening the limit.
BY_CHANCE = 1.3  # Even noise often seems this much wider on one side, or in one place.
MOST_WIDENING = 4.0
SOFTENING = 0.1  # in deviations; it is added to both parts of a ratio of errors
NEIGHBOURS_SHARE, LEAST_NEIGHBOURS = 0.1, 4  # on each side of a row, whose errors show its noise
EXTREME_SHARE = 0.1  # of the rows, that count as being at one end
WIDENING_IF_FORESEEN = 2

# The weight falls as 1 / excess², and past this excess over the limit as 1 / excess⁴.
STEEPER_FROM = 1.5
MOST_EXCESS = 1e4


def fit_robustly(
    fit: Callable[[Observations], Posterior], seen: Observations, first_pass: Array, limit: float
) -> tuple[Posterior, Array]:
    """Return the fit with wrong labels weighed down, and the trust in each label. `first_pass` is in latent units."""
    posterior = fit(seen)
    trust: Array = np.ones(len(first_pass))
    for share in ROUNDS:
        revised = _trust(seen, first_pass, posterior, share * limit)
        errors = _in_deviations(seen.target - posterior.held_out, posterior)
        if np.mean(np.abs(revised - trust) * errors**2) < NEGLIGIBLE:
            break
        trust = revised
        posterior = fit(seen._replace(weight=seen.weight * trust))
    return posterior, _trust(seen, first_pass, posterior, limit)


def _trust(seen: Observations, first_pass: Array, posterior: Posterior, limit: float) -> Array:
    """Return each label's weight, which is 1 unless its held-out error passes `limit` deviations."""
    missed_by = seen.target - posterior.held_out
    is_beyond_its_end = seen.censoring * missed_by < 0  # A censored label agrees with anything beyond it.
    missed_by[is_beyond_its_end | (seen.weight > AGREEING_COPIES)] = 0
    errors = _in_deviations(missed_by, posterior)
    sizes = np.abs(errors)
    if seen.has_free_noise:
        bulk_deviation = np.clip(np.quantile(sizes, BULK) / norm.ppf((1 + BULK) / 2), LEAST_BULK_DEVIATION, 1)
        is_gross = np.abs(missed_by) > GROSS * (first_pass + seen.target).std()
        sizes = np.where(is_gross, sizes / bulk_deviation, sizes)

    predictions = first_pass + posterior.held_out
    widening = np.maximum(_tail_ratio(errors), _local_noise_ratio(errors, predictions)) / BY_CHANCE
    limits = (
        limit * widening.clip(1, MOST_WIDENING) * _widening_if_foreseen(errors, np.stack([first_pass, predictions]))
    )
    excess = (sizes / limits).clip(1, MOST_EXCESS)
    return 1 / (excess * np.maximum(excess / STEEPER_FROM, 1)) ** 2


def _in_deviations(errors: Array, posterior: Posterior) -> Array:
    return errors / posterior.deviation.clip(min=1e-100)


def _tail_ratio(errors: Array) -> Array:
    """Say how much further the bulk of the errors reaches on each error's side than on the other, as with prices."""
    low, middle, high = np.quantile(errors, [1 - BULK, 0.5, BULK])
    below, above = middle - low + SOFTENING, high - middle + SOFTENING
    return np.where(errors < 0, below / above, above / below)


def _local_noise_ratio(errors: Array, predictions: Array) -> Array:
    """Say how much larger the errors are among the rows with like predictions than among all."""
    order = np.argsort(predictions)
    neighbours = max(LEAST_NEIGHBOURS, int(NEIGHBOURS_SHARE * len(errors)))
    local = np.empty(len(errors))
    local[order] = median_filter(np.abs(errors[order]), size=2 * neighbours + 1, mode="mirror")
    return (local + SOFTENING) / (np.median(np.abs(errors)) + SOFTENING)


def _widening_if_foreseen(errors: Array, guesses: Array) -> Array:
    """Give more room to a label at the end where one of the `guesses` [2, n] already put its row."""
    rank_from_bottom, rank_from_top = rankdata(guesses, "max", axis=1), rankdata(-guesses, "max", axis=1)
    rank_from_its_end = np.where(errors < 0, rank_from_bottom, rank_from_top).min(0)
    return np.where(rank_from_its_end <= max(1, EXTREME_SHARE * len(errors)), WIDENING_IF_FORESEEN, 1)
