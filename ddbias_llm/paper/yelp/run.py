"""The paper's comparison on a built task: fine-tune a model, correct it by each method, and tabulate the errors.

The trained model and its answers are kept in the task's folder, so a run resumes.
"""

import copy
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.correction.baselines import BASELINES, Baseline, Seen, ridge
from ddbias_llm.correction.verdict import FIRST_PASS
from ddbias_llm.data.proxy import Proxy
from ddbias_llm.data.rows import Rows, as_items
from ddbias_llm.errors import InputError
from ddbias_llm.learner import Array, Learner
from ddbias_llm.paper.baselines import dmcee_style, plain_regression, sc_style
from ddbias_llm.paper.cached import CachedModel
from ddbias_llm.paper.finetune import finetune, training_set
from ddbias_llm.paper.options import ComparisonOptions, TrainingOptions
from ddbias_llm.paper.yelp.aspects import SCORES
from ddbias_llm.paper.yelp.task import DECILES, LOCATION, SIZES, YelpTask, as_profile, random_sets, selected_sets
from ddbias_llm.pipeline import DDbiasPipeline
from ddbias_llm.progress import progress
from ddbias_llm.scorers.prompts import PromptSettings

REFERENCE = "fine-tuned model"
NORMAL_QUANTILE = 1.96  # for 95% intervals


COMMON_CATEGORIES = 50
LITERAL: dict[str, Any] = {"first_pass": "context", "second_pass": "prompt", "neighbours": "all"}

Predictions = Iterator[tuple[str, pd.DataFrame]]  # each method's name, and its table [queries, clean sets]
Predict = Callable[[pd.DataFrame, pd.DataFrame], Array]  # from a clean set and the queries


def biased_model(task: YelpTask, model: str, folder: Path, options: TrainingOptions) -> str:
    """Fine-tune `model` on the task, and return its folder. One that the recipe trained is taken as it is."""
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


class Methods:
    """Every method's predictions for a task's test restaurants. The `model`'s answers are kept in the `cache`."""

    def __init__(self, task: YelpTask, model: str, cache: Path, options: ComparisonOptions) -> None:
        self._task, self._queries = task, task.test[: options.test_rows]
        self._settings = PromptSettings.recorded(model)
        known = self._rows(task.unseen).texts
        as_text = as_profile if self._settings.fields == DECILES else None
        self._model = CachedModel(model, self._settings, known, cache, dtype=options.dtype, as_text=as_text)
        self._selected = selected_sets(task, options.clean_sets)
        self._prompted = self._selected[: options.prompted_sets]  # for methods that run the model again

    def without_clean_set(self) -> Predictions:
        """Predict with the model as it is, and with the regressions that learn from all training rows."""
        train = self._task.train
        scores, labels, queries = _scores(train), train["label"].to_numpy(), _scores(self._queries)
        predictions = {
            REFERENCE: self.seen(self._queries).values,
            "plain regression": plain_regression(scores, labels, queries),
            "DMCEE-style": dmcee_style(scores, labels, _proxies(train), queries),
            "SC-style": sc_style(scores, labels, queries),
        }
        for name, values in predictions.items():
            yield name, self._column(values, self._queries).to_frame()

    def ddbias(self) -> Predictions:
        """Correct with the solver on each number of examples, and with the residual prompt on the most."""
        most, prompted = SIZES[-1], self._prompted
        for size in SIZES:
            yield self._on_each(f"DDbias {size}", self._selected, self.corrected, size)
        for size in SIZES:
            name = f"DDbias {size}, adjusted for location"
            yield self._on_each(name, self._selected, partial(self.corrected, adjusted=True), size)
        unselected = random_sets(self._task, len(self._selected))
        yield self._on_each(f"DDbias {most}, random clean sets", unselected, self.corrected)
        if prompted:
            by_prompt = partial(self.corrected, second_pass="prompt")
            yield self._on_each(f"DDbias {most}, residual prompt", prompted, by_prompt)
            yield self._on_each(f"DDbias {most}, the solver on those sets", prompted, self.corrected)

    def literal_ddbias(self) -> Predictions:
        """Correct in the paper's form on each number of examples, and with the solver on the most."""
        prompted = self._prompted
        for size in SIZES:
            yield self._on_each(f"DDbias {size}, literal", prompted, partial(self.corrected, **LITERAL), size)
        yield self._on_each(f"DDbias {SIZES[-1]}, the solver on those sets", prompted, self.corrected)

    def baselines(self) -> Predictions:
        """Predict with the simple rivals that use a clean set."""
        for name, baseline in BASELINES.items():
            if name != FIRST_PASS:
                yield self._on_each(f"{name}, {SIZES[-1]}", self._selected, partial(self._recalibrated, baseline))
        yield self._on_each(f"ridge on the ten scores, {SIZES[-1]}", self._selected, self._ridge_on_scores)

    def corrected(
        self,
        clean: pd.DataFrame,
        queries: pd.DataFrame,
        *,
        adjusted: bool = False,
        reader: Learner | None = None,
        **options: Any,
    ) -> Array:
        """Fit a pipeline with these `options` on a clean set, and predict the queries.

        A `reader` answers the residual prompts in the model's place.
        """
        model = copy.copy(self._model)
        model.residual_learner = reader or model.residual_learner
        pipe = DDbiasPipeline(model, **self._settings.arguments(), **options)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The table is the judge here.
            return pipe.fit(clean, clean["label"], proxy=clean[LOCATION] if adjusted else None).predict(queries)

    def seen(self, restaurants: pd.DataFrame) -> Seen:
        """Return the model's first pass and hidden states."""
        rows = self._rows(restaurants)
        first = self._model.read(rows)
        return Seen(first.values[0], first.vectors[0], np.array([len(text) for text in rows.joined]))

    def _recalibrated(self, baseline: Baseline, clean: pd.DataFrame, queries: pd.DataFrame) -> Array:
        return baseline(self.seen(clean), clean["label"].to_numpy(), self.seen(queries))

    def _ridge_on_scores(self, clean: pd.DataFrame, queries: pd.DataFrame) -> Array:
        known, new = (self.seen(part)._replace(features=_scores(part)) for part in (clean, queries))
        return ridge(known, clean["label"].to_numpy(), new)

    def _on_each(
        self, name: str, sets: Sequence[pd.DataFrame], predict: Predict, size: int = SIZES[-1]
    ) -> tuple[str, pd.DataFrame]:
        """Predict, from the first `size` rows of each set, the queries that are not in that set."""
        columns = []
        for clean in progress(name, iterable=sets, unit="set"):
            queries = self._queries.drop(clean.index, errors="ignore")
            columns.append(self._column(predict(clean[:size], queries) if len(queries) else np.zeros(0), queries))
        return name, pd.concat(columns, axis=1)

    def _column(self, values: Array, queries: pd.DataFrame) -> pd.Series:
        return pd.Series(values, queries.index).clip(*self._task.settings.resolve().label_range)

    def _rows(self, restaurants: pd.DataFrame) -> Rows:
        return Rows.of(as_items(restaurants, "rows"), self._settings.fields)


def _scores(restaurants: pd.DataFrame) -> Array:
    return restaurants[list(SCORES)].to_numpy(float)


def _proxies(table: pd.DataFrame) -> Array:
    """Encode location and category, in equal parts."""
    categories = table["categories"].str.get_dummies(", ")
    common = categories[categories.sum().nlargest(COMMON_CATEGORIES).index].to_numpy(float)
    return np.hstack([Proxy(table[LOCATION], len(table)).values, common / max(np.sqrt(common.var(0).sum()), 1e-9)])


def summarise(predictions: Mapping[str, pd.DataFrame], targets: Mapping[str, pd.Series]) -> pd.DataFrame:
    """Return a row for each method and target.

    A method's predictions are a table [test restaurants, clean sets], which is empty where the restaurant is in the
    set. Each restaurant's error is averaged over the other sets, so all methods are scored on the same restaurants.

    The columns are the mean absolute `error`, the `margin` of its 95% interval over the restaurants, its `ratio` to the
    fine-tuned model's error, the standard deviation of that ratio over the clean sets (`spread`), and their number.
    """
    records = []
    for method, predicted in predictions.items():
        for name, target in targets.items():
            errors = _absolute_errors(predicted, target)
            reference = _absolute_errors(predictions[REFERENCE], target).iloc[:, 0]
            by_restaurant = errors.mean(axis=1)
            ratio_by_set = errors.sum() / errors.notna().mul(reference, axis=0).sum()
            records.append(
                {
                    "method": method,
                    "against": name,
                    "error": by_restaurant.mean(),
                    "margin": NORMAL_QUANTILE * by_restaurant.sem(),
                    "ratio": by_restaurant.mean() / reference.mean(),
                    "spread": ratio_by_set.std(),
                    "sets": predicted.shape[1],
                }
            )
    return pd.DataFrame(records)


def _absolute_errors(predicted: pd.DataFrame, target: pd.Series) -> pd.DataFrame:
    shared = predicted.index.intersection(target.index)
    return predicted.loc[shared].sub(target[shared], axis=0).abs()


def as_cells(results: pd.DataFrame, digits: int) -> pd.DataFrame:
    """Lay the results out for printing: a column of errors for each target, and then the ratio on the first target."""
    errors = [f"{row.error:.{digits}f} ± {row.margin:.{digits}f}" for row in results.itertuples()]
    cells = results.assign(cell=errors).set_index(["method", "against"])["cell"].unstack(sort=False)
    first = results.drop_duplicates("method").set_index("method")
    cells["÷ fine-tuned"] = first["ratio"].map("{:.2f}".format)
    cells["spread"] = [f"{row.spread:.2f} over {row.sets} sets" if row.sets > 1 else "" for row in first.itertuples()]
    return cells
