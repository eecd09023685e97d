"""Plain ratings from outcomes that are all known, by the model of Bradley and Terry (1952).

    P(b beats a) = logistic(rating of b - rating of a)

A tie is half a win for each side. The ratings maximise the likelihood under a wide normal prior, which keeps a system
that wins or loses everything finite. Ratings are in logits here, and each league's mean is zero.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from ddbias_llm.core.arena.matches import meetings
from ddbias_llm.core.learner import Array, Indices

PRIOR_DEVIATION = 3.0  # of a rating, in logits, which are about 520 Elo points
MAX_STEPS = 100
MAX_STEP = 1.0  # in logits
TOLERANCE = 1e-7

ELO_MEAN = 1000
ELO_PER_LOGIT = 400 / np.log(10)


class Ratings(NamedTuple):
    values: Array
    response: Array  # [systems, systems]: how far each rating moves when a system has one more win


def fit_ratings(systems: Indices, outcomes: Array, leagues: Indices) -> Ratings:
    """Rate the systems by Newton's method. An outcome is the second system's share of the win, or NaN if unknown."""
    count, known = len(leagues), ~np.isnan(outcomes)
    systems, outcomes = systems[known], outcomes[known]
    games = meetings(systems, count)
    wins = np.bincount(systems[:, 0], 1 - outcomes, count) + np.bincount(systems[:, 1], outcomes, count)
    wins = wins.clip(0, games.sum(1))  # Estimated outcomes may lie a little beyond a win or a loss.

    ratings = np.zeros(count)
    for _ in range(MAX_STEPS):
        chances = expit(ratings[:, None] - ratings)
        gradient = wins - (games * chances).sum(1) - ratings / PRIOR_DEVIATION**2
        pair_information = games * chances * (1 - chances)
        information = np.diag(pair_information.sum(1) + 1 / PRIOR_DEVIATION**2) - pair_information
        step = np.linalg.solve(information, gradient)
        ratings += damped(step)
        if np.abs(step).max() < TOLERANCE:
            break

    same_league = leagues[:, None] == leagues
    centring = np.eye(count) - same_league / same_league.sum(1)
    return Ratings(centring @ ratings, centring @ np.linalg.inv(information))


def damped(step: Array) -> Array:
    """Shorten one of Newton's steps so that it cannot overshoot far."""
    return step / max(1, np.abs(step).max() / MAX_STEP)


def win_rates(ratings: Array, leagues: Indices) -> Array:
    """Turn ratings [..., systems] into the chance to beat a random other system of the league, or NaN without one."""
    rates = np.full(ratings.shape, np.nan)
    for system, is_opponent in enumerate(opponents(leagues)):
        if is_opponent.any():
            rates[..., system] = expit(ratings[..., [system]] - ratings[..., is_opponent]).mean(-1)
    return rates


def win_rate_slopes(ratings: Array, leagues: Indices) -> Array:
    """Return the derivative of each win rate by each rating, as an array [win rates, ratings]."""
    is_opponent = opponents(leagues)
    chances = expit(ratings[:, None] - ratings)
    slopes = is_opponent * chances * (1 - chances) / is_opponent.sum(1, keepdims=True).clip(min=1)
    return np.diag(slopes.sum(1)) - slopes


def opponents(leagues: Indices) -> Array:
    """Say for each two systems whether they are different ones of one league."""
    return (leagues[:, None] == leagues) & ~np.eye(len(leagues), dtype=bool)


def as_elo(ratings: Array) -> Array:
    """Put ratings on the Elo scale, where 400 points are odds of ten.

    >>> as_elo(np.log([1, 10])).round()
    array([1000., 1400.])
    """
    return ELO_MEAN + ELO_PER_LOGIT * ratings
