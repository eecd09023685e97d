"""Every method on the same draws of the clean set. Each study yields records of one draw's scores."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.core import DDbias, Output
from ddbias_llm.core.learner import Array, Inputs
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.proxy import Proxy
from ddbias_llm.data.rows import as_inputs
from ddbias_llm.evaluation.baselines import BASELINES, Seen, ridge
from ddbias_llm.features.confounded import learn_guide
from ddbias_llm.features.encoder import SentenceEncoder
from ddbias_llm.finetune.cebab import CebabTask, draw_confounder
from ddbias_llm.models.cached import CachedModel, cached
from ddbias_llm.predictor import fit_core
from ddbias_llm.selection.unbiased import select_unbiased

SIZES = (15, 30, 60)
TEST_ROWS = 800
DEAR_QUERIES, DEAR_DRAWS = 100, 3
CONFOUNDED_ROWS = 1000
POOL_ROWS = 640
PROXY_FLIPS = (0.0, 0.05, 0.15)
NOISE = 0.5  # stars, where there is no bias
# Over many draws even the few in which `auto` tries the residual prompt would take hours.
AUTO = "DDbias auto, prompt barred"
GUIDED = "the same, with confounded rows"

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
        rows = rows_of(task.dev) + rows_of(self.test)
        self.model = CachedModel(model, task.settings, rows, folder)
        plenty = confounded.sample(min(CONFOUNDED_ROWS, len(confounded)), random_state=0)
        self._guide = learn_guide(self.model.read_others(rows_of(plenty)), plenty["label"].to_numpy()[None])
        vectors = cached(folder, [embedder, rows], lambda: {"vectors": SentenceEncoder(embedder)(rows)})["vectors"]
        self._embedding = dict(zip(rows, vectors, strict=True))

    def cheap_methods(self) -> Iterator[Record]:
        """Methods that need only the first pass."""
        for size in SIZES:
            for draw in range(self.draws):
                clean = self.draw(size, draw)
                for method, values in self._cheap(clean, self.test).items():
                    yield self.score(self.test, values, method=method, size=size, draw=draw)

    def dear_methods(self) -> Iterator[Record]:
        """Methods that run the model again, with the others beside them on the same few cases."""
        queries = self.test[:DEAR_QUERIES]
        for draw in range(DEAR_DRAWS):
            clean = self.draw(SIZES[-1], draw)
            predictions = {
                **self._cheap(clean, queries),
                "few-shot with the clean examples": self._few_shot(clean, queries),
                "DDbias prompt, all examples": self._ddbias(clean, queries, second_pass="prompt", neighbours="all"),
                "DDbias prompt, 8 nearest": self._ddbias(clean, queries, second_pass="prompt"),
                "DDbias auto": self._ddbias(clean, queries),
            }
            del predictions[AUTO], predictions[GUIDED]
            for method, values in predictions.items():
                yield self.score(queries, values, method=method, draw=draw)

    def impossible(self) -> Iterator[Record]:
        """Labels that no model could predict: the real ones shuffled, and skewed noise."""
        low, high = self.model.label_range
        for size in SIZES:
            for draw in range(self.draws):
                rng = np.random.default_rng([size, draw, 5])
                tables = self.draw(size, draw), self.test
                for kind, labels in {
                    "shuffled": [rng.choice(self.test["label"], len(table)) for table in tables],
                    "skewed": [np.minimum(low + rng.exponential(1, len(table)), high) for table in tables],
                }.items():
                    clean, queries = (table.assign(label=own) for table, own in zip(tables, labels, strict=True))
                    median = np.full(len(queries), clean["label"].median())
                    for method, values in {"clean median": median, AUTO: self._unprompted(clean, queries)}.items():
                        yield self.score(queries, values, labels=kind, method=method, size=size)

    def calibration(self) -> Iterator[Record]:
        """Coverage of `auto`'s intervals, and its cost where labels are the first pass plus noise.

        Over this many draws the residual prompt is too dear, so where `auto` tries it, the mean of the neighbours
        that it would show stands in.
        """
        for size in SIZES:
            for draw in range(5 * self.draws):
                rng = np.random.default_rng([size, draw, 1])
                real = self.draw(size, draw), self.test.sample(min(100, len(self.test)), random_state=rng)
                noisy = [table.assign(label=self._first_pass_plus_noise(table, rng)) for table in real]
                for labels, (clean, queries) in {"real": real, "first pass plus noise": noisy}.items():
                    core = fit_core(self.model, _context_mean, examples_of(clean), self.model.label_range)
                    result, truth = core.predict(inputs_of(queries)), queries["label"].to_numpy()
                    lower, upper = core.interval(result.values, 0.9)
                    yield {
                        "task": self.task.name,
                        "labels": labels,
                        "size": size,
                        "coverage": np.mean((lower <= truth) & (truth <= upper)),
                        "prompted": core.weights_["prompt"][0] > 0,
                        "error": np.abs(result.values - truth).mean(),
                        "first pass": np.abs(result.first.values - truth).mean(),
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
                    encoded = Proxy(clean["proxy"], len(clean))
                    for adjustment, offsets in {
                        "none": None,
                        "averaged out": encoded.values,
                        "reference level 0": encoded.values - encoded.at(0),
                    }.items():
                        core = self._fit(replace(examples_of(clean), proxy=offsets), second_pass="solve")
                        values = core.predict(inputs_of(self.test)).values[0]
                        yield self.score(self.test, values, rows=rows, adjustment=adjustment, flipped=flipped)

    def draw(self, size: int, draw: int) -> pd.DataFrame:
        shuffled = self.task.dev.sample(frac=1, random_state=np.random.default_rng([size, draw]))
        return shuffled.drop_duplicates("original_id").sample(size, random_state=draw)

    def _cheap(self, clean: pd.DataFrame, queries: pd.DataFrame) -> dict[str, Array]:
        labels, seen = clean["label"].to_numpy(), [self._seen(clean), self._seen(queries)]
        predictions = {name: baseline(seen[0], labels, seen[1]) for name, baseline in BASELINES.items()}
        width = self.model.local.config.hidden_size  # the last layer comes just before the pooled states
        others = {
            "ridge on the labels, last layer only": [part.features[:, -2 * width : -width] for part in seen],
            "ridge on MiniLM embeddings": [
                np.array([self._embedding[r] for r in rows_of(t)]) for t in (clean, queries)
            ],
        }
        for name, (of_clean, of_queries) in others.items():
            predictions[name] = ridge(
                seen[0]._replace(features=of_clean), labels, seen[1]._replace(features=of_queries)
            )
        predictions["DDbias solve"] = self._ddbias(clean, queries, second_pass="solve")
        predictions[AUTO] = self._unprompted(clean, queries)
        predictions[GUIDED] = self._unprompted(clean, queries, self._guide)
        return predictions

    def _unprompted(self, clean: pd.DataFrame, queries: pd.DataFrame, guide: Array | None = None) -> Array:
        core = fit_core(self.model, None, examples_of(clean), self.model.label_range, guide)
        return core.predict(inputs_of(queries)).values[0]

    def _ddbias(self, clean: pd.DataFrame, queries: pd.DataFrame, **options: Any) -> Array:
        return self._fit(examples_of(clean), **options).predict(inputs_of(queries)).values[0]

    def _few_shot(self, clean: pd.DataFrame, queries: pd.DataFrame) -> Array:
        labels = clean["label"].to_numpy()[None]
        return self.model(inputs_of(clean), labels, inputs_of(queries)).values[0]

    def _fit(self, examples: Examples, **options: Any) -> DDbias:
        residuals = self.model.remembering(self.model.learner.for_residuals())
        return fit_core(self.model, residuals, examples, self.model.label_range, **options)

    def _seen(self, table: pd.DataFrame) -> Seen:
        return Seen.of(self.model.alone(rows_of(table)))

    def _first_pass_plus_noise(self, table: pd.DataFrame, rng: np.random.Generator) -> Array:
        return np.clip(self._seen(table).values + rng.normal(0, NOISE, len(table)), *self.model.label_range)

    def score(self, queries: pd.DataFrame, values: Array, **about: Any) -> Record:
        errors = np.clip(values, *self.model.label_range) - queries["label"]
        gap = errors[~queries["service"]].mean() - errors[queries["service"]].mean()
        return {"task": self.task.name, **about, "error": errors.abs().mean(), "gap": gap}


def rows_of(table: pd.DataFrame) -> list[tuple[str, ...]]:
    return [(text,) for text in table["text"]]


def inputs_of(table: pd.DataFrame) -> Inputs:
    return as_inputs(rows_of(table))


def examples_of(table: pd.DataFrame) -> Examples:
    return Examples.of(table["text"], table["label"], ["text"], table["original_id"])


def _context_mean(inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
    return Output(np.broadcast_to(labels.mean(1, keepdims=True), queries.shape))
