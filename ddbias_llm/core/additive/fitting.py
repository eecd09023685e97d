"""The solver's fit: a model of the bias, which is applied as far as the labels speak against there being none.

    prediction = first pass + P(bias | labels) * (the biased model's expected label - first pass)

This is Bayesian model averaging (Hoeting et al. 1999) over two hypotheses. It is done in the labels' units, outside
the link, so that "no bias" leaves the first pass exactly as it is.
"""

from dataclasses import replace

from ddbias_llm.core.additive.design import Design, Diagnosis
from ddbias_llm.core.additive.model import AdditiveModel
from ddbias_llm.core.additive.no_bias import chance_of_bias
from ddbias_llm.core.additive.noise import noise_weights
from ddbias_llm.core.additive.priors import Tuning, draw_priors, with_recalibration
from ddbias_llm.core.additive.terms import FirstPassTerms, free_slope, kept_slope, slope_within_examples
from ddbias_llm.core.clean_set import CleanSet


def fit_additive(clean: CleanSet, problem: int, tuning: Tuning) -> tuple[AdditiveModel, Diagnosis]:
    """Fit one problem of the clean set's batch."""
    design = Design.of(clean, problem, tuning, _first_pass_terms(clean, problem))
    belief = tuning.belief(design.kinds, design.columns)
    draws = draw_priors(design.kinds, design.columns, tuning, design.spread)
    draws = with_recalibration(draws, design.kinds, tuning, design.spread, belief.recalibration)

    posterior, trust = design.fit_robustly(draws)
    levels = design.first_pass[design.rows] - clean.label_range[0]
    weights = noise_weights(posterior.seen, posterior.held_out, levels)
    if (weights != 1).any():
        posterior = design.fit(draws, posterior.seen._replace(weight=posterior.seen.weight * weights))

    model, diagnosis = design.conclude(posterior, trust)
    chance, held_out_chance = chance_of_bias(design, draws, posterior, diagnosis, belief.no_bias)
    held_out = held_out_chance * diagnosis.held_out
    return replace(model, no_bias=1 - chance, applied=chance), diagnosis._replace(held_out=held_out)


def _first_pass_terms(clean: CleanSet, problem: int) -> FirstPassTerms:
    """Choose how far the labels may stretch or flatten the first pass."""
    if clean.one_sided[problem]:
        return kept_slope
    return slope_within_examples if clean.narrow[problem] else free_slope
