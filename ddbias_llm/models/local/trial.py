"""A short trial of whether a model reads texts in bfloat16 as it does in float32."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ddbias_llm.core.learner import Output
from ddbias_llm.data.rows import Rows
from ddbias_llm.errors import InputError
from ddbias_llm.models.backend import ROUNDING
from ddbias_llm.models.language_model import PromptedModel
from ddbias_llm.models.local.model import LocalModel
from ddbias_llm.models.prompts.settings import PromptSettings

LOW, HIGH = 1, 5
PROMPT = PromptSettings(template="Review: {text}\nScore from 1 to 5: ", scale=(LOW, HIGH))
TEXTS = (
    "Wonderful food, and the kindest staff in town.",
    "Cold soup, a rude waiter and a wrong bill.",
    "It was fine, though nothing that I will remember.",
    "The answer is correct, but it skips two steps.",
    "This summary invents facts and misses the point.",
    "Clear, short and well argued.",
    "Arrived late. Works well so far.",
    "I wanted to like it, and I did not.",
)


class Drift(NamedTuple):
    answers: float  # their mean shift, as a share of the scale's range
    states: float  # their shift, relative to their length


# The states keep well within what a saved fit allows, so that it loads in float32 without a warning.
MOST_DRIFT = Drift(answers=0.01, states=ROUNDING["half"] / 2)


def accurate_in_bfloat16(load: Callable[[str], LocalModel]) -> LocalModel | None:
    """Return the model in bfloat16 if it passes the trial. Only one precision is in memory at a time."""
    if (exact := read_trial(load("float32"))) is None:
        return None
    model = load("bfloat16")
    if (rounded := read_trial(model)) is None:
        return None
    drift = drift_between(exact, rounded)
    return model if drift.answers <= MOST_DRIFT.answers and drift.states <= MOST_DRIFT.states else None


def read_trial(model: LocalModel) -> Output | None:
    """Return None if the model cannot take the trial, as when it cannot write digits or its numbers overflow."""
    try:
        return PromptedModel(model, PROMPT.resolve()).read(Rows.of_texts([(text,) for text in TEXTS]))
    except InputError:
        return None


def drift_between(exact: Output, rounded: Output) -> Drift:
    answers = np.abs(rounded.values - exact.values).mean() / (HIGH - LOW)
    states = np.linalg.norm(rounded.vectors - exact.vectors) / np.linalg.norm(exact.vectors)
    return Drift(float(answers), float(states))
