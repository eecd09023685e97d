"""DDbias on clean examples, against instrumental variables on confounded ones."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from numpy.random import Generator
from torch import Tensor

from ddbias_llm.learner import Array
from synthetic import methods
from synthetic.figures import lines, panels, with_legend
from synthetic.generators import DIMENSIONS, INSTRUMENTS, InstrumentedPrompts, mixed
from synthetic.lab import TEST_QUERIES, Lab, Record
from synthetic.linear import gram_of
from synthetic.training import QUERIES, as_tensor

SIZES = (10, 20, 30, 50)
REGIMES = {  # the instruments' correlation with the noise, and the confounded share of the clean examples
    "valid instruments": (0.0, 0.0),
    "invalid instruments": (0.1, 0.0),
    "contaminated examples": (0.0, 0.3),
}


def without_instruments(x: Array) -> Array:
    return np.pad(x, ((0, 0), (0, 0), (INSTRUMENTS, 0)))


def training_prompts(count: int, rng: Generator, *, instrumented: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Contexts of every size. The IV transformer learns from queries that are free of the confounder."""
    parts = []
    for size in SIZES:
        prompts = InstrumentedPrompts(count // len(SIZES), rng)
        (z, context), (_, queries) = prompts.rows(size), prompts.rows(QUERIES, confounding=float(not instrumented))
        x, query = (
            (np.concatenate([z, context.x], -1), without_instruments(queries.x))
            if instrumented
            else (context.x, queries.x)
        )
        parts.append((gram_of(as_tensor(x), as_tensor(context.y)), as_tensor(query), as_tensor(queries.y)))
    gram, query_rows, labels = map(torch.cat, zip(*parts, strict=True))
    return gram, query_rows, labels


def study(lab: Lab, layers: int, seed: int) -> Iterator[Record]:
    plain, instrumented = (
        lab.linear_on(
            partial(training_prompts, instrumented=flag), ("instruments", flag), layers, lab.preset.instruments, seed
        )[0].learn
        for flag in (False, True)
    )
    prompts = InstrumentedPrompts(lab.preset.prompts, np.random.default_rng([seed, 5]))
    _, queries = prompts.rows(TEST_QUERIES, confounding=0)
    for size, (regime, (invalid, share)) in product(SIZES, REGIMES.items()):
        (z, confounded), (_, clean) = prompts.rows(size, invalid=invalid), prompts.rows(size, mixed(size, share))
        with_z = confounded._replace(x=np.concatenate([z, confounded.x], -1))
        predictions = {
            methods.BIASED: methods.one_pass(plain, confounded, queries.x),
            methods.ONE_PASS: methods.one_pass(plain, clean, queries.x),
            methods.TWO_PASSES: methods.ddbias(plain, clean, queries.x),
            methods.RIDGE: methods.ridge(clean, queries.x, np.eye(DIMENSIONS), noise=prompts.noise_variance),
            "two-stage least squares": methods.two_stage_least_squares(z, confounded, queries.x),
            "IV transformer": methods.one_pass(instrumented, with_z, without_instruments(queries.x)),
        }
        about = {"seed": seed, "layers": layers, "regime": regime, "examples": size}
        for method, values in predictions.items():
            yield {**about, "method": method, **methods.score(values, queries, prompts.direction)}


def run(lab: Lab) -> pd.DataFrame:
    return lab.run(study, product(lab.preset.instrument_depths, range(lab.preset.seeds)))


def summary(records: pd.DataFrame) -> pd.DataFrame:
    return records.query("examples == 50").pivot_table(["error", "bias"], ["regime", "method"], "layers", sort=False)


def plot(records: pd.DataFrame) -> Figure:
    figure, grid = panels("Clean examples against instruments, on clean queries", 2, 3)
    for column, (regime, own) in zip(grid.T, records.groupby("regime", sort=False), strict=True):
        shallow, long = own[own["layers"] == own["layers"].min()], own.query("examples == 50")
        lines(
            column[0],
            shallow,
            "examples",
            "median error",
            "method",
            yscale="log",
            title=f"{regime}\n{own['layers'].min()} layers",
        )
        lines(column[1], long, "layers", "bias", "method", title="50 examples", xticks=own["layers"].unique())
    return with_legend(figure)
