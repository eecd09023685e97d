"""Holding clean examples out, a whole group at a time."""

import numpy as np
from sklearn.model_selection import GroupKFold

from ddbias_llm.core.learner import Array, Indices, Inputs, Learner, Output

FOLDS = 5


def group_codes(groups: Indices | None, n: int) -> Indices:
    """Number the groups from zero. Without any, each row is its own."""
    return np.arange(n) if groups is None else np.unique(groups, return_inverse=True)[1]


def members_by_size(groups: Indices) -> list[Indices]:
    """Return the groups' rows, as one array [groups, size] for each size that occurs."""
    sizes = np.bincount(groups)
    by_group = np.argsort(groups, kind="stable")
    size_of_its_group = sizes[groups[by_group]]
    return [by_group[size_of_its_group == size].reshape(-1, size) for size in np.unique(sizes)]


def cross_fit(learner: Learner, inputs: Inputs, labels: Array, groups: Indices, seed: int) -> Output:
    """Predict each example from a context that lacks its fold."""
    count = min(FOLDS, int(groups.max()) + 1)
    if count == 1:
        return learner(inputs[:, :0], labels[:, :0], inputs)
    splits = list(GroupKFold(count, shuffle=True, random_state=seed).split(groups, groups=groups))
    outputs = [learner(inputs[:, shown], labels[:, shown], inputs[:, held]) for shown, held in splits]
    in_fold_order = np.concatenate([held for _, held in splits])
    return Output.joined(outputs).take(np.argsort(in_fold_order))
