"""The hypothesis that the first pass is already each label's expected value, and how it fares against a biased model.

Both hypotheses have the same link, the same weights on the labels and the same nuisance terms. So what decides between
them is where they put the labels' mean, and not how well they describe the noise.
"""

import numpy as np
from scipy.special import expit, logit

from ddbias_llm.core.additive.averaged import fit_averaged
from ddbias_llm.core.additive.design import Design, Diagnosis
from ddbias_llm.core.additive.links import Observations
from ddbias_llm.core.additive.posterior import Evidence, Posterior
from ddbias_llm.core.additive.priors import NUISANCES, Draws
from ddbias_llm.core.learner import Array

NUISANCE_DRAWS = 8
TINY = 1e-300


def chance_of_bias(
    design: Design, draws: Draws, biased: Posterior, diagnosis: Diagnosis, no_bias: float
) -> tuple[float, Array]:
    """Return the posterior probability of a bias, and for each example the same without the labels of its group.

    `biased` is the fit under the `draws`, `diagnosis` what it says of the examples, and `no_bias` the prior probability
    that there is no bias.
    """
    if biased.evidence is None:
        log_factor, held_out_log_factor = _by_held_out_errors(design, diagnosis)
    else:
        unbiased = _evidence_for_no_bias(design, draws, biased.seen)
        log_factor = biased.evidence.whole - unbiased.whole
        held_out_log_factor = (biased.evidence.held_out - unbiased.held_out)[design.observation_of]
    prior_log_odds = logit(1 - no_bias)
    return float(expit(prior_log_odds + log_factor)), expit(prior_log_odds + held_out_log_factor)


def _by_held_out_errors(design: Design, diagnosis: Diagnosis) -> tuple[float, Array]:
    """Return the log Bayes factors of a fit to many examples, which has no evidence of its own.

    They are pseudo-Bayes factors (Geisser and Eddy 1979), from the held-out errors under normal noise. A single group
    cannot be held out, and is believed.
    """
    groups = design.groups[design.observation_of]
    if not groups.any():
        return np.inf, np.full(len(groups), np.inf)
    residuals = design.labels - design.first_pass - diagnosis.proxy_effect
    before = diagnosis.trust * residuals**2
    after = diagnosis.trust * (residuals - diagnosis.held_out) ** 2

    def outside_each_group(values: Array) -> Array:
        return values.sum() - np.bincount(groups, values)[groups]

    def log_factor(count: Array | int, error_before: Array, error_after: Array) -> Array:
        return count / 2 * (np.log(error_before.clip(min=TINY)) - np.log(error_after.clip(min=TINY)))

    whole = log_factor(len(groups), before.sum(), after.sum())
    others = outside_each_group(np.ones(len(groups)))
    return float(whole), log_factor(others, outside_each_group(before), outside_each_group(after))


def _evidence_for_no_bias(design: Design, draws: Draws, seen: Observations) -> Evidence:
    """Fit the nuisance terms alone, around each of the latent numbers whose expected label is the first pass."""
    first_pass = design.first_pass[design.rows]
    latents = design.link.unbiased_latents(first_pass, seen)
    offsets = np.transpose(latents - design.latent_first_pass)  # [observations, variants]
    variants = offsets.shape[1]

    # The first pass is taken to be right for a proxy of zero, so the proxy's columns are not centred here.
    nuisances = [
        design.blocks["proxy"] if kind == "proxy" else columns
        for kind, columns in zip(design.kinds, design.columns, strict=True)
        if kind in NUISANCES
    ]
    nuisance_variances = draws.variances[:NUISANCE_DRAWS, draws.of_kinds(design.kinds, NUISANCES)]

    # A variant's offset enters as a column whose coefficient is known to be 1 in its own draws, and 0 in the others.
    variances = np.tile(nuisance_variances, (variants, 1))
    chosen = np.repeat(np.eye(variants), len(nuisance_variances), axis=0)
    unbiased = draws._replace(
        means=np.hstack([np.zeros_like(variances), chosen]),
        variances=np.hstack([variances, np.zeros_like(chosen)]),
        log_weights=np.full(len(chosen), -np.log(len(chosen))),
    )
    evidence = fit_averaged(np.hstack([*nuisances, offsets]), seen, unbiased, design.groups).evidence
    assert evidence is not None
    return evidence
