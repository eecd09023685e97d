"""What the judges' votes say without any label.

    P(the judge prefers the second answer) = logistic(rating gap + position + slope * difference in length)

The ratings have a normal prior as wide as their own spread, so a system with few votes stays near the middle.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import expit

from ddbias_llm.core.arena.bradley_terry import MAX_STEPS, PRIOR_DEVIATION, damped, fit_ratings
from ddbias_llm.core.arena.matches import Arena, weighted_products
from ddbias_llm.core.learner import Array

TRAIT_DEVIATION = 1.0  # of the prior on the effects of position and length, in logits
LEAST_SPREAD = 0.3  # of the ratings' prior, in logits
LENGTH_LIMIT = 3  # in root mean squares, at which a difference in length is clipped
TOLERANCE = 1e-5


@dataclass(frozen=True)
class JudgeFit:
    ratings: Array  # [systems], with position and length held fixed
    rating_variances: Array  # [systems], for want of more votes
    traits: Array  # [rows, 2]: ones for the position, and the standardised difference in length
    trait_effects: Array  # [2]
    logits: Array  # [rows], of the vote that the judge is expected to give
    # [rows, judges]. Each vote less what is expected of that judge, or zero where there is none.
    surprises: Array
    disputes: Array  # [rows, further judges]: a further judge's rating gap less the first judge's


def fit_judge(arena: Arena) -> JudgeFit:
    count, votes = arena.system_count, arena.votes[:, 0]
    traits = np.column_stack([np.ones(len(arena)), _standardised(arena.lengths)])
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


def _standardised(lengths: Array) -> Array:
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
        if np.abs(step).max() < TOLERANCE:
            break
    return coefficients, np.linalg.inv(information)
