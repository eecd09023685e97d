"""The measures of error by which a verdict can go."""

from typing import NamedTuple

import numpy as np

from ddbias_llm.core.learner import Array


class Measure(NamedTuple):
    name: str
    meaning: str
    is_of_probabilities: bool

    def of(self, errors: Array, label_range: tuple[float, float]) -> float:
        """Measure some signed errors, which are in the labels' units."""
        if self.is_of_probabilities:
            return float(np.mean((errors / np.ptp(label_range)) ** 2))
        return float(np.abs(errors).mean())


MEAN_ERROR = Measure("mean error", "The mean error is how far a score lies from its label, on average.", False)
BRIER_SCORE = Measure(
    "Brier score",
    "The Brier score is the mean squared error of a probability: 0 is perfect, and always saying 50% gets 0.25.",
    True,
)
