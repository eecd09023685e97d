"""Models that compute their answer and do not write it: one with a head, or a user's function.

This file tells them from language models, names the fields of their rows, and runs a function. None of that needs
torch. `local/classifier.py` runs a head.
"""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.data.answers import Classes
from ddbias_llm.data.chats import unpacked
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import Row, Rows
from ddbias_llm.errors import InputError, first_line
from ddbias_llm.findings import about_rows
from ddbias_llm.learner import Array, Output
from ddbias_llm.scorers.backend import ROUNDING
from ddbias_llm.scorers.base import GivenScores, Scores
from ddbias_llm.scorers.language_model import LanguageModel
from ddbias_llm.scorers.prompts import ResolvedPrompt, Wording, find_file, parse

HEAD_CLASS = "ForSequenceClassification"  # a part of the name of each of transformers' classes with such a head
HEAD_TASK = "SEQ_CLS"  # PEFT's name for the same
PIPELINE_TASKS = ("text-generation", "text-classification", "sentiment-analysis")
STATES = "hidden: head"  # the name of the block of features
MAX_TOTAL_PROBABILITY = 1.02  # Rounding may take a row's sum so far.

WHOLE_COLUMNS = ("text", "prompt", "messages")  # A column of such a name can be a whole input.
UNREAD_COLUMNS = ("id", "label")
BY_POSITION = "text_{}"  # the field for each value of a tuple


class NumericModel(ABC):
    """A model that gives each row a number or its classes' probabilities, perhaps with states. It reads no examples."""

    window: int | None = None
    rounding = ROUNDING["float32"]
    precision: str | None = None
    gives_states = False  # whether it is sure to
    residual_learner = None
    has_costly_replies = False

    @abstractmethod
    def __call__(self, rows: Rows, /) -> Scores:
        """Score each row."""

    def read(self, rows: Rows) -> Output:
        """Return the rows' numbers and states."""
        return self(rows).as_output()


# Which kind of model a user gave.


def out_of_pipeline(source: Any, tokenizer: Any) -> tuple[Any, Any]:
    """Return the model and the tokenizer of a `transformers` pipeline or a `CrossEncoder`, and any others as given."""
    is_pipeline = _has_class(source, "transformers.pipelines.")
    if is_pipeline and source.task not in PIPELINE_TASKS:
        raise InputError(
            f"The pipeline's task is {source.task!r}, and must be 'text-generation' or 'text-classification'. "
            "Wrap any other in a function from a list of inputs to numbers, and pass that."
        )
    if is_pipeline or _has_class(source, ".CrossEncoder"):
        return source.model, source.tokenizer if tokenizer is None else tokenizer
    return source, tokenizer


def is_function(source: Any) -> bool:
    return callable(source) and not (_has_class(source, "torch.nn.") or isinstance(source, type | LanguageModel))


def has_head(source: Any, revision: str | None = None) -> bool:
    """Tell whether a model, named or loaded, is a sequence classifier or an adapter of one. No weights are read."""
    if not isinstance(source, str | os.PathLike):
        source = getattr(source, "_orig_mod", source)  # the model inside the wrapper of `torch.compile`
        return _has_class(source.get_base_model() if _has_class(source, "peft.peft_model.") else source, HEAD_CLASS)
    name = os.fspath(source)
    path = find_file(name, "adapter_config.json", revision) or find_file(name, "config.json", revision)
    try:
        config = json.loads(path.read_bytes()) if path else {}
        classes = config.get("architectures") or [(config.get("auto_mapping") or {}).get("base_model_class", "")]
        return config.get("task_type") == HEAD_TASK or any(HEAD_CLASS in kind for kind in classes)
    except (ValueError, AttributeError, TypeError):  # Loading the model will report a damaged file.
        return False


def own_classes(source: Any, revision: str | None = None) -> list[Any] | None:
    """Return the classes that a model's head tells apart, in its order, or None if it shows none. No weights are read.

    Outputs that were never named are the classes 0, 1 and so on.
    """
    source, _ = out_of_pipeline(source, None)
    if not has_head(source, revision):
        return None
    if not isinstance(source, str | os.PathLike):
        labels = getattr(source, "_orig_mod", source).config.id2label
    elif find_file(os.fspath(source), "adapter_config.json", revision):  # An adapter records no names.
        return None
    else:
        path = find_file(os.fspath(source), "config.json", revision)
        assert path
        config = json.loads(path.read_bytes())
        labels = config.get("id2label") or {n: f"LABEL_{n}" for n in range(config.get("num_labels", 2))}
    names = [labels[number] for number in sorted(labels, key=int)]
    if len(names) < 2:
        return None
    return list(range(len(names))) if are_unnamed(names) else names


def are_unnamed(labels: Sequence[Any]) -> bool:
    """Tell whether a head's labels are only those that transformers makes up."""
    return all(label == f"LABEL_{number}" for number, label in enumerate(labels))


def _has_class(source: Any, part_of_name: str) -> bool:
    """Go by the names of an object's classes, so that their libraries need not be imported."""
    return any(part_of_name in f"{kind.__module__}.{kind.__name__}" for kind in type(source).__mro__)


# The fields of a row. A template that is nothing but fields only names them, and any other makes one text of them.


def template_for(items: pd.Series) -> str | None:
    """Return the template that names the fields of these items, or None if each item is a whole input."""
    first = next(iter(items), None)
    if isinstance(first, Mapping | pd.Series):
        names = [name for name in dict(first) if name not in UNREAD_COLUMNS]
        if any(name in WHOLE_COLUMNS for name in names):
            names = [name for name in names if name in WHOLE_COLUMNS or _holds_texts(items, name)]
        if "messages" in names or (len(names) == 1 and names[0] in WHOLE_COLUMNS):
            return None
        if nested := [name for name in names if not pd.api.types.is_scalar(first[name]) and first[name] is not None]:
            raise InputError(
                f"The column {nested[0]!r} holds lists or objects, and a field is a text. If those are chats, pass "
                "that column alone, or name it 'messages'."
            )
    elif isinstance(first, list | tuple | np.ndarray) and len(first) > 1 and not isinstance(first[0], Mapping):
        names = _by_position(len(first))
    else:
        return None
    if not names or not all(isinstance(name, str) and _can_be_field(name) for name in names):
        raise InputError(
            f"The columns {list(dict(first))!r:.200} cannot be a model's inputs. Give each a name that begins with a "
            "letter and has only letters, digits, spaces and _.- in it, other than 'id' and 'label'."
        )
    return "\n\n".join(f"{{{name}}}" for name in names)


def only_names_fields(wording: Wording) -> bool:
    """Tell whether a row's fields go to the model as they are, and are not pasted into a template."""
    return wording.cue is not None or not "".join(parse(wording.pattern)[0]).strip()


def _holds_texts(items: pd.Series, name: Any) -> bool:
    return any(isinstance(item, Mapping | pd.Series) and isinstance(item.get(name), str) for item in items)


def _can_be_field(name: str) -> bool:
    try:
        return parse(f"{{{name}}}")[1] == [name]
    except InputError:
        return False


def _by_position(count: int) -> list[str]:
    return [BY_POSITION.format(number + 1) for number in range(count)]


@dataclass
class FunctionModel(NumericModel):
    """A user's function from a list of inputs to their numbers, or to a pair of their numbers and their vectors."""

    _LOST = "The function gave no finite number or vector in {rows}."

    function: Callable[[list[Any]], Any]
    wording: Wording
    keeps_vectors: bool = True
    batch_size: int | None = None

    def __call__(self, rows: Rows, /) -> Scores:
        inputs, size = [self._input(row) for row in rows.texts], self.batch_size or len(rows)
        numbers, vectors = zip(*(self._ask(inputs[at : at + size]) for at in range(0, len(rows), size)), strict=True)
        if len({part.shape[1] for part in vectors}) > 1:
            raise InputError("The function's vectors must have the same length in every call.")
        values, states = np.concatenate(numbers), np.concatenate(vectors)
        is_lost = ~(np.isfinite(values).all(1) & np.isfinite(states).all(1))
        lost = about_rows("no number", self._LOST, pd.Index(rows.names)[is_lost])
        scores = Scores(np.where(is_lost[:, None], np.nan, values), diagnostics=lost)
        return replace(scores, states={STATES: states}) if states.size else scores

    def _input(self, row: Row) -> Any:
        """Return a row in the form in which it was given: a text, a chat, a tuple or a dict."""
        fields = self.wording.fields
        if not only_names_fields(self.wording):
            return self.wording.fill(row)
        if len(row) == 1:
            return unpacked(row[0])
        return row if list(fields) == _by_position(len(row)) else dict(zip(fields, row, strict=True))

    def _ask(self, inputs: Sequence[Any]) -> tuple[Array, Array]:
        """Return the outputs and the vectors, each with a row for each input. Absent vectors have no columns."""
        given, count = self.function(list(inputs)), len(inputs)
        has_vectors = isinstance(given, tuple) and len(given) == 2 and self._are_vectors(given[1])
        outputs = self._outputs(given[0] if has_vectors else given, count)
        vectors = _as_array(given[1]) if has_vectors and self.keeps_vectors else np.zeros((count, 0))
        if vectors.ndim != 2 or len(vectors) != count:
            raise InputError(f"The function must give one vector for each of {count} inputs, not {vectors.shape}.")
        return outputs, vectors.astype(np.float32)

    def _are_vectors(self, second: Any) -> bool:
        """Tell whether the second of a pair holds vectors, and is not the answer to a second input."""
        return _as_array(second).ndim > 0

    def _outputs(self, given: Any, count: int) -> Array:
        numbers = _as_array(given)
        if numbers.shape not in ((count,), (count, 1)):
            raise InputError(
                f"The function must give one number for each of {count} inputs, or a tuple of those numbers and "
                f"their vectors, but its numbers have the shape {numbers.shape}."
            )
        return numbers.reshape(count, 1)


@dataclass
class ClassFunction(FunctionModel):
    """A user's function that gives each input a class, or a probability for each of the `classes`.

    A class is a name, or a reply that has one. Probabilities are a row in the order in which the user listed the
    classes, a dict or a DataFrame by name, or the list of labels and scores that a `transformers` pipeline gives.
    """

    _LOST = "The function gave none of the classes, or no finite probabilities or vector, in {rows}."

    classes: Classes = field(kw_only=True)
    pattern: str | None = field(default=None, kw_only=True)

    def _are_vectors(self, second: Any) -> bool:
        if hasattr(second, "ndim"):
            return second.ndim > 1
        return _is_row(second) and any(map(_is_row, second))

    def _outputs(self, given: Any, count: int) -> Array:
        given = pd.DataFrame(dict(given)) if isinstance(given, Mapping) and all(map(_is_row, given.values())) else given
        if isinstance(given, pd.DataFrame):
            items = [dict(zip(given.columns, row, strict=True)) for row in given.itertuples(index=False)]
        else:
            items = given.tolist() if hasattr(given, "tolist") else given
        if not _is_row(items) or len(items) != count:
            raise InputError(
                f"The function must give a class or a row of probabilities for each of {count} inputs, or a tuple of "
                f"those and their vectors, but it gave {given!r:.80}."
            )
        rows = [self._probabilities(item) for item in items]
        answers = [item if row is None else None for item, row in zip(items, rows, strict=True)]
        outputs = self.classes.outputs(self._reader.column(answers), None)
        for index, row in enumerate(rows):
            if row is not None:
                outputs[index] = _normalised(row)
        return outputs

    def _probabilities(self, item: Any) -> Array | None:
        """Return the probabilities that an item holds, in the order of the sorted names, or None if it is an answer."""
        item = dict(item) if isinstance(item, pd.Series) else item.tolist() if hasattr(item, "tolist") else item
        if isinstance(item, float) and np.isfinite(item) and not item.is_integer():
            raise InputError(
                f"The function gave the number {item:g}, which is no class. Give a probability for every class, as "
                "[1 - p, p] where there are two."
            )
        if _is_row(item) and item and all(isinstance(one, Mapping) and {"label", "score"} <= set(one) for one in item):
            item = {one["label"]: one["score"] for one in item}
        elif isinstance(item, Mapping) and any(isinstance(value, str) for value in item.values()):
            return None  # It is a reply, such as {"label": "bug", "score": 0.9}.
        if isinstance(item, Mapping):
            positions, shares = [self._position(name) for name in item], _as_array(list(item.values()))
        elif _is_row(item):
            positions, shares = self.classes.as_listed, _as_array(item)
        else:
            return None
        if shares.shape != (len(positions),):
            raise InputError(
                f"The function must give one probability for each of {self.classes.width} classes, not {item!r:.80}."
            )
        return np.bincount(np.array(positions, dtype=int), shares, self.classes.width).astype(float)

    def _position(self, name: Any) -> int:
        if (position := self.classes.read(str(name))) is None:
            raise InputError(
                f"The function gave a probability for {name!r:.80}, which is no class; the nearest is "
                f"{self.classes.nearest(str(name))!r}."
            )
        return int(position)

    @cached_property
    def _reader(self) -> ReplyReader:
        return self.classes.reader(self.pattern)


def function_model(
    function: Callable[[list[Any]], Any],
    prompt: ResolvedPrompt,
    *,
    states: bool = True,
    batch_size: int | None = None,
    pattern: str | None = None,
) -> FunctionModel:
    """Make the scorer of a user's function that suits the prompt's answers. A `pattern` finds a class in a reply."""
    if isinstance(prompt.scale, Classes):
        return ClassFunction(function, prompt.wording, states, batch_size, classes=prompt.scale, pattern=pattern)
    return FunctionModel(function, prompt.wording, states, batch_size)


def _is_row(item: Any) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0


def _normalised(row: Array) -> Array:
    """Scale a row of probabilities to a sum of 1. One with a gap, or with nothing but zeros, becomes NaN."""
    if not (np.isfinite(row).all() and row.any()):
        return np.full(len(row), np.nan)
    if row.min() < 0 or row.sum() > MAX_TOTAL_PROBABILITY:
        raise InputError(
            f"The function gave {row.round(3).tolist()!r:.80}, which are no probabilities, since those are not "
            "negative and add up to 1 at most. Pass logits through a softmax first."
        )
    return row / row.sum()


class OnScale(NumericModel):
    """A function whose scale was stated. Its numbers are read as a judge's scores on that scale are."""

    def __init__(self, model: NumericModel, prompt: ResolvedPrompt) -> None:
        self._model, self._as_scores = model, GivenScores(prompt)

    def __call__(self, rows: Rows, /) -> Scores:
        own = self._model(rows)
        read = self._as_scores(replace(rows, scores=pd.DataFrame(own.values)))
        return replace(own, values=read.values, diagnostics=[*own.diagnostics, *read.diagnostics])


def _as_array(given: Any) -> Array:
    """Read a list, an array or a tensor of numbers, in which None is a missing one."""
    try:
        return np.asarray(given.detach().cpu().double() if hasattr(given, "detach") else given, dtype=float)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The function must give numbers, and None where it has none: {first_line(error)}") from error
