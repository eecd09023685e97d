"""How wrong the trusted labels would have to be, at worst, for a verdict on two sets of predictions to flip."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ddbias_llm.core.learner import Array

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
