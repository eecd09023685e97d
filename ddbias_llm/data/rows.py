"""Turning what callers pass (lists, arrays, frames, dataset columns) into rows and numbers."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Array, Indices, Inputs
from ddbias_llm.errors import InputError

Row = tuple[str, ...]  # one value for each of a prompt's fields

MAX_TEXT_CHARACTERS = 1_000_000
NAMED_ROWS = 8  # in one message


@dataclass(frozen=True)
class Prompt:
    """A query that brings its own clean examples, as (text, label) pairs. A text may be a row of named fields."""

    examples: Sequence[tuple[Any, float]]
    query: Any


@dataclass(frozen=True)
class Rows:
    """All that a prediction may use, for each of some rows."""

    texts: list[Row]
    names: list[Any]  # what messages call each row
    scores: Array | None = None  # on the scale

    @classmethod
    def of(cls, items: pd.Series, fields: Sequence[str], scores: Any = None) -> "Rows":
        """From `as_items`. A row without text needs no score."""
        texts = as_rows(items, fields)
        if scores is not None:
            given = as_column(scores, "scores", len(texts)).set_axis(items.index)
            scores = as_numbers(given.mask(np.array([is_blank(row) for row in texts], dtype=bool), 0), "score")
        return cls(texts, [name if isinstance(name, int | str) else str(name) for name in items.index.tolist()], scores)

    @classmethod
    def of_texts(cls, texts: Sequence[Row]) -> "Rows":
        return cls(list(texts), list(range(len(texts))))

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def inputs(self) -> Inputs:
        return as_inputs(self.texts)

    @property
    def joined(self) -> list[str]:
        """Each row as one text."""
        return ["\n".join(row) for row in self.texts]

    def take(self, indices: Indices) -> "Rows":
        texts, names = ([values[index] for index in indices] for values in (self.texts, self.names))
        return Rows(texts, names, None if self.scores is None else self.scores[indices])


def as_items(values: Any, what: str) -> pd.Series:
    """One item per row, indexed by the name that messages use for the row: a pandas index, else its position."""
    if isinstance(values, Mapping) and all(map(pd.api.types.is_list_like, values.values())):
        values = pd.DataFrame(values)
    if isinstance(values, pd.DataFrame):
        return pd.Series(values.to_dict("records"), index=values.index, dtype=object)
    if isinstance(values, pd.Series):
        return values.astype(object)
    if isinstance(values, str | Mapping | Prompt):
        values = [values]
    if not isinstance(values, Iterable) or isinstance(values, bytes | Set):
        raise InputError(f"{what} must be a list, an array or a column, not {type(values).__name__}.")
    if type(values).__module__.startswith("pyarrow"):
        values = values.to_pylist()  # type: ignore[attr-defined]
    return pd.Series(np.fromiter(values, dtype=object), dtype=object)


def as_rows(items: pd.Series, fields: Sequence[str]) -> list[Row]:
    return [_as_row(item, fields, name) for name, item in items.items()]


def as_inputs(rows: Iterable[Row]) -> Inputs:
    """Rows as a learner's batch of one."""
    return np.fromiter(rows, dtype=object)[None]


def is_blank(row: Row) -> bool:
    return not any(value.strip() for value in row)


def text_key(row: Row) -> Row:
    """Equal for rows that differ only in case and spacing."""
    return tuple(" ".join(value.casefold().split()) for value in row)


def as_column(values: Any, what: str, count: int) -> pd.Series:
    """One plain value for each of `count` rows."""
    items = as_items(values.iloc[:, 0] if isinstance(values, pd.DataFrame) and values.shape[1] == 1 else values, what)
    if len(items) != count:
        raise InputError(f"There are {count} texts but {len(items)} {what}; give one for each.")
    return items.map(lambda item: item.item() if getattr(item, "shape", None) in ((), (1,)) else item)


def as_numbers(items: pd.Series, what: str) -> Array:
    numbers = np.empty(len(items))
    for position, (name, item) in enumerate(items.items()):
        try:
            numbers[position] = float(item)
        except (TypeError, ValueError):
            numbers[position] = math.nan
        if not math.isfinite(numbers[position]):
            problem = "is missing" if not as_text(item).strip() else f"is {item!r}, which is not a finite number"
            raise InputError(f"The {what} in row {name} {problem}; correct it or remove the row.")
    return numbers


def check_within(labels: Array, names: Sequence[Any], low: float, high: float) -> None:
    for index in np.flatnonzero((labels < low) | (labels > high))[:1]:
        raise InputError(
            f"The label in row {names[index]} is {labels[index]:g}, outside the range {low:g} to {high:g}; correct it, "
            "or set label_range (--label-range) if the labels are in other units than the scale."
        )


def name_rows(names: Sequence[Any], count: int | None = None) -> str:
    """With a `count`, `names` are only the first of so many.

    >>> name_rows([3]), name_rows([0, 1], count=5)
    ('row 3', 'rows 0, 1 and 3 more')
    """
    shown, count = names[:NAMED_ROWS], count or len(names)
    more = f" and {count - len(shown):,} more" if count > len(shown) else ""
    return f"row{'s' * (count > 1)} {', '.join(map(str, shown))}{more}"


def check_filled(rows: Sequence[Row], names: Sequence[Any], what: str) -> None:
    if blank := [name for name, row in zip(names, rows, strict=True) if is_blank(row)]:
        raise InputError(f"The {what} have no text in {name_rows(blank)}; fill it in or remove the row.")


def _as_row(item: Any, fields: Sequence[str], name: Any) -> Row:
    if isinstance(item, Mapping | pd.Series):
        if missing := [field for field in fields if field not in item]:
            raise InputError(
                f"Row {name} has no field {missing[0]!r}, which the prompt names; it has {list(item.keys())}."
            )
        values = [item[field] for field in fields]
    else:
        values = list(item) if isinstance(item, list | tuple | np.ndarray) else [item]
    if len(values) != len(fields):
        raise InputError(
            f"The prompt names the fields {list(fields)}, but row {name} has {len(values)} value(s); "
            "pass dicts or a DataFrame with those fields."
        )
    if any(isinstance(value, bytes) for value in values):
        raise InputError(f"Row {name} holds bytes; decode them to text first.")
    row = tuple(map(as_text, values))
    if (length := max(map(len, row))) > MAX_TEXT_CHARACTERS:
        raise InputError(f"The text in row {name} has {length:,} characters; the limit is {MAX_TEXT_CHARACTERS:,}.")
    return row


def as_text(value: Any) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, float | np.floating):
        return str(value).removesuffix(".0")
    return str(value).encode(errors="replace").decode()  # tokenizers refuse half of a surrogate pair
