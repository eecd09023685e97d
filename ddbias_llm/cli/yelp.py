"""The commands `ddbias yelp build` and `ddbias yelp run`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ddbias_llm.cli.options import with_groups
from ddbias_llm.cli.running import CommandWithSettings, new_app
from ddbias_llm.errors import InputError, require, warn
from ddbias_llm.paper.options import DEFAULT_MODEL, BuildOptions, ComparisonOptions, TrainingOptions

app = new_app(CommandWithSettings, help="The paper's RPI and ROR tasks, on your copy of the Yelp Open Dataset.")


@app.command()
@with_groups
def build(
    *,
    dump: Annotated[Path, Argument(help="The dump's folder or tar file.")],
    output: Annotated[Path, Option(help="Folder for the two tables.")],
    options: BuildOptions,
) -> None:
    """Score the restaurants' reviews, and write the RPI and ROR tables."""
    require("tzfpy", "Building the Yelp tasks")
    from ddbias_llm.paper.yelp.build import build as build_tables

    report = build_tables(dump, output, options)
    for kind, count in report.lines.items():
        if count.bad:
            first = ", ".join(map(str, count.first_bad))
            warn(f"Skipped {count.bad:,} bad lines of the {kind} file's {count.lines:,}, starting with line {first}.")
    if (hours := report.checkins_by_hour) is not None and hours.any():
        print("Check-ins by local hour. If the peaks are not at meal times, change --checkin-times.")
        for hour, total in enumerate(hours):
            print(f"  {hour:02}:00 {total:>9,} {'#' * round(40 * total / hours.max())}")
    print(f"Scored {report.reviews_scored:,} reviews.")
    for task, rows in report.rows.items():
        print(f"{task.upper()}: {rows:,} restaurants, in {output / task}")
    if report.why_no_rpi:
        warn(f"RPI was not built: {report.why_no_rpi}.")


@app.command()
@with_groups
def run(
    *,
    folder: Annotated[Path, Argument(metavar="DIR", help="The output of `ddbias yelp build`.")],
    task: Annotated[Literal["rpi", "ror"], Option(help="Popularity or star rating.")],
    model: Annotated[
        str, Option(help="A causal LM to fine-tune, or a folder that the recipe fine-tuned on this task.")
    ] = DEFAULT_MODEL,
    biased_sample: Annotated[
        bool, Option(help="Train on the half of the restaurants that a hidden factor favours. The test is on all.")
    ] = False,
    truth: Annotated[
        Path | None, Option(help="Unconfounded answers to score against too: business_id and a column rpi or ror.")
    ] = None,
    comparison: ComparisonOptions,
    training: TrainingOptions,
) -> None:
    """Select by location, fine-tune on the rest, debias, and print every method's error. Run it again to resume."""
    require("torch", "Running the Yelp tasks")
    from ddbias_llm.data.tables.formats import as_markdown
    from ddbias_llm.paper.yelp.run import as_cells, biased_model, compare
    from ddbias_llm.paper.yelp.task import load_task, read_by_business

    parts = load_task(task, folder, biased=biased_sample)
    answers = read_by_business(truth, task, parts.settings.resolve().label_range) if truth else None
    if answers is not None and not answers.index.isin(parts.test.index).any():
        raise InputError(f"No business_id in {truth} is one of the test restaurants.")
    print(
        f"{len(parts.train):,} restaurants to train on, {len(parts.clean)} clean, {len(parts.test):,} to test, "
        f"of which {len(parts.balanced)} balanced. Dependence on location: {parts.dependence[0]:.2f} before selecting, "
        f"{parts.dependence[1]:.2f} after.",
        file=sys.stderr,
    )

    results = compare(parts, biased_model(parts, model, folder, training), folder, comparison, answers)
    name = f"{parts.variant}-literal" if comparison.literal else parts.variant
    results.to_csv(folder / f"results-{name}.csv", index=False)
    print(f"{task.upper()}: mean absolute error, ± a 95% interval over the test restaurants.")
    print("The spread is the standard deviation, over the clean sets, of the ratio to the fine-tuned model.\n")
    print(as_markdown(as_cells(results, digits=1 if task == "rpi" else 3)))
