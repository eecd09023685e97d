"""Paired comparisons of two sets of predictions, and the verdict on a correction."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats
from sklearn.model_selection import GroupKFold
from threadpoolctl import threadpool_limits

from ddbias_llm.correction.baselines import BASELINES, Seen
from ddbias_llm.correction.clean_set import CleanSet
from ddbias_llm.correction.intervals import standard_error
from ddbias_llm.correction.two_passes import Fit
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.rows import Row
from ddbias_llm.fitted import Method
from ddbias_llm.learner import Array, Indices, Output

# How wrong the trusted labels would have to be, at worst, for a verdict on two sets of predictions to flip.

STRENGTH_STEPS = 200


@dataclass(frozen=True)
class Sensitivity:
    """Either is None where no amount would do it."""

    share: float | None  # of the labels, if those could be wrong by any amount
    strength: float | None  # in the labels' units, if every label could be off by that much


def sensitivity(
    labels: Array,
    favoured: Array,
    other: Array,
    holds: Callable[[Array], bool],
    ends: tuple[float, float] | None = None,
) -> Sensitivity:
    """Move labels toward the `other` predictions, and so away from the `favoured`, until a verdict no longer `holds`.

    Past the other prediction a label can do no more harm to an absolute error, which bounds both searches. For a
    squared error it can, and may go as far as the `ends` of the range.
    """
    gap, direction = np.abs(other - favoured), np.sign(other - favoured)
    room = np.maximum(direction * ((other if ends is None else np.where(direction < 0, *ends)) - labels), 0)
    rank = np.argsort(np.argsort(-(np.minimum(room, gap) if ends is None else room * gap), kind="stable"))
    counts = (count for count in range(1, len(labels) + 1) if not holds(labels + direction * room * (rank < count)))
    amounts = np.linspace(0, room.max(), STRENGTH_STEPS + 1)[1:]
    strengths = (float(amount) for amount in amounts if not holds(labels + direction * np.minimum(room, amount)))
    count = next(counts, None)
    return Sensitivity(None if count is None else count / len(labels), next(strengths, None))


Verdict = Literal["helps", "does not help", "cannot tell"]

LEVEL = 0.9  # by default, so that "helps" is a one-sided test at 5%
MIN_LABELS = 8
MIN_USEFUL_GAIN = 0.1  # of the first pass's error
# Held-out predictions share their training rows, so the plain paired interval is too narrow; and where the fit chose
# no correction it has no width at all. Both allowances were calibrated on CEBaB's dev split.
OVERLAP_FACTOR = 1.25
FIT_ALLOWANCE = 1.0  # times the rival's error, over the number of labels


class Gain(NamedTuple):
    """By how much the mean error is below a rival's."""

    mean: float
    lower: float
    upper: float


@dataclass(frozen=True)
class Comparison:
    """`cross_fitted` predictions are of the clean examples themselves, each held out in turn.

    Errors count at the `power` of 1, or of 2 for probabilities: their absolute error rewards false certainty.
    """

    ours: Array
    rival: Array
    groups: Indices
    cross_fitted: bool
    power: int = 1
    level: float = LEVEL  # of the interval on the gain

    def gain(self, labels: Array) -> Gain:
        rival_errors = np.abs(labels - self.rival) ** self.power
        gains = rival_errors - np.abs(labels - self.ours) ** self.power
        spread, freedom = standard_error(gains, self.groups)
        if self.cross_fitted:
            spread = np.hypot(OVERLAP_FACTOR * spread, FIT_ALLOWANCE * rival_errors.mean() / (freedom + 1))
        margin = stats.t.ppf((1 + self.level) / 2, freedom) * spread
        return Gain(float(gains.mean()), float(gains.mean() - margin), float(gains.mean() + margin))

    def verdict(self, labels: Array) -> Verdict:
        if len(np.unique(self.groups)) < MIN_LABELS:
            return "cannot tell"
        gain = self.gain(labels)
        if gain.lower > 0:
            return "helps"
        useful = MIN_USEFUL_GAIN * (np.abs(labels - self.rival) ** self.power).mean()
        return "does not help" if gain.upper <= useful else "cannot tell"

    def sensitivity(self, labels: Array) -> Sensitivity | None:
        verdict = self.verdict(labels)
        if verdict == "cannot tell":
            return None
        favoured, other = (self.ours, self.rival) if verdict == "helps" else (self.rival, self.ours)
        ends = None if self.power == 1 else (labels.min(), labels.max())
        return sensitivity(labels, favoured, other, lambda moved: self.verdict(moved) == verdict, ends)


# The measures of error by which a verdict can go.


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


# Whether a model's residuals depend on its features: a permutation HSIC test.
#
# The test shows whether model and sample disagree. Under a biased model, clean examples fail it and confounded ones
# pass; so it is evidence of bias, and no proof that a set is clean.

PERMUTATIONS = 999


def hsic_p_value(distances: Array, residuals: Array, groups: Indices, seed: int = 0) -> float:
    """`distances` [n, n] are squared, with a mean of about one. Each group counts once, by its mean.

    The kernel on the residuals is linear and the diagonal is left out, so that unequal variances do not pass for bias.
    In small samples they still can under permutation, so the p-value is at least that of flipping signs.
    """
    members = np.unique(groups)[:, None] == groups
    averaging = members / members.sum(1, keepdims=True)
    kernel, means = averaging @ np.exp(-distances) @ averaging.T, averaging @ residuals
    kernel = kernel - kernel.mean(0) - kernel.mean(1, keepdims=True) + kernel.mean()
    np.fill_diagonal(kernel, 0)
    rng, copies = np.random.default_rng(seed), np.tile(means - means.mean(), (PERMUTATIONS, 1))
    observed, p_values = copies[0] @ kernel @ copies[0], []
    for resampled in (rng.permuted(copies, axis=1), copies * rng.choice([-1, 1], copies.shape)):
        statistics = ((resampled @ kernel) * resampled).sum(1)
        p_values.append((1 + np.sum(statistics >= observed - 1e-12 * abs(observed))) / (1 + PERMUTATIONS))
    return float(max(p_values))


# The labelled rows on which a correction is judged, with every method's out-of-sample predictions for them.

OURS = "DDbias"
FIRST_PASS = "first pass"
MAX_GROUPS_LEFT_OUT_SINGLY = 100  # past this, the baselines are held out a tenth at a time
SUBSETS = 20


@dataclass(frozen=True)
class Cases:
    labels: Array
    groups: Indices
    first: Output  # a batch of one
    predictions: dict[str, Array]
    cross_fitted: bool
    shortened: frozenset[Row] = frozenset()  # the rows that were cut to fit a prompt

    @classmethod
    def of_clean_set(cls, fit: Fit, examples: Examples) -> "Cases":
        labels, clean, groups = _clean_labels(fit), _seen(fit.clean.first, examples), fit.clean.groups
        predictions = {name: clean.values.copy() for name in BASELINES}
        if (count := fit.clean.group_count) > 1:
            folds = GroupKFold(count if count <= MAX_GROUPS_LEFT_OUT_SINGLY else 10)
            with threadpool_limits(1):  # in such small fits, OpenMP's and BLAS's threads mostly wait for each other
                for rest, held in folds.split(groups, groups=groups):
                    for name, values in _baselines(fit, clean.take(rest), labels[rest], clean.take(held)):
                        predictions[name][held] = values
        return cls(labels, groups, fit.clean.first, {OURS: labels - fit.errors[0], **predictions}, cross_fitted=True)

    @classmethod
    def of_test_set(cls, fit: Fit, clean: Examples, test: Examples, first: Output) -> "Cases":
        rivals = dict(_baselines(fit, _seen(fit.clean.first, clean), _clean_labels(fit), _seen(first, test)))
        explanation = fit.corrector.explain(test.rows.inputs, first)
        predictions = {OURS: fit.corrected(first, explanation.terms)[0], **rivals}
        shortened = first.shortened | explanation.shortened
        return cls(test.labels, test.groups, first, predictions, cross_fitted=False, shortened=shortened)


class Trial(NamedTuple):
    """A fit, and its predictions for labelled rows that it has not seen."""

    fit: Fit
    first: Output
    values: Array
    labels: Array


def refits(fit: Fit, groups: int) -> Iterator[Trial]:
    """`solve` on random subsets of so many groups of the clean set, each tried on the rest."""
    clean, labels, rng = fit.clean, _clean_labels(fit)[None], np.random.default_rng(groups)
    for _ in range(SUBSETS):
        inside = np.isin(clean.groups, rng.permutation(clean.group_count)[:groups])
        shown, rest = np.flatnonzero(inside), np.flatnonzero(~inside)
        subset = CleanSet.of(
            None,
            clean.first.take(shown),
            labels[:, shown],
            clean.groups[shown],
            clean.label_range,
            copies=clean.copies[shown],
        )
        refit, first = Fit(Method().solver().fit(replace(subset, open_ended=clean.open_ended))), clean.first.take(rest)
        yield Trial(refit, first, refit.predict(None, first), labels[:, rest])


def _seen(first: Output, examples: Examples) -> Seen:
    return Seen(first.values[0], first.vectors[0], examples.traced().lengths.astype(float))


def _clean_labels(fit: Fit) -> Array:
    return (fit.clean.labels - fit.corrector.proxy_effect)[0]


def _baselines(fit: Fit, clean: Seen, labels: Array, queries: Seen) -> Iterator[tuple[str, Array]]:
    for name, baseline in BASELINES.items():
        yield name, np.clip(baseline(clean, labels, queries), *fit.clean.bounds)
