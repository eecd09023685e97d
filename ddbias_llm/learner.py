"""What DDbias asks of a model that learns from examples, what that returns, and how examples are held out from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import GroupKFold

if TYPE_CHECKING:
    from ddbias_llm.findings import Diagnostic

Array = NDArray[np.floating]
Flags = NDArray[np.bool_]
Indices = NDArray[np.integer]

# This package only indexes the first two axes of inputs, [batch, row], as numpy and torch do. They are an object array
# of texts for a language model, and a [batch, row, dimension] tensor for a synthetic transformer.
Inputs = Any

VIEW_KINDS = ("hidden", "embedding")  # the kinds of features by which two rows are near or far


@dataclass(frozen=True)
class Output:
    """A pass over the m rows of each problem in a batch.

    A block of features is named after its kind, as in "embedding" or "hidden: answer". Where the problems are the
    outputs of one scorer, as classes are, they share their features and notes, which then have a batch of one.
    """

    values: Array  # [batch, m]
    features: Mapping[str, Array] = field(default_factory=dict)  # each [batch, m, width]
    confidence: Array | None = None  # [batch, m], passed on to the caller untouched
    notes: Mapping[str, Array] = field(default_factory=dict)  # further columns of that kind
    shortened: frozenset[Any] = frozenset()  # the inputs, of queries or of examples, that were cut to fit the learner
    diagnostics: Sequence["Diagnostic"] = ()  # A learner knows no names, so its own name rows by their inputs.

    @property
    def views(self) -> dict[str, Array]:
        """The blocks that place a row among the others, the most telling first; failing all else, its content."""
        views = {name: block for name, block in self.features.items() if kind_of(name) in VIEW_KINDS}
        return views or {name: block for name, block in self.features.items() if name == "content"}

    @property
    def vectors(self) -> Array:
        """The views side by side, [batch, m, h]."""
        return np.concatenate(list(self.views.values()), axis=-1)

    @classmethod
    def joined(cls, parts: Sequence["Output"]) -> "Output":
        """Put the rows of one part after those of another."""
        features = {name: np.concatenate([part.features[name] for part in parts], 1) for name in parts[0].features}
        confidence = [part.confidence for part in parts if part.confidence is not None]
        values = np.concatenate([part.values for part in parts], 1)
        notes = {name: np.concatenate([part.notes[name] for part in parts], 1) for name in parts[0].notes}
        whole_confidence = np.concatenate(confidence, 1) if len(confidence) == len(parts) else None
        shortened = frozenset[Any]().union(*(part.shortened for part in parts))
        diagnostics = [one for part in parts for one in part.diagnostics]
        return cls(values, features, whole_confidence, notes, shortened, diagnostics)

    def take(self, rows: Indices) -> "Output":
        """Return the output of some of its rows. The diagnostics stay whole."""
        features = {name: block[:, rows] for name, block in self.features.items()}
        notes = {name: column[:, rows] for name, column in self.notes.items()}
        confidence = None if self.confidence is None else self.confidence[:, rows]
        return Output(self.values[:, rows], features, confidence, notes, self.shortened, self.diagnostics)

    def of_problem(self, number: int) -> tuple[Array, dict[str, Array]]:
        """Return the values and the features of one problem of the batch."""
        features = {name: np.asarray(block[number % len(block)]) for name, block in self.features.items()}
        return self.values[number].astype(float), features


def kind_of(block: str) -> str:
    """Return the kind of a block of features, which is its name up to any colon."""
    return block.partition(":")[0]


class Learner(Protocol):
    """A model that learns from the examples in its context."""

    def __call__(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        """Predict `queries` [batch, m] from the context `inputs` and `labels` [batch, n], where n may be zero.

        A query's output must not depend on the other queries.
        """


# Holding clean examples out, a whole group at a time.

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
    count = min(FOLDS, len(np.unique(groups)))
    if count == 1:
        return learner(inputs[:, :0], labels[:, :0], inputs)
    splits = list(GroupKFold(count, shuffle=True, random_state=seed).split(groups, groups=groups))
    outputs = [learner(inputs[:, shown], labels[:, shown], inputs[:, held]) for shown, held in splits]
    in_fold_order = np.concatenate([held for _, held in splits])
    return Output.joined(outputs).take(np.argsort(in_fold_order))
