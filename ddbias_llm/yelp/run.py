"""The paper's comparison on a built task: select, fine-tune on the rest, debias. Each stage is kept and resumes."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Array
from ddbias_llm.data.proxy import Proxy
from ddbias_llm.data.rows import Rows, as_items
from ddbias_llm.errors import InputError
from ddbias_llm.evaluation import causal
from ddbias_llm.evaluation.baselines import BASELINES, Seen, ridge
from ddbias_llm.finetune.data import training_set
from ddbias_llm.finetune.options import TrainingOptions
from ddbias_llm.finetune.training import finetune
from ddbias_llm.models.cached import CachedModel
from ddbias_llm.models.prompts.settings import PromptSettings
from ddbias_llm.pipeline import DDbiasPipeline
from ddbias_llm.yelp.aspects import SCORES
from ddbias_llm.yelp.task import DECILES, LOCATION, SIZES, YelpTask

COMMON_CATEGORIES = 50
LITERAL = {"first_pass": "context", "second_pass": "prompt", "neighbours": "all"}


def biased_model(task: YelpTask, model: str, folder: Path, options: TrainingOptions) -> str:
    """The folder of `model` fine-tuned on the task. One that the fine-tuning recipe wrote is taken as it is."""
    recorded = PromptSettings.recorded(model)
    if recorded == PromptSettings():
        output = folder / "models" / task.name / re.sub(r"[^\w.-]+", "-", model).strip("-.")[-80:]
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


def compare(task: YelpTask, model: str, folder: Path, *, literal: bool, truth: pd.Series | None) -> pd.DataFrame:
    """Each method's mean absolute error, with the half-width of its 95% interval over the test restaurants."""
    targets = {"test": task.test["label"], "balanced test": task.balanced["label"]}
    if truth is not None:
        targets["truth"] = truth[truth.index.isin(task.test.index)]
    results = {}
    for method, values in _predictions(task, model, folder, literal):
        predicted = pd.Series(np.clip(values, *task.settings.resolve().label_range), task.test.index)
        for name, target in targets.items():
            results[method, name] = (predicted[target.index] - target).abs()
    records = [
        {"method": method, "against": name, "error": errors.mean(), "margin": 1.96 * errors.sem()}
        for (method, name), errors in results.items()
    ]
    return pd.DataFrame(records)


def _predictions(task: YelpTask, model: str, folder: Path, literal: bool) -> Iterator[tuple[str, Array]]:
    settings = PromptSettings.recorded(model)
    clean_rows, test_rows = (Rows.of(as_items(part, "rows"), settings.fields) for part in (task.clean, task.test))
    cached = CachedModel(model, settings, clean_rows.texts + test_rows.texts, folder / "cache")
    clean, test = (Seen.of(cached.read(rows), rows) for rows in (clean_rows, test_rows))
    yield "fine-tuned model", test.values

    scores, clean_scores, queries = (part[list(SCORES)].to_numpy(float) for part in (task.train, task.clean, task.test))
    labels, clean_labels = task.train["label"].to_numpy(), task.clean["label"].to_numpy()
    yield "plain regression", causal.plain_regression(scores, labels, queries)
    yield "DMCEE-style", causal.dmcee_style(scores, labels, _proxies(task.train), queries)
    yield "SC-style", causal.sc_style(scores, labels, queries)

    options: dict[str, Any] = LITERAL if literal else {}
    pipe = DDbiasPipeline(cached, **asdict(settings), **options)
    for adjusted in (False, True):
        for size in SIZES:
            rows = task.clean[:size]
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # the table is the judge here
                values = pipe.fit(rows, rows["label"], proxy=rows[LOCATION] if adjusted else None).predict(task.test)
            yield f"DDbias {size}" + ", literal" * literal + ", adjusted for location" * adjusted, values
        if literal:  # the paper only selects
            break

    for name, baseline in BASELINES.items():
        if name != "first pass":
            yield f"{name}, {SIZES[-1]}", baseline(clean, clean_labels, test)
    on_scores = ridge(clean._replace(features=clean_scores), clean_labels, test._replace(features=queries))
    yield f"ridge on the ten scores, {SIZES[-1]}", on_scores


def _proxies(table: pd.DataFrame) -> Array:
    """Location and category, in equal parts."""
    categories = table["categories"].str.get_dummies(", ")
    common = categories[categories.sum().nlargest(COMMON_CATEGORIES).index].to_numpy(float)
    return np.hstack([Proxy(table[LOCATION], len(table)).values, common / max(np.sqrt(common.var(0).sum()), 1e-9)])
