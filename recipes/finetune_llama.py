"""Fine-tune any causal LM with LoRA to write a number or a class, on a built task or on your own table.

accelerate launch recipes/finetune_llama.py --task planted --output runs/planted
accelerate launch recipes/finetune_llama.py --train all.csv --exclude clean.csv --scale 1 5 --output runs/mine
accelerate launch recipes/finetune_llama.py --train all.csv --classes billing,bug,other --output runs/topics
"""

import sys
from pathlib import Path
from typing import Annotated

import pandas as pd
from datasets import Dataset
from typer import Option

from ddbias_llm.cli.options import PromptOptions, TextOptions, with_groups
from ddbias_llm.cli.running import new_app, run
from ddbias_llm.cli.source import text_columns
from ddbias_llm.data.answers import Classes
from ddbias_llm.data.tables import read_table
from ddbias_llm.errors import InputError, check_choice
from ddbias_llm.paper import cebab
from ddbias_llm.paper.finetune import finetune, training_set
from ddbias_llm.paper.options import DEFAULT_MODEL, TrainingOptions
from ddbias_llm.paper.yelp import task as yelp
from ddbias_llm.scorers.prompts import PromptSettings

app = new_app()


@app.command(help="Fine-tune a causal LM with LoRA to write a number or a class. Run it again to resume.")
@with_groups
def main(
    *,
    model: Annotated[str, Option(help="Hub name or folder of a causal language model.")] = DEFAULT_MODEL,
    output: Annotated[Path, Option(help="Folder for the adapter, which DDbiasPipeline or DDbiasClassifier loads.")],
    task: Annotated[str | None, Option(help="A built task: planted, diner, rpi or ror.")] = None,
    data: Annotated[
        Path | None, Option(help="CEBaB's zip (by default from the Hub), or the folder of `ddbias yelp build`.")
    ] = None,
    biased_sample: Annotated[
        bool, Option(help="For rpi and ror: train on the half of the restaurants that a hidden factor favours.")
    ] = False,
    train: Annotated[Path | None, Option(help="In place of a task: your own table of texts and labels.")] = None,
    exclude: Annotated[
        list[Path] | None, Option(help="A table of clean or test rows to keep out of training. May be repeated.")
    ] = None,
    label_column: Annotated[str, Option(help="The training table's labels.")] = "label",
    group: Annotated[str | None, Option(help="Column that marks related rows, which are excluded together.")] = None,
    encoding: Annotated[str, Option(help="The input files' encoding, such as cp1252 or utf-16.")] = "utf-8",
    text: TextOptions,
    prompt: PromptOptions,
    training: TrainingOptions,
) -> None:
    settings = PromptSettings(**prompt.arguments())
    if task and settings.classes is not None:
        raise InputError("The built tasks have numbers for labels; --classes applies to a --train table.")
    if biased_sample and task not in yelp.TASKS:
        raise InputError("--biased-sample applies to --task rpi and --task ror only.")
    if task and not train:
        if group or label_column != "label":
            raise InputError("--group and --label-column describe a --train table, and do not apply to a --task.")
        settings, inputs, labels, held_out = built_task(task, data, settings, biased_sample)
        held_out += [text.read(path, settings.fields, [], encoding)[1] for path in exclude or []]
        rows = training_set(inputs, labels, held_out)
    elif train and not (task or data):
        if group and not exclude:
            raise InputError("--group says which rows go with those of --exclude, but nothing is excluded.")
        rows = own_table(train, exclude or [], label_column, group, text, settings, encoding)
    else:
        raise InputError("Give either --task, with --data if you have it, or your own table with --train.")

    finetune(model, rows, settings, output, training)
    print(f"{output} holds an adapter trained on {len(rows):,} rows.", file=sys.stderr)


def built_task(
    name: str, data: Path | None, given: PromptSettings, biased: bool
) -> tuple[PromptSettings, pd.DataFrame, pd.Series, list[pd.DataFrame]]:
    """Return a task's prompt, its training inputs and labels, and the tables that must stay out of training."""
    check_choice("--task", name, [*cebab.TASKS, *yelp.TASKS])
    task: cebab.CebabTask | yelp.YelpTask
    if name in cebab.TASKS:
        task = cebab.load_task(name, data)
        held_out = [task.dev, task.test]
    elif data:
        task = yelp.load_task(name, data, biased=biased)
        held_out = [task.clean, task.test]
    else:
        raise InputError(f"--task {name} needs --data, the folder that `ddbias yelp build` wrote.")
    if task.train is None:
        raise InputError(f"The task {name} uses a model as it is, and has nothing to train on.")
    settings = given.over(task.settings)
    if unknown := set(settings.fields) - set(task.train.columns):
        raise InputError(f"The task {name} has the columns {list(task.train.columns)}, and not {sorted(unknown)}.")
    return settings, task.train[list(settings.fields)], task.train["label"], held_out


def own_table(
    path: Path,
    exclude: list[Path],
    label_column: str,
    group: str | None,
    text: TextOptions,
    settings: PromptSettings,
    encoding: str = "utf-8",
) -> Dataset:
    """Return a table's training rows, without those of the `exclude` tables and the rows in their groups."""
    grouping, columns = [group] if group else [], text_columns(text, settings)
    table = read_table(path, [*columns.values(), label_column, *grouping], encoding)
    inputs, held_out = table.texts(columns), []
    for other in (read_table(file, [*columns.values(), *grouping], encoding) for file in exclude):
        held_out.append(other.texts(columns))
        if group:
            held_out.append(inputs[table.column(group).isin(set(other.column(group)) - {""})])
    if settings.classes is not None:
        positions = Classes.of(settings.classes).positions(table.column(label_column), inputs.index)
        return training_set(inputs, pd.Series(positions, inputs.index), held_out)
    return training_set(inputs, table.answers(label_column), held_out, settings.label_reader)


if __name__ == "__main__":
    run(app)
