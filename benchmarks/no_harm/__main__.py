"""Measure what correcting costs where there is nothing to correct, and write the table.

python -m benchmarks.no_harm [--yelp FOLDER]
"""

import sys
from pathlib import Path
from string import Template
from typing import Annotated

import pandas as pd
from joblib import Parallel, delayed
from typer import Option

from benchmarks.no_harm.protocol import PROMPT, RIVALS, SIZES, simulated_case, yelp_case
from benchmarks.no_harm.shapes import SHAPES
from ddbias_llm.cli.options import with_groups
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.correction.verdict import FIRST_PASS, OURS
from ddbias_llm.data.tables.formats import as_markdown
from ddbias_llm.paper.options import ComparisonOptions, TrainingOptions
from ddbias_llm.paper.yelp.run import Methods, biased_model
from ddbias_llm.paper.yelp.task import TASKS, load_task

PAGE = Template("""\
# Results without bias

Written by `python -m benchmarks.no_harm`; [benchmarks.md](../../docs/benchmarks.md#where-there-is-nothing-to-correct)
explains the cases. A figure is the percentage by which the error grows over doing nothing, so zero is the best that
can be expected. The three in a cell are for $sizes labels, each averaged over $draws draws of the clean set.
"DDbias prompt" is `second_pass="prompt"`, with the mean of the residuals that a prompt shows as its answer.

$table
""")

app = new_app()


@app.command(help="Measure what correcting costs where the first pass is already right on average.")
@with_groups
def main(
    *,
    output: Annotated[Path, Option(help="Where the page goes.")] = Path("benchmarks/results/no-harm.md"),
    draws: Annotated[int, Option(min=1, help="Of the clean set, at each size.")] = 100,
    workers: Annotated[int, Option(help="Processes. By default one for each core.")] = -1,
    yelp: Annotated[Path | None, Option(help="The output of `ddbias yelp build`, to add its two tasks.")] = None,
    model: Annotated[str, Option(help="The model to fine-tune on those.")] = "HuggingFaceTB/SmolLM2-135M",
    training: TrainingOptions,
) -> None:
    cases = Parallel(workers)(delayed(simulated_case)(name, draws) for name in SHAPES)
    if yelp:
        for name in TASKS:
            task = load_task(name, yelp)
            tuned = biased_model(task, model, yelp, training)
            methods = Methods(task, tuned, yelp / "cache", ComparisonOptions(clean_sets=1))
            cases.append(list(yelp_case(task, methods, draws)))
    table = growth_table(pd.DataFrame([record for case in cases for record in case]))
    page = PAGE.substitute(sizes=", ".join(map(str, SIZES)), draws=draws, table=as_markdown(table))
    output.write_text(page, encoding="utf-8")
    print(f"Wrote {output}.", file=sys.stderr)


def growth_table(records: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each case and measure, and a column for each method."""
    errors = records.groupby(["case", "measure", "size", "method"], sort=False)["error"].mean()
    errors = errors.unstack("method", sort=False)
    growth = 100 * (errors[[OURS, PROMPT, *RIVALS]].div(errors[FIRST_PASS], axis=0) - 1)
    return growth.map("{:z.1f}".format).groupby(["case", "measure"], sort=False).agg(" / ".join)


if __name__ == "__main__":
    run(app)
