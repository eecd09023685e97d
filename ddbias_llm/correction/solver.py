"""`solve`, the limit of the residual prompt: a penalised fit of the residuals, as a sum of named terms.

The fitted model of the bias is applied as far as the labels speak against there being none:

    prediction = first pass + P(bias | labels) * (the biased model's expected label - first pass)

This is Bayesian model averaging (Hoeting et al. 1999) over two hypotheses. It is done in the labels' units, outside
the link, so that "no bias" leaves the first pass exactly as it is.

Where rows had unequal chances of a label, each one's likelihood is raised to its weight, under both hypotheses. The
weights add up to the rows' effective number. This is the pseudo-posterior of Savitsky and Toth (2016).

`Solver` is the second pass, and `fit_additive` fits one problem. That lays the problem out as a `Design`, fits it with
`posterior.py`, allows for uneven noise with `noise_weights`, and weighs the result with `chance_of_bias`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from ddbias_llm.correction.clean_set import CleanSet
from ddbias_llm.correction.model import (
    FIRST_PASS,
    AdditiveModel,
    Censored,
    FirstPassTerms,
    Link,
    Observations,
    Probit,
    Term,
    first_pass_blocks,
    free_slope,
    kept_slope,
    make_terms,
    slope_within_examples,
)
from ddbias_llm.correction.posterior import Evidence, Posterior, fit_averaged, fit_point, fit_robustly
from ddbias_llm.correction.priors import NUISANCES, Draws, Tuning, draw_priors, with_recalibration
from ddbias_llm.correction.two_passes import Corrector, Explanation, State
from ddbias_llm.learner import Array, Flags, Indices, Inputs, Output
from ddbias_llm.variance import effective_share

SUSPECT_TRUST = 0.75  # A label that keeps less of its weight than this is named as suspect.


class Diagnosis(NamedTuple):
    """What a fit says of each clean example."""

    held_out: Array  # its residual as predicted without its group, less the `proxy_effect`
    trust: Array  # 1, or less for a label that the others contradict
    proxy_effect: Array


class Solver(Corrector):
    """Fits an `AdditiveModel` to each problem of a batch."""

    name = "solve"

    def __init__(self, tuning: Tuning | None = None) -> None:
        self.tuning = tuning or Tuning()

    def fit(self, clean: CleanSet) -> Self:
        fits = [fit_additive(clean, problem, self.tuning) for problem in range(len(clean.labels))]
        self.clean = clean
        self._models = [model for model, _ in fits]
        self._diagnosis = Diagnosis(*np.stack([diagnosis for _, diagnosis in fits], axis=1))
        self._suspect = self._diagnosis.trust < SUSPECT_TRUST
        return self

    def explain(self, queries: Inputs, first: Output) -> Explanation:
        by_problem = [model.explain(*first.of_problem(number)) for number, model in enumerate(self._models)]
        nothing = np.zeros(first.values.shape[1])
        return Explanation({name: np.stack([terms.get(name, nothing) for terms in by_problem]) for name in self.terms})

    @property
    def terms(self) -> list[str]:
        return list(dict.fromkeys(name for model in self._models for name in model.names))

    def state(self) -> State:
        """Return the model and its diagnosis. Only a batch of one problem can be saved."""
        (model,) = self._models
        diagnosis = {f"diagnosis.{name}": part for name, part in self._diagnosis._asdict().items()}
        return {**model.state(), **diagnosis, "suspect": self._suspect}

    def restore(self, clean: CleanSet, state: State) -> Self:
        self.clean, self._models = clean, [AdditiveModel.restored(state)]
        self._diagnosis = Diagnosis(*(state[f"diagnosis.{name}"] for name in Diagnosis._fields))
        self._suspect = state["suspect"]
        return self

    @property
    def held_out(self) -> Array:
        return self._diagnosis.held_out

    @property
    def weights(self) -> Mapping[str, Array]:
        none = np.array([model.no_bias for model in self._models])
        return {"none": none, self.name: 1 - none}

    @property
    def suspect(self) -> Flags:
        return self._suspect

    @property
    def proxy_effect(self) -> Array:
        return self._diagnosis.proxy_effect

    @property
    def screened(self) -> CleanSet:
        clean = replace(self.clean, labels=self.clean.labels - self.proxy_effect)
        return replace(clean, bounded=self.held_out + self._diagnosis.trust * (clean.residuals - self.held_out))


def fit_additive(clean: CleanSet, problem: int, tuning: Tuning) -> tuple[AdditiveModel, Diagnosis]:
    """Return the model of one problem of the clean set's batch, and what it says of each example."""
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


# The layout of one problem.

MANY_EXAMPLES = 200  # Past this, one estimate of the variances takes the place of an average over draws.
CENSORINGS = 3  # A label may be exact, or at either end.
MIN_EXAMPLES_FOR_OUTLIERS = 8


@dataclass(frozen=True)
class Design:
    """One problem's observations, its terms, and their columns on the clean examples.

    Copies of an example are one observation, so there may be fewer observations than examples.
    """

    tuning: Tuning
    link: Link
    labels: Array  # [examples]
    first_pass: Array  # [examples]
    proxy: Array | None  # [examples, width]
    observation_of: Indices  # [examples]
    rows: Indices  # [observations], an example that stands for each
    seen: Observations
    groups: Indices  # [observations]
    kinds: list[str]  # of the terms, which name their priors
    terms: list[Term]
    blocks: dict[str, Array]  # the features of the observations
    weights: Array  # [examples], from their chances of a label, with a mean of 1

    @classmethod
    def of(cls, clean: CleanSet, problem: int, tuning: Tuning, first_pass_terms: FirstPassTerms) -> Self:
        labels = clean.labels[problem]
        first_pass, features = clean.first.of_problem(problem)
        ends = clean.bounds
        link = Probit(*ends, tuning.doubt) if clean.two_valued[problem] else Censored.of(labels, *ends)
        weights = np.ones(len(labels)) if clean.weights is None else clean.weights
        seen, rows, observation_of = _merge_copies(link.observe(labels, first_pass), clean.copies, weights)

        blocks = first_pass_blocks(link.latent(first_pass)) | features
        blocks["group"] = shared_groups(clean)
        proxy = None if clean.proxy is None else clean.proxy[problem]
        if proxy is not None:  # Copies may differ in it, so it is averaged like their labels.
            blocks["proxy"] = pd.DataFrame(proxy).groupby(observation_of).transform("mean").to_numpy()
        blocks = {name: block[rows] for name, block in blocks.items()}
        of_first_pass = {FIRST_PASS: first_pass_terms(blocks[FIRST_PASS], link, tuning)}
        kinds, terms = map(list, zip(*make_terms(blocks, tuning, of_first_pass), strict=True))
        return cls(
            tuning,
            link,
            labels,
            first_pass,
            proxy,
            observation_of,
            rows,
            seen,
            clean.groups[rows],
            kinds,
            terms,
            blocks,
            weights,
        )

    @cached_property
    def columns(self) -> list[Array]:
        """Each term's columns, as an array [observations, width]."""
        return [term.basis(self.blocks[term.block]) for term in self.terms]

    @property
    def latent_first_pass(self) -> Array:
        """The observations' first pass, in the link's latent units."""
        return self.link.latent(self.first_pass)[self.rows]

    @property
    def spread(self) -> float:
        """The deviation of the latent first pass, or zero where no term may stretch it."""
        return float(self.latent_first_pass.std()) if "slope" in self.kinds else 0.0

    def fit(self, draws: Draws, seen: Observations) -> Posterior:
        """Fit the terms to these observations, by the method that suits their number."""
        method = fit_averaged if len(self.rows) <= MANY_EXAMPLES else fit_point
        return method(np.hstack(self.columns), seen, draws, self.groups)

    def fit_robustly(self, draws: Draws) -> tuple[Posterior, Array]:
        """Fit the terms with wrong labels weighed down. Also return the trust in each observation."""
        can_tell = len(self.rows) >= MIN_EXAMPLES_FOR_OUTLIERS and self.groups.max() > 0
        limit = self.tuning.outlier if can_tell else np.inf
        mean_weights = np.bincount(self.observation_of, self.weights) / np.bincount(self.observation_of)
        worth = effective_share(self.weights)

        def fit(seen: Observations) -> Posterior:
            """The weights enter only here, since a heavy row's label is as likely to be wrong as any other."""
            return self.fit(draws, seen._replace(weight=seen.weight * worth * mean_weights, worth=worth))

        return fit_robustly(fit, self.seen, self.latent_first_pass, limit)

    def conclude(self, posterior: Posterior, trust: Array) -> tuple[AdditiveModel, Diagnosis]:
        """Turn a fit into the model that predicts new rows, and into what it says of the clean examples."""
        widths = [columns.shape[1] for columns in self.columns]
        coefficients = np.split(posterior.coefficients.copy(), np.cumsum(widths)[:-1])
        uncertainty = float(np.median(posterior.deviation)) - posterior.noise
        deviation = max(posterior.noise + self.tuning.moderation * uncertainty, 1e-12)

        moved_by_proxy = np.zeros(len(self.first_pass))
        if self.proxy is not None:
            # Its term is the last, and the shift the first. Predictions are for a proxy of zero.
            moved_by_proxy = self.proxy @ coefficients[-1]
            coefficients[0] -= self.blocks["proxy"].mean(0) @ coefficients[-1]
        latent = self.link.latent(self.first_pass) + posterior.held_out[self.observation_of]
        with_proxy = self.link.expected(latent, deviation)
        without_proxy = self.link.expected(latent - moved_by_proxy, deviation)
        diagnosis = Diagnosis(without_proxy - self.first_pass, trust[self.observation_of], with_proxy - without_proxy)

        kept = [number for number, kind in enumerate(self.kinds) if kind not in NUISANCES]
        terms = [self.terms[number] for number in kept]
        return AdditiveModel(terms, [coefficients[number] for number in kept], self.link, deviation), diagnosis


def shared_groups(clean: CleanSet) -> Array:
    """Return each example's group, or NaN for a group that is only the copies of one row.

    What such copies show should be kept for that row, and not be put down to their group.
    """
    different = pd.Series(clean.copies).groupby(clean.groups).transform("nunique").to_numpy()
    return np.where(different > 1, clean.groups, np.nan)[:, None]


def _merge_copies(seen: Observations, copies: Indices, weights: Array) -> tuple[Observations, Indices, Indices]:
    """Make a row's copies one observation with all their weight, or their agreement would pass for a lack of noise.

    Also return an example for each observation, and the observation of each example.
    """
    observation_of = pd.factorize(CENSORINGS * copies + seen.censoring)[0]
    _, rows, counts = np.unique(observation_of, return_index=True, return_counts=True)
    target = np.bincount(observation_of, weights * seen.target) / np.bincount(observation_of, weights)
    return Observations(target, seen.censoring[rows], counts / counts.min(), seen.has_free_noise), rows, observation_of


# Whether there is a bias at all.

NUISANCE_DRAWS = 8
TINY = 1e-300


def chance_of_bias(
    design: Design, draws: Draws, biased: Posterior, diagnosis: Diagnosis, no_bias: float
) -> tuple[float, Array]:
    """Return the posterior probability of a bias, and for each example the same without the labels of its group.

    The rival hypothesis is that the first pass is already each label's expected value. Both have the same link, the
    same weights on the labels and the same nuisance terms. So what decides between them is where they put the labels'
    mean, and not how well they describe the noise.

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
    worth = effective_share(design.weights)
    before = design.weights * diagnosis.trust * residuals**2
    after = design.weights * diagnosis.trust * (residuals - diagnosis.held_out) ** 2

    def outside_each_group(values: Array) -> Array:
        return values.sum() - np.bincount(groups, values)[groups]

    def log_factor(count: Array | int, error_before: Array, error_after: Array) -> Array:
        return worth * count / 2 * (np.log(error_before.clip(min=TINY)) - np.log(error_after.clip(min=TINY)))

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


# Noise that grows with the first pass, as that of prices and demand does.

POWERS = np.array([0, 0.5, 1])  # for even noise, counts and amounts
LOG_PRIORS = np.array([0, -2, -2])
LEAST_LEVEL = 0.1  # of the mean level, so that no row is taken to be free of noise
MAX_CENSORED_SHARE = 0.1  # Where more labels lie at an end, the link already lets the noise shrink towards it.


def noise_weights(seen: Observations, held_out: Array, levels: Array) -> Array:
    """Return one over each observation's variance under the likeliest power, with a geometric mean of 1.

    The model is deviation ∝ level ** power, the power-of-the-mean variance function of Carroll and Ruppert (1988).
    Without it, the few large and noisy rows would pass for a slope.

    `held_out` has the latent residuals as predicted without their groups, and `levels` the first pass's height above
    the bottom of the range.
    """
    exact = seen.is_exact
    levels = levels.clip(min=0)
    if np.mean(~exact) > MAX_CENSORED_SHARE or not 0 < levels.mean() < np.inf:
        return np.ones(len(levels))
    log_levels = np.log(levels + LEAST_LEVEL * levels.mean())
    weights = np.exp(-2 * np.outer(POWERS, log_levels - log_levels[exact].mean()))  # [powers, observations]
    squared_errors = seen.weight * (seen.target - held_out) ** 2
    variances = (weights * squared_errors)[:, exact].mean(1)
    log_likelihoods = -exact.sum() / 2 * np.log(variances.clip(min=np.finfo(float).tiny))
    return weights[np.argmax(LOG_PRIORS + log_likelihoods)]
