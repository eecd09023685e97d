"""From the means over a sheet's own rows to those over other questions like the sheet's.

A sheet's mean differs from that by its sampling error. This is Student's, with the covariance that is robust to
clusters (Liang and Zeger 1986), so that means over the same questions err together and their differences are paired.
"""

import numpy as np
from scipy import sparse, stats

from ddbias_llm.core.leaderboard.answers import averaging, indicators, scaled_rows
from ddbias_llm.core.leaderboard.bounds import TINY, within_bounds
from ddbias_llm.core.leaderboard.model import LabelModel, draw_normal
from ddbias_llm.core.leaderboard.noise import END_MARGIN, PILE_POWER
from ddbias_llm.core.learner import Array, Indices

EXACT_DECIMALS = 9


def draw_population_means(model: LabelModel, weights: sparse.csr_array, cells: Indices) -> Array:
    """Draw the means that `weights` [means, rows] make. Each mean is that of one of the rows' `cells`."""
    rng = np.random.default_rng([model.seed, 2])
    means = model.draw_means(weights)
    question_counts = (abs(weights) @ indicators(model.answers.rows.questions) > 0).sum(1)

    # The variance is estimated from so many questions, which makes it a little small and its tails heavy.
    freedoms, of_mean = np.unique((question_counts - 1).clip(min=1), return_inverse=True)
    student = np.sqrt((freedoms + 1) / stats.chi2.ppf(rng.random((len(means), 1)), freedoms))[:, of_mean]
    errors = student * draw_normal(sampling_covariance(model, weights, cells), len(means), rng)
    highest = weights.sum(1).round(EXACT_DECIMALS)  # It is 1 unless some rows are left out.
    return within_bounds(means + errors, np.zeros(len(highest)), highest, model.grains(weights))


def sampling_covariance(model: LabelModel, weights: sparse.csr_array, cells: Indices) -> Array:
    """Return the covariance that the means would have over other sheets, if those were fully labelled."""
    answers = model.answers
    expected = model.expected_labels
    from_cell = expected - (averaging(cells) @ expected)[cells]
    influences = weights @ scaled_rows(indicators(answers.rows.questions), from_cell)
    covariance = (influences @ influences.T).toarray() + model.covariance_of_unknown(weights)

    # Labels that all agree would show no sampling error, so the errors that they may have missed are added.
    by_answer = weights @ answers.copies
    unseen_variance = model.noise.unseen_square / len(answers)
    overlaps = (by_answer @ by_answer.T).toarray()
    covariance += unseen_variance * overlaps

    # Those are spread over the whole sheet, but a mean of few rows may have missed an error of its own.
    answer_weights = overlaps.diagonal().clip(min=TINY)
    least_variances = _own_unseen_squares(model, weights) * answer_weights**2
    added_deviations = np.sqrt((least_variances - covariance.diagonal()).clip(min=0) / answer_weights)
    return covariance + np.outer(added_deviations, added_deviations) * overlaps


def _own_unseen_squares(model: LabelModel, weights: sparse.csr_array) -> Array:
    """Return the square of that error for each mean. It grows to the whole range where the rows pile up at one end."""
    expected = model.expected_labels
    piled = np.maximum(weights @ (expected < END_MARGIN), weights @ (expected > 1 - END_MARGIN)).clip(0, 1)
    return np.maximum(model.noise.unseen_square, piled ** (2 * PILE_POWER))
