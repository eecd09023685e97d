"""Whether a correction helps: out-of-sample predictions, their comparison with the baselines, and the verdict."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.model_selection import GroupKFold
from threadpoolctl import threadpool_limits

from ddbias_llm.correction.baselines import BASELINES, Seen
from ddbias_llm.correction.clean_set import CleanSet
from ddbias_llm.correction.two_passes import Fit
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.rows import Row
from ddbias_llm.fitted import make_second_pass
from ddbias_llm.learner import Array, Indices, Output
from ddbias_llm.variance import relative_weights, standard_error

Verdict = Literal["helps", "does not help", "cannot tell"]

OURS = "DDbias"
FIRST_PASS = "first pass"
LEVEL = 0.9  # by default, so that "helps" is a one-sided test at 5%
MIN_LABELS = 8  # for any verdict but "cannot tell"
MIN_USEFUL_GAIN = 0.1  # of the first pass's error
MAX_GROUPS_LEFT_OUT_SINGLY = 100  # With more groups, the baselines are held out a tenth at a time.


@dataclass(frozen=True)
class Cases:
    """The labelled rows on which a correction is judged, with each method's out-of-sample predictions for them."""

    labels: Array
    groups: Indices
    first: Output  # a batch of one
    predictions: dict[str, Array]
    cross_fitted: bool  # whether the rows are the clean examples themselves, each held out in turn
    shortened: frozenset[Row] = frozenset()  # the rows that were cut to fit a prompt
    weights: Array | None = None  # inverse to each row's chance of a label, with a mean of 1

    @classmethod
    def of_clean_set(cls, fit: Fit, examples: Examples) -> Self:
        """Predict each group of the clean examples from the other groups."""
        labels, clean, groups = _clean_labels(fit), seen_of(fit.clean.first, examples), fit.clean.groups
        predictions = {name: clean.values.copy() for name in BASELINES}
        if (count := fit.clean.group_count) > 1:
            folds = GroupKFold(count if count <= MAX_GROUPS_LEFT_OUT_SINGLY else 10)
            with threadpool_limits(1):  # In such small fits, OpenMP's and BLAS's threads mostly wait for each other.
                for rest, held in folds.split(groups, groups=groups):
                    for name, values in _baselines(fit, clean.take(rest), labels[rest], clean.take(held)):
                        predictions[name][held] = values
        if fit.has_line:  # That line has seen every label, and "affine" is the same line without the held-out ones.
            predictions[FIRST_PASS] = predictions["mean shift"] = predictions["affine"]
        predictions = {OURS: labels - fit.errors[0], **predictions}
        return cls(labels, groups, fit.clean.first, predictions, cross_fitted=True, weights=fit.clean.weights)

    @classmethod
    def of_test_set(cls, fit: Fit, clean: Examples, test: Examples, first: Output) -> Self:
        """Predict the test rows, whose first pass is `first`, from all the clean examples."""
        rivals = dict(_baselines(fit, seen_of(fit.clean.first, clean), _clean_labels(fit), seen_of(first, test)))
        explanation = fit.corrector.explain(test.rows.inputs, first)
        predictions = {OURS: fit.corrected(first, explanation.terms)[0], **rivals}
        shortened = first.shortened | explanation.shortened
        weights = relative_weights(test.weights)
        return cls(test.labels, test.groups, first, predictions, False, shortened, weights)


def seen_of(first: Output, examples: Examples) -> Seen:
    """Return what a baseline knows of some examples. A first pass of classes has a column for each."""
    values = first.values[0] if len(first.values) == 1 else first.values.T
    return Seen(values, first.vectors[0], examples.traced().lengths.astype(float), relative_weights(examples.weights))


def _clean_labels(fit: Fit) -> Array:
    return (fit.clean.labels - fit.corrector.proxy_effect)[0]


def _baselines(fit: Fit, clean: Seen, labels: Array, queries: Seen) -> Iterator[tuple[str, Array]]:
    for name, baseline in BASELINES.items():
        yield name, np.clip(baseline(clean, labels, queries), *fit.clean.bounds)


class Measure(NamedTuple):
    """A measure of error by which a verdict can go."""

    name: str
    meaning: str
    is_of_probabilities: bool

    @property
    def power(self) -> int:
        """Errors of probabilities are squared, because their absolute error rewards false certainty."""
        return 2 if self.is_of_probabilities else 1

    def unit(self, label_range: tuple[float, float]) -> float:
        """Return what an error in the labels' units is divided by, once it is raised to the `power`."""
        return float(np.ptp(label_range)) ** 2 if self.is_of_probabilities else 1.0

    def of(self, errors: Array, label_range: tuple[float, float], weights: Array | None = None) -> float:
        """Measure some signed errors, which are in the labels' units."""
        return float(np.average(np.abs(errors).ravel() ** self.power, weights=weights)) / self.unit(label_range)


MEAN_ERROR = Measure("mean error", "The mean error is how far a score lies from its label, on average.", False)
BRIER_SCORE = Measure(
    "Brier score",
    "The Brier score is the mean squared error of a probability: 0 is perfect, and always saying 50% gets 0.25.",
    True,
)


@dataclass(frozen=True, eq=False)
class Judgement:
    """The verdict on a correction, with the figures that it rests on."""

    verdict: Verdict
    measure: Measure
    errors: pd.DataFrame  # as `compare_methods` gives them, by that measure
    labels: int
    level: float = LEVEL
    accuracy: pd.Series | None = None  # of each method, for two-valued labels
    is_one_sided: bool = False  # whether the labels look picked from one end of the scale

    @classmethod
    def of(cls, fit: Fit, cases: Cases, level: float) -> Self:
        """Judge the corrected scores against the first pass: by the Brier score if the labels have two values."""
        labels, (low, high) = cases.labels, fit.clean.label_range
        measure, accuracy = MEAN_ERROR, None
        if fit.clean.two_valued[0] and np.isin(labels, (low, high)).all():
            is_high = pd.DataFrame(cases.predictions) > (low + high) / 2
            is_right = is_high.eq(labels == high, axis="index")
            measure, accuracy = BRIER_SCORE, is_right.apply(np.average, weights=cases.weights)
        errors = compare_methods(cases, measure.power, level) / measure.unit((low, high))

        # Labels picked from one end of the scale differ from any model's, in a way that the correction then fits.
        is_one_sided = cases.cross_fitted and bool(fit.clean.one_sided[0])
        comparison = PairedComparison.against(FIRST_PASS, cases, measure.power, level)
        verdict: Verdict = "cannot tell" if is_one_sided else comparison.verdict(labels)
        return cls(verdict, measure, errors, len(labels), level, accuracy, is_one_sided)

    @property
    def does_harm(self) -> bool:
        """Whether the whole interval on the gain lies below zero. The verdict is then "does not help"."""
        return self.verdict == "does not help" and bool(self.errors["upper"][FIRST_PASS] < 0)

    @property
    def best_baseline(self) -> pd.Series:
        """The row of the `errors` for the simple baseline with the least error."""
        rivals = self.errors.drop([OURS, FIRST_PASS])
        return rivals.iloc[int(rivals["error"].argmin())]


def compare_methods(cases: Cases, power: int, level: float) -> pd.DataFrame:
    """Return each method's mean `error` at a `power`, and DDbias's `gain` over it, between `lower` and `upper`."""
    rows = {}
    for method, values in cases.predictions.items():
        gain = Gain(np.nan, np.nan, np.nan)
        if method != OURS:
            gain = PairedComparison.against(method, cases, power, level).gain(cases.labels)
        rows[method] = [np.average(np.abs(cases.labels - values) ** power, weights=cases.weights), *gain]
    return pd.DataFrame(rows, ["error", "gain", "lower", "upper"]).T.rename_axis("method")


# Held-out predictions share their training rows, so the plain paired interval is too narrow; and where the fit chose
# no correction it has no width at all. Both allowances were calibrated on CEBaB's dev split.
OVERLAP_FACTOR = 1.25
FIT_ALLOWANCE = 1.0  # times the rival's error, over the number of labels
STRENGTH_STEPS = 200  # in the search for the least error in all labels that flips a verdict


class Gain(NamedTuple):
    """By how much the mean error is below a rival's."""

    mean: float
    lower: float
    upper: float


@dataclass(frozen=True)
class Sensitivity:
    """How wrong the labels would have to be, at worst, to flip a verdict. A field is None if no amount would do it."""

    share: float | None  # of the labels, if those could be wrong by any amount
    strength: float | None  # in the labels' units, if every label could be off by that much


@dataclass(frozen=True)
class PairedComparison:
    """A paired t interval on the difference between two methods' errors. The rows of a group may be correlated."""

    ours: Array
    rival: Array
    groups: Indices
    cross_fitted: bool
    power: int = 1  # to which each absolute error is raised
    level: float = LEVEL  # of the interval on the gain
    weights: Array | None = None

    @classmethod
    def against(cls, rival: str, cases: Cases, power: int, level: float) -> Self:
        """Compare the corrected scores with those of the method that is named `rival`."""
        predictions = cases.predictions[OURS], cases.predictions[rival]
        return cls(*predictions, cases.groups, cases.cross_fitted, power, level, cases.weights)

    def gain(self, labels: Array) -> Gain:
        rival_errors = np.abs(labels - self.rival) ** self.power
        gains = rival_errors - np.abs(labels - self.ours) ** self.power
        spread, freedom = standard_error(gains, self.groups, self.weights)
        if self.cross_fitted:
            spread = np.hypot(OVERLAP_FACTOR * spread, FIT_ALLOWANCE * self._mean(rival_errors) / (freedom + 1))
        margin = stats.t.ppf((1 + self.level) / 2, freedom) * spread
        mean = self._mean(gains)
        return Gain(mean, float(mean - margin), float(mean + margin))

    def _mean(self, values: Array) -> float:
        return float(np.average(values, weights=self.weights))

    def verdict(self, labels: Array) -> Verdict:
        """Say whether the interval on the gain lies above zero, or below a gain that would be useful."""
        if len(np.unique(self.groups)) < MIN_LABELS:
            return "cannot tell"
        gain = self.gain(labels)
        if gain.lower > 0:
            return "helps"
        useful = MIN_USEFUL_GAIN * self._mean(np.abs(labels - self.rival) ** self.power)
        return "does not help" if gain.upper <= useful else "cannot tell"

    def sensitivity(self, labels: Array) -> Sensitivity | None:
        """Move the labels toward the predictions that lost, until the verdict changes. An open verdict gives None.

        Past the losing prediction a label can do no more harm to an absolute error, which bounds both searches. To a
        squared error it can, so there it may go as far as the lowest or the highest label.
        """
        verdict = self.verdict(labels)
        if verdict == "cannot tell":
            return None
        winner, loser = (self.ours, self.rival) if verdict == "helps" else (self.rival, self.ours)
        gap, direction = np.abs(loser - winner), np.sign(loser - winner)
        limit = loser if self.power == 1 else np.where(direction < 0, labels.min(), labels.max())
        room = np.maximum(direction * (limit - labels), 0)
        harm = np.minimum(room, gap) if self.power == 1 else room * gap
        harm = harm if self.weights is None else harm * self.weights
        rank = np.argsort(np.argsort(-harm, kind="stable"))

        def flips(moves: Array) -> bool:
            return self.verdict(labels + direction * moves) != verdict

        shares = (count / len(labels) for count in range(1, len(labels) + 1) if flips(room * (rank < count)))
        amounts = np.linspace(0, room.max(), STRENGTH_STEPS + 1)[1:]
        strengths = (float(amount) for amount in amounts if flips(np.minimum(room, amount)))
        return Sensitivity(next(shares, None), next(strengths, None))


PERMUTATIONS = 999


def hsic_p_value(distances: Array, residuals: Array, groups: Indices, seed: int = 0) -> float:
    """Test whether a model's residuals depend on its features, by permutations of HSIC (Gretton et al., 2007).

    The test shows whether model and sample disagree. Under a biased model, clean examples fail it and confounded ones
    pass; so it is evidence of bias, and no proof that a set is clean.

    The `distances` [n, n] are squared, with a mean of about one. Each group counts once, by its mean.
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


SUBSETS = 20


class Trial(NamedTuple):
    """A fit, and its predictions for labelled rows that it has not seen."""

    fit: Fit
    first: Output
    values: Array
    labels: Array
    weights: Array | None = None  # of those rows


def refits(fit: Fit, groups: int) -> Iterator[Trial]:
    """Fit the solver on random subsets of so many groups of the clean set, and try each fit on the rest."""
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
        shown_weights, other_weights = (
            None if clean.weights is None else clean.weights[part] for part in (shown, rest)
        )
        subset = replace(subset, open_ended=clean.open_ended, weights=relative_weights(shown_weights))
        refit = Fit(make_second_pass("solve").fit(subset.within(clean.limits)))
        first = clean.first.take(rest)
        yield Trial(refit, first, refit.predict(None, first), labels[:, rest], other_weights)
