"""A model of every answer's label, and from it the posterior of any weighted mean of the rows.

For an answer i of system s to question q, in shares of the labels' range:

    label_i = score_i + terms_i . slopes + shift_s + effect_q + noise_i

This is a nested-error regression, as in small area estimation (Battese, Harter and Fuller 1988). `terms.py` has the
terms and their priors, `noise.py` the noise of each system, and `sampler.py` draws from the posterior. The judge's
score has one slope within the systems and another between them, since its noise averages out of a system's mean. The
shifts have a learned spread and heavy tails: ordinary systems lend each other their labels, and an unusual one is not
pulled in. A mean takes the labelled answers as they are, and the others from the model.

Only labels that were drawn for their stratum are fitted, and a system's further strata have shifts of their own. The
rows for which no label counts get the model's figure, but an interval allows for any labels there (Manski 1989).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from ddbias_llm.core.leaderboard import sampler
from ddbias_llm.core.leaderboard.answers import Answers, JudgedRows, Reach, averaging, indicators, scaled_rows
from ddbias_llm.core.leaderboard.bounds import within_bounds
from ddbias_llm.core.leaderboard.noise import Noise
from ddbias_llm.core.leaderboard.sampler import Draws, Likelihood, Prior
from ddbias_llm.core.leaderboard.terms import Terms
from ddbias_llm.core.learner import Array, Flags

NOISE_ROUNDS = 3
PILOT_WIDENING = 2  # The fits that measure the noise have wider priors, so that no bias is taken for noise.
TINY = 1e-12


@dataclass(frozen=True)
class LabelModel:
    answers: Answers
    reach: Reach
    matrix: sparse.csr_array  # [answers, coefficients], of which the first belong to the raters
    centre: Array  # each answer's label by the prior
    deviations: Array  # of each answer's noise
    noise: Noise
    likelihood: Likelihood
    draws: Draws
    seed: int

    @classmethod
    def fit(cls, rows: JudgedRows, reach: Reach, seed: int) -> Self:
        answers = Answers.of(rows)
        terms = Terms.of(answers, reach.parts)
        known = answers.copies.T @ reach.is_drawn.astype(float) > 0
        matrix = sparse.hstack([answers.rater_loadings, terms.matrix], format="csr")
        noise = _measure_noise(answers, terms, matrix, known)
        prior = _prior(answers, terms, noise)
        centre = terms.scores + matrix @ prior.centre
        deviations = _deviations(answers, terms, noise)

        labels = answers.labels[known]
        whitened = scaled_rows(matrix[known], 1 / deviations[known])
        responses = (labels - centre[known]) / deviations[known]
        likelihood = Likelihood.of(whitened, responses, indicators(answers.questions)[known])
        unseen_square = noise.unseen_square / noise.deviation**2
        draws = sampler.sample(likelihood, prior, unseen_square, np.random.default_rng(seed))
        return cls(answers, reach, matrix, centre, deviations, noise, likelihood, draws, seed)

    def within_reach(self, weights: sparse.csr_array) -> sparse.csr_array:
        """Take the rows for which no label counts out of some `weights` [means, rows]."""
        return sparse.csr_array(weights @ sparse.diags_array(1.0 * ~self.reach.is_unknown))

    def draw_beyond_reach(self, weights: sparse.csr_array) -> Array:
        """Draw what those rows add to the means. In each draw, a system's all have the lowest label or the highest."""
        by_system = (weights - self.within_reach(weights)) @ indicators(self.answers.rows.systems)
        rng = np.random.default_rng([self.seed, 3])
        return (by_system @ rng.integers(2, size=(by_system.shape[1], len(self.draws.variances)))).T

    def draw_means(self, weights: sparse.csr_array) -> Array:
        """Draw the means that `weights` [means, rows] make of the rows' labels. Returns an array [draws, means]."""
        rng = np.random.default_rng([self.seed, 1])
        answers, rater_count = self.answers, self.answers.rows.rater_loadings.shape[1]
        is_known = answers.is_labelled
        by_answer = weights @ answers.copies
        unknown = by_answer @ sparse.diags_array(1.0 * ~is_known)

        # A label counts as it is, less what its raters added.
        known_part = weights @ np.nan_to_num(self._labels_of_rows)
        slopes = (unknown @ self.matrix).toarray()
        slopes[:, :rater_count] = -(by_answer @ answers.rater_loadings)
        means = known_part + unknown @ self.centre + self.draws.coefficients @ slopes.T

        by_noise = unknown @ sparse.diags_array(self.deviations)
        by_question = by_noise @ indicators(answers.questions)
        noise_covariance = (by_noise @ by_noise.T).toarray()
        for ratio in np.unique(self.draws.ratios):
            drawn = self.draws.ratios == ratio
            shrunk = by_question @ sparse.diags_array(self.likelihood.shrinkages[ratio])
            from_errors = (shrunk @ self.likelihood.question_totals).toarray()
            means[drawn] += from_errors[:, -1] - self.draws.coefficients[drawn] @ from_errors[:, :-1].T
            covariance = noise_covariance + (shrunk @ by_question.T).toarray()
            means[drawn] += np.sqrt(self.draws.variances[drawn, None]) * draw_normal(covariance, drawn.sum(), rng)

        # A system whose own errors are larger than the model took them to be gets a wider interval.
        doubts = abs(unknown) @ (answers.authors @ self.noise.doubts) / abs(unknown).sum(1).clip(min=TINY)
        means += (doubts.clip(min=1) - 1) * (means - means.mean(0))

        is_shaky = np.any(slopes[:, :rater_count], axis=1)  # Even the labelled part is then not known for sure.
        lowest = known_part + unknown.minimum(0).sum(1)
        highest = known_part + unknown.maximum(0).sum(1)
        lowest, highest = np.where(is_shaky, 0, lowest.clip(0, 1)), np.where(is_shaky, 1, highest.clip(0, 1))
        return within_bounds(means, lowest, highest, self.grains(unknown))

    def grains(self, weights: sparse.csr_array) -> Array:
        """Return by how much each mean moves when one label takes a step. It is 0 for a mean that no label moves."""
        return np.sqrt(self.noise.unseen_square) * weights.max(1).toarray().ravel().clip(min=0)

    def covariance_of_unknown(self, weights: sparse.csr_array) -> Array:
        """Return what the unlabelled answers' noise and their questions' effects add to some means' covariance."""
        deviations = ~self.answers.is_labelled * self.deviations * np.sqrt(np.median(self.draws.variances))
        by_noise = weights @ self.answers.copies @ sparse.diags_array(deviations)
        by_question = by_noise @ indicators(self.answers.questions)
        from_questions = by_question @ sparse.diags_array(self._mean_shrinkages) @ by_question.T
        return (by_noise @ by_noise.T + from_questions).toarray()

    @property
    def expected_labels(self) -> Array:
        """Each row's label where that is known, and otherwise its posterior mean."""
        coefficients = self.draws.mean
        effects = self._mean_shrinkages * (self.likelihood.question_totals @ np.r_[-coefficients, 1])
        fitted = self.centre + self.matrix @ coefficients + self.deviations * effects[self.answers.questions]
        labels, answers = self._labels_of_rows, self.answers.rows.answers
        of_rows = np.where(self.reach.is_unknown, fitted[answers].clip(0, 1), fitted[answers])
        raters = slice(self.answers.rows.rater_loadings.shape[1])
        by_raters = self.matrix[:, raters] @ coefficients[raters]
        return np.where(np.isnan(labels), of_rows, labels - by_raters[answers])

    @property
    def _mean_shrinkages(self) -> Array:
        shares = np.bincount(self.draws.ratios, minlength=len(sampler.QUESTION_RATIOS)) / len(self.draws.ratios)
        return shares @ self.likelihood.shrinkages

    @property
    def _labels_of_rows(self) -> Array:
        """Each row's own label, or failing that the label of the same answer in other rows."""
        rows = self.answers.rows
        return np.where(np.isnan(rows.labels), self.answers.labels[rows.answers], rows.labels)


def _prior(answers: Answers, terms: Terms, noise: Noise) -> Prior:
    """Put the raters' standard normal factors before the terms."""
    prior = terms.prior(noise)
    count = answers.rows.rater_loadings.shape[1]
    return prior._replace(means=np.r_[np.zeros(count), prior.means], deviations=np.r_[np.ones(count), prior.deviations])


def _deviations(answers: Answers, terms: Terms, noise: Noise) -> Array:
    """Return the deviation of each answer's noise. Without a score, an answer is as uncertain as the labels vary."""
    deviations = np.sqrt(answers.authors @ noise.system_deviations**2)
    return np.where(terms.is_unscored, deviations.clip(min=noise.label_deviation), deviations)


def _measure_noise(answers: Answers, terms: Terms, matrix: sparse.csr_array, known: Flags) -> Noise:
    """Measure the noise by the errors of a ridge regression, whose penalties in turn depend on the noise."""
    labels, labelled_rows = answers.labels[known], matrix[known]
    gram = (labelled_rows.T @ labelled_rows).toarray()
    by_system = averaging(answers.rows.systems) @ answers.copies
    noise = Noise.guessed(answers.authors.shape[1])
    for _ in range(NOISE_ROUNDS):
        prior = _prior(answers, terms, noise)
        centre = terms.scores + matrix @ prior.centre
        inverse = np.linalg.inv(gram + np.diag((noise.deviation / (PILOT_WIDENING * prior.widths)) ** 2))
        fitted = centre + matrix @ (inverse @ (labelled_rows.T @ (labels - centre[known])))
        freedom = len(labels) - np.sum(inverse * gram)
        noise = Noise.of(labels, labels - fitted[known], freedom, answers.authors[known], by_system @ fitted)
    return noise


def draw_normal(covariance: Array, count: int, rng: np.random.Generator) -> Array:
    """Draw from a centred normal distribution, also one in which some variables are equal."""
    variances, axes = np.linalg.eigh(covariance)
    variances[variances < TINY * variances.max()] = 0
    return rng.standard_normal((count, len(variances))) * np.sqrt(variances) @ axes.T
