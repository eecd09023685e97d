"""The rows that a prediction uses, and how lists, arrays, frames and dataset columns become rows and numbers."""

import hashlib
import math
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.data import chats
from ddbias_llm.data.answers import MAX_CLASSES, Classes
from ddbias_llm.data.replies import MISSING, ReplyReader
from ddbias_llm.errors import InputError
from ddbias_llm.learner import Array, Flags, Indices, Inputs

Row = tuple[str, ...]  # It has one value for each of a prompt's fields.
LabelReader = ReplyReader | Classes  # The label of a class is read as its position among the sorted names.

MAX_TEXT_CHARACTERS = 1_000_000
MAX_PROMPT_TOKENS = 8192
MAX_COLUMNS = 50  # There may be so many judges, and so many covariates.
STOCK_COPIES = 3  # A text with so many copies is a stock answer, such as a refusal.
NAMED_ROWS = 8  # A message names no more rows than this.

_ADVICE = "correct it or remove the row."
_WHOLE_PROMPTS = " With no template and no instruction, a row may be a string or a chat, or have a prompt or messages."


@dataclass(frozen=True)
class Prompt:
    """A query that brings its own clean examples, as (text, label) pairs. A text may be a row of named fields.

    Prompts with the same examples share one fit, and leave a fitted pipeline as it was.

    Examples
    --------
    The model here is a function, which counts one star too many.

    >>> from ddbias_llm import DDbiasPipeline, Prompt
    >>> pipe = DDbiasPipeline(lambda texts: [text.count("*") + 1 for text in texts], scale=(1, 10))
    >>> examples = [(f"Visit {number}: {'*' * stars}", stars) for number, stars in enumerate([2, 3, 4, 5, 6] * 4)]
    >>> pipe.predict([Prompt(examples=examples, query="Visit 20: ****")]).round(1)
    array([4.])
    """

    examples: Sequence[tuple[Any, float]]
    query: Any


@dataclass(frozen=True)
class Rows:
    """Some rows, with everything that a prediction may use: their texts, scores, context and covariates."""

    texts: list[Row]
    names: list[Any]  # Messages call each row by its name.
    scores: pd.DataFrame | None = None  # Each judge has a column, of numbers once a `Schema` has read them.
    context: list[str] | None = None
    covariates: pd.DataFrame | None = None

    @classmethod
    def of(
        cls, items: pd.Series, fields: Sequence[str], scores: Any = None, context: Any = None, covariates: Any = None
    ) -> "Rows":
        """Make rows from the result of `as_items`, and from the further columns as the user gave them."""
        texts = as_rows(items, fields)
        if scores is not None:
            scores = as_table(scores, "scores", len(texts)).set_axis(items.index)
        if context is not None:
            context = _as_context(as_column(context, "values of context", len(texts)).set_axis(items.index))
        if covariates is not None:
            covariates = as_table(covariates, "covariates", len(texts)).set_axis(items.index)
        names = [name if isinstance(name, (int, str)) else str(name) for name in items.index.tolist()]
        return cls(texts, names, scores, context, covariates)

    @classmethod
    def of_texts(cls, texts: Sequence[Row]) -> "Rows":
        """Make rows that have only texts, and are named by their positions."""
        return cls(list(texts), list(range(len(texts))))

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def inputs(self) -> Inputs:
        return as_inputs(self.texts)

    @property
    def blank(self) -> Flags:
        """A flag for each row that has no text in any field."""
        return np.fromiter(map(is_blank, self.texts), bool, len(self))

    @property
    def joined(self) -> list[str]:
        """Each row's fields as one text."""
        return [chats.readable("\n".join(row)) for row in self.texts]

    @property
    def given(self) -> list[Any]:
        """Each row as a caller would give it: a string, a chat, or a tuple of several fields."""
        return [chats.unpacked(row[0]) if len(row) == 1 else row for row in self.texts]

    @property
    def digests(self) -> Indices:
        """A hash of each row. Copies share it: their texts differ only in case and spacing, and all else is equal."""
        tables = [table for table in (self.scores, self.covariates) if table is not None]
        columns = [table[name].tolist() for table in tables for name in table]
        if self.context:
            columns.append(self.context)
        return np.array([digest(ascii(row)) for row in zip(map(text_key, self.texts), *columns, strict=True)])

    @property
    def text_digests(self) -> Indices:
        """A hash of each row's texts alone."""
        return Rows(self.texts, self.names).digests

    def take(self, indices: Indices) -> "Rows":
        """Return the rows at these positions."""
        if np.array_equal(indices, np.arange(len(self))):
            return self
        positions = np.asarray(indices).tolist()
        return Rows(
            texts=[self.texts[position] for position in positions],
            names=[self.names[position] for position in positions],
            scores=None if self.scores is None else self.scores.iloc[indices],
            context=None if self.context is None else [self.context[position] for position in positions],
            covariates=None if self.covariates is None else self.covariates.iloc[indices],
        )


# From what callers pass to items, texts and columns.


def as_items(values: Any, what: str) -> pd.Series:
    """Return one item for each row. The index is the user's own or the position, and messages name rows by it."""
    if isinstance(values, Mapping) and all(map(pd.api.types.is_list_like, values.values())):
        if len({len(column) for column in values.values() if isinstance(column, list | tuple | np.ndarray)}) > 1:
            raise InputError(f"The columns of {what} differ in length; give each a value for every row.")
        values = pd.DataFrame(values)
    if isinstance(values, pd.DataFrame):
        names = list(values)
        columns = [column.tolist() for _, column in values.items()]
        rows = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
        return pd.Series(rows if names else [{}] * len(values), index=values.index, dtype=object)
    if isinstance(values, pd.Series):
        return values.astype(object)
    if isinstance(values, str | Mapping | Prompt):
        values = [values]
    if not isinstance(values, Iterable) or isinstance(values, bytes | Set):
        raise InputError(f"{what} must be a list, an array or a column, not {type(values).__name__}.")
    if type(values).__module__.startswith("pyarrow"):
        values = values.to_pylist()  # type: ignore[attr-defined]
    return pd.Series(np.fromiter(values, dtype=object), dtype=object)


def queries_of(items: pd.Series) -> pd.Series:
    """Return the items with each `Prompt`'s query in its place."""
    return pd.Series([item.query if isinstance(item, Prompt) else item for item in items], items.index, object)


def as_prompts(items: pd.Series, to_text: Callable[[Any, Any], Any] = chats.as_prompt) -> pd.Series:
    """Return items that are whole inputs as texts, also within a `Prompt`. `to_text` takes an item and its name."""

    def whole(item: Any, name: Any) -> Any:
        if not isinstance(item, Prompt):
            return to_text(item, name)
        if id(item.examples) not in examples:
            examples[id(item.examples)] = [pair_of(pair, name) for pair in item.examples]
        return Prompt(examples[id(item.examples)], to_text(item.query, name))

    def pair_of(pair: Any, name: Any) -> Any:
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2
        return (to_text(pair[0], name), pair[1]) if is_pair else pair

    examples: dict[int, list[Any]] = {}  # Prompts mostly share one list of examples, which is then read once.
    return pd.Series(np.fromiter(map(whole, items, items.index), object, len(items)), items.index, object)


def as_rows(items: pd.Series, fields: Sequence[str]) -> list[Row]:
    """Return each item as a text for each of the prompt's fields."""
    given, names = items.tolist(), items.index.tolist()
    are_whole_dicts = set(map(type, given)) == {dict} and all(field in item for field in fields for item in given)
    if are_whole_dicts:  # This is the usual case, and much faster by columns.
        columns: Iterable[Sequence[Any]] = ([item[field] for item in given] for field in fields)
    else:
        rows = [_field_values(item, fields, name) for name, item in zip(names, given, strict=True)]
        columns = zip(*rows, strict=True)
    return list(zip(*(_as_texts(column, names) for column in columns), strict=True))


def _field_values(item: Any, fields: Sequence[str], name: Any) -> list[Any]:
    """Return an item's value for each field, by name if it has names and otherwise by position."""
    if isinstance(item, Mapping | pd.Series):
        if missing := [field for field in fields if field not in item]:
            raise InputError(
                f"Row {name} has no field {missing[0]!r}, which the prompt names; it has {list(item.keys())}."
                + (_WHOLE_PROMPTS if list(fields) == ["text"] else "")
            )
        values = [item[field] for field in fields]
    else:
        values = list(item) if isinstance(item, list | tuple | np.ndarray) else [item]
    if len(values) != len(fields):
        raise InputError(
            f"The prompt names the fields {list(fields)}, but row {name} has {len(values)} value(s); "
            "pass dicts or a DataFrame with those fields." + (_WHOLE_PROMPTS if len(fields) == 1 else "")
        )
    return values


def _as_texts(values: Sequence[Any], names: Sequence[Any]) -> list[str]:
    """Return one field's values as texts. Refuse bytes, and a text that is too long."""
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
    """Return a value as text. A missing one is "", and 4.0 is "4"."""
    if type(value) is str and value.isascii():
        return value
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, float | np.floating):
        return str(value).removesuffix(".0")
    text = str(value).encode(errors="replace").decode()  # Tokenizers and pandas refuse half of a surrogate pair.
    return value if type(value) is str and value == text else text  # A copy of each text would double a table.


def as_column(values: Any, what: str, count: int) -> pd.Series:
    """Return one plain value for each of `count` rows. Messages call the values `what`."""
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    items = as_items(values, what)
    if len(items) != count:
        raise InputError(f"There are {count} texts but {len(items)} {what}; give one for each.")
    return items.map(_as_scalar)


def _as_scalar(item: Any) -> Any:
    """Return a Python value for a NumPy scalar, or for an array or a tensor of one element."""
    if isinstance(item, str):
        return as_text(item)
    return item.item() if getattr(item, "shape", None) in ((), (1,)) else item


def _as_context(items: pd.Series) -> list[str]:
    """Return each row's context in one spelling, since equal contexts form a category."""
    rows = as_rows(items.map(lambda item: [item]), ["context"])
    return [unicodedata.normalize("NFC", text.strip()).replace("\r\n", "\n") for (text,) in rows]


def as_table(values: Any, what: str, count: int) -> pd.DataFrame:
    """Return one column or several for `count` rows. A column without a name is named by its position."""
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
    check_columns(names, what, MAX_COLUMNS + MAX_CLASSES * (what == "scores"))  # Each class may have its probability.
    return values if names == given else values.set_axis(names, axis=1)


def check_columns(names: Sequence[str], what: str, most: int = MAX_COLUMNS) -> None:
    """Refuse a table that has no columns, too many, or two of one name."""
    if not 0 < len(set(names)) == len(names) <= most:
        raise InputError(f"{what} has {len(names)} columns; give 1 to {MAX_COLUMNS}, each with a name of its own.")


def as_inputs(rows: Iterable[Row]) -> Inputs:
    """Return rows as a learner's inputs, in a batch of one."""
    return np.fromiter(rows, dtype=object)[None]


# From items to numbers.


def numbers_in(items: Iterable[Any]) -> Array:
    """Return the items as numbers, with NaN for any that is not a finite number."""

    def number(item: Any) -> float:
        try:
            return float(item) if math.isfinite(float(item)) else math.nan
        except (TypeError, ValueError):
            return math.nan

    return np.array([number(item) for item in items])


def as_numbers(items: pd.Series, what: str) -> Array:
    """Return the items as numbers, with NaN for an empty one. Refuse any other that is not a finite number."""
    numbers = numbers_in(items)
    if len(faulty := unread(items, numbers)):
        name, item = next(iter(faulty.items()))
        raise InputError(f"The {what} in row {name} is {item!r}, which is not a finite number; {_ADVICE}")
    return numbers


def as_labels(items: pd.Series, reader: LabelReader, what: str = "label") -> Array:
    """Read labels as numbers. They are few and cost work, so one that cannot be read is refused and not skipped."""
    if isinstance(reader, Classes):
        return reader.positions(items, items.index).astype(float)
    numbers = reader.column(items)
    faulty = items[np.isnan(numbers)]
    if faulty.empty:
        return numbers
    (name, *other_names), item = faulty.index, faulty.iloc[0]
    if not as_text(item).strip():
        fault = "missing"
    elif isinstance(item, str) and math.isfinite(reader.high):
        fault = f"{item!r:.60}, which is not {reader}"
    else:
        fault = f"{item!r:.60}, which is not a finite number"
    others = f" The same goes for {name_rows(other_names)}." if other_names else ""
    raise InputError(f"The {what} in row {name} is {fault}; {_ADVICE}{others}")


def unread(items: pd.Series, numbers: Array) -> pd.Series:
    """Return the items that gave no number, though they are not empty."""
    items = items[np.isnan(numbers)]
    return items[np.array([as_text(item).strip().upper() not in MISSING for item in items], dtype=bool)]


def check_within(labels: Array, names: Sequence[Any], low: float, high: float) -> None:
    """Refuse a label outside the range from `low` to `high`."""
    is_outside = (labels < low) | (labels > high)
    if is_outside.any():
        index = int(np.argmax(is_outside))
        raise InputError(
            f"The label in row {names[index]} is {labels[index]:g}, outside the range {low:g} to {high:g}; correct it, "
            "or set label_range (--label-range) if the labels are in other units than the scale."
        )


# Checking, comparing and naming rows.


def is_blank(row: Row) -> bool:
    return not any(map(str.strip, row))


def check_filled(rows: Sequence[Row], names: Sequence[Any], what: str) -> None:
    """Refuse rows that have no text."""
    if blank := [name for name, row in zip(names, rows, strict=True) if is_blank(row)]:
        raise InputError(f"The {what} have no text in {name_rows(blank)}; fill it in or remove the row.")


def text_key(row: Row) -> Row:
    """Return a key that is equal for rows which differ only in case and spacing."""
    return tuple(" ".join(value.casefold().split()) for value in row)


def digest(text: str) -> int:
    """Hash a text to a number that a float holds exactly. Saved fits store these, so the hash must not change."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest())


def name_rows(names: Sequence[Any] | pd.Index, count: int | None = None) -> str:
    """Name some rows for a message. With a `count`, `names` are only the first of so many.

    >>> name_rows([3]), name_rows([0, 1], count=5)
    ('row 3', 'rows 0, 1 and 3 more')
    """
    shown = names[:NAMED_ROWS]
    count = count or len(names)
    more = f" and {count - len(shown):,} more" if count > len(shown) else ""
    return f"{'rows' if count > 1 else 'row'} {', '.join(map(str, shown))}{more}"
