"""Turning what callers pass (lists, arrays, frames, dataset columns) into rows and numbers."""

import hashlib
import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.data.replies import MISSING, ReplyReader
from ddbias_llm.errors import InputError
from ddbias_llm.learner import Array, Flags, Indices, Inputs

Row = tuple[str, ...]  # one value for each of a prompt's fields

MAX_TEXT_CHARACTERS = 1_000_000
MAX_PROMPT_TOKENS = 8192
MAX_COLUMNS = 50  # of scores, and of covariates
STOCK_COPIES = 3  # from so many on, a text is a stock answer, such as a refusal
NAMED_ROWS = 8  # in one message

_MEND = "correct it or remove the row."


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
    scores: pd.DataFrame | None = None  # a column for each judge; numbers, once a `Schema` has read them
    context: list[str] | None = None
    covariates: pd.DataFrame | None = None

    @classmethod
    def of(
        cls, items: pd.Series, fields: Sequence[str], scores: Any = None, context: Any = None, covariates: Any = None
    ) -> "Rows":
        """From `as_items`."""
        texts = as_rows(items, fields)
        if scores is not None:
            scores = as_table(scores, "scores", len(texts)).set_axis(items.index)
        if context is not None:
            given = as_column(context, "values of context", len(texts)).set_axis(items.index)
            context = [text.strip() for (text,) in as_rows(given.map(lambda item: [item]), ["context"])]
            context = [unicodedata.normalize("NFC", text).replace("\r\n", "\n") for text in context]  # it is a category
        if covariates is not None:
            covariates = as_table(covariates, "covariates", len(texts)).set_axis(items.index)
        names = [name if isinstance(name, (int, str)) else str(name) for name in items.index.tolist()]
        return cls(texts, names, scores, context, covariates)

    @classmethod
    def of_texts(cls, texts: Sequence[Row]) -> "Rows":
        return cls(list(texts), list(range(len(texts))))

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def inputs(self) -> Inputs:
        return as_inputs(self.texts)

    @property
    def blank(self) -> Flags:
        return np.fromiter(map(is_blank, self.texts), bool, len(self))

    @property
    def joined(self) -> list[str]:
        """Each row as one text."""
        return ["\n".join(row) for row in self.texts]

    @property
    def digests(self) -> Indices:
        """Equal for copies: rows with the same text, up to case and spacing, and the same in every other column."""
        tables = [table for table in (self.scores, self.covariates) if table is not None]
        columns = [table[name].tolist() for table in tables for name in table] + [self.context] * bool(self.context)
        return np.array([digest(ascii(row)) for row in zip(map(text_key, self.texts), *columns, strict=True)])

    @property
    def text_digests(self) -> Indices:
        return Rows(self.texts, self.names).digests

    def take(self, indices: Indices) -> "Rows":
        if np.array_equal(indices, np.arange(len(self))):
            return self
        texts, names = (list(map(own.__getitem__, np.asarray(indices).tolist())) for own in (self.texts, self.names))
        scores, covariates = (None if one is None else one.iloc[indices] for one in (self.scores, self.covariates))
        return Rows(texts, names, scores, self.context and [self.context[index] for index in indices], covariates)


def as_items(values: Any, what: str) -> pd.Series:
    """One item per row, indexed by the name that messages use for the row: a pandas index, else its position."""
    if isinstance(values, Mapping) and all(map(pd.api.types.is_list_like, values.values())):
        if len({len(column) for column in values.values() if isinstance(column, list | tuple | np.ndarray)}) > 1:
            raise InputError(f"The columns of {what} differ in length; give each a value for every row.")
        values = pd.DataFrame(values)
    if isinstance(values, pd.DataFrame):
        names, columns = list(values), (column.tolist() for _, column in values.items())
        rows = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
        return pd.Series(rows or [{}] * len(values), index=values.index, dtype=object)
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
    given, names = items.tolist(), items.index.tolist()
    if set(map(type, given)) == {dict} and all(field in item for field in fields for item in given):
        columns: Iterable[Sequence[Any]] = ([item[field] for item in given] for field in fields)
    else:
        columns = zip(*(_values(item, fields, name) for name, item in zip(names, given, strict=True)), strict=True)
    return list(zip(*(_as_field(column, names) for column in columns), strict=True))


def as_inputs(rows: Iterable[Row]) -> Inputs:
    """Rows as a learner's batch of one."""
    return np.fromiter(rows, dtype=object)[None]


def is_blank(row: Row) -> bool:
    return not any(map(str.strip, row))


def text_key(row: Row) -> Row:
    """Equal for rows that differ only in case and spacing."""
    return tuple(" ".join(value.casefold().split()) for value in row)


def as_column(values: Any, what: str, count: int) -> pd.Series:
    """One plain value for each of `count` rows."""
    items = as_items(values.iloc[:, 0] if isinstance(values, pd.DataFrame) and values.shape[1] == 1 else values, what)
    if len(items) != count:
        raise InputError(f"There are {count} texts but {len(items)} {what}; give one for each.")
    return items.map(_plain)


def _plain(item: Any) -> Any:
    if isinstance(item, str):
        return as_text(item)
    return item.item() if getattr(item, "shape", None) in ((), (1,)) else item


def as_table(values: Any, what: str, count: int) -> pd.DataFrame:
    """One column or several for `count` rows. Columns without a name get their position."""
    if not isinstance(values, pd.DataFrame):
        items, name = as_items(values, what).tolist(), getattr(values, "name", None)
        if items and all(isinstance(item, Mapping | list | tuple) or getattr(item, "ndim", 0) for item in items):
            values = pd.DataFrame([item.tolist() if hasattr(item, "tolist") else item for item in items])
        else:
            values = as_column(items, what, count).to_frame(str(0 if name is None else name))
    if len(values) != count:
        raise InputError(f"There are {count} texts but {len(values)} rows of {what}; give one for each.")
    given = values.columns.tolist()
    names = [str(name) for name in given]
    if not 0 < len(set(names)) == len(names) <= MAX_COLUMNS:
        raise InputError(f"{what} has {len(names)} columns; give 1 to {MAX_COLUMNS}, each with a name of its own.")
    return values if names == given else values.set_axis(names, axis=1)


def numbers_in(items: Iterable[Any]) -> Array:
    """NaN for what is no finite number."""

    def number(item: Any) -> float:
        try:
            return float(item) if math.isfinite(float(item)) else math.nan
        except (TypeError, ValueError):
            return math.nan

    return np.array([number(item) for item in items])


def as_numbers(items: pd.Series, what: str) -> Array:
    """NaN for an empty one."""
    numbers = numbers_in(items)
    for name, item in unread(items, numbers).head(1).items():
        raise InputError(f"The {what} in row {name} is {item!r}, which is not a finite number; {_MEND}")
    return numbers


def as_labels(items: pd.Series, reader: ReplyReader, what: str = "label") -> Array:
    """Labels are few and cost work, so none is passed over."""
    numbers = reader.column(items)
    if len(names := items.index[np.isnan(numbers)]):
        item = items[np.isnan(numbers)].iloc[0]
        fault = f"{item!r:.60}, which is not a finite number" if as_text(item).strip() else "missing"
        if fault != "missing" and isinstance(item, str) and math.isfinite(reader.high):
            fault = f"{item!r:.60}, which is not {reader}"
        others = f" The same goes for {name_rows(list(names[1:]))}." if len(names) > 1 else ""
        raise InputError(f"The {what} in row {names[0]} is {fault}; {_MEND}{others}")
    return numbers


def unread(items: pd.Series, numbers: Array) -> pd.Series:
    """The items that gave no number, though they are not empty."""
    items = items[np.isnan(numbers)]
    return items[np.array([as_text(item).strip().upper() not in MISSING for item in items], dtype=bool)]


def digest(text: str) -> int:
    """Small enough for a float to hold exactly, and the same in every release."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest())


def check_within(labels: Array, names: Sequence[Any], low: float, high: float) -> None:
    for index in np.flatnonzero((labels < low) | (labels > high))[:1]:
        raise InputError(
            f"The label in row {names[index]} is {labels[index]:g}, outside the range {low:g} to {high:g}; correct it, "
            "or set label_range (--label-range) if the labels are in other units than the scale."
        )


def name_rows(names: Sequence[Any] | pd.Index, count: int | None = None) -> str:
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


def _values(item: Any, fields: Sequence[str], name: Any) -> list[Any]:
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
    return values


def _as_field(values: Sequence[Any], names: Sequence[Any]) -> list[str]:
    if any(issubclass(kind, bytes) for kind in set(map(type, values))):
        name = next(name for name, value in zip(names, values, strict=True) if isinstance(value, bytes))
        raise InputError(f"Row {name} holds bytes; decode them to text first.")
    texts = list(map(as_text, values))
    if len(longest := max(texts, key=len)) > MAX_TEXT_CHARACTERS:
        name = names[texts.index(longest)]
        raise InputError(
            f"The text in row {name} has {len(longest):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}."
        )
    return texts


def as_text(value: Any) -> str:
    if type(value) is str and value.isascii():
        return value
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, float | np.floating):
        return str(value).removesuffix(".0")
    return str(value).encode(errors="replace").decode()  # tokenizers and pandas refuse half of a surrogate pair
