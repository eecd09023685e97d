"""Lemma 1: the constructed weights take one step of gradient descent on the noise-free labels."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from synthetic.figures import lines, panels, with_legend
from synthetic.generators import CONTEXT, DIMENSIONS, Linear, World
from synthetic.lab import Lab, Record, Trial
from synthetic.linear import constructed
from synthetic.methods import one_pass

TRIALS = 500
STEP = 0.5
MEASURES = ["prediction divergence", "L2 divergence", "cosine divergence"]


def study(lab: Lab, seed: int, layers: int) -> Iterator[Record]:
    world = World(seed)
    trial = Trial(world, TRIALS)
    assert isinstance(trial.function, Linear)
    context = trial.rows(CONTEXT, confounding=1)
    basis = np.tile(np.eye(DIMENSIONS), (TRIALS, 1, 1))  # whose predictions are the weights
    ours = one_pass(constructed(trial.function.weights, layers).learn, context, basis)

    descended = np.zeros_like(ours)
    for _ in range(layers):
        descended += STEP * np.mean(context.x * (context.truth - Linear(descended)(context.x))[..., None], axis=1)
    model, _ = lab.linear(replace(world, noise_free=True), layers)
    trained = one_pass(model.learn, context._replace(y=context.truth), basis)

    for against, theirs in {"gradient descent": descended, "trained on noise-free labels": trained}.items():
        gaps = np.abs(Linear(ours - theirs)(trial.queries.x))
        cosine = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
        measures = gaps.mean(), np.linalg.norm(ours - theirs, axis=1).mean(), np.abs(1 - cosine).mean()
        about = {"seed": seed, "layers": layers, "against": against}
        yield {**about, **dict(zip(MEASURES, measures, strict=True)), "largest prediction gap": gaps.max()}


def run(lab: Lab) -> pd.DataFrame:
    return lab.run(study, product(range(lab.preset.seeds), (1, 3)))


def summary(records: pd.DataFrame) -> pd.DataFrame:
    return records.drop(columns="seed").groupby(["layers", "against"]).mean()


def plot(records: pd.DataFrame) -> Figure:
    figure, grid = panels("Lemma 1: the constructed weights against two references", 1, 3)
    for axes, measure in zip(grid[0], MEASURES, strict=True):
        lines(axes, records, "layers", measure, "against", xticks=[1, 3])
    return with_legend(figure)
