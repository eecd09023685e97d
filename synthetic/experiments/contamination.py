"""Propositions 2 and 3: with weakly confounded or partly confounded "clean" examples, the bias stays bounded."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ddbias_llm.learner import Learner
from synthetic import methods
from synthetic.figures import lines, panels, with_legend
from synthetic.generators import CONTEXT, NOISE_VARIANCE, World, mixed
from synthetic.lab import Lab, Record, Trial

AMOUNTS = {"weak": (0, 0.1, 0.15, 0.3), "mixed": (0, 0.1, 0.3, 0.5)}
SIZES = (20, 60, 128)


def study(lab: Lab, seed: int, layers: int | None) -> Iterator[Record]:
    """With `layers` on a linear model, and without on the preset's nonlinear one."""
    learner: Learner
    if layers:
        world, name = World(seed), f"linear, {layers} layer{'s' * (layers > 1)}"
        learner = lab.linear(world, layers)[0].learn
    else:
        world, model, _ = lab.nonlinear(lab.preset.contaminated, seed)
        learner, name = model.learn, f"nonlinear, {lab.preset.contaminated.layers} layers"
    trial = Trial(world, lab.preset.prompts)
    queries = trial.queries.x
    biased = methods.one_pass(learner, trial.rows(CONTEXT, confounding=1), queries)
    for size, kind in product((size for size in SIZES if size in lab.preset.sizes), AMOUNTS):
        for amount in AMOUNTS[kind]:
            rows = trial.rows(size, amount if kind == "weak" else mixed(size, amount))
            predictions = {
                methods.BIASED: biased,
                methods.ONE_PASS: methods.one_pass(learner, rows, queries),
                methods.TWO_PASSES: methods.ddbias(learner, rows, queries),
            }
            if layers:
                predictions[methods.RIDGE] = methods.ridge(rows, queries, world.sigma)
            about = {"seed": seed, "model": name, "clean examples": size, "kind": kind, "amount": amount}
            limit = bound(world, rows.x, share=amount if kind == "mixed" else 0)
            for method, values in predictions.items():
                yield {
                    **about,
                    "method": method,
                    **methods.score(values, trial.queries, world.direction),
                    "bound": limit,
                }


def bound(world: World, x: np.ndarray, share: float) -> float:
    """1 / √((1 - ρ) n λ) + ρ r̄, with the paper's unstated constant taken as 1. Proposition 2 is its case ρ = 0."""
    clean = x[:, round(share * x.shape[1]) :]
    least = np.linalg.eigvalsh(clean.mT @ clean)[:, 0]  # (1 - ρ) n λ
    return float(np.median(least**-0.5) + share * NOISE_VARIANCE * np.linalg.norm(world.r))


def run(lab: Lab) -> pd.DataFrame:
    nonlinear = product(range(lab.preset.nonlinear_seeds), [None])
    return lab.run(study, [*nonlinear, *product(range(lab.preset.seeds), (1, 3))])


def summary(records: pd.DataFrame) -> pd.DataFrame:
    own = records.query("method == @methods.TWO_PASSES and `clean examples` == 60")
    return own.groupby(["model", "kind", "amount"])[["error", "bias", "bound"]].mean()


def plot(records: pd.DataFrame) -> Figure:
    at_60 = records.query("`clean examples` == 60")
    limits = at_60[at_60["method"] == methods.TWO_PASSES].eval("bias = bound").assign(method="bound, constant 1")
    figure, grid = panels("Propositions 2 and 3: 60 imperfect examples, clean queries", 3, 3)
    labels = {"weak": "correlation of the noises", "mixed": "confounded share"}
    for row, (model, own) in zip(grid, pd.concat([at_60, limits]).groupby("model"), strict=True):
        for axes, kind in zip(row, labels, strict=False):
            lines(axes, own[own["kind"] == kind], "amount", "bias", "method", title=model, xlabel=labels[kind])
        errors = own.query("kind == 'mixed' and method != 'bound, constant 1'")
        lines(row[2], errors, "amount", "error", "method", title=model, xlabel=labels["mixed"])
    return with_legend(figure)
