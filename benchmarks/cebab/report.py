"""The CEBaB benchmark's results page and plot."""

from pathlib import Path
from string import Template
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.cebab import calibration, protocol
from benchmarks.summaries import summary
from ddbias_llm import __version__
from ddbias_llm.data.tables.formats import as_markdown

PLOTTED: dict[str, dict[str, Any]] = {
    "first pass": {"color": "0.2", "linestyle": ":"},
    "affine": {"color": "#E69F00", "marker": "s"},
    "ridge on MiniLM embeddings": {"color": "#CC79A7", "marker": "v"},
    "ridge on the labels": {"color": "#009E73", "marker": "^"},
    "DDbias solve": {"color": "#0072B2", "marker": "o", "linewidth": 2.5},
}

PAGE = Template("""\
# Results on CEBaB

Written by `python -m benchmarks.cebab`; [benchmarks.md](../../docs/benchmarks.md) explains the protocol and what the
figures mean. Errors are mean absolute errors in stars against the crowd's rating, ± a 95% interval over draws of the
clean set.

![Error against the number of clean examples](cebab.png)

## Error by number of clean examples

$draws draws, scored on $test_rows test reviews. The gap is the mean error where the service is not mentioned, less that
where it is: the bias that `planted` put in. `auto` is the same as `solve` unless it tries the residual prompt, which
is seldom. The last row also has $confounded_rows training rows with biased labels, as `confounded=`; for
`zero-shot` they are the diners'.

$cheap

## Where the model knows nothing

`zero-shot`'s first passes, with labels that have nothing to do with the text: drawn from the real ones, or from an
exponential distribution. On skewed labels the absolute error favours the median, where DDbias aims at the mean.

$impossible

## Intervals, and the cost where there is no bias

`auto` over $many_draws draws. The noise has a standard deviation of $noise stars. Where `auto` tries the residual
prompt, the mean of the neighbours that it would show stands in for the model's answer.

$calibration

## Choosing clean examples from confounded rows

On `planted`: 60 rows of a pool of $pool_rows whose labels carry the confounder, corrected with `solve`, over $draws
draws. Figures are the error as a share of the first pass's, by how often the proxy equals the confounder.

$selection

## False alarms of `evaluate`

On `planted`'s first passes, with labels that are the first pass plus noise: $most_draws draws for each row, a third
each of 15, 30 and 60 labels. Both tests are at the 5% level.

$false_alarms

## `evaluate` and `estimate_mean` on real labels

On `planted`, $most_draws draws for each row. Intervals are at 90%.

$real_labels

## `suggest` against random choice

The whole clean set is chosen from a pool of $suggestion_pool, over $draws draws. Coverage is that of 90% intervals.

$suggestions
""")

PROMPTS_PAGE = Template("""\
# Results of the residual prompt

Written by `python -m benchmarks.cebab --prompts`, with release $release. Errors are as in [cebab.md](cebab.md).

## Methods that run the model again

60 clean examples, $prompt_draws draws, $prompt_queries test reviews.

$prompts

## Other readers of the residual prompt

On `planted`, whose own model still makes the first pass and finds the neighbours: 60 clean examples, one draw,
$prompt_queries test reviews, readers in `int8`. With so few, small differences mean nothing.

$readers
""")


def write_report(studies: dict[str, pd.DataFrame], draws: int, folder: Path) -> None:
    cheap, selection = studies["cheap"], studies["selection"]
    first_pass = cheap.query("task == 'planted' and method == 'first pass'")["error"].mean()
    selection = selection.assign(
        error=selection["error"] / first_pass, proxy=[f"{1 - share:.0%}" for share in selection["flipped"]]
    )
    page = PAGE.substitute(
        draws=draws,
        most_draws=f"{calibration.DRAWS_FACTOR * draws:,}",
        suggestion_pool=calibration.SUGGESTION_POOL,
        false_alarms=as_markdown(_rates(studies["false alarms"], "null")),
        real_labels=as_markdown(_rates(studies["real labels"], "labels")),
        suggestions=as_markdown(_suggestions(studies["suggestions"])),
        many_draws=protocol.CALIBRATION_FACTOR * draws,
        test_rows=protocol.TEST_ROWS,
        pool_rows=protocol.POOL_ROWS,
        noise=protocol.NOISE,
        cheap="\n\n".join(_task_table(str(task), records) for task, records in cheap.groupby("task", sort=False)),
        confounded_rows=f"{protocol.CONFOUNDED_ROWS:,}",
        impossible=as_markdown(summary(studies["impossible"], ["labels", "method"], "size")),
        calibration=as_markdown(_calibration(studies["calibration"])),
        selection=as_markdown(summary(selection, ["rows", "adjustment"], "proxy", digits=2)),
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cebab.md").write_text(page, encoding="utf-8")
    _plot(cheap).savefig(folder / "cebab.png", dpi=110)


def write_prompts_report(studies: dict[str, pd.DataFrame], folder: Path) -> None:
    page = PROMPTS_PAGE.substitute(
        release=__version__,
        prompt_draws=protocol.PROMPT_DRAWS,
        prompt_queries=protocol.PROMPT_QUERIES,
        prompts=as_markdown(summary(studies["prompts"], ["method"], "task", digits=2)),
        readers=as_markdown(_readers(studies["readers"])),
    )
    (folder / "prompts.md").write_text(page, encoding="utf-8")


def _task_table(task: str, records: pd.DataFrame) -> str:
    table = summary(records, ["method"], "size")
    if task == "planted":
        table["gap at 60"] = summary(records, ["method"], "size", "gap", digits=2)[60]
    return f"### `{task}`\n\n{as_markdown(table)}"


def _readers(records: pd.DataFrame) -> pd.DataFrame:
    tables = [summary(records, ["reader"], "shown", value, digits=2) for value in ("error", "gap")]
    return pd.concat(
        [table.add_prefix(prefix) for table, prefix in zip(tables, ("error, ", "gap, "), strict=True)], axis=1
    )


def _calibration(records: pd.DataFrame) -> pd.DataFrame:
    means = records.groupby(["labels", "task", "size"], sort=False).mean()
    noise = means.loc["first pass plus noise"]
    columns = {
        "90% intervals cover": means.loc["real"]["coverage"].map("{:.1%}".format),
        "prompt used": means.loc["real"]["prompted"].map("{:.1%}".format),
        "cover, without bias": noise["coverage"].map("{:.1%}".format),
        "added error, without bias": (noise["error"] / noise["first pass"] - 1).map("{:+.1%}".format),
    }
    return pd.DataFrame(columns).rename_axis(["task", "clean examples"])


def _rates(records: pd.DataFrame, by: str) -> pd.DataFrame:
    means = records.groupby(by, sort=False).mean()
    return means.apply(lambda column: column.map(("{:.3f}" if "error" in column.name else "{:.1%}").format))


def _suggestions(records: pd.DataFrame) -> pd.DataFrame:
    table = summary(records, ["task", "choice"], "size")
    coverage = records.pivot_table("coverage", ["task", "choice"], "size").map("{:.0%}".format)
    return table.assign(coverage=coverage.agg(" / ".join, axis=1))


def _plot(cheap: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    tasks = cheap.groupby("task", sort=False)
    for axes, (task, records) in zip(figure.subplots(1, len(tasks), sharey=True, squeeze=False)[0], tasks, strict=True):
        for method, style in PLOTTED.items():
            errors = records[records["method"] == method].groupby("size")["error"]
            axes.errorbar(errors.mean().index, errors.mean(), 2 * errors.sem(), label=method, **style)
        axes.set(
            title=task, xlabel="clean examples", xticks=protocol.SIZES, ylim=(0, 1.1 * cheap["error"].quantile(0.98))
        )
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("mean absolute error (stars)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure
