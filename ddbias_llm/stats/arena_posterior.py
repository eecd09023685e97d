"""The prior and the posterior of the coefficients by which an arena's labels differ from its judge's votes."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from typing import NamedTuple, Self

import numpy as np
from scipy import stats
from scipy.special import gammaln, softmax

from ddbias_llm.learner import Array, Indices
from ddbias_llm.stats.bradley_terry import Arena, JudgeFit

# The posterior


MAX_OUTLIERS = 3  # More than these call for a wider point of the grid.
SUSPECTS = 8  # Any system may be the only outlier, but sets of several are tried among the likeliest so many.


class Beliefs(NamedTuple):
    """How likely the components are before any label."""

    grid_chances: Array  # [grid]
    outlier_odds: Array  # [systems]. A judge that favours one may favour its kin, so the nth has n times its own.


class MixturePrior(NamedTuple):
    """The normal prior at each point of the grid, and that of an outlier's further term."""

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
    """The posterior of a linear model whose prior is a mixture, worked out without sampling.

    The coefficients are normal around zero, with variances from a grid. The first coefficients are the systems' shifts,
    and a few of those may be outliers, which have a further, wide term: a spike-and-slab prior (George and McCulloch
    1993). Each point of the grid with each set of outliers is one normal component, which is weighed by its evidence.
    """

    prior: MixturePrior
    beliefs: Beliefs
    # These three hold if no system is an outlier.
    means: Array  # [grid, coefficients]
    covariances: Array  # [grid, coefficients, coefficients]
    log_evidences: Array  # [grid]
    responses: Array  # [grid, coefficients, systems]: how far the means move with a system's further term
    outliers: Outliers

    @classmethod
    def of(cls, information: Array, score: Array, prior: MixturePrior, beliefs: Beliefs) -> Self:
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


def _outliers(sets: Indices, information: Array, scores: Array, prior: MixturePrior) -> Outliers:
    """Fit each set's further terms. The labels say nothing of a place that is not taken, so it changes no evidence."""
    information = np.pad(information, ((0, 0), (0, 1), (0, 1)))[:, sets[:, :, None], sets[:, None]]
    prior_means, variances = np.r_[prior.outlier_means, 0][sets], np.r_[prior.outlier_variances, 1][sets]
    scores = np.pad(scores, ((0, 0), (0, 1)))[:, sets] + prior_means / variances

    covariances = np.linalg.inv(information + np.eye(MAX_OUTLIERS) / variances[:, None])
    means = np.einsum("gsij,gsj->gsi", covariances, scores)
    gains = (scores * means - prior_means**2 / variances - np.log(variances)).sum(2)
    return Outliers(sets, means, covariances, (gains + np.linalg.slogdet(covariances)[1]) / 2)


# The prior

# The priors' deviations, for a judge that disagrees with the labels as much as those vary. Shifts are in logits.
TRAIT = 0.1  # of position and length, besides a share of the effect that they have on the judge
TRAIT_SHARE = 0.7
DISPUTE = 0.25
EXCESS = 0.6
FURTHER_SURPRISE = 0.2
SHIFT_WITHOUT_VOTE = 1.5
VOTE_NOISE_SHARE = 0.3  # of the chance error in a judge's rating, that is not the labels' too

# The deviations of the shifts and of the stretch are log-normal. Each has a median, and a deviation of its logarithm.
ORDINARY_SHIFT, POOR_SHIFT = (0.14, 0.6), (0.5, 0.4)
ORDINARY_STRETCH, POOR_STRETCH = (0.2, 0.6), (0.4, 0.6)
SHIFT_GRID = np.geomspace(0.025, 2.2, 9)
STRETCH_GRID = np.geomspace(0.08, 1.2, 4)

POOR_JUDGE_CHANCE = 0.4
OUTLIER_ODDS = 0.04  # of a system, before the judge's ratings are seen

# These take the place of the ordinary shift and of those two in the sceptical beliefs.
SCEPTICAL_SHIFT = (0.11, 0.75)
SCEPTICAL_POOR_JUDGE_CHANCE = 0.02
SCEPTICAL_OUTLIER_ODDS = 0.004

OUTLIER_BIAS = 1.5  # the deviation of the judge's error in an outlier's rating, in logits
OUTLIER_MARGIN = 0.3  # by which an outlier's true rating varies more than the judge's ratings of the others do
RATINGS_FREEDOM = 6  # of the Student distribution of the true ratings, which lets a system be far ahead
USUAL_SPREAD = 0.5  # of ratings, in logits
PRIOR_SYSTEMS = 2  # So many imagined systems with that spread temper the one that is seen.

PRIOR_LABELS = 3  # So many imagined labels, as noisy as a coin, temper each estimate of noise.
COIN_VARIANCE = 0.25


def open_beliefs(judge: JudgeFit) -> Beliefs:
    """Return the beliefs from which the intervals come.

    A system that the judge sets far from all others is the likelier to be an outlier, by Bayes' rule.
    """
    gaps, variances = _beside_the_others(judge.ratings)
    if_outlier = stats.norm.pdf(gaps, scale=np.sqrt(variances + OUTLIER_BIAS**2))
    if_not = stats.t.pdf(gaps, RATINGS_FREEDOM, scale=np.sqrt(variances))
    return Beliefs(_grid_chances(ORDINARY_SHIFT, POOR_JUDGE_CHANCE), OUTLIER_ODDS * if_outlier / if_not)


def sceptical_beliefs(judge: JudgeFit) -> Beliefs:
    """Return the beliefs from which the estimates come.

    Allowing for what is rare adds noise to an estimate whenever the judge is ordinary, so these beliefs ask more of the
    labels before they move a rating far. Only labels count against a system, so one that is truly far ahead keeps its
    lead.
    """
    grid_chances = _grid_chances(SCEPTICAL_SHIFT, SCEPTICAL_POOR_JUDGE_CHANCE)
    return Beliefs(grid_chances, np.full(len(judge.ratings), SCEPTICAL_OUTLIER_ODDS))


def _grid_chances(ordinary_shift: tuple[float, float], poor_judge_chance: float) -> Array:
    ordinary = np.outer(_log_normal(SHIFT_GRID, *ordinary_shift), _log_normal(STRETCH_GRID, *ORDINARY_STRETCH))
    poor = np.outer(_log_normal(SHIFT_GRID, *POOR_SHIFT), _log_normal(STRETCH_GRID, *POOR_STRETCH))
    return ((1 - poor_judge_chance) * ordinary + poor_judge_chance * poor).ravel()


def _log_normal(grid: Array, median: float, log_deviation: float) -> Array:
    densities = np.exp(-((np.log(grid / median) / log_deviation) ** 2) / 2)
    return densities / densities.sum()


def _beside_the_others(ratings: Array) -> tuple[Array, Array]:
    """Return how far each rating is above the mean of the others, and the variance among those others."""
    count, centred = len(ratings), ratings - ratings.mean()
    gaps = centred * count / (count - 1)
    squares_of_others = centred @ centred - centred * gaps
    return gaps, (squares_of_others + PRIOR_SYSTEMS * USUAL_SPREAD**2) / (count - 2 + PRIOR_SYSTEMS)


def prior_of(arena: Arena, judge: JudgeFit) -> MixturePrior:
    """Say how far the labels may differ from the judge. `arena.MatchModel` has the coefficients.

    Every prior is the wider, the more the judge disagrees with the labels. A judge can go wrong in three ways:

    - An ordinary judge misjudges every system a little. The shifts are normal, with a log-normal deviation.
    - A poor judge misjudges every system by much. Its shifts and its stretch have greater deviations.
    - Either may be far off for a few systems, such as those of its own family. The judge's rating of such an outlier
      says nothing, so its true rating may be like that of any other system.

    One normal prior cannot serve all three: it is too narrow for an outlier, and too wide for the systems beside it.
    """
    compared = arena.is_labelled & arena.has_vote
    labels, votes = arena.labels[compared], arena.votes[compared, 0]
    squared_error = tempered_mean((labels - votes) ** 2, COIN_VARIANCE)
    disagreement = min(squared_error / tempered_mean((labels - 0.5) ** 2, COIN_VARIANCE), 1)
    error_size = np.sqrt(disagreement * squared_error / COIN_VARIANCE)

    further_judges = arena.votes.shape[1] - 1
    for_each_further = np.full(further_judges, np.sqrt(disagreement / max(further_judges, 1)))
    vote_noise = VOTE_NOISE_SHARE * disagreement * judge.rating_variances
    other_deviations = np.r_[
        np.hypot(TRAIT * error_size, TRAIT_SHARE * np.sqrt(disagreement) * judge.trait_effects),
        DISPUTE * for_each_further,
        np.full(len(arena.systems_without_votes), SHIFT_WITHOUT_VOTE),
        EXCESS * np.sqrt(disagreement),
        FURTHER_SURPRISE * for_each_further,
    ]
    variances = [
        np.r_[(shift * error_size) ** 2 + vote_noise, stretch**2 * disagreement, other_deviations**2]
        for shift, stretch in product(SHIFT_GRID, STRETCH_GRID)
    ]
    gaps, variances_of_others = _beside_the_others(judge.ratings)
    return MixturePrior(np.array(variances), -gaps, variances_of_others + OUTLIER_MARGIN**2)


def tempered_mean(values: Array, prior_value: float) -> float:
    """Return the mean of some values and of `PRIOR_LABELS` imagined ones."""
    return float((values.sum() + PRIOR_LABELS * prior_value) / (len(values) + PRIOR_LABELS))
