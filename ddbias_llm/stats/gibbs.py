"""A Gibbs sampler for a linear mixed model whose coefficients have heavy tails.

    response_i = row_i . coefficients + effect of i's question + noise_i

The noise is normal with an unknown variance near 1, and the questions' effects have an unknown ratio of that variance.
They are integrated out, so a step costs the same however many labels there are. Each coefficient has a Student prior,
as a normal one with a variance of its own (Geweke 1993). The last coefficients are the systems' shifts, whose common
spread is log-normal. It is drawn in both of the usual ways in turn, which mixes well at any spread (Yu and Meng 2011).

A posterior's intervals hold on average over the systems, and are too short for the unusual system that matters most. So
the estimate is the posterior's mean, but the draws that are kept for intervals take the shifts' spread to be wider.
Some of them take it to be wide whatever the other systems show, so that an interval always reaches what the system's
own labels say, as in the limited translation of Efron and Morris (1972).
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from ddbias_llm.learner import Array, Indices

STEPS = 500
WARM_UP = 40
DRAWS_PER_STEP = 8
FIRST_WIDENING = 10

TERM_FREEDOM = 5
SHIFT_FREEDOM = 4
SPREAD_LOG_DEVIATION = 0.7
CAUTION = 1.5  # by which the spread is widened for the intervals
SCEPTICAL_EVERY = 4  # In one of so many steps, it is no less than the prior's `sceptical_deviations`.
SPREAD_NORMAL_SCORES = np.linspace(-4, 6, 201)
QUESTION_RATIOS = np.array([0.0, 0.1, 0.3, 1.0, 3.0])  # of the questions' variance to the noise's; equally likely


class StudentPrior(NamedTuple):
    """The centres and scales of the coefficients' priors, for the terms and then for the systems' shifts."""

    means: Array  # of the terms; the shifts' are 0
    deviations: Array
    shift_deviations: Array  # at the median spread
    sceptical_deviations: Array  # of the shifts

    @property
    def centre(self) -> Array:
        return np.r_[self.means, np.zeros(len(self.shift_deviations))]

    @property
    def widths(self) -> Array:
        return np.r_[self.deviations, self.shift_deviations]


@dataclass(frozen=True)
class Likelihood:
    """The sums of squares and products of the labelled rows, for each of the `QUESTION_RATIOS`."""

    count: int
    grams: Array  # [ratios, coefficients + 1, coefficients + 1], with the response last
    log_determinants: Array
    question_totals: sparse.csr_array  # [questions, coefficients + 1]
    shrinkages: Array  # [ratios, questions], from a question's total error to its expected effect

    @classmethod
    def of(cls, rows: sparse.csr_array, responses: Array, in_question: sparse.csr_array) -> Self:
        """Sum up the labelled rows. `in_question` [rows, questions] has a 1 at each row's question."""
        joined = sparse.hstack([rows, responses[:, None]], format="csr")
        totals = sparse.csr_array(in_question.T @ joined)
        spreads = QUESTION_RATIOS[:, None] * in_question.sum(0)
        shrinkages = QUESTION_RATIOS[:, None] / (1 + spreads)
        gram = (joined.T @ joined).toarray()
        grams = [gram - (totals.T @ sparse.diags_array(shrinkage) @ totals).toarray() for shrinkage in shrinkages]
        return cls(len(responses), np.array(grams), np.log1p(spreads).sum(1), totals, shrinkages)


class Draws(NamedTuple):
    """The posterior's mean, and the draws from which intervals are made."""

    mean: Array  # of the coefficients, less their prior means
    coefficients: Array  # [draws, coefficients], the same under the cautious prior
    variances: Array  # of the noise
    ratios: Indices  # as positions among the `QUESTION_RATIOS`


def sample(likelihood: Likelihood, prior: StudentPrior, unseen_square: float, rng: np.random.Generator) -> Draws:
    """Draw from the posterior, for responses from which the prior's centre was taken.

    The noise's prior is one error whose square is `unseen_square`.
    """
    shifts = slice(len(prior.means), None)
    widths = prior.widths
    freedom = np.full(len(widths), float(TERM_FREEDOM))
    freedom[shifts] = SHIFT_FREEDOM
    spreads = np.exp(SPREAD_LOG_DEVIATION * SPREAD_NORMAL_SCORES)
    log_spread_prior = -(SPREAD_NORMAL_SCORES**2) / 2

    # The chain starts with wide priors, since it finds its way in more easily than out to a far coefficient.
    scales, variance, ratio = FIRST_WIDENING * widths, 1.0, 0
    spread = 1.0
    kept = []
    for step in range(WARM_UP + STEPS):
        gram = likelihood.grams[ratio] / variance
        mean, several = _normal_posterior(gram, scales, rng)
        _, cautious = _normal_posterior(gram, _cautious_scales(scales, prior, step), rng)
        kept.append((mean, cautious, variance, ratio))
        coefficients = several[0]

        # Each coefficient's own scale, and then the shifts' spread given the shifts.
        common = widths.copy()
        common[shifts] *= spread
        own = np.sqrt((freedom + (coefficients / common) ** 2) / rng.chisquare(freedom + 1))
        squares = np.sum((coefficients / (widths * own))[shifts] ** 2)
        log_density = -len(prior.shift_deviations) * np.log(spreads) - squares / (2 * spreads**2)
        spread = spreads[_choose(log_spread_prior + log_density, rng)]

        # The spread again, given the shifts as multiples of it.
        multiples = np.zeros(len(gram))
        multiples[:-1][shifts] = coefficients[shifts] / spread
        rest = np.r_[-coefficients, 1]
        rest[:-1][shifts] = 0
        pull = gram @ multiples
        log_density = spreads * (pull @ rest) - spreads**2 * (pull @ multiples) / 2
        spread = spreads[_choose(log_spread_prior + log_density, rng)]
        scales = widths * own
        scales[shifts] *= spread

        # The questions' ratio with the noise's variance integrated out, and then that variance.
        to_errors = rest - spread * multiples
        squared_errors = (likelihood.grams @ to_errors @ to_errors).clip(min=0) + unseen_square
        ratio = _choose(-(likelihood.log_determinants + (likelihood.count + 1) * np.log(squared_errors)) / 2, rng)
        variance = squared_errors[ratio] / rng.chisquare(likelihood.count + 1)

    means, draws, variances, ratios = zip(*kept[WARM_UP:], strict=True)
    for_each_draw = np.repeat(variances, DRAWS_PER_STEP), np.repeat(ratios, DRAWS_PER_STEP)
    return Draws(np.mean(means, 0), np.vstack(draws), *for_each_draw)


def _cautious_scales(scales: Array, prior: StudentPrior, step: int) -> Array:
    """Return the coefficients' scales with those of the shifts widened, for the draws that are kept."""
    of_terms, of_shifts = np.split(scales, [len(prior.means)])
    least = prior.sceptical_deviations if step % SCEPTICAL_EVERY == 0 else 0
    return np.concatenate([of_terms, np.maximum(CAUTION * of_shifts, least)])


def _normal_posterior(gram: Array, scales: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the coefficients' mean under normal priors with these deviations, and `DRAWS_PER_STEP` draws of them.

    Half of the draws mirror the others, which steadies their mean.
    """
    precision = gram[:-1, :-1] * scales * scales[:, None] + np.eye(len(scales))
    factor, _ = lapack.dpotrf(precision)
    mean, _ = lapack.dpotrs(factor, gram[:-1, -1] * scales)
    offsets, _ = lapack.dtrtrs(factor, rng.standard_normal((len(scales), DRAWS_PER_STEP // 2)))
    return scales * mean, scales * (mean + np.vstack([offsets.T, -offsets.T]))


def _choose(log_weights: Array, rng: np.random.Generator) -> int:
    """Draw a position with a probability that is proportional to its weight, by the Gumbel trick."""
    return int(np.argmax(log_weights + rng.gumbel(size=len(log_weights))))
