"""How a label comes from a latent number, which is the first pass plus the terms plus normal noise.

`Censored` is the model of Tobin (1958), and `Probit` that of Bliss (1934). Saved fits use the names of both and of
their fields.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri

from ddbias_llm.learner import Array, Flags

# Censoring hides a part of the noise. So its deviation is tried at these multiples of the one that the residuals show.
NOISE_MULTIPLES = (1.0, 1.5)
MOST_BEYOND_AN_END = 2.5  # in deviations of the noise, for a first pass that lies right at that end
BISECTION_STEPS = 20
LEAST_CURVATURE = 1e-6
FURTHEST_INSIDE = 40  # in deviations, past which an end has no effect that floating point can show
LEAST_UNBIASED_PROBABILITY = 0.002  # that a first pass without bias is taken to give either label


class Parabolas(NamedTuple):
    """Each label's log-likelihood as a function of its error: height - curvature * (error - peak)² / 2."""

    height: Array
    curvature: Array
    peak: Array


class Observations(NamedTuple):
    """What each label says of its latent residual. Errors, the `target` less the terms, are in units of the noise."""

    target: Array
    censoring: Array  # 0 where the residual equals the target, 1 where it is at least that, and -1 at most
    weight: Array
    has_free_noise: bool  # whether the noise's deviation is to be found, or is 1

    @property
    def is_exact(self) -> Flags:
        return self.censoring == 0

    def approximate(self, errors: Array) -> Parabolas:
        """Approximate the log-likelihood near these errors. For an exact label the parabola is exact too."""
        margin = -self.censoring * errors  # by which the terms lie on the side that the label allows
        log_chance = log_ndtr(margin)
        slope = np.exp(-(margin**2) / 2 - log_chance) / np.sqrt(2 * np.pi)  # of that: the inverse Mills ratio
        to_peak = 1 / (slope + margin).clip(min=1e-9)
        return Parabolas(
            height=np.where(self.is_exact, 0, self.weight * (log_chance + slope * to_peak / 2)),
            curvature=self.weight * np.where(self.is_exact, 1, (slope / to_peak).clip(LEAST_CURVATURE, 1)),
            peak=np.where(self.is_exact, 0, errors - self.censoring * to_peak),
        )

    def likeliest_precision(self, products: Array, exact_rows: Array | int) -> Array:
        """Return one over the likeliest deviation of the noise.

        `products` [..., 2, 2] has the inner products of the targets and the peaks under a fit. The precision h is the
        one at which exact_rows * log h + h * products[0, 1] - h² * products[0, 0] / 2 is greatest.
        """
        of_targets, with_peaks = products[..., 0, 0], products[..., 0, 1]
        if not self.has_free_noise:
            return np.ones_like(of_targets)
        # A perfect fit would otherwise have no noise at all.
        of_targets = of_targets.clip(min=0) + 1e-24 + 1e-12 * (self.target**2).sum()
        return (with_peaks + np.sqrt(with_peaks**2 + 4 * of_targets * np.maximum(exact_rows, 1))) / (2 * of_targets)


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
        censoring = 1.0 * (labels >= self.high) - (labels <= self.low)
        return Observations(labels - first_pass, censoring, np.ones(len(labels)), has_free_noise=True)

    def expected(self, latent: Array, deviation: float) -> Array:
        """Return the expected label, where the noise around these latent numbers has this deviation."""

        def beyond(distance: Array) -> Array:
            """Return the expected excess over an end, for latent numbers that lie this far past it."""
            z = np.clip(distance / deviation, -FURTHEST_INSIDE, None)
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
    """A two-valued label is `high` if the latent number is positive. The first pass counts as a probability."""

    low: float
    high: float
    doubt: float  # the least probability that a first pass is taken to give either label

    @property
    def ends(self) -> dict[str, float]:
        return {}

    def latent(self, first_pass: Array) -> Array:
        return ndtri(np.clip((first_pass - self.low) / (self.high - self.low), self.doubt, 1 - self.doubt))

    def observe(self, labels: Array, first_pass: Array) -> Observations:
        censoring = np.where(labels >= self.high, 1.0, -1.0)
        return Observations(-self.latent(first_pass), censoring, np.ones(len(labels)), has_free_noise=False)

    def expected(self, latent: Array, deviation: float) -> Array:
        return self.low + (self.high - self.low) * ndtr(latent / deviation)

    def unbiased_latents(self, first_pass: Array, seen: Observations) -> Array:
        """Return the latent numbers whose expected label is the first pass, as an array [1, rows]."""
        return replace(self, doubt=LEAST_UNBIASED_PROBABILITY).latent(first_pass)[None]


Link = Censored | Probit
