"""Fitting the terms to labels, of which a few may be copies, or wrong."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.core.additive.averaged import fit_averaged
from ddbias_llm.core.additive.links import Censored, Observations, Probit
from ddbias_llm.core.additive.model import AdditiveModel
from ddbias_llm.core.additive.outliers import fit_robustly
from ddbias_llm.core.additive.point import fit_point
from ddbias_llm.core.additive.priors import NUISANCES, Tuning, draw_priors
from ddbias_llm.core.additive.terms import FIRST_PASS, make_terms, own_blocks
from ddbias_llm.core.clean_set import CleanSet
from ddbias_llm.core.learner import Array, Indices

MANY_EXAMPLES = 200
MIN_EXAMPLES_FOR_OUTLIERS = 8


class Diagnosis(NamedTuple):
    """Of each clean example."""

    held_out: Array  # its residual as predicted without its group, less the `proxy_effect`
    trust: Array  # 1, or less for a label that the others contradict
    proxy_effect: Array


def fit_additive(clean: CleanSet, problem: int, tuning: Tuning) -> tuple[AdditiveModel, Diagnosis]:
    labels, (first_pass, features) = clean.labels[problem], clean.first.of_problem(problem)
    ends, narrow = clean.label_range, clean.narrow[problem]
    link = Probit(*ends, tuning.doubt) if clean.two_valued[problem] else Censored.of(labels, *ends)
    start = link.latent(first_pass)
    seen, rows, row_of = _merge_copies(link.observe(labels, first_pass), clean.copies)

    blocks = own_blocks(start) | features
    blocks["group"] = _shared_groups(clean)
    if clean.proxy is not None:  # copies may differ in it, so it is averaged like their labels
        blocks["proxy"] = pd.DataFrame(clean.proxy[problem]).groupby(row_of).transform("mean").to_numpy()
    if narrow:  # such labels say nothing of how the first pass should be stretched
        del blocks[FIRST_PASS]
    kinds, terms = zip(*make_terms({name: block[rows] for name, block in blocks.items()}, link, tuning), strict=True)
    columns = [term.basis(blocks[term.block][rows]) for term in terms]
    draws = draw_priors(kinds, columns, tuning, 0 if narrow else start[rows].std(), seen.target.std())

    method = fit_averaged if len(rows) <= MANY_EXAMPLES else fit_point
    fit = partial(method, np.hstack(columns), draws=draws, groups=clean.groups[rows])
    limit = tuning.outlier if len(rows) >= MIN_EXAMPLES_FOR_OUTLIERS and clean.group_count > 1 else np.inf
    posterior, trust = fit_robustly(fit, seen, start[rows], limit)

    coefficients = [posterior.coefficients[draws.owners == number] for number in range(len(terms))]
    unsure = float(np.median(posterior.deviation)) - posterior.noise
    deviation, moved = max(posterior.noise + tuning.moderation * unsure, 1e-12), np.zeros(len(labels))
    if clean.proxy is not None:  # its term is last; predictions are for a proxy of zero
        moved = clean.proxy[problem] @ coefficients[-1]
        coefficients[0] -= blocks["proxy"][rows].mean(0) @ coefficients[-1]
    latent = start + posterior.held_out[row_of]
    whole, adjusted = link.expected(latent, deviation), link.expected(latent - moved, deviation)
    kept = [number for number, kind in enumerate(kinds) if kind not in NUISANCES]
    model = AdditiveModel([terms[n] for n in kept], [coefficients[n] for n in kept], link, deviation, posterior.no_bias)
    return model, Diagnosis(adjusted - first_pass, trust[row_of], whole - adjusted)


def _shared_groups(clean: CleanSet) -> Array:
    """Missing for a group that is only the copies of one row: what they show should be kept for that row."""
    different = pd.Series(clean.copies).groupby(clean.groups).transform("nunique").to_numpy()
    return np.where(different > 1, clean.groups, np.nan)[:, None]


def _merge_copies(seen: Observations, copies: Indices) -> tuple[Observations, Indices, Indices]:
    """Copies of a row become one observation with all their weight, or their agreement would pass for a lack of noise.

    Also gives a row for each observation, and the observation of each row.
    """
    row_of = pd.factorize(3 * copies + seen.side)[0]
    _, rows, counts = np.unique(row_of, return_index=True, return_counts=True)
    target = np.bincount(row_of, seen.target) / counts
    return Observations(target, seen.side[rows], counts / counts.min(), seen.free_noise), rows, row_of
