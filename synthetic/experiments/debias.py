"""Theorem 3 and Proposition 1: a second pass on the residuals of clean examples removes the bias."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from synthetic import methods
from synthetic.figures import lines, panels, with_legend
from synthetic.generators import CONTEXT, Distribution, World
from synthetic.lab import Lab, Record, Trial

MANY_CONFOUNDED = 200
# The solver fits one prompt at a time, so it is run on few sizes of the clean set and on a share of the prompts.
SOLVED_SIZES = (20, 60)
SOLVED_SHARE = 1 / 8
PIPELINE_SHARE = 1 / 20


def study(lab: Lab, seed: int, layers: int, case: tuple[Distribution, float]) -> Iterator[Record]:
    world = World(seed, strength=case[1], distribution=case[0])
    trial, model = Trial(world, lab.preset.prompts), lab.linear(world, layers)[0]
    learner = model.learn
    kinds = {"clean": trial.queries, "confounded": trial.rows(trial.queries.x.shape[1], confounding=1)}
    queries = np.concatenate([rows.x for rows in kinds.values()], axis=1)
    biased = methods.one_pass(learner, trial.rows(CONTEXT, confounding=1), queries)
    about = {"seed": seed, "distribution": world.distribution, "strength": world.strength, "layers": layers}
    for size in lab.preset.sizes:
        clean = trial.rows(size, confounding=0)
        predictions = {
            methods.BIASED: biased,
            methods.ONE_PASS: methods.one_pass(learner, clean, queries),
            methods.TWO_PASSES: methods.ddbias(learner, clean, queries),
            methods.UNBALANCED: methods.ddbias(learner, clean, queries, balance_signs=False),
            methods.FIVE_PASSES: methods.five_passes(learner, clean, queries),
            methods.RIDGE: methods.ridge(clean, queries, world.sigma),
        }
        if size in SOLVED_SIZES and world.strength == 1:
            few = math.ceil(SOLVED_SHARE * lab.preset.prompts)
            confounded = trial.rows(MANY_CONFOUNDED, confounding=1)
            predictions[methods.SOLVED] = methods.solved(learner, confounded.head(few), clean.head(few), queries[:few])
            fewer = math.ceil(PIPELINE_SHARE * lab.preset.prompts)
            for method, options in methods.PIPELINES.items():
                predictions[method] = methods.pipeline(model, clean.head(fewer), queries[:fewer], **options)
        for method, values in predictions.items():
            on_clean, on_confounded = np.split(values, 2, axis=1)
            prompts = len(values)
            yield {
                **about,
                "clean examples": size,
                "method": method,
                "prompts": prompts,
                **methods.score(on_clean, kinds["clean"].head(prompts), world.direction),
                # Queries of both kinds have the same x, so only their own noisy labels tell them apart.
                "error against confounded labels": np.mean((on_confounded - kinds["confounded"].y[:prompts]) ** 2),
            }


def run(lab: Lab) -> pd.DataFrame:
    return lab.run(study, product(range(lab.preset.seeds), (1, 3), lab.preset.linear_cases))


def summary(records: pd.DataFrame) -> pd.DataFrame:
    at_60 = records.query("distribution == 'isotropic' and `clean examples` == 60")
    return at_60.pivot_table(["error", "bias"], ["layers", "method"], "strength", sort=False)


def plot(records: pd.DataFrame) -> Figure:
    figure, grid = panels("Theorem 3: squared error and bias on clean queries", 2, 3)
    records = records[~records["method"].isin(methods.PIPELINES)]  # The summary has those; the panels are full.
    for row, (layers, own) in zip(grid, records.query("distribution == 'isotropic'").groupby("layers"), strict=True):
        at_60, depth = own.query("`clean examples` == 60"), f"{layers} layer{'s' * (layers != 1)}"
        at_1 = own.query("strength == 1")
        lines(row[0], at_1, "clean examples", "error", "method", yscale="log", title=f"{depth}, strength 1")
        lines(row[1], at_60, "strength", "error", "method", yscale="log", title=f"{depth}, 60 clean examples")
        lines(row[2], at_60, "strength", "bias", "method", title=f"{depth}, 60 clean examples")
    return with_legend(figure)
