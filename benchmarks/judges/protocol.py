"""Every method on the same draws. Each study gives records of one draw's scores."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.judges.sets import SIZES, JudgeSet, every_column
from benchmarks.verdicts import evaluate_without_baselines
from ddbias_llm import DDbiasPipeline
from ddbias_llm.correction.baselines import BASELINES, Seen
from ddbias_llm.learner import Array

RIVALS = {
    "the judge as it is": "first pass",
    "the labels' mean": "clean mean",
    "affine": "affine",
    "isotonic": "isotonic",
    "affine with length": "affine with length",
}
TEXT, EVERY_COLUMN, ENCODER = "DDbias, the text and one judge", "DDbias, every column", "the same, with an encoder"
RATINGS = 12  # whose mean is a simulated label

Record = dict[str, Any]


def run_set(data: JudgeSet, draws: int, vectors: Mapping[str, Array] | None) -> list[Record]:
    """`vectors` are an encoder's, for each text."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return [
            {"set": data.name, "size": size, "draw": draw, **record}
            for size in SIZES
            for draw in range(draws)
            for record in (*_real(data, *data.draw(size, draw), vectors), *_unbiased(data, size, draw))
        ]


def errors(values: Array, labels: Array) -> Record:
    return {"RMSE": np.sqrt(np.mean((values - labels) ** 2)), "MAE": np.mean(np.abs(values - labels))}


def rival(name: str, data: JudgeSet, clean: pd.DataFrame, test: pd.DataFrame) -> Array:
    known, new = (
        Seen(rows["judge"].to_numpy(float), np.zeros((len(rows), 0)), rows["text"].str.len().to_numpy())
        for rows in (clean, test)
    )
    return BASELINES[name](known, clean["label"].to_numpy(float), new).clip(*data.scale)


def _real(
    data: JudgeSet, clean: pd.DataFrame, test: pd.DataFrame, vectors: Mapping[str, Array] | None
) -> Iterator[Record]:
    predictions = {method: rival(name, data, clean, test) for method, name in RIVALS.items()}
    pipe = DDbiasPipeline(None, scale=data.scale)
    pipe.fit(clean["text"], clean["label"], groups=clean["group"], scores=clean["judge"])
    predictions[TEXT] = pipe.predict(test["text"], scores=test["judge"])
    for method, values in predictions.items():
        yield {"labels": "real", "method": method, **errors(values, test["label"])}
    yield {"labels": "real", "method": EVERY_COLUMN, **_trial(pipe, clean, test)}
    if vectors is not None:
        pipe.set_params(embedder=lambda texts: [vectors[text] for text in texts])
        yield {"labels": "real", "method": ENCODER, **_trial(pipe, clean, test)}


def _unbiased(data: JudgeSet, size: int, draw: int) -> Iterator[Record]:
    """The real texts and scores, with labels whose expected value is the judge's score."""
    rng, (low, high) = np.random.default_rng([size, draw, 1]), data.scale
    ratings = 1 if data.table["label"].nunique() == 2 else RATINGS
    if data.table["judge"].nunique() == 2:  # A bare 0 or 1 would leave no error, so it becomes its rows' mean label.
        data = replace(data, table=data.table.assign(judge=data.table.groupby("judge")["label"].transform("mean")))
    clean, test = (
        rows.assign(label=low + (high - low) * rng.binomial(ratings, (rows["judge"] - low) / (high - low)) / ratings)
        for rows in data.draw(size, draw)
    )
    yield {"labels": "unbiased", "method": "the judge as it is", **errors(test["judge"], test["label"])}
    yield {"labels": "unbiased", "method": EVERY_COLUMN, **_trial(DDbiasPipeline(None, scale=data.scale), clean, test)}


def _trial(pipe: DDbiasPipeline, clean: pd.DataFrame, test: pd.DataFrame) -> Record:
    pipe.fit(clean["text"], clean["label"], groups=clean["group"], **every_column(clean))
    result, evaluation = pipe.predict_details(test["text"], **every_column(test)), evaluate_without_baselines(pipe)
    after, before = (errors(result[column], test["label"]) for column in ("prediction", "first_pass"))
    measure, helps = "RMSE" if "brier" in evaluation.errors else "MAE", evaluation.verdict == "helps"
    return after | {
        "coverage": test["label"].between(result["lower"], result["upper"]).mean(),
        "helps": helps,
        "falsely": helps and after[measure] >= before[measure],
        "estimated MAE": evaluation.errors.loc["DDbias", "error"],
    }
