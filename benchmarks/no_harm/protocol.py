"""What correcting costs in each case, on the same draws of the clean set for every method."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.no_harm.shapes import SHAPES, simulate
from benchmarks.stand_in import OnlyReader, mean_of_shown
from ddbias_llm import DDbiasPipeline
from ddbias_llm.correction.baselines import BASELINES, Seen
from ddbias_llm.correction.verdict import FIRST_PASS, OURS
from ddbias_llm.learner import Array
from ddbias_llm.paper.yelp.run import Methods
from ddbias_llm.paper.yelp.task import YelpTask

SIZES = (15, 30, 60)
TEST_ROWS = 400
PROMPT = "DDbias prompt"
RIVALS = ("mean shift", "affine")

Record = dict[str, Any]


def simulated_case(name: str, draws: int) -> list[Record]:
    """Score every method on one shape of labels. Each draw has new clean rows and new test rows."""
    shape, records = SHAPES[name], list[Record]()
    for size in SIZES:
        for draw in range(draws):
            table = simulate(shape, size + TEST_ROWS, np.random.default_rng([size, draw]))
            clean, test = table[:size], table[size:]
            corrected = {
                OURS: _corrected(DDbiasPipeline(None, scale=shape.scale), clean, test),
                PROMPT: _corrected(DDbiasPipeline(OnlyReader(), scale=shape.scale, second_pass="prompt"), clean, test),
            }
            records += _scored(name, clean, test, corrected, shape.scale)
    return records


def _corrected(pipe: DDbiasPipeline, clean: pd.DataFrame, test: pd.DataFrame) -> Array:
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        pipe.fit(clean["text"], clean["label"], scores=clean["first_pass"])
        return pipe.predict(test["text"], scores=test["first_pass"])


def yelp_case(task: YelpTask, methods: Methods, draws: int) -> Iterator[Record]:
    """Score every method on a model that was trained without bias. The unseen restaurants are split at random."""
    unseen = task.unseen.assign(first_pass=methods.seen(task.unseen).values)
    for size in SIZES:
        for draw in range(draws):
            shuffled = unseen.sample(frac=1, random_state=np.random.default_rng([size, draw]))
            clean, test = shuffled[:size], shuffled[size:]
            corrected = {
                OURS: methods.corrected(clean, test),
                PROMPT: methods.corrected(clean, test, reader=mean_of_shown, second_pass="prompt"),
            }
            yield from _scored(f"Yelp {task.name.upper()}", clean, test, corrected, task.settings.resolve().label_range)


def _scored(
    case: str, clean: pd.DataFrame, test: pd.DataFrame, corrected: Mapping[str, Array], scale: tuple[float, float]
) -> Iterator[Record]:
    known, new = (Seen(rows["first_pass"].to_numpy(), np.zeros(0), np.zeros(0)) for rows in (clean, test))
    predictions = {name: BASELINES[name](known, clean["label"].to_numpy(), new) for name in (FIRST_PASS, *RIVALS)}
    labels = test["label"].to_numpy()
    for method, values in {**predictions, **corrected}.items():
        errors = values.clip(*scale) - labels
        if np.isin(labels, scale).all():
            measures = {"Brier": np.mean(errors**2)}
        else:
            measures = {"RMSE": np.sqrt(np.mean(errors**2)), "MAE": np.mean(np.abs(errors))}
        for measure, error in measures.items():
            yield {"case": case, "measure": measure, "method": method, "size": len(clean), "error": error}
