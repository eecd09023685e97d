"""Pre-training both transformers on the query's label, confounded as it is."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from ddbias_llm.learner import Array
from synthetic.generators import CONTEXT, World
from synthetic.linear import LinearTransformer, gram_of
from synthetic.nonlinear import Activation, NonlinearTransformer

# Prompts as their Gram matrix [count, d + 1, d + 1], their queries [count, m, d] and those queries' labels [count, m].
Sampler = Callable[[int, Generator], tuple[Tensor, Tensor, Tensor]]

QUERIES = 8  # for each prompt: they cost little beside the context, and steady the gradient
REDRAW_EVERY = 100
LOCAL_MINIMUM = 1.15  # times the loss of one step of gradient descent
MIN_CONTEXT_USE = 0.1


@dataclass(frozen=True)
class LinearSchedule:
    """How long `train_linear` trains: so many `steps`, each on a `batch` of prompts from a `pool` that is redrawn.

    Examples
    --------
    >>> from synthetic import LinearSchedule
    >>> LinearSchedule(300, 400, 2000)
    LinearSchedule(steps=300, batch=400, pool=2000)
    """

    steps: int  # for a model of several layers; one layer takes a third
    batch: int
    pool: int  # prompts drawn every REDRAW_EVERY steps


@dataclass(frozen=True)
class NonlinearSchedule:
    """How `train_nonlinear` trains a model of this `width`: up to so many `rounds` of `steps`, each on a `batch`.

    Examples
    --------
    >>> from synthetic import NonlinearSchedule
    >>> NonlinearSchedule(1000, 64, 32, 3)
    NonlinearSchedule(steps=1000, batch=64, width=32, rounds=3)
    """

    steps: int
    batch: int
    width: int
    rounds: int  # of that many steps, at most, until the model uses its context


def regression_prompts(world: World) -> Sampler:
    """Return a function that draws a world's confounded prompts, as `train_linear` takes them.

    Examples
    --------
    >>> import numpy as np
    >>> from synthetic import World, regression_prompts
    >>> gram, queries, labels = regression_prompts(World(dimensions=3))(10, np.random.default_rng(0))
    >>> tuple(gram.shape)
    (10, 4, 4)
    """

    def sample(count: int, rng: Generator) -> tuple[Tensor, Tensor, Tensor]:
        x, y, _ = map(as_tensor, world.rows(world.functions(count, rng), (count, CONTEXT + QUERIES), rng))
        return gram_of(x[:, :CONTEXT], y[:, :CONTEXT]), x[:, CONTEXT:], y[:, CONTEXT:]

    return sample


def as_tensor(array: Array) -> Tensor:
    return torch.as_tensor(array, dtype=torch.float32)


def train_linear(
    sample: Sampler, layers: int, schedule: LinearSchedule, seed: int, device: str = "cpu"
) -> tuple[LinearTransformer, float]:
    """Train a linear transformer. Return it, and its held-out loss over that of the best single gradient step.

    One layer has a local minimum at over twice that loss. Training starts at the one-step solution to stay clear of
    it, and runs in whitened coordinates, where an ill-conditioned Σ does not slow it; the result is mapped back.

    Examples
    --------
    >>> from synthetic import LinearSchedule, World, regression_prompts, train_linear
    >>> schedule = LinearSchedule(steps=60, batch=200, pool=400)
    >>> model, loss = train_linear(regression_prompts(World()), layers=3, schedule=schedule, seed=0)
    >>> loss < 1
    True
    """
    rng = np.random.default_rng([seed, 2])
    torch.manual_seed(seed)
    gram, queries, labels = held_out = sample(schedule.pool, rng)
    values, vectors = torch.linalg.eigh(gram.mean(0)[:-1, :-1])
    whiten = torch.block_diag(vectors / values.sqrt() @ vectors.T, gram[:, -1, -1].mean().rsqrt())
    one_step = (queries @ whiten[:-1, :-1] @ whiten[:-1, :-1] @ gram[:, :-1, -1:])[..., 0]
    step = (one_step * labels).sum() / (one_step**2).sum()

    value, key_query = 0.01 * torch.randn(2, layers, *whiten.shape) / layers
    value[:, -1, -1] = 1
    key_query[:, :-1, :-1] -= step / layers**0.5 * torch.eye(len(whiten) - 1)
    model = LinearTransformer(value, key_query).to(device)
    steps = schedule.steps if layers > 1 else schedule.steps // 3
    optimise = _optimiser(model, 0.03 / layers, steps, clip=0.01)
    for index in range(steps):
        if index % REDRAW_EVERY == 0:
            gram, queries, labels = sample(schedule.pool, rng)
            pool = [
                part.to(device)
                for part in (whiten @ gram @ whiten, queries @ whiten[:-1, :-1], labels * whiten[-1, -1])
            ]
        chosen = torch.randperm(schedule.pool, device=device)[: schedule.batch]
        optimise(linear_loss(model, *(part[chosen] for part in pool)))

    with torch.no_grad():
        model = LinearTransformer(
            whiten.inverse() @ model.value.cpu() @ whiten, whiten @ model.key_query.cpu() @ whiten
        )
        ratio = float(linear_loss(model, *held_out) / ((step * one_step - held_out[2]) ** 2).mean())
    if layers == 1 and not ratio < LOCAL_MINIMUM:
        raise RuntimeError(f"One layer ended at {ratio:.2f} times the loss of one gradient step: a local minimum.")
    return model, ratio


def linear_loss(model: LinearTransformer, gram: Tensor, queries: Tensor, labels: Tensor) -> Tensor:
    return (((queries * model(gram)[:, None]).sum(-1) - labels) ** 2).mean()


def train_nonlinear(
    world: World, layers: int, activation: Activation, schedule: NonlinearSchedule, device: str = "cpu"
) -> tuple[NonlinearTransformer, float]:
    """Train a nonlinear transformer. Return it, and how far it uses its context, as `context_use` measures that.

    Examples
    --------
    A few steps show the call, and are far too few to learn from.

    >>> from synthetic import NonlinearSchedule, World, train_nonlinear
    >>> model, use = train_nonlinear(World(), 1, "relu", NonlinearSchedule(steps=20, batch=8, width=16, rounds=1))
    >>> use < 0.1
    True
    """
    rng = np.random.default_rng([world.seed, 3])
    torch.manual_seed(world.seed)
    unit = float(world.rows(world.functions(1000, rng), (1000, CONTEXT), rng).y.std())
    model = NonlinearTransformer(world.dimensions, layers, activation, schedule.width, unit).to(device)
    for _ in range(schedule.rounds):
        optimise = _optimiser(model, 0.16 / schedule.width, schedule.steps, clip=1.0)
        for _ in range(schedule.steps):
            rows = world.rows(world.functions(schedule.batch, rng), (schedule.batch, CONTEXT + QUERIES), rng)
            x, y = as_tensor(rows.x).to(device), as_tensor(rows.y).to(device)
            optimise((((model(x[:, :CONTEXT], y[:, :CONTEXT], x[:, CONTEXT:]) - y[:, CONTEXT:]) / unit) ** 2).mean())
        if (use := context_use(model, world)) >= MIN_CONTEXT_USE:
            break
    return model.cpu(), use


def context_use(model: NonlinearTransformer, world: World) -> float:
    """How much the loss rises when a context's labels are dealt to the wrong inputs, as a share of f's variance there.

    A model that ignores its context, or only averages its labels, has zero.
    """
    rng = np.random.default_rng([world.seed, 4])
    x, y, truth = world.rows(world.functions(1000, rng), (1000, CONTEXT + QUERIES), rng)
    intact, shuffled = (
        np.mean((model.learn(x[:, :CONTEXT], labels, x[:, CONTEXT:]).values - y[:, CONTEXT:]) ** 2)
        for labels in (y[:, :CONTEXT], np.roll(y[:, :CONTEXT], 1, axis=1))
    )
    return float((shuffled - intact) / truth.var(1).mean())


def _optimiser(model: torch.nn.Module, rate: float, steps: int, clip: float) -> Callable[[Tensor], None]:
    adam = torch.optim.Adam(model.parameters(), rate, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, rate, total_steps=steps, pct_start=0.1, cycle_momentum=False)

    def step(loss: Tensor) -> None:
        adam.zero_grad()
        loss.backward()
        # Deep linear attention is a polynomial of high degree, and overflows on a rare prompt.
        if not torch.nn.utils.clip_grad_norm_(model.parameters(), clip, foreach=True).isfinite():
            adam.zero_grad()
        adam.step()
        schedule.step()

    return step
