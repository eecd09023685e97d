"""The judge benchmark's results page."""

from string import Template

import numpy as np
import pandas as pd

from benchmarks.judges.protocol import EVERY_COLUMN, RATINGS
from benchmarks.judges.sets import HELD_OUT, SIZES
from ddbias_llm.data.tables.formats import as_markdown

PAGE = Template("""\
# Results on LLM judges

Written by `python -m benchmarks.judges`; [benchmarks.md](../../docs/benchmarks.md#judges) explains the protocol and
what the figures mean. Each has $draws draws of the clean set behind it. An error is given as a share of affine
recalibration's, so lower is better.

## Averaged over sets

The geometric mean, by the number of labels. "Every column" adds the other judges, the context and the system, where a
set has them. First come the sets on which the solver was developed.

$developed

No setting was chosen on $held_out_names.

$held_out

## Each set

RMSE with $most labels.

$sets

## Intervals and verdicts

For DDbias with every column. Where a cell has three figures, they are for $sizes labels. "Helps" is false where the
test rows show no gain. The last column is the error that `evaluate` estimates from the clean set, over that on the test
rows.

$trust

## A judge without bias

The real texts and scores, with simulated labels whose expected value is the judge's score: one draw of 0 or 1 where the
real labels are such, and else the mean of $ratings. A judge that says only 0 or 1 gives the mean label of such rows
instead. Errors are a share of the judge's own.

$unbiased
""")


def results_page(records: pd.DataFrame) -> str:
    real, unbiased = (records[records["labels"] == kind] for kind in ("real", "unbiased"))
    ratios, costs = _ratios(real, "affine"), _ratios(unbiased, "the judge as it is").loc[EVERY_COLUMN]
    held_out = ratios.index.get_level_values("set").isin(HELD_OUT)
    by_set = ratios["RMSE"].xs(SIZES[-1], level="size").unstack("method", sort=False).drop(columns="affine")
    ours, fair = (_means(part).loc[EVERY_COLUMN] for part in (real, unbiased))
    trust = {
        "90% intervals cover": _by_size(ours["coverage"], "{:.1%}"),
        '"helps"': _by_size(ours["helps"], "{:.0%}"),
        "falsely": _by_size(ours["falsely"], "{:.0%}"),
        "estimated ÷ test error": _by_size(ours["estimated MAE"] / ours["MAE"], "{:.2f}"),
    }
    cost = {name: _by_size(costs[name], "{:.3f}") for name in costs} | {'"helps"': _by_size(fair["helps"], "{:.0%}")}
    return PAGE.substitute(
        draws=records["draw"].nunique(),
        most=SIZES[-1],
        sizes=", ".join(map(str, SIZES)),
        ratings=RATINGS,
        developed=_averaged(ratios[~held_out]),
        held_out=_averaged(ratios[held_out]),
        held_out_names=", ".join(f"`{name}`" for name in HELD_OUT),
        sets=as_markdown(by_set.map("{:.3f}".format)),
        trust=as_markdown(pd.DataFrame(trust).rename_axis("set")),
        unbiased=as_markdown(pd.DataFrame(cost).rename_axis("set")),
    )


def _averaged(ratios: pd.DataFrame) -> str:
    """Return the table of geometric means over these sets."""
    if ratios.empty:
        return "The folder has none of them."
    means = np.exp(np.log(ratios).groupby(["method", "size"], sort=False).mean()).unstack("size", sort=False)
    means.columns = [f"{measure}, {size}" for measure, size in means.columns]
    return as_markdown(means.drop("affine").map("{:.3f}".format))


def _means(records: pd.DataFrame) -> pd.DataFrame:
    return (
        records.drop(columns="labels")
        .set_index(["method", "set", "size"])
        .astype(float)
        .groupby(level=[0, 1, 2], sort=False)
        .mean()
    )


def _ratios(records: pd.DataFrame, reference: str) -> pd.DataFrame:
    means = _means(records)[["RMSE", "MAE"]]
    return means / means.loc[reference].reindex(means.index.droplevel("method")).to_numpy()


def _by_size(values: pd.Series, pattern: str) -> pd.Series:
    """A cell for each set, and one for their mean."""
    table = values.unstack("size", sort=False)
    table.loc["mean"] = table.mean()
    return table.map(pattern.format).agg(" / ".join, axis=1)
