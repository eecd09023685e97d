"""What is believed of the terms before any label is seen, and draws from that belief."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtri
from scipy.stats.qmc import Sobol

from ddbias_llm.core.learner import Array, Flags, Indices, kind_of


class Prior(NamedTuple):
    """A term's variance over the noise's is log-normal."""

    median: float
    log_deviation: float
    # Up to this power of their own variance, a term's leading columns get more of it: a bias that a model has learned
    # tends to lie in the few directions in which the examples differ most.
    leading: float = 0.0


PRIORS = {
    "shift": Prior(1, 1.5),
    "slope": Prior(0.133, 1.5),
    "curve": Prior(0.02, 1.5),
    "floor": Prior(0.02, 1.5),
    "ceiling": Prior(0.02, 1.5),
    "length": Prior(0.04, 2.2),
    "style": Prior(0.02, 1.7),
    "content": Prior(0.15, 1.7),
    "fit": Prior(0.06, 1.7),
    "group": Prior(0.3, 1.5),
    "context": Prior(0.1, 1.5),
    "repeats": Prior(1, 2.2),
    "category": Prior(0.12, 1.7),
    "number": Prior(0.06, 2.2),
    "fields": Prior(1, 1.7),
    "jury": Prior(0.3, 1.5),
    "judges": Prior(0.08, 1.5),
    "embedding": Prior(0.3, 2.2, 1),
    "hidden": Prior(12, 1.1, 1),
    "hidden: text": Prior(0.7, 1.6, 1),
    "confounded": Prior(1, 1.7),
    "proxy": Prior(3, 1.7),
}
# Hidden states see most of what the light features see, and leave less noise.
BESIDE_STATES = {
    "slope": Prior(0.03, 1.5),
    "curve": Prior(0.3, 1.5),
    "length": Prior(0.01, 2.2),
    "style": Prior(0.015, 1.7),
    "content": Prior(0.04, 1.7),
}
# Where a row is only numbers, they can do no more than restate those, along with the bias that the model has learned.
WITHOUT_TEXT = {"hidden": Prior(0.01, 2.2, 1), "hidden: text": Prior(0.001, 2.2, 1)}
ENDS = {"floor": -1, "ceiling": 1}  # a first pass at an end of the scale may stand for any number beyond it
NUISANCES = ("group", "proxy")  # they explain labels, and are no part of a prediction


@dataclass(frozen=True)
class Tuning:
    """Every chosen number of the solver. Saved fits and unfinished runs record theirs."""

    priors: Mapping[str, Prior] = field(default_factory=lambda: PRIORS)
    beside_states: Mapping[str, Prior] = field(default_factory=lambda: BESIDE_STATES)
    without_text: Mapping[str, Prior] = field(default_factory=lambda: WITHOUT_TEXT)
    draws: int = 64
    no_bias: float = 0.5  # the prior probability that the first pass needs no correction
    no_bias_beside_states: float = 0.4  # their wide prior already makes a bias hard to prove
    # Past this many examples a faint bias can be told from none, as it must where labels are noisy. So with hidden
    # states the odds of no bias then fall, and up to a share of the draws take the states to tell little.
    few: int = 15
    faint_share: float = 1 / 6
    faintness: float = 0.04
    shrinkage: float = 0.5  # up to this share of the first pass's spread is expected to be noise
    beyond_ends: float = 2.5  # deviations of the residuals, by which a first pass at an end may lie past it
    line_limit: float = 3.0  # in deviations
    curve_width: float = 0.3  # of the kernel on the first pass, in mean squared distances
    width: float = 3.0  # of the other kernels
    moderation: float = 0.5  # how much of the fit's own uncertainty draws a prediction away from the scale's ends
    doubt: float = 0.03  # the least that a first pass is taken to have, as a probability
    outlier: float = 3.5  # in deviations

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Self:
        """From `asdict`, by way of JSON."""
        tables = {name: value for name, value in record.items() if isinstance(value, Mapping)}
        priors = {name: {kind: Prior(*prior) for kind, prior in table.items()} for name, table in tables.items()}
        return cls(**{**record, **priors})

    def priors_for(self, present: Collection[str], examples: int) -> tuple[Mapping[str, Prior], float, float]:
        """The terms' priors, that of no bias, and the share of faint draws, given the kinds of terms that vary."""
        if "fields" in present and "content" not in present:
            return {**self.priors, **self.without_text}, self.no_bias, 0
        if "hidden" in present:
            scarcity = min(self.few / examples, 1)
            odds = scarcity**2 * self.no_bias_beside_states / (1 - self.no_bias_beside_states)
            return {**self.priors, **self.beside_states}, odds / (1 + odds), self.faint_share * (1 - scarcity)
        return self.priors, self.no_bias, 0


class Draws(NamedTuple):
    """Of the prior on the coefficients, whose variances are in units of the noise's."""

    means: Array  # [draws, columns]
    variances: Array  # [draws, columns]
    log_weights: Array  # [draws]
    unbiased: Flags  # [draws], whether it stands for a first pass without bias
    typical: Array  # [columns], the median variances
    owners: Indices  # [columns], the number of each one's term


def draw_priors(
    kinds: Sequence[str], columns: Sequence[Array], tuning: Tuning, spread: float, noise: float = 0
) -> Draws:
    """For terms of these `kinds`, with these `columns` on the clean set.

    `spread` is the first pass's deviation, and `noise` that of its residuals.
    """
    points = Sobol(2 + 2 * len(kinds), seed=0).random(tuning.draws)
    kept, to_jury = 1 - tuning.shrinkage * points[:, 0], points[:, 1] * ("jury" in kinds)
    # Of what is kept of the first pass, any share may be better told by the other judges.
    expected = {"slope": spread * (kept * (1 - to_jury) - 1), "jury": spread * kept * to_jury}
    present = {kind for kind, own in zip(kinds, columns, strict=True) if own.any()}
    priors, no_bias, faint = tuning.priors_for(present, len(columns[0]))
    means, variances, typical = [], [], []
    for number, (kind, own) in enumerate(zip(kinds, columns, strict=True)):
        prior, sizes, powers = priors[kind], points[:, 2 + number], points[:, 2 + len(kinds) + number]
        median = prior.median / np.sqrt(kinds.count(kind))  # of many covariates, most matter little
        strength = (own**2).mean(0) + 1e-12
        shape = strength ** (prior.leading * powers[:, None])
        shape *= strength.sum() / (shape @ strength).clip(min=1e-300)[:, None]
        if kind_of(kind) == "hidden":
            shape[round((1 - faint) * tuning.draws) :] *= tuning.faintness
        variances.append(shape * median * np.exp(prior.log_deviation * ndtri(sizes))[:, None])
        means.append(np.outer(expected.get(kind, np.zeros(tuning.draws)), np.ones(own.shape[1])))
        typical.append(np.full(own.shape[1], median))

    # The first eighth of the draws are used again with the nuisances alone, to stand for a first pass without bias.
    owners, again = np.repeat(np.arange(len(kinds)), [own.shape[1] for own in columns]), tuning.draws // 8
    biased = np.hstack(variances)
    unbiased = biased[:again] * np.isin(kinds, NUISANCES)[owners]
    # In half of them a score at an end is sure of its label, and in the others as noisy as any.
    sides = np.array([ENDS.get(kind, 0) for kind in kinds])[owners]
    beyond = np.outer(np.arange(again) % 2, tuning.beyond_ends * noise * sides)
    weights = np.repeat([(1 - no_bias) / tuning.draws, no_bias / again], [tuning.draws, again])
    return Draws(
        np.vstack([np.hstack(means), beyond]),
        np.vstack([biased, unbiased]),
        np.log(weights),
        np.arange(len(weights)) >= tuning.draws,
        np.concatenate(typical),
        owners,
    )
