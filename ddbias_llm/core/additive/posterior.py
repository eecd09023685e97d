"""What a fit of the terms gives, by either method."""

from typing import NamedTuple

from ddbias_llm.core.additive.links import Observations
from ddbias_llm.core.learner import Array


class Evidence(NamedTuple):
    """The log of the labels' marginal likelihood, up to a constant that depends on the observations alone."""

    whole: float
    held_out: Array  # [n], of the labels outside each one's group


class Posterior(NamedTuple):
    seen: Observations  # to which it was fitted
    coefficients: Array  # [columns]
    held_out: Array  # [n], each latent residual as predicted without its group
    deviation: Array  # [n], of the error of that prediction
    noise: float  # the part of that deviation which more examples would not remove
    weights: Array  # [draws], or empty where one estimate stands for them
    evidence: Evidence | None  # where there are such weights
