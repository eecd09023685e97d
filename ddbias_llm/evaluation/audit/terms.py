"""The traits of a row by which a judge may be biased, and their names in plain words."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Array, Indices, Output

MIN_LEVEL_ROWS, MAX_LEVELS = 3, 20  # of a covariate, that are tested

# A term's name, its measure among the style features, and the answers that have much of it.
_STYLE = {
    "lists": ("list items", "answers with lists"),
    "formatting": ("markup", "heavily formatted answers"),
    "numbers": ("digit", "answers with many numbers"),
    "exclamations": ("exclamation", "answers with exclamations"),
    "long words": ("word length", "answers with long words"),
    "long sentences": ("sentence length", "answers with long sentences"),
    "varied words": ("word variety", "answers with varied words"),
}
_PHRASES = {
    "length": "long answers",
    "copying": "answers that copy from their context",
    **{name: phrase for name, (_, phrase) in _STYLE.items()},
}


class Term(NamedTuple):
    name: str
    family: str  # "length", "system", "covariate", "style" or "position"
    phrase: str  # as in "overrates long answers"
    values: Array  # [rows]; for a category, whether a row is in it
    span: float = 1.0  # of the values, over which an effect is given


def text_measures(first: Output, style: Sequence[str]) -> dict[str, Array]:
    """Of a batch of one, from its light features. For a pair they are the first side's less the second's."""
    features = {name: block[0] for name, block in first.features.items()}
    measures = {"length": features["length"][:, 0]}
    measures |= {name: features["style"][:, list(style).index(own)] for name, (own, _) in _STYLE.items()}
    return measures | ({"copying": features["fit"][:, 1]} if "fit" in features else {})


def text_terms(measures: pd.DataFrame, paired: bool) -> Iterator[Term]:
    """A pair's score favours its second side."""
    for name in filter(measures.__contains__, _PHRASES):
        family = "length" if name == "length" else "style"
        yield from _numeric(name, family, _PHRASES[name], (-1 if paired else 1) * measures[name].to_numpy(float))


def system_terms(sides: Indices, names: Sequence[Any], paired: bool) -> Iterator[Term]:
    """`sides` [rows, 1 or 2] are the systems' codes."""
    if paired:
        yield Term("position", "position", "the second answer of a pair", np.ones(len(sides)))
    for code, name in enumerate(names if len(names) > 1 else []):
        values = (sides[:, -1] == code).astype(np.int8) - (sides[:, :-1] == code).any(1)
        yield Term(f"system: {name}", "system", f"the answers of {name}", values)


def covariate_terms(covariates: Mapping[str, pd.Series], labelled: Indices) -> Iterator[Term]:
    for name, column in covariates.items():
        if column.dtype == float:
            own = f"covariate {name}" if name in (*_PHRASES, "position") else name
            yield from _numeric(own, "covariate", f"rows with a high {name}", column.to_numpy(), rare=True)
            continue
        counts = column.iloc[labelled].value_counts().drop("", errors="ignore")
        for level in counts.index[counts >= MIN_LEVEL_ROWS][:MAX_LEVELS]:
            values = (column == level).to_numpy(np.int8)
            yield Term(f"{name}: {level}", "covariate", f"rows whose {name} is {level}", values)


def _numeric(name: str, family: str, phrase: str, values: Array, rare: bool = False) -> Iterator[Term]:
    """From its 10th to its 90th percentile. One that is `rare`ly different is kept, and spans its whole range."""
    if len(known := values[np.isfinite(values)]):
        least, low, high, most = np.quantile(known, [0.01, 0.1, 0.9, 0.99])
        if low == high and rare:
            least, most = low, high = known.min(), known.max()
        if low < high:
            yield Term(name, family, phrase, np.nan_to_num(values, nan=known.mean()).clip(least, most), high - low)
