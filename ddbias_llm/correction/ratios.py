"""Positive labels whose errors grow with their size, such as prices and counts, are fitted in ratios:

    log(label + offset) = log(first pass + offset) + correction + noise

A prediction is then a label's median, and its interval reaches further up than down. Whether this model suits the
labels better than one of differences is decided by their likelihood, as in Box and Cox (1964), "An analysis of
transformations".
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ddbias_llm.correction.clean_set import CleanSet
from ddbias_llm.correction.two_passes import Converting, Explanation, State
from ddbias_llm.learner import Array, Inputs, Output
from ddbias_llm.variance import effective_share

JUDGES = "judges"  # the block of features that has the further judges' scores
MIN_LABELS = 5
LOG_PRIOR_ODDS = -1.0  # of ratios against differences
OFFSET_QUANTILE = 0.1  # of the positive labels, which for most counts is 1
BELOW_THE_LEAST = 0.1  # Without an offset, no first pass counts as less than this share of the least number seen.
# Where no range was stated, the labels may be ratings. They are taken for amounts only if they vary more than those do.
MIN_RATIO_OF_AMOUNTS = 20
MIN_SKEW_OF_AMOUNTS = 1.25  # their mean over their median
GREATEST_LOG = 700  # whose exponential a float holds


class Logs(NamedTuple):
    """The logarithm of a number plus an `offset`. A number below `least` counts as that."""

    offset: float
    least: float

    @classmethod
    def of(cls, labels: Array, first_pass: Array) -> Self:
        """There is an offset only where zeros occur or may, as among small counts."""
        least = min(labels.min(), first_pass.min())
        if least > 0 and not (labels.min() == 1 and (labels % 1 == 0).all()):
            return cls(0.0, BELOW_THE_LEAST * float(least))
        return cls(float(np.quantile(labels[labels > 0], OFFSET_QUANTILE, method="lower")), 0.0)

    def __call__(self, values: Any) -> Array:
        return np.log(np.maximum(values, self.least, dtype=float) + self.offset)

    def undo(self, logs: Array) -> Array:
        return np.where(logs > GREATEST_LOG, np.inf, np.exp(logs.clip(max=GREATEST_LOG)) - self.offset)


def choose_logs(clean: CleanSet) -> Logs | None:
    """Return the logarithm in which to fit the labels, or None to leave them in their units.

    Only a single problem whose labels have no ceiling and are never negative may be fitted in ratios.
    """
    labels, first_pass, (low, high) = clean.labels[0], clean.first.values[0].astype(float), clean.bounds
    if len(clean.labels) > 1 or not clean.open_ended or high < np.inf or -np.inf < low < 0:
        return None
    if len(labels) < MIN_LABELS or labels.min() < 0 or len(np.unique(labels)) <= 2:
        return None
    if low == -np.inf and not _look_like_amounts(labels):
        return None
    logs = Logs.of(labels, first_pass)
    weights = np.ones(len(labels)) if clean.weights is None else clean.weights
    in_units = _log_likelihood(labels, first_pass, weights)
    in_logs = _log_likelihood(logs(labels), logs(first_pass), weights) - weights @ logs(labels)  # with the Jacobian
    return logs if LOG_PRIOR_ODDS + effective_share(weights) * (in_logs - in_units) > 0 else None


def _logs_of_judges(first: Output) -> list[Logs]:
    """Return a logarithm for each further judge. There are none unless all have positive scores and no negative one."""
    columns = [column[~np.isnan(column)] for column in first.features[JUDGES][0].T] if JUDGES in first.features else []
    are_positive = all(column.any() and column.min() >= 0 for column in columns)
    return [Logs.of(column, column) for column in columns] if are_positive else []


def _look_like_amounts(labels: Array) -> bool:
    is_wide = labels.max() > MIN_RATIO_OF_AMOUNTS * labels[labels > 0].min()
    is_like_shares = labels.max() <= 1
    return bool(is_wide and not is_like_shares and labels.mean() > MIN_SKEW_OF_AMOUNTS * np.median(labels))


def _log_likelihood(labels: Array, first_pass: Array, weights: Array) -> float:
    """Return the log likelihood, up to a constant, of the best straight line with normal noise."""
    (of_first_pass, covariance), (_, of_labels) = np.cov(first_pass, labels, aweights=weights, ddof=0)
    explained = covariance**2 / of_first_pass if of_first_pass else 0
    return float(-len(labels) / 2 * np.log(max(of_labels - explained, 1e-12 * of_labels)))


@dataclass(eq=False)
class InRatios(Converting):
    """A second pass whose `inner` corrector sees the logarithms of the labels and of the first pass, if those suit."""

    logs: Logs | None = None
    of_judges: Sequence[Logs] = ()  # for the further judges' scores, if none of those is negative

    def fit(self, clean: CleanSet) -> Self:
        self.clean, self.logs = clean, choose_logs(clean)
        self.of_judges = _logs_of_judges(clean.first) if self.logs else []
        self.inner.fit(self._converted(clean))
        return self

    def restore(self, clean: CleanSet, state: State) -> Self:
        stored = [Logs(*pair) for pair in state.get("ratios", [])]
        self.clean, self.logs, self.of_judges = clean, next(iter(stored), None), stored[1:]
        self.inner.restore(self._converted(clean), state)
        return self

    def state(self) -> State:
        return {**self.inner.state(), **({"ratios": np.array([self.logs, *self.of_judges])} if self.logs else {})}

    def explain(self, queries: Inputs, first: Output) -> Explanation:
        """In ratios, each term gets the share of the change that it has in the logarithm."""
        if not self.logs:
            return self.inner.explain(queries, first)
        start = self.logs(first.values)
        explanation = self.inner.explain(queries, self._in_logs(first))
        total = sum(explanation.terms.values(), np.zeros(start.shape))
        per_log = np.exp(start) * np.divide(np.expm1(total), total, out=np.ones(start.shape), where=total != 0)
        terms = {name: per_log * part for name, part in explanation.terms.items()}
        terms["curve"] = terms["curve"] + (self.logs.least - first.values).clip(min=0)
        return explanation._replace(terms=terms)

    def to_own_units(self, values: Array) -> Array:
        return self.logs(values) if self.logs else values

    def to_label_units(self, values: Array) -> Array:
        return self.logs.undo(values) if self.logs else values

    @property
    def held_out(self) -> Array:
        return self._change(self.inner.held_out) if self.logs else self.inner.held_out

    @property
    def proxy_effect(self) -> Array:
        inner = self.inner
        return self._change(inner.held_out + inner.proxy_effect) - self.held_out if self.logs else inner.proxy_effect

    def _change(self, in_logs: Array) -> Array:
        """Return by how much the clean examples' first pass changes if its logarithm changes by so much."""
        first_pass = self.clean.first.values
        return self.to_label_units(self.to_own_units(first_pass) + in_logs) - first_pass

    def _in_logs(self, first: Output) -> Output:
        features = dict(first.features)
        if self.of_judges:
            columns = [logs(features[JUDGES][..., number]) for number, logs in enumerate(self.of_judges)]
            features[JUDGES] = np.stack(columns, axis=-1)
        return replace(first, values=self.to_own_units(first.values), features=features)

    def _converted(self, clean: CleanSet) -> CleanSet:
        if not (logs := self.logs):
            return clean
        labels = logs(clean.labels)
        return replace(
            clean,
            first=self._in_logs(clean.first),
            labels=labels,
            label_range=(-np.inf, np.inf),
            limits=(float(logs(clean.bounds[0])), np.inf),
            narrow=np.zeros_like(clean.narrow),
        )
