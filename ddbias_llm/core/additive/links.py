"""How a label comes from a latent number, which is the first pass plus the terms plus normal noise."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri

from ddbias_llm.core.learner import Array

# Censoring hides a part of the noise. So its deviation is tried at these multiples of the one that the residuals show.
NOISE_MULTIPLES = (1.0, 1.5)
MOST_BEYOND_AN_END = 2.5  # in deviations of the noise, for a first pass that lies right at that end
BISECTION_STEPS = 20
LEAST_DOUBT = 0.002  # that a probability is taken to have where it has no bias


class Observations(NamedTuple):
    """What each label says of its latent residual. Errors, the `target` less the terms, are in units of the noise."""

    target: Array
    side: Array  # 0 where the residual equals the target, 1 where it is at least that, and -1 at most
    weight: Array
    free_noise: bool  # whether the noise's deviation is to be found, or is 1

    def approximate(self, errors: Array) -> tuple[Array, Array, Array]:
        """The log-likelihood near `errors` e, as height - curvature * (e - peak)² / 2."""
        margin = -self.side * errors
        log_chance = log_ndtr(margin)
        hazard = np.exp(-(margin**2) / 2 - log_chance) / np.sqrt(2 * np.pi)
        exact, reach = self.side == 0, 1 / (hazard + margin).clip(min=1e-9)
        curvature = self.weight * np.where(exact, 1, (hazard / reach).clip(1e-6, 1))
        height = np.where(exact, 0, self.weight * (log_chance + hazard * reach / 2))
        return height, curvature, np.where(exact, 0, errors - self.side * reach)

    def precision(self, power: Array, overlap: Array, exact_rows: Array | int) -> Array:
        """The h, one over the noise's deviation, at which exact_rows * log h + overlap * h - power * h² / 2 peaks."""
        if not self.free_noise:
            return np.ones_like(power)
        power = power.clip(min=0) + 1e-24 + 1e-12 * (self.target**2).sum()
        return (overlap + np.sqrt(overlap**2 + 4 * power * np.maximum(exact_rows, 1))) / (2 * power)


@dataclass(frozen=True)
class Censored:
    """The label is the latent number, but one at an end of the scale says only that it is there or beyond.

    So the many fives of a five-point scale do not flatten what the other labels teach. An end that no clean label
    reaches is infinite here.
    """

    low: float
    high: float

    @classmethod
    def of(cls, labels: Array, low: float, high: float) -> Self:
        return cls(low if labels.min() <= low else -np.inf, high if labels.max() >= high else np.inf)

    @property
    def ends(self) -> dict[str, float]:
        """The latent numbers past which a label cannot follow."""
        return {"floor": self.low, "ceiling": self.high}

    def latent(self, first_pass: Array) -> Array:
        return first_pass

    def observe(self, labels: Array, first_pass: Array) -> Observations:
        side = 1.0 * (labels >= self.high) - (labels <= self.low)
        return Observations(labels - first_pass, side, np.ones(len(labels)), free_noise=True)

    def expected(self, latent: Array, deviation: float) -> Array:
        def beyond(distance: Array) -> Array:
            z = np.clip(distance / deviation, -40, None)
            return deviation * (z * ndtr(z) + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi))

        return latent + beyond(self.low - latent) - beyond(latent - self.high)

    def unbiased_latents(self, first_pass: Array, seen: Observations) -> Array:
        """Return the latent numbers whose expected label is the first pass, as an array [sizes of the noise, rows]."""
        residual_deviation = max(np.sqrt(np.mean(seen.target**2)), 1e-12)
        return np.stack([self._inverse(first_pass, multiple * residual_deviation) for multiple in NOISE_MULTIPLES])

    def _inverse(self, means: Array, deviation: float) -> Array:
        """Invert `expected` by bisection."""
        latent, step = means, MOST_BEYOND_AN_END * deviation
        for _ in range(BISECTION_STEPS):
            step /= 2
            latent = latent + step * np.sign(means - self.expected(latent, deviation))
        return latent


@dataclass(frozen=True)
class Probit:
    """For two-valued labels: `high` if the latent number is positive. The first pass counts as a probability."""

    low: float
    high: float
    doubt: float  # the least that a first pass is taken to have

    @property
    def ends(self) -> dict[str, float]:
        return {}

    def latent(self, first_pass: Array) -> Array:
        return ndtri(np.clip((first_pass - self.low) / (self.high - self.low), self.doubt, 1 - self.doubt))

    def observe(self, labels: Array, first_pass: Array) -> Observations:
        side = np.where(labels >= self.high, 1.0, -1.0)
        return Observations(-self.latent(first_pass), side, np.ones(len(labels)), free_noise=False)

    def expected(self, latent: Array, deviation: float) -> Array:
        return self.low + (self.high - self.low) * ndtr(latent / deviation)

    def unbiased_latents(self, first_pass: Array, seen: Observations) -> Array:
        """Return the latent numbers whose expected label is the first pass, as an array [1, rows]."""
        return replace(self, doubt=LEAST_DOUBT).latent(first_pass)[None]


Link = Censored | Probit
