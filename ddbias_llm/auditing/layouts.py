"""What a row of a sheet is: one system's answer, or a pair of answers. That is decided once, by `choose_layout`."""

from typing import ClassVar

import numpy as np

from ddbias_llm.core.learner import Array


class Answers:
    """Each row is one answer, and a system's figure is its mean label. The other layouts change what they must.

    `systems` is always an array [rows, sides] of codes from 0.
    """

    # A text's traits are given so that a high value goes with what a high score favours.
    trait_sign: ClassVar[int] = 1
    has_position: ClassVar[bool] = False  # whether the judge can favour a text for its place in the row
    system_is_covariate: ClassVar[bool] = True  # whether the correction may depend on a row's system
    systems_have_scores: ClassVar[bool] = True  # whether a row's score belongs to one system alone

    def figure_range(self, label_range: tuple[float, float]) -> tuple[float, float]:
        """Return the range in which a system's figure is given."""
        return label_range

    def credit(self, shares: Array) -> Array:
        """Say what scores, as shares of the range, count for the systems of their rows. Returns [rows, sides]."""
        return shares[:, None]


class Pairs(Answers):
    """Each row is two answers whose systems are not both named. A high score favours the second answer."""

    trait_sign = -1  # A pair's features are those of its first text less those of its second.
    has_position = True
    system_is_covariate = False


class Matches(Pairs):
    """Each row is two named systems' answers, and a system's figure is its win rate."""

    systems_have_scores = False

    def figure_range(self, label_range: tuple[float, float]) -> tuple[float, float]:
        return 0, 1

    def credit(self, shares: Array) -> Array:
        return np.column_stack([1 - shares, shares])


Layout = Answers


def choose_layout(has_two_texts: bool, system_columns: int) -> Layout:
    if not has_two_texts:
        return Answers()
    return Matches() if system_columns == 2 else Pairs()
