"""Every method on the same draws of the clean set. Each study yields records of one draw's scores."""

import copy
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.encoders import embed
from benchmarks.stand_in import mean_of_shown
from ddbias_llm import DDbiasPipeline, select_unbiased
from ddbias_llm.correction.baselines import BASELINES, Seen, ridge
from ddbias_llm.data.rows import Rows
from ddbias_llm.learner import Array, Learner, Output
from ddbias_llm.paper.cached import CachedModel
from ddbias_llm.paper.cebab import CebabTask, draw_confounder

SIZES = (15, 30, 60)
TEST_ROWS = 800
PROMPT_QUERIES, PROMPT_DRAWS = 100, 3
CONFOUNDED_ROWS = 1000
POOL_ROWS = 640
PROXY_FLIPS = (0.0, 0.05, 0.15)
NOISE = 0.5  # stars, where there is no bias
OURS = "DDbias solve"  # which `auto` is too, where it does not try the residual prompt
CALIBRATION_FACTOR = 2  # times the draws
CONFOUNDED = "the same, with confounded rows"

Record = dict[str, Any]


class Benchmark:
    """One task under one model. Clean sets come from `dev`; scores are on a fixed sample of `test`.

    `confounded` has training rows with biased labels.
    """

    def __init__(
        self, task: CebabTask, model: str, embedder: str, folder: Path, draws: int, confounded: pd.DataFrame
    ) -> None:
        self.task, self.folder, self.draws = task, folder, draws
        self.test = task.test.sample(min(TEST_ROWS, len(task.test)), random_state=0)
        self.label_range = task.settings.resolve().label_range
        plenty = confounded.sample(min(CONFOUNDED_ROWS, len(confounded)), random_state=0)
        self._confounded = plenty["text"], plenty["label"]
        self.model = CachedModel(model, task.settings, rows_of(pd.concat([task.dev, self.test, plenty])).texts, folder)
        self._embedding = embed(embedder, [*task.dev["text"], *self.test["text"]], folder)

    def cheap_methods(self) -> Iterator[Record]:
        """Methods that need only the first pass."""
        for size in SIZES:
            for draw in range(self.draws):
                clean = self.draw(size, draw)
                for method, values in self._cheap(clean, self.test).items():
                    yield self.score(self.test, values, method=method, size=size, draw=draw)

    def prompt_methods(self) -> Iterator[Record]:
        """Methods that run the model again, with the others beside them on the same few cases."""
        queries = self.test[:PROMPT_QUERIES]
        for draw in range(PROMPT_DRAWS):
            clean = self.draw(SIZES[-1], draw)
            reader = self.model.residual_learner
            predictions = {
                **self._cheap(clean, queries),
                "few-shot with the clean examples": self._few_shot(clean, queries),
                "DDbias prompt, all examples": self.ddbias(
                    clean, queries, reader, second_pass="prompt", neighbours="all"
                ),
                "DDbias prompt, 8 nearest": self.ddbias(clean, queries, reader, second_pass="prompt"),
                "DDbias auto": self.ddbias(clean, queries, reader),
            }
            del predictions[CONFOUNDED]
            for method, values in predictions.items():
                yield self.score(queries, values, method=method, draw=draw)

    def impossible(self) -> Iterator[Record]:
        """Labels that no model could predict: the real ones shuffled, and skewed noise."""
        low, high = self.label_range
        for size in SIZES:
            for draw in range(self.draws):
                rng = np.random.default_rng([size, draw, 5])
                tables = self.draw(size, draw), self.test
                for kind, labels in {
                    "shuffled": [rng.choice(self.test["label"], len(table)) for table in tables],
                    "skewed": [np.minimum(low + rng.exponential(1, len(table)), high) for table in tables],
                }.items():
                    clean, queries = (table.assign(label=own) for table, own in zip(tables, labels, strict=True))
                    for method, values in {
                        "clean median": np.full(len(queries), clean["label"].median()),
                        "clean mean": np.full(len(queries), clean["label"].mean()),
                        OURS: self.ddbias(clean, queries),
                    }.items():
                        yield self.score(queries, values, labels=kind, method=method, size=size)

    def calibration(self) -> Iterator[Record]:
        """Coverage of `auto`'s intervals, and its cost where labels are the first pass plus noise.

        Over this many draws the residual prompt is too slow, so where `auto` tries it, the mean of the neighbours
        that it would show stands in.
        """
        for size in SIZES:
            for draw in range(CALIBRATION_FACTOR * self.draws):
                rng = np.random.default_rng([size, draw, 1])
                real = self.draw(size, draw), self.test.sample(min(100, len(self.test)), random_state=rng)
                noisy = [table.assign(label=self._first_pass_plus_noise(table, rng)) for table in real]
                for labels, (clean, queries) in {"real": real, "first pass plus noise": noisy}.items():
                    pipe, truth = self.fit(clean, mean_of_shown), queries["label"]
                    result = pipe.predict_details(queries["text"], flag_rows=True)
                    yield {
                        "task": self.task.name,
                        "labels": labels,
                        "size": size,
                        "coverage": truth.between(result["lower"], result["upper"]).mean(),
                        "prompted": pipe.weights_["prompt"] > 0,
                        "error": (result["prediction"] - truth).abs().mean(),
                        "first pass": (result["first_pass"] - truth).abs().mean(),
                    }

    def selection(self) -> Iterator[Record]:
        """Clean sets taken from a pool whose labels carry the confounder, with a proxy that is sometimes wrong."""
        for flipped in PROXY_FLIPS:
            for draw in range(self.draws):
                rng = np.random.default_rng([draw, 2])
                pool = self.task.dev.sample(min(POOL_ROWS, len(self.task.dev)), random_state=rng)
                hidden = draw_confounder(pool["service"], rng)
                proxy = np.where(rng.random(len(pool)) < flipped, -hidden, hidden)
                pool = pool.assign(label=pool["label"] + hidden, proxy=proxy)
                chosen = pool.iloc[select_unbiased(self._seen(pool).features, proxy, SIZES[-1]).indices]
                for rows, clean in {"random": pool[: SIZES[-1]], "selected": chosen}.items():
                    for adjustment, given in {
                        "none": {},
                        "averaged out": {"proxy": clean["proxy"]},
                        "reference level 0": {"proxy": clean["proxy"], "proxy_reference": 0},
                    }.items():
                        values = self.ddbias(clean, self.test, given=given, second_pass="solve")
                        yield self.score(self.test, values, rows=rows, adjustment=adjustment, flipped=flipped)

    def draw(self, size: int, draw: int) -> pd.DataFrame:
        shuffled = self.task.dev.sample(frac=1, random_state=np.random.default_rng([size, draw]))
        return shuffled.drop_duplicates("original_id").sample(size, random_state=draw)

    def fit(
        self, clean: pd.DataFrame, reader: Learner | None = None, given: dict[str, Any] | None = None, **options: Any
    ) -> DDbiasPipeline:
        """`reader` answers the residual prompts, which are barred without one. `given` goes to the pipeline's `fit`."""
        model = copy.copy(self.model)
        model.residual_learner = reader
        pipe = DDbiasPipeline(model, **self.task.settings.arguments(), **options)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return pipe.fit(clean["text"], clean["label"], groups=clean["original_id"], **(given or {}))

    def ddbias(
        self, clean: pd.DataFrame, queries: pd.DataFrame, reader: Learner | None = None, **options: Any
    ) -> Array:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return self.fit(clean, reader, **options).predict(queries["text"])

    def first_pass(self, table: pd.DataFrame) -> Output:
        return self.model.read(rows_of(table))

    def _cheap(self, clean: pd.DataFrame, queries: pd.DataFrame) -> dict[str, Array]:
        labels, seen = clean["label"].to_numpy(), [self._seen(clean), self._seen(queries)]
        predictions = {name: baseline(seen[0], labels, seen[1]) for name, baseline in BASELINES.items()}
        width = self.first_pass(clean).features["hidden: text"].shape[-1]  # the last layer comes just before those
        others = {
            "ridge on the labels, last layer only": [part.features[:, -2 * width : -width] for part in seen],
            "ridge on MiniLM embeddings": [
                np.array([self._embedding[text] for text in table["text"]]) for table in (clean, queries)
            ],
        }
        for name, (of_clean, of_queries) in others.items():
            predictions[name] = ridge(
                seen[0]._replace(features=of_clean), labels, seen[1]._replace(features=of_queries)
            )
        predictions[OURS] = self.ddbias(clean, queries)
        predictions[CONFOUNDED] = self.ddbias(clean, queries, given={"confounded": self._confounded})
        return predictions

    def _few_shot(self, clean: pd.DataFrame, queries: pd.DataFrame) -> Array:
        labels = clean["label"].to_numpy()[None]
        return self.model.learn(rows_of(clean).inputs, labels, rows_of(queries).inputs).values[0]

    def _seen(self, table: pd.DataFrame) -> Seen:
        first, lengths = self.first_pass(table), [len(text) for text in rows_of(table).joined]
        return Seen(first.values[0], first.vectors[0], np.array(lengths))

    def _first_pass_plus_noise(self, table: pd.DataFrame, rng: np.random.Generator) -> Array:
        return np.clip(self._seen(table).values + rng.normal(0, NOISE, len(table)), *self.label_range)

    def score(self, queries: pd.DataFrame, values: Array, **about: Any) -> Record:
        errors = np.clip(values, *self.label_range) - queries["label"]
        gap = errors[~queries["service"]].mean() - errors[queries["service"]].mean()
        return {"task": self.task.name, **about, "error": errors.abs().mean(), "gap": gap}


def rows_of(table: pd.DataFrame) -> Rows:
    return Rows.of_texts([(text,) for text in table["text"]])
