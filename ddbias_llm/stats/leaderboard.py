"""Systems' mean labels, from a judge's scores on all their answers and labels on a few.

`AnswerModel` gives the posterior of the means over a sheet's own rows, and `draw_population_means` that over other
questions like the sheet's. `MeanForecast` says how further labels would narrow them. Labels and scores are shares of
the labels' range.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse, stats
from scipy.special import ndtri

from ddbias_llm.learner import Array, Flags, Indices
from ddbias_llm.stats.answers import DistinctAnswers, JudgedRows, LabelReach
from ddbias_llm.stats.gibbs import QUESTION_RATIOS, Draws, Likelihood, StudentPrior, sample
from ddbias_llm.stats.sampling import PILE_POWER, least_unseen_error, unseen_square
from ddbias_llm.variance import (
    ROUNDING,
    TINY,
    averaging,
    clustered_covariance,
    draw_normal,
    indicators,
    scaled_rows,
    standardised,
)

# The model

NOISE_ROUNDS = 3
PILOT_WIDENING = 2  # The fits that measure the noise have wider priors, so that no bias is taken for noise.


@dataclass(frozen=True)
class AnswerModel:
    """A model of every answer's label, and from it the posterior of any weighted mean of the rows.

    For an answer i of system s to question q, in shares of the labels' range:

        label_i = score_i + terms_i . slopes + shift_s + effect_q + noise_i

    This is a nested-error regression, as in small area estimation (Battese, Harter and Fuller 1988). `AnswerTerms` has
    the terms and their priors, `Noise` the noise of each system, and `gibbs.py` draws from the posterior. The judge's
    score has one slope within the systems and another between them, since its noise averages out of a system's mean.
    The shifts have a learned spread and heavy tails: ordinary systems lend each other their labels, and an unusual one
    is not pulled in. A mean takes the labelled answers as they are, and the others from the model.

    Only labels that were drawn for their stratum are fitted, and a system's further strata have shifts of their own.
    The rows for which no label counts get the model's figure, but an interval allows for any labels there (Manski
    1989).
    """

    answers: DistinctAnswers
    reach: LabelReach
    matrix: sparse.csr_array  # [answers, coefficients], of which the first belong to the raters
    centre: Array  # each answer's label by the prior
    deviations: Array  # of each answer's noise
    noise: Noise
    likelihood: Likelihood
    draws: Draws
    seed: int

    @classmethod
    def fit(cls, rows: JudgedRows, reach: LabelReach, seed: int) -> Self:
        """Measure the noise, set the priors by it, and draw from the posterior."""
        answers = DistinctAnswers.of(rows)
        terms = AnswerTerms.of(answers, reach.parts)
        known = answers.copies.T @ reach.is_drawn.astype(float) > 0
        matrix = _side_by_side([answers.rater_loadings, *terms.blocks])
        noise = _measure_noise(answers, terms, matrix, known)
        prior = _prior(answers, terms, noise)
        centre = terms.scores + matrix @ prior.centre
        deviations = _deviations(answers, terms, noise)

        labels = answers.labels[known]
        whitened = scaled_rows(matrix[known], 1 / deviations[known])
        responses = (labels - centre[known]) / deviations[known]
        likelihood = Likelihood.of(whitened, responses, indicators(answers.questions)[known])
        whitened_unseen = noise.unseen_square / noise.deviation**2
        draws = sample(likelihood, prior, whitened_unseen, np.random.default_rng(seed))
        return cls(answers, reach, matrix, centre, deviations, noise, likelihood, draws, seed)

    def within_reach(self, weights: sparse.csr_array) -> sparse.csr_array:
        """Take the rows for which no label counts out of some `weights` [means, rows]."""
        return sparse.csr_array(weights @ sparse.diags_array(1.0 * ~self.reach.is_unknown))

    def draw_beyond_reach(self, weights: sparse.csr_array) -> Array:
        """Draw what the rows for which no label counts add to the means. A system's are all lowest or all highest."""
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
        shares = np.bincount(self.draws.ratios, minlength=len(QUESTION_RATIOS)) / len(self.draws.ratios)
        return shares @ self.likelihood.shrinkages

    @property
    def _labels_of_rows(self) -> Array:
        """Each row's own label, or failing that the label of the same answer in other rows."""
        rows = self.answers.rows
        return np.where(np.isnan(rows.labels), self.answers.labels[rows.answers], rows.labels)


def _side_by_side(blocks: list[Array | sparse.csr_array]) -> sparse.csr_array:
    """Join blocks of columns. Unless all are in one sparse format, SciPy needs several times the result's memory."""
    return sparse.hstack([sparse.csc_array(block) for block in blocks], format="csc").tocsr()


def _prior(answers: DistinctAnswers, terms: AnswerTerms, noise: Noise) -> StudentPrior:
    """Put the raters' standard normal factors before the terms."""
    prior = terms.prior(noise)
    count = answers.rows.rater_loadings.shape[1]
    return prior._replace(means=np.r_[np.zeros(count), prior.means], deviations=np.r_[np.ones(count), prior.deviations])


def _deviations(answers: DistinctAnswers, terms: AnswerTerms, noise: Noise) -> Array:
    """Return the deviation of each answer's noise. Without a score, an answer is as uncertain as the labels vary."""
    deviations = np.sqrt(answers.authors @ noise.system_deviations**2)
    return np.where(terms.is_unscored, deviations.clip(min=noise.label_deviation), deviations)


def _measure_noise(answers: DistinctAnswers, terms: AnswerTerms, matrix: sparse.csr_array, known: Flags) -> Noise:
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


# Other questions like the sheet's

EXACT_DECIMALS = 9


def draw_population_means(model: AnswerModel, weights: sparse.csr_array, cells: Indices) -> Array:
    """Draw the means that `weights` [means, rows] would make over other questions like the sheet's.

    Each mean is that of one of the rows' `cells`. A sheet's mean differs from the population's by its sampling error.
    This is Student's, with the covariance that is robust to clusters (Liang and Zeger 1986), so that means over the
    same questions err together and their differences are paired.
    """
    rng = np.random.default_rng([model.seed, 2])
    means = model.draw_means(weights)
    question_counts = (abs(weights) @ indicators(model.answers.rows.questions) > 0).sum(1)

    # The variance is estimated from so many questions, which makes it a little small and its tails heavy.
    freedoms, of_mean = np.unique((question_counts - 1).clip(min=1), return_inverse=True)
    student = np.sqrt((freedoms + 1) / stats.chi2.ppf(rng.random((len(means), 1)), freedoms))[:, of_mean]
    errors = student * draw_normal(sampling_covariance(model, weights, cells), len(means), rng)
    highest = weights.sum(1).round(EXACT_DECIMALS)  # It is 1 unless some rows are left out.
    return within_bounds(means + errors, np.zeros(len(highest)), highest, model.grains(weights))


def sampling_covariance(model: AnswerModel, weights: sparse.csr_array, cells: Indices) -> Array:
    """Return the covariance that the means would have over other sheets, if those were fully labelled."""
    answers = model.answers
    expected = model.expected_labels
    from_cell = expected - (averaging(cells) @ expected)[cells]
    influences = scaled_rows(weights.T, from_cell)
    covariance = clustered_covariance(influences, answers.rows.questions) + model.covariance_of_unknown(weights)

    # Labels that all agree would show no sampling error, so the errors that they may have missed are added.
    by_answer = weights @ answers.copies
    unseen_variance = model.noise.unseen_square / len(answers)
    overlaps = (by_answer @ by_answer.T).toarray()
    covariance += unseen_variance * overlaps

    # Those are spread over the whole sheet, but a mean of few rows may have missed an error of its own.
    answer_weights = overlaps.diagonal().clip(min=ROUNDING)
    least_variances = _own_unseen_squares(model, weights) * answer_weights**2
    added_deviations = np.sqrt((least_variances - covariance.diagonal()).clip(min=0) / answer_weights)
    return covariance + np.outer(added_deviations, added_deviations) * overlaps


def _own_unseen_squares(model: AnswerModel, weights: sparse.csr_array) -> Array:
    """Return the square of that error for each mean. It grows to the whole range where the rows pile up at one end."""
    expected = model.expected_labels
    piled = np.maximum(weights @ (expected < END_MARGIN), weights @ (expected > 1 - END_MARGIN)).clip(0, 1)
    return np.maximum(model.noise.unseen_square, piled ** (2 * PILE_POWER))


# Further labels

ASSURANCE = 0.8
UNKNOWN_VARIANCE = 0.1  # of a normal distribution whose 90% interval spans the range
SAMPLING_MARGIN = 1.05  # The error of the questions is better known, since every row has a score.


@dataclass(frozen=True)
class MeanForecast:
    """How wide the systems' intervals will be with further labels.

    The mean of a system's unlabelled rows is unknown by the system's shift and by their own noise, and labels lessen
    both. The error of having drawn these questions stays. What the systems lend each other fades as labels come in, so
    it is not counted on. The labels to come may prove noisier than those so far, so the noise is taken at its quantile
    `ASSURANCE`.

    Each array has an entry for each system, and variances are in squared shares of the range.
    """

    rows: Array
    unlabelled: Array
    unknown: Array  # those of the unlabelled rows for which no label counts
    noise: Array  # the variance of one label
    sampling_variances: Array
    margins: Array  # by which a later deviation may exceed the expected one

    @classmethod
    def of(cls, model: AnswerModel, sampling_variances: Array) -> Self:
        """Make the forecast. The `sampling_variances` are what other questions add to the variances of the means."""
        answers, systems = model.answers, model.answers.rows.systems
        rows = np.bincount(systems).astype(float)
        unlabelled = np.bincount(systems, ~answers.is_labelled[answers.rows.answers]).astype(float)
        unknown = np.bincount(systems, model.reach.is_unknown).astype(float)
        noise = averaging(systems) @ (model.deviations**2)[answers.rows.answers] * model.noise.doubts**2
        noise *= np.mean(model.draws.variances * (1 + QUESTION_RATIOS[model.draws.ratios]))

        # A deviation that is estimated from n errors is off by a factor whose logarithm has the variance 1 / 2n.
        labelled = rows - unlabelled
        log_deviations = np.sqrt(1 / (2 * (labelled + labelled.sum())) + 1 / (2 * (labelled + PRIOR_LABELS)))
        margins = np.exp(ndtri(ASSURANCE) * log_deviations)
        return cls(rows, unlabelled, unknown, noise, sampling_variances, margins)

    def deviations(self, systems: Indices, further_labels: Indices) -> Array:
        """Predict the deviations of these systems' means, with so many further labels each."""
        noise = self.noise[systems] * self.margins[systems] ** 2
        left = self.unlabelled[systems] - further_labels
        shift_variances = noise / (self.rows[systems] - left + 1)
        sheet_variances = (left**2 * shift_variances + left * noise) / self.rows[systems] ** 2

        # The rows for which no label counts get their share of the further labels, and have only those.
        unknown, drawn_share = self.unknown[systems], further_labels / self.unlabelled[systems].clip(min=1)
        level_variances = 1 / (1 / UNKNOWN_VARIANCE + unknown * drawn_share / noise)
        sheet_variances += level_variances * (unknown * (1 - drawn_share) / self.rows[systems]) ** 2
        return np.sqrt(sheet_variances + self.sampling_variances[systems] * SAMPLING_MARGIN**2)


# The terms and their priors

# The priors' deviations, in shares of the range.
LEVEL = 0.3
UNSCORED_LEVEL = 0.4
UNSCORED_SHIFT = 0.2
PART_SHIFT = 0.3  # of a stratum against its system's largest, so wide that its own labels decide
# Those of slopes on a score. The first two hold for any judge, and the others for one that explains nothing.
SLOPE_WITHIN = 0.4
JUDGE_WEIGHT = 0.2
SLOPE_BETWEEN = 0.6
PANEL_SLOPE = 0.3
CURVE_BETWEEN = 2.0
# Those of standardised terms, in deviations of the labels' noise.
CURVE = 0.15
LENGTH = 0.15
TRAIT = 0.05
QUESTION_SCORE = 0.08
POPULARITY = 0.04
TURNOUT = 0.5
SLICE = 0.3
TRUE_SYSTEM = 0.6  # times the unexplained share

# The median spread of the systems' shifts is this many deviations of the noise, times a power of the unexplained share.
SHIFT = 0.5
SHIFT_POWER = 1.5
SCEPTICAL_SHIFT = 1.0  # the spread that someone who distrusts any judge would expect
APART = 0.7  # Systems whose mean scores spread by fewer deviations of the noise are close, and get a narrower prior.
CELL_SHARE = 0.6  # of those spreads that is left to a cell, beside the terms of its slice and its system

FAR_OUT = 4  # A standardised term is cut off at so many deviations.
ALIKE = 0.05  # Systems whose answers differ in less than this share are not told apart by their mean scores.


@dataclass(frozen=True)
class AnswerTerms:
    """The terms by which an answer's label may differ from the judge's score, each with its prior.

    The priors are centred near "the judge is right". They are the wider the more the judge disagrees with the labels,
    which `Noise.unexplained` measures, so that a few labels do not overturn a good judge's ranking. The panel is the
    mean of the further judges, less the first judge's score.

    The columns of each term have a row for each distinct answer.
    """

    scores: Array  # the judge's, and their mean where it gave none
    is_unscored: Flags
    columns: dict[str, Array]
    authors: sparse.csr_array
    parts: sparse.csr_array  # [answers, parts], the share of an answer's rows in each stratum with its own shift
    are_cells: bool  # whether the systems are cells of a grid of slices and true systems

    @classmethod
    def of(cls, answers: DistinctAnswers, parts: Indices) -> Self:
        rows = answers.rows
        own_scores = answers.mean_of(rows.scores)
        is_unscored = np.isnan(own_scores)
        mean_score = np.nanmean(own_scores)
        centred = np.nan_to_num(own_scores - mean_score)
        between = _between_systems(answers, centred)

        disagreements = _disagreements(answers.mean_of(rows.other_scores), centred)
        panel = disagreements.sum(1) / max(disagreements.shape[1], 1)
        panel_between = _between_systems(answers, panel)

        by_question = averaging(rows.questions)
        question_scores = by_question @ (centred + panel - between - panel_between)[rows.answers]
        turnout = _turnout(answers)
        columns = {
            "level": np.ones(len(answers)),
            "score within": centred - between,
            "score between": between,
            "panel within": panel - panel_between,
            "panel between": panel_between,
            "further judges": disagreements,
            "curve": _as_term((centred + panel) ** 2),
            "curve between": between**2 - np.mean(between**2),
            "length": _as_term(answers.mean_of(rows.lengths)),
            "traits": _as_term(answers.mean_of(rows.traits)),
            "question's score": _as_term(question_scores[answers.questions]),
            "popularity": _as_term(np.log(answers.counts)),
            "turnout": 2 * (turnout - turnout.mean()),
            "unscored": is_unscored.astype(float),
        }
        if rows.nesting is not None:
            for name, codes in zip(("slices", "true systems"), rows.nesting.T, strict=True):
                columns[name] = (averaging(rows.answers) @ indicators(codes)).toarray()
        shaped = {name: values.reshape(len(answers), -1) for name, values in columns.items()}
        in_parts = averaging(rows.answers) @ indicators(parts)[:, 1:]
        return cls(mean_score + centred, is_unscored, shaped, answers.authors, in_parts, rows.nesting is not None)

    @property
    def blocks(self) -> list[Array | sparse.csr_array]:
        """All columns. The last are the systems' shifts: in their further strata, their unscored answers, and all."""
        unscored_shifts = scaled_rows(self.authors, self.is_unscored.astype(float))[:, self._has_unscored]
        return [*self.columns.values(), self.parts, unscored_shifts, self.authors]

    def prior(self, noise: Noise) -> StudentPrior:
        """Return the prior of the coefficients of the `blocks`."""
        deviation, unexplained = noise.deviation, noise.unexplained
        closeness = self._closeness(deviation)
        judges = self.columns["further judges"].shape[1]
        panel_weight = unexplained * judges / (judges + 1)  # Beside a poor judge, the others count as much as it does.
        means_and_deviations = {
            "level": (0, LEVEL),
            "score within": (-unexplained / 2, SLOPE_WITHIN),
            "score between": (0, SLOPE_BETWEEN * unexplained),
            "panel within": (panel_weight / 2, PANEL_SLOPE * unexplained),
            "panel between": (panel_weight, PANEL_SLOPE * unexplained),
            "further judges": (0, JUDGE_WEIGHT / np.sqrt(max(judges, 1))),
            "curve": (0, CURVE * deviation),
            "curve between": (0, CURVE_BETWEEN * unexplained),
            "length": (0, LENGTH * deviation * closeness),
            "traits": (0, TRAIT * deviation * closeness),
            "question's score": (0, QUESTION_SCORE * deviation),
            "popularity": (0, POPULARITY * deviation),
            "turnout": (0, TURNOUT * deviation),
            "unscored": (0, UNSCORED_LEVEL),
            "slices": (0, SLICE * deviation),
            "true systems": (0, TRUE_SYSTEM * unexplained * deviation),
        }
        each_column = [means_and_deviations[name] for name, values in self.columns.items() for _ in values.T]
        each_column += [(0, PART_SHIFT)] * self.parts.shape[1]
        each_column += [(0, UNSCORED_SHIFT)] * self._has_unscored.sum()
        means, deviations = np.transpose(each_column)

        noise_of_each = np.sqrt(deviation * noise.system_deviations)  # halfway from the common noise to its own
        noise_of_each *= CELL_SHARE if self.are_cells else 1
        shift_deviations = SHIFT * unexplained**SHIFT_POWER * closeness * noise_of_each
        return StudentPrior(means, deviations, shift_deviations, SCEPTICAL_SHIFT * noise_of_each)

    def _closeness(self, deviation: float) -> float:
        """Return a factor up to 1. Systems that get much the same scores are likely to be judged alike too.

        Few systems can be close by chance, so one more that lies `APART` is added to them.
        """
        system_count = self.authors.shape[1]
        variance = self.columns["score between"].var() / (APART * deviation) ** 2
        return min(np.sqrt(variance + 1 / system_count), 1)

    @property
    def _has_unscored(self) -> Flags:
        return self.authors.T @ self.is_unscored.astype(float) > 0


def _between_systems(answers: DistinctAnswers, values: Array) -> Array:
    """Return the part of each answer's value that is due to its systems, so that the rest has no mean in any system.

    Where no answer is shared, that is the mean value of its system.
    """
    by_system = averaging(answers.rows.systems) @ answers.copies
    overlap = (by_system @ answers.authors).toarray()
    levels = np.linalg.lstsq(overlap, by_system @ values, rcond=ALIKE)[0]
    return answers.authors @ levels


def _disagreements(other_scores: Array, centred: Array) -> Array:
    """Give each further judge the first one's scale and direction, and return by how much it scores higher."""
    others = _as_term(other_scores)
    directions = np.sign(centred @ others)
    differences = others * directions * centred.std() - centred[:, None]
    differences[np.isnan(other_scores)] = 0
    return differences[:, others.any(0)]


def _turnout(answers: DistinctAnswers) -> Array:
    """Return the share of the systems that answered each answer's question. Hard questions are skipped more often."""
    rows = answers.rows
    system_count = answers.authors.shape[1]
    answered = np.unique(rows.questions * system_count + rows.systems) // system_count
    return np.bincount(answered)[answers.questions] / system_count


def _as_term(values: Array) -> Array:
    """Standardise each column, and cut off what lies far out."""
    return standardised(values).clip(-FAR_OUT, FAR_OUT)


# The noise

PRIOR_LABELS = 25  # A system's variance starts as the common one, as if so many of its labels had shown that.
CAUTIOUS_PRIOR_LABELS = 2  # the same for its interval, where that makes it wider
END_MARGIN = 0.03  # A system's mean is taken to lie at least this far inside the range.
FIRST_GUESS = 0.2  # of the noise's deviation
LEAST_UNEXPLAINED = 0.1


@dataclass(frozen=True)
class Noise:
    """How noisy each system's labels are around their fitted values.

    A system near an end of the range cannot be noisy, so a system's variance starts as a common dispersion times m (1 -
    m) at its mean m, as in a quasi-binomial model (Wedderburn 1974). Its own errors then move it.
    """

    deviation: float  # of a label, over all systems
    system_deviations: Array
    doubts: Array  # by which each system's own errors show it to be noisier than that, or 1
    unexplained: float  # the share of the labels' variance that the fitted values leave
    label_deviation: float  # of the labels themselves
    unseen_square: float  # the squared errors that the labels may have missed, for which the intervals allow

    @classmethod
    def guessed(cls, system_count: int) -> Self:
        """Return the noise from which the first fit starts."""
        return cls(FIRST_GUESS, np.full(system_count, FIRST_GUESS), np.ones(system_count), 1.0, FIRST_GUESS, 0.0)

    @classmethod
    def of(cls, labels: Array, errors: Array, freedom: float, authors: sparse.csr_array, system_means: Array) -> Self:
        """Estimate it from a fit's errors, which have so many degrees of `freedom`. `authors` is [labels, systems]."""
        unseen = least_unseen_error(labels) ** 2
        variance = float(errors @ errors + unseen) / (freedom + 1)
        label_variance = (len(labels) * labels.var() + unseen) / len(labels)

        means = system_means.clip(END_MARGIN, 1 - END_MARGIN)
        room = means * (1 - means)
        expected = variance * room / (authors @ room).mean()
        squares = authors.T @ errors**2 * len(labels) / (freedom + 1)
        counts = authors.sum(0)
        variances = (squares + PRIOR_LABELS * expected) / (counts + PRIOR_LABELS)
        own_variances = (squares + CAUTIOUS_PRIOR_LABELS * expected) / (counts + CAUTIOUS_PRIOR_LABELS)
        doubts = np.sqrt(own_variances / variances).clip(min=1)

        unexplained = np.clip(variance / label_variance, LEAST_UNEXPLAINED, 1)
        deviations = np.sqrt(variances)
        return cls(np.sqrt(variance), deviations, doubts, unexplained, np.sqrt(label_variance), unseen_square(labels))


# Means near a bound

NEAR = 5  # A mean is near a bound within so many deviations.
LEAST_DISTANCE = 1.0  # in deviations, at which a mean is taken to lie from a bound
WIDEST = 0.35  # The deviation of a share can be no more than a half.
NORMAL_SCORES = np.linspace(-4, 4, 65)  # at which the quantiles are computed


def within_bounds(draws: Array, lowest: Array, highest: Array, grains: Array) -> Array:
    """Give each column of draws a beta distribution between its bounds, with the same order, mean and variance.

    So a mean near a bound gets an interval that reaches further away from the bound than towards it, as Wilson's does.
    A mean moves by its `grains` when one label does, so a draw within half of that of a bound is put on the bound.
    """
    room = (highest - lowest).clip(min=ROUNDING)
    shares = (draws - lowest) / room
    mean, deviation = shares.mean(0), shares.std(0)
    is_near = (np.minimum(mean, 1 - mean) < NEAR * deviation) & (deviation * room > ROUNDING)
    bounded = draws.copy()
    for column in np.flatnonzero(is_near):
        bounded[:, column] = lowest[column] + room[column] * _as_beta(shares[:, column])
    bounded = np.where(bounded > highest - grains / 2, highest, bounded)
    return np.where(bounded < lowest + grains / 2, lowest, bounded)


def _as_beta(shares: Array) -> Array:
    """Replace each draw by the quantile of its rank in a beta distribution with the draws' mean and variance."""
    deviation = min(shares.std(), WIDEST)
    margin = LEAST_DISTANCE * deviation
    mean = np.clip(shares.mean(), margin, 1 - margin)
    size = max(mean * (1 - mean) / deviation**2 - 1, 1)
    quantiles = stats.beta.ppf(stats.norm.cdf(NORMAL_SCORES), mean * size, (1 - mean) * size)
    scores = stats.norm.ppf((stats.rankdata(shares) - 0.5) / len(shares))
    return np.interp(scores, NORMAL_SCORES, quantiles)
