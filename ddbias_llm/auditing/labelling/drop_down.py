"""The labels that a blind sheet's drop-down offers."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd

from ddbias_llm.data.choices import Choices
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import as_text
from ddbias_llm.data.scale import Scale
from ddbias_llm.errors import InputError

USUAL_SCALE = (1, 5)
MAX_WORDS = 21  # that are taken from existing labels

Options = list[str | float]


def asked_options(
    scale: tuple[float, float] | None, step: float | None, choices: Sequence[str] | Mapping[str, float] | None
) -> Options:
    """Return the numbers of a scale or the words of some choices, or none if neither was given."""
    reader = label_reader(scale, step, choices)
    return [word for word, _ in reader.words] or (list(Scale.of(scale, step).numbers) if scale else [])


def label_reader(
    scale: tuple[float, float] | None, step: float | None, choices: Sequence[str] | Mapping[str, float] | None
) -> ReplyReader:
    """Return the reader of the labels that are asked for, which takes any number if nothing was said."""
    if (scale and choices is not None) or (step is not None and not scale):
        raise InputError("Give either --scale, with --step if you like, or --choices.")
    if choices is not None:
        return Choices.of(choices).reader()
    space = Scale.of(scale, step) if scale else None
    return ReplyReader(space.low, space.high) if space else ReplyReader()


def used_options(known_labels: pd.Series) -> Options:
    """Return the words among existing labels, or the whole numbers that they span, which by default are 1 to 5."""
    texts = (as_text(label).strip() for label in known_labels.dropna())
    spellings = {text.casefold(): text for text in texts}
    numbers = pd.to_numeric(pd.Series([text.replace(",", ".") for text in spellings]), errors="coerce")
    numbers = numbers[numbers.abs() < math.inf]
    if len(numbers) < len(spellings) / 2:
        return [spellings[word] for word in sorted(spellings)[:MAX_WORDS]]
    if numbers.between(*USUAL_SCALE).all():
        return list(Scale.of(USUAL_SCALE, 1).numbers)
    low = min(math.floor(numbers.min()), 1)
    high = max(math.ceil(numbers.max()), 1)
    return list(Scale.of((low, high), 1).numbers)
