"""Whether the bias and its correction carry over to softmax transformers on nonlinear functions."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from synthetic import methods
from synthetic.figures import COLOURS, MARKERS, panels, with_legend
from synthetic.generators import CONTEXT
from synthetic.lab import Lab, Record, Trial
from synthetic.presets import NonlinearCase


def study(lab: Lab, case: NonlinearCase, seed: int) -> Iterator[Record]:
    world, model, use = lab.nonlinear(case, seed)
    trial = Trial(world, lab.preset.prompts)
    queries = trial.queries.x
    biased = methods.one_pass(model.learn, trial.rows(CONTEXT, confounding=1), queries)
    for size in lab.preset.sizes:
        clean = trial.rows(size, confounding=0)
        predictions = {
            methods.BIASED: biased,
            methods.ONE_PASS: methods.one_pass(model.learn, clean, queries),
            methods.TWO_PASSES: methods.ddbias(model.learn, clean, queries),
            methods.UNBALANCED: methods.ddbias(model.learn, clean, queries, balance_signs=False),
            methods.RIDGE: methods.ridge_with_intercept(clean, queries),
        }
        about = {"seed": seed, **case._asdict(), "context use": use, "clean examples": size}
        for method, values in predictions.items():
            yield {**about, "method": method, **methods.score(values, trial.queries, world.direction)}


def run(lab: Lab) -> pd.DataFrame:
    return lab.run(study, product(lab.preset.nonlinear_cases, range(lab.preset.nonlinear_seeds)))


def summary(records: pd.DataFrame) -> pd.DataFrame:
    at_60, case = records.query("`clean examples` == 60"), list(NonlinearCase._fields)
    table = at_60.pivot_table(["error", "bias"], case, "method")
    table["context use", ""] = at_60.groupby(case)["context use"].mean()
    return table


def plot(records: pd.DataFrame) -> Figure:
    table = summary(records)
    figure, grid = panels("Nonlinear transformers: 60 clean examples, clean queries", 1, 2)
    figure.set_size_inches(10, 2 + 0.3 * len(table))
    measures = {
        "error, relative to the biased model": table["error"].div(table["error"][methods.BIASED], axis=0),
        "bias": table["bias"],
    }
    names = ["{}, depth {}, {}, strength {:g}, {} link".format(*case) for case in table.index]
    for axes, (label, values) in zip(grid[0], measures.items(), strict=True):
        for index, method in enumerate(records["method"].unique()):
            axes.scatter(
                values[method], np.arange(len(table)), label=method, color=COLOURS[index], marker=MARKERS[index]
            )
        axes.set(xlabel=label, yticks=range(len(table)), yticklabels=names if axes is grid[0, 0] else [])
        axes.grid(axis="y", alpha=0.3)
    grid[0, 0].set_xscale("log")
    return with_legend(figure)
