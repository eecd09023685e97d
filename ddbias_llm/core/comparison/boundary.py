"""How many standard errors make a one-sided test hold although it is repeated after every few labels.

This is a group sequential boundary (Jennison and Turnbull 2000). It is lowest at the number of labels at which a
decision is expected, and rises on either side. That number comes from the judge's scores alone, so a judge that is
wrong costs labels, but never raises the chance of an error. The boundary's height is found on simulated random walks.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from ddbias_llm.core.learner import Array

LOOK_EVERY = 10  # labels
EVEN_LOOKS = 40  # After so many looks, the further ones are summed up by as many again, ever further apart.
RISE = 0.4  # standard errors, for each factor of e by which the labels differ from the expected number
WALKS = 20_000
SPARE = 0.8  # of the allowed errors is spent, since labels are not normal


@dataclass(frozen=True)
class Boundary:
    height: float
    expected_labels: float

    @classmethod
    def of(cls, expected_labels: float, most_labels: int, error_rate: float, is_finite: bool) -> Self:
        """`is_finite` says that the `most_labels` leave no doubt, as when only a sheet's own rows matter."""
        expected = int(np.clip(expected_labels, min(LOOK_EVERY, most_labels), most_labels))
        return cls(_height(max(expected, 1), max(most_labels, 1), error_rate, is_finite), max(expected, 1))

    def at(self, labels: Array | float) -> Array:
        """Return the number of standard errors that a look at so many labels needs."""
        return self.height + _rise(np.maximum(labels, 1), self.expected_labels)


def _rise(labels: Array, expected_labels: float) -> Array:
    return RISE * np.abs(np.log(labels / expected_labels))


@lru_cache(1024)
def _height(expected_labels: int, most_labels: int, error_rate: float, is_finite: bool) -> float:
    even = LOOK_EVERY * np.arange(1, EVEN_LOOKS + 1)
    further = np.geomspace(even[-1], max(most_labels, even[-1]), EVEN_LOOKS)
    looks = np.unique(np.r_[even, further, most_labels].clip(max=most_labels))
    information = 1 / (1 / looks - is_finite / (most_labels + 1))
    steps = _normal_steps()[:, : len(looks)] * np.sqrt(np.diff(information, prepend=0))
    scores = steps.cumsum(1) / np.sqrt(information)
    return float(np.quantile((scores - _rise(looks, expected_labels)).max(1), 1 - SPARE * error_rate))


@lru_cache(1)
def _normal_steps() -> Array:
    return np.random.default_rng(0).standard_normal((WALKS, 2 * EVEN_LOOKS + 1))
