"""Prompts for in-context regression with a hidden confounder. See data_cards/synthetic.md."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import softmax
from scipy.stats import ortho_group

from ddbias_llm.errors import InputError, check_count
from ddbias_llm.learner import Array

DIMENSIONS = 5
CONTEXT = 20
NOISE_VARIANCE = 0.5
SPECTRUM = (1, 1, 0.25, 0.0625, 1)
GAMMA_SHAPE = 0.1
HIDDEN_UNITS = 5
INSTRUMENTS = 8

Distribution = Literal["isotropic", "correlated", "gamma"]
Family = Literal["linear", "poly", "mlp", "softmax"]
Link = Literal["linear", "mixed", "square"]
Function = Callable[[Array], Array]  # one for each prompt: [batch, n, d] -> [batch, n]

# The square is a null case: the noise is symmetric, so its square is uncorrelated with it and causes no bias.
LINKS: dict[Link, Function] = {"linear": lambda e: e, "mixed": lambda e: e + e**2, "square": lambda e: e**2}


class Rows(NamedTuple):
    """The rows of several prompts: their inputs `x`, their noisy labels `y`, and the `truth` without the noise.

    Examples
    --------
    >>> import numpy as np
    >>> from synthetic import Rows
    >>> rows = Rows(x=np.ones((4, 20, 5)), y=np.ones((4, 20)), truth=np.ones((4, 20)))
    >>> rows.head(2).x.shape
    (2, 20, 5)
    """

    x: Array  # [batch, n, d]
    y: Array  # [batch, n], with noise
    truth: Array  # [batch, n], without

    def head(self, prompts: int) -> "Rows":
        """Return the rows of the first few prompts."""
        return Rows(self.x[:prompts], self.y[:prompts], self.truth[:prompts])


@dataclass(frozen=True)
class Linear:
    weights: Array  # [batch, d]

    def __call__(self, x: Array) -> Array:
        return (x @ self.weights[..., None])[..., 0]


@dataclass(frozen=True)
class World:
    """What one pre-training run holds fixed: y = f(x) + ε and x = r·link(ε) + κ, with a fresh f for each prompt.

    Examples
    --------
    >>> import numpy as np
    >>> from synthetic import World
    >>> world, rng = World(dimensions=8), np.random.default_rng(0)
    >>> clean = world.rows(world.functions(3, rng), (3, 60), rng, confounding=0)
    >>> clean.x.shape
    (3, 60, 8)
    """

    seed: int = 0
    strength: float = 1.0
    distribution: Distribution = "isotropic"
    family: Family = "linear"
    link: Link = "linear"
    zero_sum: bool = False  # r sums to zero, and keeps its length
    noise_free: bool = False  # the labels lack ε, which still moves x
    dimensions: int = DIMENSIONS

    def __post_init__(self) -> None:
        check_count("dimensions", self.dimensions)
        if self.dimensions == 1 and (self.zero_sum or self.distribution == "correlated"):
            raise InputError("zero_sum and correlated features need two dimensions or more.")

    @cached_property
    def direction(self) -> Array:
        """Of r, at unit length."""
        direction = self._draw - self._draw.mean() if self.zero_sum else self._draw
        return direction / np.linalg.norm(direction)

    @property
    def r(self) -> Array:
        return self.strength * np.linalg.norm(self._draw) * self.direction

    @cached_property
    def sigma(self) -> Array:
        """The covariance of κ, and the precision of the weights."""
        if self.distribution != "correlated":
            return np.eye(self.dimensions)
        rotation = ortho_group.rvs(self.dimensions, random_state=self.seed)
        return rotation.T @ np.diag(np.resize(SPECTRUM, self.dimensions)) @ rotation

    @property
    def omitted_variable_bias(self) -> Array:
        """What least squares adds to the weights under the linear link: Cov(x)⁻¹ Cov(x, ε)."""
        return np.linalg.solve(self.sigma + NOISE_VARIANCE * np.outer(self.r, self.r), NOISE_VARIANCE * self.r)

    def functions(self, batch: int, rng: Generator) -> Function:
        shape = (batch, self.dimensions)
        if self.family == "linear":
            return Linear(rng.normal(size=shape) @ np.linalg.inv(np.linalg.cholesky(self.sigma)))
        first, second = np.random.default_rng([self.seed, 1]).uniform(0.5, 1, 2)
        if self.family == "poly":
            slope, curve = Linear(rng.normal(0, first, shape)), rng.normal(0, second, (batch, 1))
            return lambda x: slope(x) + curve * (x**2).sum(-1)
        inner, shift = (
            rng.normal(0, first, (*shape, HIDDEN_UNITS)),
            rng.normal(0, 0.1, (batch, 1, HIDDEN_UNITS)),
        )
        outer, offset = Linear(rng.normal(0, second, (batch, HIDDEN_UNITS))), rng.normal(0, 0.1, (batch, 1))
        if self.family == "mlp":
            return lambda x: outer(np.maximum(x @ inner + shift, 0)) + offset
        return lambda x: outer(softmax(x @ inner + shift, axis=-1))

    def rows(self, function: Function, shape: tuple[int, int], rng: Generator, confounding: float | Array = 1) -> Rows:
        """`confounding`, one number or one for each row, is the correlation of the noise in y with that in x.

        Clean rows have 0, so their x is distributed like that of confounded ones.
        """
        in_x, apart = (np.sqrt(NOISE_VARIANCE) * self._standard(shape, rng) for _ in range(2))
        kappa = self._standard((*shape, self.dimensions), rng) @ np.linalg.cholesky(self.sigma).T
        x = LINKS[self.link](in_x)[..., None] * self.r + kappa
        truth = function(x)
        noise = _blend(in_x, apart, confounding)
        return Rows(x, truth if self.noise_free else truth + noise, truth)

    @cached_property
    def _draw(self) -> Array:
        return np.random.default_rng([self.seed, 0]).uniform(size=self.dimensions)

    def _standard(self, shape: tuple[int, ...], rng: Generator) -> Array:
        if self.distribution == "gamma":
            return (rng.gamma(GAMMA_SHAPE, size=shape) - GAMMA_SHAPE) / np.sqrt(GAMMA_SHAPE)
        return rng.standard_normal(shape)


def check_dimensions(queries: Array, dimensions: int) -> None:
    """Refuse rows that are not as long as those on which a transformer was trained."""
    if queries.shape[-1] != dimensions:
        raise InputError(f"The transformer takes rows of {dimensions} numbers, and these have {queries.shape[-1]}.")


def mixed(n: int, share: float) -> Array:
    """The `confounding` of n rows of which a share is confounded and the rest clean."""
    return (np.arange(n) < round(share * n)).astype(float)


class InstrumentedPrompts:
    """x = Γz + αU + κ and y = w·x + βU + ε. Γ, α, β and w are drawn anew for each prompt, lest a model learn them."""

    direction = np.full(DIMENSIONS, DIMENSIONS**-0.5)  # of the mean α
    noise_variance = 4 / 3 + NOISE_VARIANCE  # of βU + ε

    def __init__(self, batch: int, rng: Generator) -> None:
        self._rng = rng
        self._relevance = np.linalg.qr(rng.normal(size=(batch, INSTRUMENTS, DIMENSIONS))).Q
        self._alpha = rng.uniform(size=(batch, 1, DIMENSIONS))
        self._beta = rng.uniform(0, 2, (batch, 1))
        self.function = Linear(rng.normal(size=(batch, DIMENSIONS)))

    def rows(self, n: int, confounding: float | Array = 1, invalid: float = 0) -> tuple[Array, Rows]:
        """The instruments [batch, n, INSTRUMENTS], each with the correlation `invalid` to ε, and the rows."""
        rng, shape = self._rng, (len(self._alpha), n)
        z = rng.standard_normal((*shape, INSTRUMENTS))
        in_x, apart, own = rng.standard_normal((3, *shape))
        x = z @ self._relevance + self._alpha * in_x[..., None] + rng.standard_normal((*shape, DIMENSIONS))
        noise = np.sqrt(NOISE_VARIANCE) * (invalid * z.sum(-1) + np.sqrt(1 - INSTRUMENTS * invalid**2) * own)
        truth = self.function(x)
        return z, Rows(x, truth + self._beta * _blend(in_x, apart, confounding) + noise, truth)


def _blend(shared: Array, apart: Array, correlation: float | Array) -> Array:
    return correlation * shared + np.sqrt(1 - np.square(correlation)) * apart
