"""How the labels differ from the judge's votes. For a match of the systems a and b:

    chance = logistic(judge's logit + stretch * judge's rating gap + shift of b - shift of a
                      + position + slope * difference in length + weights * further judges' disputes)
    label  = chance + (1 + excess) * judge's surprise + weights * further judges' surprises + noise

`judge.py` defines the logit, the surprises and the disputes. With every coefficient at zero a label is the judge's
vote, and all priors are normal around that. They are the wider, the more the judge disagrees with the labels. The
surprises are control variates, as in prediction-powered inference (Angelopoulos et al. 2023, arXiv:2311.01453): they
take noise out of the labels and hardly move a rating. In rows without a vote each system has a further, wide shift,
since a judge may fail on just the bad answers.

The noise's variance is a dispersion times chance * (1 - chance), which allows for ties and shares (quasi-likelihood,
Wedderburn 1974). The model is linearised at its posterior mean. The priors of the stretch and of the shifts have
log-normal widths, of which a grid is averaged by the evidence. A few labels cannot show how far off a judge is, so the
intervals come from a more cautious prior on that width than the estimate does.
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.special import expit, softmax

from ddbias_llm.core.arena.bradley_terry import damped
from ddbias_llm.core.arena.judge import JudgeFit, fit_judge
from ddbias_llm.core.arena.matches import Arena, weighted_products
from ddbias_llm.core.learner import Array, Flags, Indices

# The priors' deviations, for a judge that disagrees with the labels as much as those vary. Shifts are in logits.
SHIFT = 0.11
STRETCH = 0.2
TRAIT = 0.1  # of position and length, besides a share of the effect that they have on the judge
TRAIT_SHARE = 0.7
DISPUTE = 0.25
EXCESS = 0.6
FURTHER_SURPRISE = 0.2
SHIFT_WITHOUT_VOTE = 1.5
VOTE_NOISE_SHARE = 0.3  # of the chance error in a judge's rating, that is not the labels' too

SHIFT_LOG_DEVIATION = 0.75
STRETCH_LOG_DEVIATION = 0.6
SHIFT_GRID = np.linspace(-2, 4, 9)  # in those deviations
STRETCH_GRID = np.linspace(-1.5, 3, 4)
CAUTION = 2.2  # For intervals, the shifts' width is taken to be so many of those deviations greater.
TAIL_FREEDOM = 8  # of the Student distribution of the shifts, which lets one system be far off

PRIOR_LABELS = 3  # So many imagined labels, as noisy as a coin, temper each estimate of noise.
COIN_VARIANCE = 0.25
LEAST_VARIANCE = 0.02  # that is added to chance * (1 - chance)
PRIOR_CORRELATION = 0.25  # of a system's errors within a group
PRIOR_COUPLES = 20  # So many imagined couples of labels have that correlation.

MAX_ROUNDS = 30
TOLERANCE = 2e-3


@dataclass(frozen=True)
class Terms:
    """The model's columns for some rows. The coefficients start with each system's shift, and then the stretch."""

    judge_logits: Array
    judge_surprises: Array
    in_logit: sparse.csr_array  # [rows, coefficients]
    in_label: sparse.csr_array  # the same, for the terms that are added to the chance

    def take(self, rows: Indices | Flags) -> "Terms":
        return Terms(self.judge_logits[rows], self.judge_surprises[rows], self.in_logit[rows], self.in_label[rows])

    def chances(self, coefficients: Array) -> Array:
        return expit(self.judge_logits + self.in_logit @ coefficients)

    def expected(self, coefficients: Array) -> Array:
        return self.chances(coefficients) + self.judge_surprises + self.in_label @ coefficients

    def slopes(self, coefficients: Array) -> sparse.csr_array:
        """Return the derivative of each expected label by each coefficient."""
        chances = self.chances(coefficients)
        return sparse.diags_array(chances * (1 - chances)) @ self.in_logit + self.in_label


class Mixture(NamedTuple):
    """The coefficients' posterior, with one normal component for each width of the priors."""

    weights: Array  # [components]
    means: Array  # [components, coefficients]
    covariances: Array  # [components, coefficients, coefficients]
    prior_variances: Array  # [components, coefficients]

    @property
    def mean(self) -> Array:
        return self.weights @ self.means

    @property
    def mean_covariance(self) -> Array:
        """The covariance within a component, on average."""
        return np.tensordot(self.weights, self.covariances, 1)

    @property
    def covariance(self) -> Array:
        offsets = self.means - self.mean
        return self.mean_covariance + offsets.T @ (self.weights[:, None] * offsets)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Draw coefficients, in the order of their components. Returns an array [draws, coefficients]."""
        sizes = rng.multinomial(count, self.weights)
        parts = []
        for size, mean, covariance in zip(sizes, self.means, self.covariances, strict=True):
            if size:
                parts.append(mean + rng.standard_normal((size, len(mean))) @ np.linalg.cholesky(covariance).T)
        return np.vstack(parts)


@dataclass(frozen=True)
class LabelModel:
    """Arrays have an entry for each of the arena's rows."""

    posterior: Mixture  # under the cautious prior
    expected: Array  # labels
    slopes: sparse.csr_array  # [rows, coefficients], of the expected labels
    noise_variances: Array
    correlation: float  # of the noise in two matches of one system in one group
    information: Array  # [coefficients, coefficients], that the labels give


def fit_label_model(arena: Arena) -> LabelModel:
    judge = fit_judge(arena)
    terms = _terms(arena, judge)
    priors = _Priors(arena, judge)
    labelled = np.flatnonzero(arena.is_labelled)
    seen, labels, has_vote = terms.take(labelled), arena.labels[labelled], arena.has_vote[labelled]
    couples = GroupCouples(arena, labelled)

    coefficients = np.zeros(terms.in_logit.shape[1])
    tail_factors: Array = np.ones(arena.system_count)
    fitted_freedom = 0.0
    for _ in range(MAX_ROUNDS):
        residuals = labels - seen.expected(coefficients)
        shapes = _variance_shapes(seen.chances(coefficients))
        dispersions = _dispersions(residuals**2 / shapes, has_vote, fitted_freedom)
        variances = shapes * np.where(has_vote, *dispersions)
        correlation = couples.correlation(residuals / np.sqrt(variances))
        precisions = 1 / (variances * couples.design_effect(correlation))

        slopes = seen.slopes(coefficients)
        information = weighted_products(slopes, precisions, slopes)
        score = slopes.T @ (precisions * residuals) + information @ coefficients
        posterior = _average(information, score, *priors.grid(tail_factors))

        fitted_freedom = float(np.sum(posterior.mean_covariance * information))
        earlier_tail_factors, tail_factors = tail_factors, _tail_factors(posterior, tail_factors)
        step = posterior.mean - coefficients
        coefficients += damped(step)
        if np.abs(step).max() < TOLERANCE and np.allclose(tail_factors, earlier_tail_factors, rtol=0.02):
            break

    coefficients = posterior.mean
    noise_variances = _variance_shapes(terms.chances(coefficients)) * np.where(arena.has_vote, *dispersions)
    expected, slopes = terms.expected(coefficients), terms.slopes(coefficients)
    cautious = posterior._replace(weights=priors.with_caution(posterior.weights))
    return LabelModel(cautious, expected, slopes, noise_variances, correlation, information)


def _terms(arena: Arena, judge: JudgeFit) -> Terms:
    """Lay out the columns in the order of `_Priors`."""
    without_vote = sparse.diags_array(1.0 * ~arena.has_vote) @ arena.sides
    shared = np.column_stack([arena.sides @ judge.ratings, judge.traits, judge.disputes])
    blocks = [arena.sides, sparse.csr_array(shared), without_vote[:, _systems_without_votes(arena)]]
    in_logit = sparse.hstack(blocks, format="csr")
    in_label = sparse.csr_array(judge.surprises)
    return Terms(
        judge.logits,
        judge.surprises[:, 0],
        in_logit=sparse.hstack([in_logit, sparse.csr_array(in_label.shape)], format="csr"),
        in_label=sparse.hstack([sparse.csr_array(in_logit.shape), in_label], format="csr"),
    )


def _systems_without_votes(arena: Arena) -> Indices:
    """Return the systems that are in some row without a vote."""
    return np.unique(arena.systems[~arena.has_vote])


class _Priors:
    """The variances of the coefficients' priors."""

    def __init__(self, arena: Arena, judge: JudgeFit) -> None:
        compared = arena.is_labelled & arena.has_vote
        labels, votes = arena.labels[compared], arena.votes[compared, 0]
        squared_error = _tempered_mean((labels - votes) ** 2, COIN_VARIANCE)
        disagreement = min(squared_error / _tempered_mean((labels - 0.5) ** 2, COIN_VARIANCE), 1)
        error_size = np.sqrt(disagreement * squared_error / COIN_VARIANCE)

        further_judges = arena.votes.shape[1] - 1
        for_each_further = np.full(further_judges, np.sqrt(disagreement / max(further_judges, 1)))
        self._shift = SHIFT * error_size
        self._vote_noise = VOTE_NOISE_SHARE * disagreement * judge.rating_variances
        self._stretch = STRETCH * np.sqrt(disagreement)
        self._others = np.r_[
            np.hypot(TRAIT * error_size, TRAIT_SHARE * np.sqrt(disagreement) * judge.trait_effects),
            DISPUTE * for_each_further,
            np.full(len(_systems_without_votes(arena)), SHIFT_WITHOUT_VOTE),
            EXCESS * np.sqrt(disagreement),
            FURTHER_SURPRISE * for_each_further,
        ]

    def grid(self, tail_factors: Array) -> tuple[Array, Array]:
        """Return the variances [components, coefficients] at each point of the grid, and its log prior weight."""
        variances, log_weights = [], []
        for shift_score, stretch_score in product(SHIFT_GRID, STRETCH_GRID):
            shift = self._shift * np.exp(SHIFT_LOG_DEVIATION * shift_score)
            stretch = self._stretch * np.exp(STRETCH_LOG_DEVIATION * stretch_score)
            variances.append(np.r_[tail_factors * (shift**2 + self._vote_noise), stretch**2, self._others**2])
            log_weights.append(-(shift_score**2 + stretch_score**2) / 2)
        return np.array(variances), np.array(log_weights)

    def with_caution(self, weights: Array) -> Array:
        """Turn the grid's posterior weights into those under a prior that expects greater shifts."""
        tilted = weights * np.exp(CAUTION * np.repeat(SHIFT_GRID, len(STRETCH_GRID)))
        return tilted / tilted.sum()


def _average(information: Array, score: Array, prior_variances: Array, log_weights: Array) -> Mixture:
    """Work out the posterior of a linear model under each prior, and weigh those by their evidence."""
    means, covariances, log_evidences = [], [], []
    for variances in prior_variances:
        factor = linalg.cho_factor(information + np.diag(1 / variances), check_finite=False)
        covariance = linalg.cho_solve(factor, np.eye(len(score)), check_finite=False)
        mean = covariance @ score
        log_determinant = 2 * np.log(np.diag(factor[0])).sum() + np.log(variances).sum()
        means.append(mean)
        covariances.append(covariance)
        log_evidences.append((score @ mean - log_determinant) / 2)
    return Mixture(softmax(log_weights + log_evidences), np.array(means), np.array(covariances), prior_variances)


def _tail_factors(posterior: Mixture, earlier: Array) -> Array:
    """Widen the prior of a system whose shift stands out, by a step of the EM algorithm for Student's distribution."""
    shifts = slice(len(earlier))
    squares = posterior.means[:, shifts] ** 2 + np.diagonal(posterior.covariances, axis1=1, axis2=2)[:, shifts]
    standardised = posterior.weights @ (squares / posterior.prior_variances[:, shifts]) * earlier
    return ((TAIL_FREEDOM + standardised) / (TAIL_FREEDOM + 1)).clip(min=1)


def _variance_shapes(chances: Array) -> Array:
    return chances * (1 - chances) + LEAST_VARIANCE


def _dispersions(squares: Array, has_vote: Flags, fitted_freedom: float) -> tuple[float, float]:
    """Estimate the dispersion of the rows with a vote, and of those without, from their standardised squares."""
    unbiased = squares * len(squares) / max(len(squares) - fitted_freedom, 1)
    return _tempered_mean(unbiased[has_vote], 1), _tempered_mean(unbiased[~has_vote], 1)


def _tempered_mean(values: Array, prior_value: float) -> float:
    return float((values.sum() + PRIOR_LABELS * prior_value) / (len(values) + PRIOR_LABELS))


class GroupCouples:
    """The couples among some rows that are in one group and share a system, and whose noise may thus go together."""

    def __init__(self, arena: Arena, rows: Indices) -> None:
        keys = arena.groups[rows, None] * arena.system_count + arena.systems[rows]
        _, self._cells, sizes = np.unique(keys.ravel(), return_inverse=True, return_counts=True)
        self._count = float(sizes @ (sizes - 1))  # in both orders

    def correlation(self, standardised_residuals: Array) -> float:
        signed = np.outer(standardised_residuals, [-1, 1]).ravel()
        sums = np.bincount(self._cells, signed)
        products = sums @ sums - signed @ signed
        return float(np.clip((products + PRIOR_COUPLES * PRIOR_CORRELATION) / (self._count + PRIOR_COUPLES), 0, 1))

    def design_effect(self, correlation: float) -> float:
        """Return by what factor the correlation raises the variance of a system's wins in these rows (Kish 1965)."""
        return 1 + correlation * self._count / max(len(self._cells), 1)
