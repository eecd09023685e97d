"""What is believed of the terms before any label is seen, and draws from that belief."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from scipy.stats.qmc import Sobol

from ddbias_llm.learner import Array, Flags, Indices, kind_of


class Prior(NamedTuple):
    """A term's variance over the noise's is log-normal."""

    median: float
    log_deviation: float
    # Up to this power of their own variance, a term's leading columns get more of it: a bias that a model has learned
    # tends to lie in the few directions in which the examples differ most.
    leading: float = 0.0


# The terms that any learner may have. A featurizer declares the priors of its own.
PRIORS = {
    "shift": Prior(1, 1.5),
    "slope": Prior(0.133, 1.5),
    "curve": Prior(0.02, 1.5),
    "floor": Prior(0.02, 1.5),
    "ceiling": Prior(0.02, 1.5),
    "group": Prior(0.3, 1.5),
    "embedding": Prior(0.3, 2.2, 1),
    "hidden": Prior(12, 1.1, 1),
    "hidden: text": Prior(0.7, 1.6, 1),
    "confounded": Prior(1, 1.7),
    "proxy": Prior(3, 1.7),
}
# Hidden states see most of what the first pass sees, and leave less noise.
BESIDE_STATES = {"slope": Prior(0.03, 1.5), "curve": Prior(0.3, 1.5)}
# Where a row is only numbers, they can do no more than restate those, along with the bias that the model has learned.
WITHOUT_TEXT = {"hidden": Prior(0.01, 2.2, 1), "hidden: text": Prior(0.001, 2.2, 1)}
NUISANCES = ("group", "proxy")  # they explain labels, and are no part of a prediction
RECALIBRATING = ("shift", "slope")
DRAWS_FOR_EACH_RECALIBRATION = 4


class Belief(NamedTuple):
    """What is believed of one problem, given the features that it has and its number of examples."""

    priors: Mapping[str, Prior]
    no_bias: float  # the probability that the first pass needs no correction
    faint_share: float = 0.0  # of the draws, in which the hidden states tell little
    recalibration: float = 0.0  # the probability that a bias is only a shift and a slope


@dataclass(frozen=True)
class Tuning:
    """Every chosen number of the solver. A saved fit needs none of them, so they can be tuned freely."""

    priors: Mapping[str, Prior] = field(default_factory=lambda: PRIORS)
    beside_states: Mapping[str, Prior] = field(default_factory=lambda: BESIDE_STATES)
    without_text: Mapping[str, Prior] = field(default_factory=lambda: WITHOUT_TEXT)
    draws: int = 64
    no_bias: float = 0.5  # the prior probability that the first pass needs no correction
    no_bias_beside_states: float = 0.4  # their wide prior already makes a bias hard to prove
    # Past this many examples a faint bias can be told from none, as it must where labels are noisy. So the odds of no
    # bias then fall, and up to a share of the draws take any hidden states to tell little.
    few: int = 15
    faint_share: float = 1 / 6
    faintness: float = 0.04
    shrinkage: float = 0.5  # up to this share of the first pass's spread is expected to be noise
    least_no_bias: float = 0.3  # Without hidden states, the probability of no bias falls no lower than this.
    # From `few` to `many` examples, terms that tell nothing begin to fit noise. So the probability that a shift and a
    # slope are all that is needed rises from zero to this. The prior on that slope has a share of its usual variance.
    many: int = 60
    recalibration: float = 0.7
    recalibration_slope: float = 0.4
    line_limit: float = 3.0  # in deviations
    curve_width: float = 0.3  # of the kernel on the first pass, in mean squared distances
    width: float = 3.0  # of the other kernels
    moderation: float = 0.5  # how much of the fit's own uncertainty draws a prediction away from the scale's ends
    doubt: float = 0.03  # the least probability that a first pass is taken to give either of two labels
    outlier: float = 3.5  # in deviations

    def belief(self, kinds: Sequence[str], columns: Sequence[Array]) -> Belief:
        """Return the belief for terms of these `kinds`, with these `columns` on the clean set."""
        varying = {kind for kind, block in zip(kinds, columns, strict=True) if block.any()}
        examples = len(columns[0])
        scarcity = min(self.few / examples, 1)
        no_bias = max(_with_odds_times(scarcity**2, self.no_bias), self.least_no_bias)
        recalibration = float(np.interp(examples, [self.few, self.many], [0, self.recalibration]))
        if "fields" in varying and "content" not in varying:
            return Belief({**self.priors, **self.without_text}, no_bias, recalibration=recalibration)
        if "hidden" in varying:
            no_bias = _with_odds_times(scarcity**2, self.no_bias_beside_states)
            return Belief({**self.priors, **self.beside_states}, no_bias, self.faint_share * (1 - scarcity))
        return Belief(self.priors, no_bias, recalibration=recalibration)


def _with_odds_times(factor: float, probability: float) -> float:
    odds = factor * probability / (1 - probability)
    return odds / (1 + odds)


class Draws(NamedTuple):
    """Draws of the prior on the coefficients, whose variances are in units of the noise's."""

    means: Array  # [draws, columns]
    variances: Array  # [draws, columns]
    log_weights: Array  # [draws]
    median_variances: Array  # [columns]
    term_of_column: Indices  # [columns]

    def of_kinds(self, kinds: Sequence[str], wanted: Collection[str]) -> Flags:
        """Say which columns belong to a term of a `wanted` kind. `kinds` has the kind of every term."""
        return np.array([kind in wanted for kind in kinds])[self.term_of_column]

    def mixed_with(self, means: Array, variances: Array, share: float) -> "Draws":
        """Add another family of draws, which together get this `share` of the prior probability."""
        log_weights = np.r_[self.log_weights + np.log1p(-share), np.full(len(means), np.log(share / len(means)))]
        return self._replace(
            means=np.vstack([self.means, means]),
            variances=np.vstack([self.variances, variances]),
            log_weights=log_weights,
        )


def draw_priors(kinds: Sequence[str], columns: Sequence[Array], tuning: Tuning, spread: float) -> Draws:
    """Draw a biased model's priors, for terms of these `kinds` with these `columns` on the clean set.

    `spread` is the first pass's deviation.
    """
    belief = tuning.belief(kinds, columns)
    uniforms = Sobol(2 + 2 * len(kinds), seed=0).random(tuning.draws).T
    for_shrinkage, for_jury = uniforms[:2]
    for_sizes, for_powers = np.split(uniforms[2:], 2)

    # A share of the first pass is expected to be noise. Of what is kept, any share may be better told by other judges.
    kept = 1 - tuning.shrinkage * for_shrinkage
    to_jury = for_jury if "jury" in kinds else 0
    prior_means = {"slope": spread * (kept * (1 - to_jury) - 1), "jury": spread * kept * to_jury}

    means, variances, medians = [], [], []
    for kind, block, for_size, for_power in zip(kinds, columns, for_sizes, for_powers, strict=True):
        prior, width = belief.priors[kind], block.shape[1]
        median = prior.median / np.sqrt(kinds.count(kind))  # Of many covariates, most matter little.
        shares = _column_shares(block, prior.leading * for_power)
        if kind_of(kind) == "hidden":
            first_faint_draw = round((1 - belief.faint_share) * tuning.draws)
            shares[first_faint_draw:] *= tuning.faintness
        variances.append(shares * median * np.exp(prior.log_deviation * ndtri(for_size))[:, None])
        means.append(np.outer(prior_means.get(kind, np.zeros(tuning.draws)), np.ones(width)))
        medians.append(np.full(width, median))

    term_of_column = np.repeat(np.arange(len(kinds)), [block.shape[1] for block in columns])
    log_weights = np.full(tuning.draws, -np.log(tuning.draws))
    return Draws(np.hstack(means), np.hstack(variances), log_weights, np.concatenate(medians), term_of_column)


def _column_shares(block: Array, powers: Array) -> Array:
    """Share a term's variance among its columns by a power of their own, and keep its total. Returns [draws, width]."""
    column_variances = (block**2).mean(0) + 1e-12
    shares = column_variances ** powers[:, None]
    totals = (shares @ column_variances).clip(min=1e-300)
    return shares * (column_variances.sum() / totals)[:, None]


def with_recalibration(draws: Draws, kinds: Sequence[str], tuning: Tuning, spread: float, share: float) -> Draws:
    """Add draws in which the bias is a shift and a slope alone, as affine recalibration has it.

    They keep anything from all of the first pass's `spread` to none of it, which suits a judge that says little.
    """
    if not share:
        return draws
    count = tuning.draws // DRAWS_FOR_EACH_RECALIBRATION
    is_slope = draws.of_kinds(kinds, ["slope"])
    lost_spread = spread * (np.arange(count) + 0.5) / count
    variances = draws.variances[:count] * draws.of_kinds(kinds, (*RECALIBRATING, *NUISANCES))
    variances[:, is_slope] *= tuning.recalibration_slope
    return draws.mixed_with(np.outer(-lost_spread, is_slope), variances, share)
