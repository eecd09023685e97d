"""The labelled rows on which a correction is judged, with every method's out-of-sample predictions for them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from sklearn.model_selection import GroupKFold
from threadpoolctl import threadpool_limits

from ddbias_llm.core.clean_set import CleanSet
from ddbias_llm.core.learner import Array, Indices, Output
from ddbias_llm.core.two_passes import Fit
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.rows import Row
from ddbias_llm.evaluation.baselines import BASELINES, Seen
from ddbias_llm.steps.methods import Method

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
