"""What DDbias asks of a model."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating]
Flags = NDArray[np.bool_]
Indices = NDArray[np.integer]

# Opaque to this package, which only indexes the first two axes, [batch, row], as numpy and torch do: an object array
# of texts for a language model, a [batch, row, dimension] tensor for a synthetic transformer.
Inputs = Any


@dataclass(frozen=True)
class Output:
    values: Array  # [batch, m]
    features: Array | None = None  # [batch, m, h]
    views: tuple[int, ...] = ()  # widths of the blocks that make up h, the most telling first; () for one block
    confidence: Array | None = None  # [batch, m], passed on to the caller untouched


class Learner(Protocol):
    def __call__(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        """Predict `queries` [batch, m] from the context `inputs` and `labels` [batch, n], where n may be zero.

        A query's output must not depend on the other queries.
        """
