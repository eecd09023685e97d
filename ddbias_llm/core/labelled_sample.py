"""The labelled rows as a sample of a sheet: what each stands for, and how totals over them could have come out.

Labels are drawn at random within strata, and `sampling.py` says for how many rows each of them counts. The doubt
about a total is that of the Bayesian bootstrap (Rubin 1981): each group of rows gets a random mass from a gamma
distribution, and each stratum keeps its size. For the sheet's own rows, the draws are moved towards the observed total
by the finite population correction (Cochran 1977, "Sampling Techniques").
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import ndtr, stdtrit

from ddbias_llm.core.learner import Array, Indices
from ddbias_llm.core.sampling import Sampling

DRAWS = 1000
MIN_GROUPS_OF_A_STRATUM = 8  # Strata with fewer labelled groups are resampled as one.
MAX_STRATA = 50  # that are resampled apart
MAX_GROUPS = 400  # More are merged at random, which changes no variance and bounds the work.
MIN_GROUPS = 3  # for an interval
LEAST_SHAPE = 0.5


@dataclass(frozen=True)
class LabelledSample:
    weights: Array  # how many of the sheet's rows each labelled one stands for
    strata: Indices  # codes from 0, with the small strata merged
    groups: Indices  # codes from 0
    is_finite: bool  # whether the sheet's rows are the whole population

    @classmethod
    def of(cls, labelled: Indices, sampling: Sampling, groups: Indices, is_finite: bool = False) -> Self:
        """Describe the `labelled` positions among all rows, each of which has a stratum and a code in `groups`."""
        group_codes = pd.factorize(groups[labelled])[0]
        if group_codes.max(initial=0) >= MAX_GROUPS:
            group_codes = np.random.default_rng(0).permutation(group_codes.max() + 1)[group_codes] % MAX_GROUPS
        weights = sampling.weights(np.isin(np.arange(len(groups)), labelled))[labelled]
        return cls(weights, _merged(sampling.strata[labelled], group_codes), group_codes, is_finite)

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def group_count(self) -> int:
        return int(self.groups.max(initial=-1)) + 1

    @property
    def doubt(self) -> float:
        """The factor by which a deviation shrinks because the labelled rows are part of a finite population."""
        return self._doubt_of(self.weights)

    def draw_totals(self, values: Array, seed: int) -> Array:
        """Draw the population's total of each column of `values` [rows, columns]. Returns [draws, columns]."""
        masses = _draw_masses(self._shape, self.group_count, seed)
        totals = np.zeros((DRAWS, values.shape[1]))
        for stratum in range(self.strata.max() + 1):
            rows = np.flatnonzero(self.strata == stratum)
            weights, groups = self.weights[rows], self.groups[rows]
            group_sizes = np.bincount(groups, weights, self.group_count)
            group_totals = np.zeros((self.group_count, values.shape[1]))
            np.add.at(group_totals, groups, weights[:, None] * values[rows])
            observed = group_totals.sum(0)
            drawn = masses @ group_totals / (masses @ group_sizes)[:, None] * weights.sum()
            totals += observed + self._doubt_of(weights) * (drawn - observed)
        return totals

    def draw_unseen_masses(self, rows: float, kinds: int, rng: np.random.Generator) -> Array:
        """Draw masses [draws, kinds] for kinds of row that a prior adds, each worth so many labelled `rows`."""
        typical_weight = self.weights @ self.weights / self.weights.sum()
        return self.doubt * typical_weight * rng.gamma(rows * self._shape, size=(DRAWS, kinds)) / self._shape

    def interval(self, draws: Array, level: float) -> Array:
        """Return the lower and upper ends for each column of `draws`, which are NaN if there are too few groups.

        The tails are those of Student's distribution, as in the expanded percentile interval of Hesterberg (2015).
        """
        if self.group_count < MIN_GROUPS and self.doubt > 0:
            return np.full((2, *draws.shape[1:]), np.nan)
        tail = ndtr(stdtrit(max(self.group_count - 1, 1), (1 - level) / 2))
        return np.quantile(draws, [tail, 1 - tail], axis=0)

    def standard_error(self, values: Array) -> float:
        """Return that of the weighted mean of `values` over other rows like these, allowing for the groups."""
        shares = self.weights / self.weights.sum()
        by_group = np.bincount(self.groups, shares * (values - shares @ values))
        return float(np.sqrt(by_group @ by_group * self.group_count / max(self.group_count - 1, 1)))

    @property
    def _shape(self) -> float:
        """The masses' shape. With (m - 2) / m, a mean of m groups has the usual unbiased variance."""
        cells = pd.unique(self.strata * self.group_count + self.groups)
        groups_per_stratum = len(cells) / (self.strata.max() + 1)
        return max(1 - 2 / groups_per_stratum, LEAST_SHAPE)

    def _doubt_of(self, weights: Array) -> float:
        return float(np.sqrt(max(1 - weights.sum() / (weights @ weights), 0))) if self.is_finite else 1.0


@lru_cache(maxsize=2)
def _draw_masses(shape: float, groups: int, seed: int) -> Array:
    """Draw an array [draws, groups]. It is kept, since every judge of a sheet needs the same one."""
    return np.random.default_rng(seed).gamma(shape, size=(DRAWS, groups))


def _merged(strata: Indices, groups: Indices) -> Indices:
    """Number the strata from 0, with one code for all that have few labelled groups."""
    cells = pd.unique(strata * MAX_GROUPS + groups)
    group_counts = np.bincount(cells // MAX_GROUPS)
    largest = np.argsort(-group_counts, kind="stable")[:MAX_STRATA]
    apart = largest[group_counts[largest] >= MIN_GROUPS_OF_A_STRATUM]
    return pd.factorize(np.where(np.isin(strata, apart), strata, -1))[0]
