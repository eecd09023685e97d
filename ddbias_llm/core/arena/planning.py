"""How further labels would narrow the systems' win rates.

A linear model's posterior variance depends on which rows are labelled, and not on their labels. So it can be worked
out in advance, with the noise as it is estimated now. The prior is one normal distribution, wider than the intervals'
mixture, which leaves room for new labels to show that the judge is worse than it seemed.
"""

import numpy as np

from ddbias_llm.core.arena.bradley_terry import win_rate_slopes
from ddbias_llm.core.arena.matches import Arena, weighted_products
from ddbias_llm.core.arena.ratings import CorrectedRatings
from ddbias_llm.core.learner import Array, Indices

CHECKPOINTS = 40  # along a queue of rows, between which the deviations are interpolated
PRIOR_ROOM = 9  # The plan's prior has so many times the variance of the mixture.


class Planner:
    """All figures are standard deviations of win rates."""

    def __init__(self, arena: Arena, ratings: CorrectedRatings) -> None:
        self._arena, self._ratings = arena, ratings
        self._response = win_rate_slopes(ratings.fit.values, arena.leagues) @ ratings.fit.response
        self._lasting = self._variances(ratings.lasting_covariance)

    def rough_deviations(self, present: Array, systems: Indices, further_labels: Indices) -> Array:
        """Guess some systems' deviations after so many further labels each, from all systems' `present` ones.

        This takes each system alone, which is good enough to decide whose turn it is.
        """
        arena = self._arena
        unlabelled = np.bincount(arena.systems[~arena.is_labelled].ravel(), minlength=arena.system_count)
        lasting = np.fmin(self._lasting, present**2)[systems]
        removable = present[systems] ** 2 - lasting
        narrowing = 1 + further_labels * removable / self._ratings.model.noise_variances.mean()
        return np.sqrt(lasting + removable / narrowing * (1 - further_labels / unlabelled[systems]))

    def widest_along(self, queue: Indices) -> Array:
        """Return the greatest deviation of any system when each row's turn comes. The queue has all unlabelled rows."""
        if not len(queue):
            return np.zeros(0)
        arena, model = self._arena, self._ratings.model
        turns = np.unique(np.geomspace(1, len(queue) + 1, CHECKPOINTS).round().astype(int)) - 1
        parts = np.split(queue, turns[1:-1])

        def sums_over(rows: Indices) -> tuple[Array, Array]:
            """Return the derivatives of these rows' wins by the coefficients, and the covariance of their noise."""
            sides, noise = arena.sides[rows], self._ratings.noise_design_effect * model.noise_variances[rows]
            return (sides.T @ model.slopes[rows]).toarray(), weighted_products(sides, noise, sides)

        win_slopes, noise = sums_over(queue)
        information = model.information + np.diag(1 / (PRIOR_ROOM * model.posterior.prior_variances))
        widest = []
        for rows in parts:
            covariance = win_slopes @ np.linalg.solve(information, win_slopes.T)
            if not self._ratings.other_questions:  # Otherwise the noise is in the lasting part.
                covariance += noise
            widest.append(np.max(self._variances(covariance) + self._lasting))

            # Then label this part. Its share of the queue says how much of the groups' correlation its labels have.
            part_slopes, part_noise = sums_over(rows)
            win_slopes, noise = win_slopes - part_slopes, noise - part_noise
            design_effect = 1 + (self._ratings.noise_design_effect - 1) * turns[len(widest)] / len(queue)
            precisions = 1 / (design_effect * model.noise_variances[rows])
            information = information + weighted_products(model.slopes[rows], precisions, model.slopes[rows])
        widest.append(self._lasting.max())
        deviations = np.sqrt(np.minimum.accumulate(widest).clip(min=0))
        return np.interp(np.arange(len(queue)), turns, deviations)

    def _variances(self, win_covariance: Array) -> Array:
        """Turn a covariance of the systems' wins into the variances of their win rates."""
        return np.sum(self._response @ win_covariance * self._response, axis=1)
