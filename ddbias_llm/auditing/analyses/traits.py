"""The traits of a row by which a judge may be biased: its text, its position, its system and its covariates."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.core.learner import Array

Family = Literal["length", "style", "overall", "position", "system", "covariate"]

# The traits of a text, in the order in which they are listed. All but the first belong to the family "style".
TEXT_TRAITS = (
    "length",
    "copying",
    "lists",
    "formatting",
    "numbers",
    "exclamations",
    "long words",
    "long sentences",
    "varied words",
)
OVERALL, POSITION = "overall", "position"
EFFECT_QUANTILES = (0.1, 0.9)  # An amount's effect is given between these.
CLIPPING_QUANTILES = (0.01, 0.99)
MAX_LEVELS = 20  # of a covariate, that are tested
MIN_LABELS_OF_A_LEVEL = 3


class Trait(NamedTuple):
    name: str  # in the table of biases
    family: Family
    subject: Finding  # the rows that have much of it, as in "overrates long answers"
    values: Array  # [rows]; for a category, whole numbers that say whether a row is in it
    span: float = 1.0  # of the values, over which an effect is given


def traits_of(rows: ScoredRows) -> list[Trait]:
    return [*_text_traits(rows), *_position(rows), *_system_traits(rows), *_covariate_traits(rows)]


def overall_trait(rows: ScoredRows) -> Trait:
    """Give the trait that every row has, by which a judge is lenient or harsh. For pairs, that is the position."""
    return Trait(OVERALL, "overall", Finding.of("all answers"), np.ones(len(rows)))


def _text_traits(rows: ScoredRows) -> Iterator[Trait]:
    for name, values in rows.text_traits.filter(TEXT_TRAITS).items():
        family: Family = "length" if name == "length" else "style"
        signed = rows.layout.trait_sign * values.to_numpy(float)
        yield from _amount(name, family, Finding.of("texts with a trait", trait=name), signed)


def _position(rows: ScoredRows) -> Iterator[Trait]:
    if rows.layout.has_position:
        yield Trait(POSITION, "position", Finding.of("second answers"), np.ones(len(rows)))


def _system_traits(rows: ScoredRows) -> Iterator[Trait]:
    """A row counts 1 for the system that its score favours, and -1 for that system's opponent if it has one."""
    if len(rows.system_names) == 1:
        return
    for code, name in enumerate(rows.system_names):
        is_favoured = rows.systems[:, -1] == code
        is_opponent = (rows.systems[:, :-1] == code).any(1)
        values = is_favoured.astype(np.int8) - is_opponent
        yield Trait(f"system: {name}", "system", Finding.of("a system's answers", system=name), values)


def _covariate_traits(rows: ScoredRows) -> Iterator[Trait]:
    for covariate, column in rows.covariates.items():
        if column.dtype == float:
            name = f"covariate {covariate}" if covariate in (*TEXT_TRAITS, OVERALL, POSITION) else covariate
            subject = Finding.of("rows high in a covariate", covariate=covariate)
            yield from _amount(name, "covariate", subject, column.to_numpy(), keep_if_rare=True)
        else:
            yield from _levels(covariate, column, rows)


def _levels(covariate: str, column: pd.Series, rows: ScoredRows) -> Iterator[Trait]:
    """Give a trait for each of a category's commonest values among the labelled rows."""
    counts = column.iloc[rows.labelled].value_counts().drop("", errors="ignore")
    for level in counts.index[counts >= MIN_LABELS_OF_A_LEVEL][:MAX_LEVELS]:
        subject = Finding.of("rows of a level", covariate=covariate, level=level)
        yield Trait(f"{covariate}: {level}", "covariate", subject, (column == level).to_numpy(np.int8))


def _amount(name: str, family: Family, subject: Finding, values: Array, keep_if_rare: bool = False) -> Iterator[Trait]:
    """Give a trait for a number, unless most rows have the same. With `keep_if_rare`, its whole range then counts."""
    known = values[np.isfinite(values)]
    if not len(known):
        return
    low, high = np.quantile(known, EFFECT_QUANTILES)
    least, most = np.quantile(known, CLIPPING_QUANTILES)
    if low == high and keep_if_rare:
        low = least = known.min()
        high = most = known.max()
    if low < high:
        filled = np.nan_to_num(values, nan=known.mean())
        yield Trait(name, family, subject, filled.clip(least, most), high - low)
