"""How the labels differ from the judge's votes. For a match of the systems a and b:

    chance = logistic(judge's logit + stretch * judge's rating gap + shift of b - shift of a
                      + position + slope * difference in length + weights * further judges' disputes)
    label  = chance + (1 + excess) * judge's surprise + weights * further judges' surprises + noise

`judge.py` defines the logit, the surprises and the disputes. With every coefficient at zero a label is the judge's
vote, and `priors.py` says how far from that they may be. The surprises are control variates, as in prediction-powered
inference (Angelopoulos et al. 2023, arXiv:2311.01453): they take noise out of the labels and hardly move a rating. In
rows without a vote each system has a further, wide shift, since a judge may fail on just the bad answers.

The noise's variance is a dispersion times chance * (1 - chance), which allows for ties and shares (quasi-likelihood,
Wedderburn 1974). It is greater where the chance is far from the judge's, since the two must then often disagree. The
model is linearised at its posterior mean.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import expit

from ddbias_llm.core.arena.bradley_terry import damped
from ddbias_llm.core.arena.judge import JudgeFit
from ddbias_llm.core.arena.matches import Arena, weighted_products
from ddbias_llm.core.arena.posterior import Beliefs, Posterior
from ddbias_llm.core.arena.priors import COIN_VARIANCE, prior_of, tempered_mean
from ddbias_llm.core.learner import Array, Flags, Indices

LEAST_VARIANCE = 0.02  # that is added to chance * (1 - chance)
PRIOR_CORRELATION = 0.25  # of a system's errors within a group
PRIOR_COUPLES = 20  # So many imagined couples of labels have that correlation.

MAX_ROUNDS = 30
TOLERANCE = 5e-3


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

    def noise_variances(self, coefficients: Array, dispersions: Array, label_dispersion: float) -> Array:
        """Return each label's variance given the votes.

        Two votes whose chances are a gap apart differ with a variance of at least gap * (1 - gap). Ties lessen that by
        the `label_dispersion`.
        """
        chances = self.chances(coefficients)
        gaps = np.abs(chances - expit(self.judge_logits))
        return np.maximum(dispersions * _variance_shapes(chances), label_dispersion * gaps * (1 - gaps))


@dataclass(frozen=True)
class LabelModel:
    """Arrays have an entry for each of the arena's rows."""

    posterior: Posterior
    expected: Array  # labels, at the posterior's mean
    slopes: sparse.csr_array  # [rows, coefficients], of the expected labels
    noise_variances: Array
    correlation: float  # of the noise in two matches of one system in one group
    information: Array  # [coefficients, coefficients], that the labels give


def fit_label_model(arena: Arena, judge: JudgeFit, beliefs: Beliefs) -> LabelModel:
    terms = _terms(arena, judge)
    prior = prior_of(arena, judge)
    labelled = np.flatnonzero(arena.is_labelled)
    seen, labels, has_vote = terms.take(labelled), arena.labels[labelled], arena.has_vote[labelled]
    couples = GroupCouples(arena, labelled)
    label_dispersion = tempered_mean((labels - 0.5) ** 2, COIN_VARIANCE) / COIN_VARIANCE

    coefficients = np.zeros(terms.in_logit.shape[1])
    step: Array = np.zeros(len(coefficients))
    step_share = 1.0
    fitted_freedom = 0.0
    for _ in range(MAX_ROUNDS):
        residuals = labels - seen.expected(coefficients)
        shapes = _variance_shapes(seen.chances(coefficients))
        dispersions = _dispersions(residuals**2 / shapes, has_vote, fitted_freedom)
        variances = seen.noise_variances(coefficients, np.where(has_vote, *dispersions), label_dispersion)
        correlation = couples.correlation(residuals / np.sqrt(variances))
        precisions = 1 / (variances * couples.design_effect(correlation))

        slopes = seen.slopes(coefficients)
        information = weighted_products(slopes, precisions, slopes)
        score = slopes.T @ (precisions * residuals) + information @ coefficients
        posterior = Posterior.of(information, score, prior, beliefs)

        fitted_freedom = float(np.sum(posterior.mean_covariance * information))
        earlier_step, step = step, posterior.mean - coefficients
        if step @ earlier_step < 0:  # An outlier raises its own noise, so full steps could swing back and forth.
            step_share /= 2
        coefficients += step_share * damped(step)
        if step_share * np.abs(step).max() < TOLERANCE:
            break

    coefficients = posterior.mean
    return LabelModel(
        posterior=posterior,
        expected=terms.expected(coefficients),
        slopes=terms.slopes(coefficients),
        noise_variances=terms.noise_variances(coefficients, np.where(arena.has_vote, *dispersions), label_dispersion),
        correlation=correlation,
        information=information,
    )


def _terms(arena: Arena, judge: JudgeFit) -> Terms:
    """Lay out the columns in the order of `prior_of`."""
    without_vote = sparse.diags_array(1.0 * ~arena.has_vote) @ arena.sides
    shared = np.column_stack([arena.sides @ judge.ratings, judge.traits, judge.disputes])
    blocks = [arena.sides, sparse.csr_array(shared), without_vote[:, arena.systems_without_votes]]
    in_logit = sparse.hstack(blocks, format="csr")
    in_label = sparse.csr_array(judge.surprises)
    return Terms(
        judge.logits,
        judge.surprises[:, 0],
        in_logit=sparse.hstack([in_logit, sparse.csr_array(in_label.shape)], format="csr"),
        in_label=sparse.hstack([sparse.csr_array(in_logit.shape), in_label], format="csr"),
    )


def _variance_shapes(chances: Array) -> Array:
    return chances * (1 - chances) + LEAST_VARIANCE


def _dispersions(squares: Array, has_vote: Flags, fitted_freedom: float) -> tuple[float, float]:
    """Estimate the dispersion of the rows with a vote, and of those without, from their standardised squares."""
    unbiased = squares * len(squares) / max(len(squares) - fitted_freedom, 1)
    return tempered_mean(unbiased[has_vote], 1), tempered_mean(unbiased[~has_vote], 1)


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
