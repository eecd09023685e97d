"""The labelled rows on which a correction is judged, with every method's out-of-sample predictions for them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from sklearn.model_selection import GroupKFold

from ddbias_llm.core import DDbias, Output
from ddbias_llm.core.folds import group_codes
from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.evaluation.baselines import BASELINES, Seen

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

    @classmethod
    def of_clean_set(cls, core: DDbias) -> "Cases":
        labels, clean, groups = _clean_labels(core), Seen.of(core.first_), core.groups_
        count = int(groups.max()) + 1
        predictions = {name: clean.values.copy() for name in BASELINES}
        if count > 1:
            folds = GroupKFold(count if count <= MAX_GROUPS_LEFT_OUT_SINGLY else 10)
            for rest, held in folds.split(groups, groups=groups):
                for name, values in _baselines(core, clean.take(rest), labels[rest], clean.take(held)):
                    predictions[name][held] = values
        return cls(labels, groups, core.first_, {OURS: labels - core.errors_[0], **predictions}, cross_fitted=True)

    @classmethod
    def of_test_set(cls, core: DDbias, first: Output, predictions: Array, labels: Array, groups: Indices) -> "Cases":
        rivals = dict(_baselines(core, Seen.of(core.first_), _clean_labels(core), Seen.of(first)))
        return cls(labels, groups, first, {OURS: predictions, **rivals}, cross_fitted=False)


def refits(core: DDbias, groups: int) -> Iterator[tuple[DDbias, Array, Array]]:
    """`solve` on random subsets of so many groups of the clean set, with its predictions and labels for the rest."""
    labels, rng = _clean_labels(core), np.random.default_rng(groups)

    def recall(inputs: Indices, _: Array, rows: Indices, /) -> Output:
        features = np.asarray(core.first_.features)[0][rows]
        return replace(core.first_, values=core.first_.values[0][rows], features=features)

    for _ in range(SUBSETS):
        inside = np.isin(core.groups_, rng.permutation(core.groups_.max() + 1)[:groups])
        shown, rest = np.flatnonzero(inside), np.flatnonzero(~inside)
        fit = DDbias(recall, second_pass="solve", label_range=core.label_range)
        fit.fit(shown[None], labels[None, shown], group_codes(core.groups_[shown], len(shown)), guide=core.guide_)
        yield fit, fit.predict(rest[None]).values, labels[None, rest]


def _clean_labels(core: DDbias) -> Array:
    return (core.labels_ - core.proxy_effect_)[0]


def _baselines(core: DDbias, clean: Seen, labels: Array, queries: Seen) -> Iterator[tuple[str, Array]]:
    for name, baseline in BASELINES.items():
        yield name, np.clip(baseline(clean, labels, queries), *core.label_range)
