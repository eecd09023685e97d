"""Theorem 2 and Remark 2: the prediction's bias grows with r, and cancels where r sums to zero."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from synthetic.figures import lines, panels, with_legend
from synthetic.generators import CONTEXT, World
from synthetic.lab import Lab, Record, Trial
from synthetic.methods import implied_bias, one_pass, score


def study(lab: Lab, world: World) -> Iterator[Record]:
    trial = Trial(world, 10 * lab.preset.prompts)
    context, formula = trial.rows(CONTEXT, confounding=1), world.omitted_variable_bias
    about = {name: getattr(world, name) for name in ("seed", "distribution", "strength", "zero_sum")}
    for layers in (1, 3):
        model, ratio = lab.linear(world, layers)
        predictions = one_pass(model.learn, context, trial.queries.x)
        bias = implied_bias(predictions, trial.queries)
        yield {
            **about,
            "model": f"{layers} layer{'s' * (layers > 1)}",
            "bias norm": np.linalg.norm(bias),
            "cosine with r": bias @ world.direction / np.linalg.norm(bias),
            **score(predictions, trial.queries, world.direction),
            "loss against one gradient step": ratio,
        }
    yield {
        **about,
        "model": "omitted-variable formula",
        "bias norm": np.linalg.norm(formula),
        "bias": formula @ world.direction,
    }


def run(lab: Lab) -> pd.DataFrame:
    cases = [(strength, distribution, False) for distribution, strength in lab.preset.linear_cases]
    cases += [(0.0, "isotropic", False), (2.0, "isotropic", True)]
    worlds = [
        World(seed, strength, distribution, zero_sum=zero_sum)
        for seed, (strength, distribution, zero_sum) in product(range(lab.preset.seeds), cases)
    ]
    return lab.run(study, [(world,) for world in worlds])


def summary(records: pd.DataFrame) -> pd.DataFrame:
    return records.pivot_table("bias norm", ["distribution", "zero_sum", "strength"], "model")


def plot(records: pd.DataFrame) -> Figure:
    isotropic = records.query("distribution == 'isotropic'")
    figure, grid = panels("Bias of the implied weights, on clean queries", 1, 2)
    lines(grid[0, 0], isotropic.query("not zero_sum"), "strength", "bias norm", "model", title="Theorem 2")
    strong = isotropic.query("strength == 2").astype({"zero_sum": int})
    settings = {"xticks": [0, 1], "xticklabels": ["r > 0", "Σr = 0"], "xlabel": "strength 2", "xlim": (-0.4, 1.4)}
    lines(
        grid[0, 1], strong, "zero_sum", "bias norm", "model", title="Remark 2", ylim=grid[0, 0].get_ylim(), **settings
    )
    return with_legend(figure)
