"""The scorecard and the confusion table as a page shows them, with each measure in plain words."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.auditing.render.wording import Wording

Show = Callable[[float], str]


class MeasureRow(NamedTuple):
    heading: str
    meaning: str
    show: Show
    estimates: list[list[float | None]]  # for each judge: the value, and the ends of its interval


class ScoreTable(NamedTuple):
    judges: list[Any]
    measures: list[MeasureRow]


class ConfusionTable(NamedTuple):
    labels: list[str]
    rows: list[tuple[str, list[int]]]  # each of the judge's answers, with its count under each label


def score_table(scorecard: pd.DataFrame, wording: Wording) -> ScoreTable:
    """Give a row for each measure, and a column for each judge."""
    rows = []
    for measure, (heading, meaning, show) in _measures(wording).items():
        if measure in scorecard:
            estimates = scorecard[[measure, f"{measure}_lower", f"{measure}_upper"]].to_numpy(float)
            known = [[value if np.isfinite(value) else None for value in estimate] for estimate in estimates]
            rows.append(MeasureRow(heading, meaning, show, known))
    return ScoreTable(list(scorecard.index), rows)


def confusion_table(confusion: pd.DataFrame) -> ConfusionTable | None:
    if not confusion.to_numpy().any():
        return None
    rows = list(zip(map(_class_name, confusion.index), confusion.to_numpy().tolist(), strict=True))
    return ConfusionTable(list(map(_class_name, confusion.columns)), rows)


def _measures(wording: Wording) -> dict[str, tuple[str, str, Show]]:
    percent, coefficient = "{:.0%}".format, "{:z.2f}".format
    return {
        "accuracy": ("Agrees with the label", "accuracy", percent),
        "tpr": (wording.right_when_high, "true positive rate", percent),
        "tnr": (wording.right_when_low, "true negative rate", percent),
        "kappa": ("Agreement beyond chance", "Cohen's kappa: 0 is chance, and 1 is perfect", coefficient),
        "offset": ("Offset", f"above zero, it {wording.overrates}", wording.number),
        "error": ("Mean error", "how far a score lies from its label", wording.number),
        "correlation": ("Correlation", "1 if the scores rise in step with the labels", coefficient),
    }


def _class_name(value: Any) -> str:
    """A class is a value, or the name of a bin."""
    return value if isinstance(value, str) else f"{round(value, 2):z,g}"
