"""How wide the systems' intervals will be with further labels.

The mean of a system's unlabelled rows is unknown by the system's shift and by their own noise, and labels lessen both.
The error of having drawn these questions stays. What the systems lend each other fades as labels come in, so it is not
counted on. The labels to come may prove noisier than those so far, so the noise is taken at its quantile `ASSURANCE`.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from ddbias_llm.core.leaderboard.answers import averaging
from ddbias_llm.core.leaderboard.model import LabelModel
from ddbias_llm.core.leaderboard.noise import PRIOR_LABELS
from ddbias_llm.core.leaderboard.sampler import QUESTION_RATIOS
from ddbias_llm.core.learner import Array, Indices

ASSURANCE = 0.8
UNKNOWN_VARIANCE = 0.1  # of a normal distribution whose 90% interval spans the range
SAMPLING_MARGIN = 1.05  # The error of the questions is better known, since every row has a score.


@dataclass(frozen=True)
class Planner:
    """Each array has an entry for each system, and variances are in squared shares of the range."""

    rows: Array
    unlabelled: Array
    unknown: Array  # those of the unlabelled rows for which no label counts
    noise: Array  # the variance of one label
    sampling_variances: Array
    margins: Array  # by which a later deviation may exceed the expected one

    @classmethod
    def of(cls, model: LabelModel, sampling_variances: Array) -> Self:
        """The `sampling_variances` are what other questions add to those of the means."""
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
