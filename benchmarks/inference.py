"""Coverage and width of `estimate_mean` and `regress`, beside ppi_py on the judge's scores.

python -m benchmarks.inference --data FOLDER
"""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
from ppi_py import ppi_mean_ci, ppi_ols_ci
from typer import Option

from benchmarks.judges.sets import JudgeSet, load_sets
from ddbias_llm import DDbiasPipeline
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.data.tables.formats import as_markdown
from ddbias_llm.learner import Array, Indices
from ddbias_llm.stats.regression import powered_regression

SIZES, LEVEL = (30, 60), 0.9

app = new_app()


class Draw(NamedTuple):
    labelled: Indices
    groups: Indices  # of those rows
    predictions: Array  # of all rows, and held out at the labelled ones
    mean_bounds: tuple[float, float]


@app.command(help="Measure the intervals on a mean and on a slope, and print the tables.")
def main(
    data: Annotated[Path, Option(help="The folder of the sets' Parquet files.")],
    draws: Annotated[int, Option(min=1, help="Of the labelled rows.")] = 200,
) -> None:
    warnings.simplefilter("ignore")
    sets = load_sets(data)
    for size in SIZES:
        table = pd.DataFrame({one.name: compare(one, list(fit_draws(one, size, range(draws)))) for one in sets}).T
        table.loc["mean"] = table.mean()
        shown = table.map("{:.0%}".format).assign(**table.filter(like="width").map("{:.2f}".format))
        print(as_markdown(shown.rename_axis(f"{size} labels")), "\n", flush=True)


def fit_draws(data: JudgeSet, size: int, seeds: range) -> Iterator[Draw]:
    """The rows' features are the same in every draw, unless it has a stock text, so they are made once."""
    table, firsts = data.table, dict[tuple[int, ...], Any]()
    for seed in seeds:
        labelled = np.sort(np.random.default_rng([size, seed]).choice(len(table), size, replace=False))
        clean, pipe = table.iloc[labelled], DDbiasPipeline(None, scale=data.scale)
        passes = pipe.fit(clean["text"], clean["label"], groups=clean["group"], scores=clean["judge"]).passes()
        fit = passes.fit
        assert fit
        if (stock := tuple(passes.schema.stock_texts)) not in firsts:
            rows, _ = passes.rows(table["text"], scores=table["judge"])
            firsts[stock] = rows.inputs, passes.with_features(rows, passes.first_pass(rows))
        predictions = fit.predict(*firsts[stock])[0]
        copies = (clean.duplicated(["text", "judge"], keep=False)).to_numpy()
        estimate = fit.mean(np.delete(predictions, labelled), LEVEL, copies)
        predictions[labelled] = (fit.clean.labels - fit.errors)[0]
        yield Draw(labelled, fit.clean.groups, predictions, estimate[1:])


def compare(data: JudgeSet, draws: list[Draw]) -> dict[str, float]:
    """The truths are the whole set's mean label, and its slope on the log of a text's length."""
    labels, judge = (data.table[name].to_numpy(float) for name in ("label", "judge"))
    design = np.c_[np.ones(len(labels)), np.log1p(data.table["text"].str.len())]
    means, slopes = [], []
    for known, groups, predictions, mean_bounds in draws:
        others = np.delete(judge, known)
        means.append([mean_bounds, np.ravel(ppi_mean_ci(labels[known], judge[known], others, alpha=1 - LEVEL))])
        weights = np.full(len(known), len(labels) / len(known))
        ours = powered_regression(design, predictions, known, labels[known], groups, weights, LEVEL)
        given = design[known], labels[known], judge[known], np.delete(design, known, axis=0), others
        slopes.append(np.array([ours[1:], ppi_ols_ci(*given, alpha=1 - LEVEL, coord=1)])[..., 1])
    slope = np.linalg.lstsq(design, labels)[0][1]
    return _scored("mean", np.array(means), labels.mean()) | _scored("slope", np.array(slopes), slope)


def _scored(name: str, bounds: Array, truth: float) -> dict[str, float]:
    """`bounds` [draws, ours and ppi_py's, lower and upper]. Widths are medians, since a slope's may be infinite."""
    covered, widths = (
        ((bounds[..., 0] <= truth) & (truth <= bounds[..., 1])).mean(0),
        np.median(np.diff(bounds)[..., 0], axis=0),
    )
    return {
        f"{name} covered": covered[0],
        f"{name}, ppi_py": covered[1],
        f"{name}'s width ratio": widths[0] / widths[1],
    }


if __name__ == "__main__":
    run(app)
