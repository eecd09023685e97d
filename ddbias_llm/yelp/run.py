"""The paper's comparison on a built task: select, fine-tune on the rest, debias. Each stage is kept and resumes."""

import re
from itertools import chain
from pathlib import Path

import pandas as pd

from ddbias_llm.errors import InputError
from ddbias_llm.finetune.data import training_set
from ddbias_llm.finetune.options import TrainingOptions
from ddbias_llm.finetune.training import finetune
from ddbias_llm.models.prompts.settings import PromptSettings
from ddbias_llm.yelp.aspects import SCORES
from ddbias_llm.yelp.methods import Methods
from ddbias_llm.yelp.options import ComparisonOptions
from ddbias_llm.yelp.results import summarise
from ddbias_llm.yelp.task import DECILES, YelpTask


def biased_model(task: YelpTask, model: str, folder: Path, options: TrainingOptions) -> str:
    """The folder of `model` fine-tuned on the task. One that the fine-tuning recipe wrote is taken as it is."""
    recorded = PromptSettings.recorded(model)
    if recorded == PromptSettings():
        output = folder / "models" / task.variant / re.sub(r"[^\w.-]+", "-", model).strip("-.")[-80:]
        rows = training_set(task.train[list(DECILES)], task.train["label"], [task.clean, task.test])
        finetune(model, rows, task.settings, output, options)
        return str(output)
    if (
        not set(recorded.fields) <= {*SCORES, *DECILES}
        or recorded.resolve().label_range != task.settings.resolve().label_range
    ):
        raise InputError(f"{model} was fine-tuned for another task than {task.name}.")
    if options != TrainingOptions():
        raise InputError(f"{model} is already fine-tuned, so the training options do not apply.")
    return model


def compare(
    task: YelpTask, model: str, folder: Path, options: ComparisonOptions, truth: pd.Series | None
) -> pd.DataFrame:
    """Return each method's errors against the test labels, their balanced part, and the `truth` if it is known."""
    targets = {"test": task.test["label"], "balanced test": task.balanced["label"]}
    if truth is not None:
        targets["truth"] = truth
    methods = Methods(task, model, folder / "cache", options)
    ddbias = methods.literal_ddbias() if options.literal else methods.ddbias()
    return summarise(dict(chain(methods.without_clean_set(), ddbias, methods.baselines())), targets)
