"""The solver of method 2, for the unfinished runs that began with it. What it computes must never change.

It averages "no bias" with the other draws inside the link, so the link still bends a first pass that has no bias.
"""

from dataclasses import replace

import numpy as np

from ddbias_llm.core.additive.design import Design, Diagnosis
from ddbias_llm.core.additive.model import AdditiveModel
from ddbias_llm.core.additive.priors import NUISANCES, Draws, draw_priors
from ddbias_llm.core.additive.terms import free_slope, kept_slope
from ddbias_llm.core.clean_set import CleanSet
from ddbias_llm.core.correctors.solver import Solver

ENDS = {"floor": -1, "ceiling": 1}  # The direction in which a first pass at an end may lie beyond it.
BEYOND_ENDS = 2.5  # in deviations of the residuals
DRAWS_FOR_EACH_UNBIASED_ONE = 8


class LatentSolver(Solver):
    def fit_problem(self, clean: CleanSet, problem: int) -> tuple[AdditiveModel, Diagnosis]:
        design = Design.of(clean, problem, self.tuning, kept_slope if clean.narrow[problem] else free_slope)
        biased = draw_priors(design.kinds, design.columns, self.tuning, design.spread)
        posterior, trust = design.fit_robustly(_with_unbiased_draws(biased, design))
        model, diagnosis = design.conclude(posterior, trust)
        return replace(model, no_bias=float(posterior.weights[self.tuning.draws :].sum())), diagnosis


def _with_unbiased_draws(biased: Draws, design: Design) -> Draws:
    """Use the first draws again with the nuisances alone. In half of them, a score at an end is sure of its label."""
    tuning = design.tuning
    count = tuning.draws // DRAWS_FOR_EACH_UNBIASED_ONE
    variances = biased.variances[:count] * biased.of_kinds(design.kinds, NUISANCES)
    directions = np.array([ENDS.get(kind, 0) for kind in design.kinds], float)[biased.term_of_column]
    means = np.outer(np.arange(count, dtype=float) % 2, BEYOND_ENDS * design.seen.target.std() * directions)
    # Without hidden states, its probability of no bias is the same for any number of examples.
    belief = replace(tuning, least_no_bias=tuning.no_bias).belief(design.kinds, design.columns)
    return biased.mixed_with(means, variances, belief.no_bias)
