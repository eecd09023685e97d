"""Whether `evaluate`, `estimate_mean` and `suggest` keep their word, over many draws on cached first passes."""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.random import Generator

from benchmarks.cebab.protocol import NOISE, SIZES, Benchmark, Record, examples_of, inputs_of, rows_of
from ddbias_llm.core import DDbias
from ddbias_llm.core.mean import powered_mean
from ddbias_llm.evaluation.cases import FIRST_PASS, OURS, Cases
from ddbias_llm.evaluation.evaluation import Evaluation
from ddbias_llm.evaluation.report import Texts
from ddbias_llm.predictor import fit_core
from ddbias_llm.progress import progress
from ddbias_llm.selection.suggestion import most_informative

DRAWS_FACTOR = 50  # times the benchmark's draws
NULLS = ("plain", "unequal variances", "duplicates", "labels from one end")
QUERIES = 150
SUGGESTION_POOL = 400


def false_alarms(benchmark: Benchmark) -> Iterator[Record]:
    """Labels are the first pass plus noise, so there is no bias and no correction can help."""
    low, high = benchmark.model.label_range
    pool = benchmark.test.assign(first=benchmark.model.alone(rows_of(benchmark.test)).values[0])
    for null in NULLS:
        for draw in progress(null, iterable=range(DRAWS_FACTOR * benchmark.draws)):
            rng, size = np.random.default_rng([draw, 3]), SIZES[draw % len(SIZES)]
            spread = NOISE * (np.where(pool["service"], 1.6, 0.4) if null == "unequal variances" else 1)
            rows = pool.assign(label=np.clip(pool["first"] + spread * rng.normal(size=len(pool)), low, high))
            if null == "labels from one end":
                rows = rows[rows["label"] >= rows["label"].quantile(0.6)]
            clean = rows.sample(min(size, len(rows)), random_state=rng)
            if null == "duplicates":  # and with nothing to say that the copies are related
                clean = pd.concat([clean[: 2 * size // 3], clean[: size // 3]]).assign(original_id=None)
            yield {"null": null, **_alarms(_evaluate(_fit(benchmark, clean)))}


def real_labels(benchmark: Benchmark) -> Iterator[Record]:
    """Clean examples and queries both come from the test rows here: the allowances were calibrated on dev."""
    for size in SIZES:
        for draw in progress(f"{size} labels", iterable=range(DRAWS_FACTOR * benchmark.draws)):
            clean, queries = _split(benchmark.test, size, np.random.default_rng([draw, 4]))
            core, truth = _fit(benchmark, clean), queries["label"].to_numpy()
            evaluation, result = _evaluate(core), core.predict(inputs_of(queries))
            error, gain = np.abs(result.values - truth).mean(), evaluation.errors.loc[FIRST_PASS]
            mean = powered_mean(result.values[0], core.errors_[0], core.groups_, 0.9)
            yield {
                "labels": size,
                **_alarms(evaluation),
                "gain covered": gain["lower"] <= np.abs(result.first.values - truth).mean() - error <= gain["upper"],
                "mean covered": mean.lower <= benchmark.test["label"].mean() <= mean.upper,
                "estimated error": evaluation.errors.loc[OURS, "error"],
                "held-out error": error,
            }


def suggestions(benchmark: Benchmark) -> Iterator[Record]:
    """The whole clean set chosen by `suggest`, or at random, from the same pool."""
    truth = benchmark.test["label"].to_numpy()
    for draw in range(benchmark.draws):
        pool = benchmark.task.dev.sample(min(SUGGESTION_POOL, len(benchmark.task.dev)), random_state=draw)
        ranked = pool.iloc[most_informative(benchmark.model.alone(rows_of(pool)), 0, SIZES[-1])]
        for size in SIZES:
            for choice, rows in {"random": pool, "suggested": ranked}.items():
                core = _fit(benchmark, rows[:size])
                values = core.predict(inputs_of(benchmark.test)).values
                lower, upper = core.interval(values, 0.9)
                scores = {
                    "error": np.abs(values - truth).mean(),
                    "coverage": np.mean((lower <= truth) & (truth <= upper)),
                }
                yield {"task": benchmark.task.name, "choice": choice, "size": size, **scores}


def _split(rows: pd.DataFrame, size: int, rng: Generator) -> tuple[pd.DataFrame, pd.DataFrame]:
    rows = rows.sample(frac=1, random_state=rng)
    return rows[:size], rows[~rows["original_id"].isin(rows["original_id"][:size])][:QUERIES]


def _fit(benchmark: Benchmark, clean: pd.DataFrame) -> DDbias:
    """`auto` without the residual prompt, which is too dear for so many draws."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return fit_core(benchmark.model, None, examples_of(clean).merged(), benchmark.model.label_range)


def _evaluate(core: DDbias) -> Evaluation:
    predictions = {OURS: (core.labels_ - core.errors_)[0], FIRST_PASS: core.first_.values[0]}
    cases = Cases(core.labels_[0], core.groups_, core.first_, predictions, cross_fitted=True)
    unnamed = Texts(list(range(len(core.groups_))), [])
    return Evaluation(core, cases, unnamed, unnamed, by=None)


def _alarms(evaluation: Evaluation) -> Record:
    return {"HSIC fires": (evaluation.bias_p_value or 1) <= 0.05, '"helps" fires': evaluation.verdict == "helps"}
