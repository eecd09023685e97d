"""Whether `evaluate`, `estimate_mean` and `suggest` keep their word, over many draws on cached first passes."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.random import Generator

from benchmarks.cebab.protocol import NOISE, SIZES, Benchmark, Record
from benchmarks.verdicts import evaluate_without_baselines
from ddbias_llm.correction.selection import most_informative
from ddbias_llm.correction.verdict import FIRST_PASS, OURS
from ddbias_llm.evaluation import Evaluation
from ddbias_llm.progress import progress

DRAWS_FACTOR = 10  # times the benchmark's draws
NULLS = ("plain", "unequal variances", "duplicates", "labels from one end")
QUERIES = 150
SUGGESTION_POOL = 400


def false_alarms(benchmark: Benchmark) -> Iterator[Record]:
    """Labels are the first pass plus noise, so there is no bias and no correction can help."""
    low, high = benchmark.label_range
    pool = benchmark.test.assign(first=benchmark.first_pass(benchmark.test).values[0])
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
            yield {"null": null, **_alarms(evaluate_without_baselines(benchmark.fit(clean)))}


def real_labels(benchmark: Benchmark) -> Iterator[Record]:
    """Clean examples and queries both come from the test rows here: the allowances were calibrated on dev."""
    for size in SIZES:
        for draw in progress(f"{size} labels", iterable=range(DRAWS_FACTOR * benchmark.draws)):
            clean, queries = _split(benchmark.test, size, np.random.default_rng([draw, 4]))
            pipe = benchmark.fit(clean)
            evaluation, result = evaluate_without_baselines(pipe), pipe.predict_details(queries["text"], flag_rows=True)
            before, error = (
                (result[column] - queries["label"]).abs().mean() for column in ("first_pass", "prediction")
            )
            gain, mean = evaluation.errors.loc[FIRST_PASS], pipe.estimate_mean(queries["text"])
            yield {
                "labels": size,
                **_alarms(evaluation),
                "gain covered": gain["lower"] <= before - error <= gain["upper"],
                "mean covered": mean.lower <= benchmark.test["label"].mean() <= mean.upper,
                "estimated error": evaluation.errors.loc[OURS, "error"],
                "held-out error": error,
            }


def suggestions(benchmark: Benchmark) -> Iterator[Record]:
    """The whole clean set chosen by `suggest`, or at random, from the same pool."""
    truth = benchmark.test["label"]
    for draw in range(benchmark.draws):
        pool = benchmark.task.dev.sample(min(SUGGESTION_POOL, len(benchmark.task.dev)), random_state=draw)
        ranked = pool.iloc[most_informative(benchmark.first_pass(pool), 0, SIZES[-1])]
        for size in SIZES:
            for choice, rows in {"random": pool, "suggested": ranked}.items():
                result = benchmark.fit(rows[:size]).predict_details(benchmark.test["text"], flag_rows=True)
                scores = {
                    "error": (result["prediction"] - truth).abs().mean(),
                    "coverage": truth.between(result["lower"], result["upper"]).mean(),
                }
                yield {"task": benchmark.task.name, "choice": choice, "size": size, **scores}


def _split(rows: pd.DataFrame, size: int, rng: Generator) -> tuple[pd.DataFrame, pd.DataFrame]:
    rows = rows.sample(frac=1, random_state=rng)
    return rows[:size], rows[~rows["original_id"].isin(rows["original_id"][:size])][:QUERIES]


def _alarms(evaluation: Evaluation) -> Record:
    return {"HSIC fires": (evaluation.bias_p_value or 1) <= 0.05, '"helps" fires': evaluation.verdict == "helps"}
