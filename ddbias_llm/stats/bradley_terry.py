"""Plain ratings from outcomes that are all known, by the model of Bradley and Terry (1952).

    P(b beats a) = logistic(rating of b - rating of a)

A tie is half a win for each side. The ratings maximise the likelihood under a wide normal prior, which keeps a system
that wins or loses everything finite. Ratings are in logits here, and each league's mean is zero.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import expit

from ddbias_llm.learner import Array, Flags, Indices


@dataclass(frozen=True)
class Arena:
    """The matches of an arena as arrays. Each row is a match between two different systems.

    A vote or a label is 0 if the first system wins, 1 if the second does, and in between for a tie or a share.
    """

    system_count: int
    systems: Indices  # [rows, 2]
    votes: Array  # [rows, judges], the audited judge's first; NaN where a judge gave none
    labels: Array  # NaN in most rows
    lengths: Array  # how much longer the second answer is, in any unit; zero where that is not known
    groups: Indices  # Rows of one group may err together.
    label_loadings: Array  # [rows, factors]; the labels err by these times standard normal numbers

    def __len__(self) -> int:
        return len(self.systems)

    @cached_property
    def is_labelled(self) -> Flags:
        return ~np.isnan(self.labels)

    @cached_property
    def has_vote(self) -> Flags:
        return ~np.isnan(self.votes[:, 0])

    @cached_property
    def systems_without_votes(self) -> Indices:
        """The systems that are in some row without a vote."""
        return np.unique(self.systems[~self.has_vote])

    @cached_property
    def sides(self) -> sparse.csr_array:
        """A matrix [rows, systems] with -1 for each row's first system and 1 for its second."""
        signs = np.tile([-1.0, 1.0], len(self))
        row_starts = np.arange(0, len(signs) + 1, 2)
        return sparse.csr_array((signs, self.systems.flatten(), row_starts), shape=(len(self), self.system_count))

    @cached_property
    def leagues(self) -> Indices:
        """A code for each system, which it shares with those that a chain of matches leads to."""
        return connected_components(_meetings(self.systems, self.system_count), directed=False)[1]


def _meetings(systems: Indices, system_count: int) -> Array:
    """Count the matches between each two systems, in either order. Returns an array [systems, systems]."""
    ordered = np.bincount(systems[:, 0] * system_count + systems[:, 1], minlength=system_count**2)
    counts = ordered.reshape(system_count, system_count).astype(float)
    return counts + counts.T


def weighted_products(left: sparse.csr_array, weights: Array, right: sparse.csr_array) -> Array:
    """Return the sum over rows of each row's weight times the outer product of its two vectors."""
    return (left.T @ (sparse.diags_array(weights) @ right)).toarray()


# Ratings


PRIOR_DEVIATION = 3.0  # of a rating, in logits, which are about 520 Elo points
MAX_STEPS = 100
MAX_STEP = 1.0  # in logits
TOLERANCE = 1e-7

ELO_MEAN = 1000
ELO_PER_LOGIT = 400 / np.log(10)


class Ratings(NamedTuple):
    """Each system's rating in logits, and how it follows the wins."""

    values: Array
    response: Array  # [systems, systems]: how far each rating moves when a system has one more win


def fit_ratings(systems: Indices, outcomes: Array, leagues: Indices) -> Ratings:
    """Rate the systems by Newton's method. An outcome is the second system's share of the win, or NaN if unknown."""
    count, known = len(leagues), ~np.isnan(outcomes)
    systems, outcomes = systems[known], outcomes[known]
    games = _meetings(systems, count)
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
    for system, is_opponent in enumerate(_opponents(leagues)):
        if is_opponent.any():
            rates[..., system] = expit(ratings[..., [system]] - ratings[..., is_opponent]).mean(-1)
    return rates


def win_rate_slopes(ratings: Array, leagues: Indices) -> Array:
    """Return the derivative of each win rate by each rating, as an array [win rates, ratings]."""
    is_opponent = _opponents(leagues)
    chances = expit(ratings[:, None] - ratings)
    slopes = is_opponent * chances * (1 - chances) / is_opponent.sum(1, keepdims=True).clip(min=1)
    return np.diag(slopes.sum(1)) - slopes


def _opponents(leagues: Indices) -> Array:
    """Say for each two systems whether they are different ones of one league."""
    return (leagues[:, None] == leagues) & ~np.eye(len(leagues), dtype=bool)


def as_elo(ratings: Array) -> Array:
    """Put ratings on the Elo scale, where 400 points are odds of ten.

    >>> as_elo(np.log([1, 10])).round()
    array([1000., 1400.])
    """
    return ELO_MEAN + ELO_PER_LOGIT * ratings


# The judges' votes

TRAIT_DEVIATION = 1.0  # of the prior on the effects of position and length, in logits
LEAST_SPREAD = 0.3  # of the ratings' prior, in logits
LENGTH_LIMIT = 3  # in root mean squares, at which a difference in length is clipped
JUDGE_TOLERANCE = 1e-5


@dataclass(frozen=True)
class JudgeFit:
    """What the judges' votes say without any label."""

    ratings: Array  # [systems], with position and length held fixed
    rating_variances: Array  # [systems], for want of more votes
    traits: Array  # [rows, 2]: ones for the position, and the standardised difference in length
    trait_effects: Array  # [2]
    logits: Array  # [rows], of the vote that the judge is expected to give
    # [rows, judges]. Each vote less what is expected of that judge, or zero where there is none.
    surprises: Array
    disputes: Array  # [rows, further judges]: a further judge's rating gap less the first judge's


def fit_judge(arena: Arena) -> JudgeFit:
    """Fit a logistic regression to the judge's votes, without any label.

        P(the judge prefers the second answer) = logistic(rating gap + position + slope * difference in length)

    The ratings have a normal prior as wide as their own spread, so a system with few votes stays near the middle.
    """
    count, votes = arena.system_count, arena.votes[:, 0]
    traits = np.column_stack([np.ones(len(arena)), _scaled_lengths(arena.lengths)])
    design = sparse.hstack([arena.sides, sparse.csr_array(traits)], format="csr")

    plain = [fit_ratings(arena.systems, column, arena.leagues).values for column in arena.votes.T]
    spread = np.clip(plain[0].std(), LEAST_SPREAD, PRIOR_DEVIATION)
    deviations = np.r_[np.full(count, spread), TRAIT_DEVIATION, TRAIT_DEVIATION]
    start = np.r_[plain[0], 0, 0]
    coefficients, covariance = _logistic(design[arena.has_vote], votes[arena.has_vote], deviations, start)

    logits = design @ coefficients
    gaps = arena.sides @ np.column_stack(plain)
    expected_votes = expit(np.column_stack([logits, gaps[:, 1:]]))
    rating_covariance = covariance[:count, :count]
    centring = np.eye(count) - 1 / count
    return JudgeFit(
        ratings=coefficients[:count],
        rating_variances=np.diag(centring @ rating_covariance @ centring),
        traits=traits,
        trait_effects=coefficients[count:],
        logits=logits,
        surprises=np.nan_to_num(arena.votes - expected_votes),
        disputes=gaps[:, 1:] - gaps[:, :1],
    )


def _scaled_lengths(lengths: Array) -> Array:
    """Scale the differences in length. They are not centred, since zero means that neither answer is longer."""
    root_mean_square = np.sqrt(np.mean(lengths**2))
    return (lengths / (root_mean_square or 1)).clip(-LENGTH_LIMIT, LENGTH_LIMIT)


def _logistic(design: sparse.csr_array, outcomes: Array, deviations: Array, start: Array) -> tuple[Array, Array]:
    """Fit a logistic regression under normal priors around zero. Returns the coefficients and their covariance."""
    coefficients = start.copy()
    for _ in range(MAX_STEPS):
        chances = expit(design @ coefficients)
        gradient = design.T @ (outcomes - chances) - coefficients / deviations**2
        information = weighted_products(design, chances * (1 - chances), design) + np.diag(1 / deviations**2)
        step = np.linalg.solve(information, gradient)
        coefficients += damped(step)
        if np.abs(step).max() < JUDGE_TOLERANCE:
            break
    return coefficients, np.linalg.inv(information)
