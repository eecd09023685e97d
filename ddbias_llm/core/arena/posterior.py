"""The posterior of a linear model whose prior is a mixture, worked out without sampling.

The coefficients are normal around zero, with variances from a grid. The first coefficients are the systems' shifts, and
a few of those may be outliers, which have a further, wide term: a spike-and-slab prior (George and McCulloch 1993).
Each point of the grid with each set of outliers is one normal component, which is weighed by its evidence.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
from scipy.special import gammaln, softmax

from ddbias_llm.core.learner import Array, Indices

MAX_OUTLIERS = 3  # More than these call for a wider point of the grid.
SUSPECTS = 8  # Any system may be the only outlier, but sets of several are tried among the likeliest so many.


class Beliefs(NamedTuple):
    """How likely the components are before any label."""

    grid_chances: Array  # [grid]
    outlier_odds: Array  # [systems]. A judge that favours one may favour its kin, so the nth has n times its own.


class Prior(NamedTuple):
    variances: Array  # [grid, coefficients]
    outlier_means: Array  # [systems], of an outlier's further term
    outlier_variances: Array  # [systems], of that term


class Outliers(NamedTuple):
    """The posterior of the further terms, for each point of the grid and each set of outliers."""

    sets: Indices  # [sets, MAX_OUTLIERS]. A place that is not taken has the number of systems, which is no system's.
    means: Array  # [grid, sets, MAX_OUTLIERS]
    covariances: Array  # [grid, sets, MAX_OUTLIERS, MAX_OUTLIERS]
    log_evidences: Array  # [grid, sets], beside that of no outlier


@dataclass(frozen=True)
class Posterior:
    prior: Prior
    beliefs: Beliefs
    # These three hold if no system is an outlier.
    means: Array  # [grid, coefficients]
    covariances: Array  # [grid, coefficients, coefficients]
    log_evidences: Array  # [grid]
    responses: Array  # [grid, coefficients, systems]: how far the means move with a system's further term
    outliers: Outliers

    @classmethod
    def of(cls, information: Array, score: Array, prior: Prior, beliefs: Beliefs) -> Self:
        """Combine a prior with the log-likelihood `score @ x - x @ information @ x / 2`."""
        means, covariances, log_evidences = _normal_posteriors(information, score, prior.variances)

        # What the labels say of the further terms, when the normal coefficients are averaged out.
        count = len(prior.outlier_means)
        shift_variances = prior.variances[:, :count]
        responses = covariances[:, :, :count] / shift_variances[:, None]
        left_information = (np.eye(count) - responses[:, :count]) / shift_variances[:, :, None]
        left_scores = means[:, :count] / shift_variances

        singles = _outliers(_sets(count, suspects=[]), left_information, left_scores, prior)
        posterior = cls(prior, beliefs, means, covariances, log_evidences, responses, singles)
        suspects = np.argsort(-posterior.outlier_chances, kind="stable")[:SUSPECTS].tolist()
        return replace(posterior, outliers=_outliers(_sets(count, suspects), left_information, left_scores, prior))

    @cached_property
    def weights(self) -> Array:
        """The chance of each component, as an array [grid, sets]."""
        sizes = (self.outliers.sets < len(self.prior.outlier_means)).sum(1)
        of_sets = np.log(np.r_[self.beliefs.outlier_odds, 1])[self.outliers.sets].sum(1) + gammaln(sizes + 1)
        of_grid = np.log(self.beliefs.grid_chances) + self.log_evidences
        return softmax(of_grid[:, None] + of_sets + self.outliers.log_evidences)

    @property
    def outlier_chances(self) -> Array:
        return self._weighted_by_system(np.ones(self.outliers.means.shape)).sum(0)

    @property
    def mean(self) -> Array:
        further_terms = self._weighted_by_system(self.outliers.means)
        return self.weights.sum(1) @ self.means + np.einsum("gcs,gs->c", self.responses, further_terms)

    @property
    def mean_covariance(self) -> Array:
        """The covariance within a component, on average. It leaves out that between the terms of two outliers."""
        variances = self._weighted_by_system(np.diagonal(self.outliers.covariances, axis1=2, axis2=3))
        of_outliers = np.tensordot(self.responses * variances[:, None], self.responses, ([0, 2], [0, 2]))
        return np.tensordot(self.weights.sum(1), self.covariances, 1) + of_outliers

    @property
    def prior_variances(self) -> Array:
        """The variances of one normal prior that is as wide as the components that the labels have left."""
        variances = self.weights.sum(1) @ self.prior.variances
        variances[: len(self.prior.outlier_means)] += self.outlier_chances * self.prior.outlier_variances
        return variances

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Draw coefficients, in the order of their components. Returns an array [draws, coefficients]."""
        sizes = rng.multinomial(count, self.weights.ravel()).reshape(self.weights.shape)
        parts = []
        for point in np.flatnonzero(sizes.any(1)).tolist():
            sets = np.repeat(np.arange(len(self.outliers.sets)), sizes[point])
            noise = rng.standard_normal((len(sets), self.means.shape[1]))
            without_outliers = self.means[point] + noise @ np.linalg.cholesky(self.covariances[point]).T
            parts.append(without_outliers + self._draw_further_terms(point, sets, rng) @ self.responses[point].T)
        return np.vstack(parts)

    def _draw_further_terms(self, point: int, sets: Indices, rng: np.random.Generator) -> Array:
        """Draw an array [draws, systems] at one point of the grid, given each draw's set of outliers."""
        factors = np.linalg.cholesky(self.outliers.covariances[point, sets])
        noise = np.einsum("dij,dj->di", factors, rng.standard_normal((len(sets), MAX_OUTLIERS)))
        terms = np.zeros((len(sets), len(self.prior.outlier_means) + 1))
        np.put_along_axis(terms, self.outliers.sets[sets], self.outliers.means[point, sets] + noise, axis=1)
        return terms[:, :-1]

    def _weighted_by_system(self, values: Array) -> Array:
        """Sum `values` [grid, sets, MAX_OUTLIERS] times their components' weights into an array [grid, systems]."""
        systems, count = self.outliers.sets.ravel(), len(self.prior.outlier_means)
        return np.array([np.bincount(systems, row.ravel())[:count] for row in self.weights[:, :, None] * values])


def _normal_posteriors(information: Array, score: Array, variances: Array) -> tuple[Array, Array, Array]:
    """Return the means, the covariances and the log evidences under each of some normal priors around zero."""
    precisions = information + np.eye(len(score)) / variances[:, None]
    covariances = np.linalg.inv(precisions)
    means = covariances @ score
    log_determinants = np.linalg.slogdet(precisions)[1] + np.log(variances).sum(1)
    return means, covariances, (means @ score - log_determinants) / 2


def _sets(count: int, suspects: list[int]) -> Indices:
    """List the empty set, each system alone, and the sets of several suspects."""
    sets: list[tuple[int, ...]] = [(), *combinations(range(count), 1)]
    for size in range(2, MAX_OUTLIERS + 1):
        sets += combinations(suspects, size)
    return np.array([members + (count,) * (MAX_OUTLIERS - len(members)) for members in sets])


def _outliers(sets: Indices, information: Array, scores: Array, prior: Prior) -> Outliers:
    """Fit each set's further terms. The labels say nothing of a place that is not taken, so it changes no evidence."""
    information = np.pad(information, ((0, 0), (0, 1), (0, 1)))[:, sets[:, :, None], sets[:, None]]
    prior_means, variances = np.r_[prior.outlier_means, 0][sets], np.r_[prior.outlier_variances, 1][sets]
    scores = np.pad(scores, ((0, 0), (0, 1)))[:, sets] + prior_means / variances

    covariances = np.linalg.inv(information + np.eye(MAX_OUTLIERS) / variances[:, None])
    means = np.einsum("gsij,gsj->gsi", covariances, scores)
    gains = (scores * means - prior_means**2 / variances - np.log(variances)).sum(2)
    return Outliers(sets, means, covariances, (gains + np.linalg.slogdet(covariances)[1]) / 2)
