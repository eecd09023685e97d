"""Models that compute their number and do not write it: one with a head, or a user's function.

This file tells them from language models, names the fields of their rows, and runs a function. None of that needs
torch. `local/classifier.py` runs a head.
"""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.data.chats import unpacked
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

WHOLE_COLUMNS = ("text", "prompt", "messages")  # A column of such a name can be a whole input.
UNREAD_COLUMNS = ("id", "label")
BY_POSITION = "text_{}"  # the field for each value of a tuple


class NumericModel(ABC):
    """A model that gives each row a number, perhaps with states. It reads no examples, and so no residual prompt."""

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


def filled(wording: Wording, row: Row) -> str:
    """Paste a row's values into a template."""
    return wording.plain([], row)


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
        is_lost = ~(np.isfinite(values) & np.isfinite(states).all(1))
        words = "The function gave no finite number or vector in {rows}."
        lost = about_rows("no number", words, pd.Index(rows.names)[is_lost])
        scores = Scores(np.where(is_lost, np.nan, values)[:, None], diagnostics=lost)
        return replace(scores, states={STATES: states}) if states.size else scores

    def _input(self, row: Row) -> Any:
        """Return a row in the form in which it was given: a text, a chat, a tuple or a dict."""
        fields = self.wording.fields
        if not only_names_fields(self.wording):
            return filled(self.wording, row)
        if len(row) == 1:
            return unpacked(row[0])
        return row if list(fields) == _by_position(len(row)) else dict(zip(fields, row, strict=True))

    def _ask(self, inputs: Sequence[Any]) -> tuple[Array, Array]:
        """Return the numbers [inputs] and the vectors [inputs, width], whose width is 0 where there are none."""
        given, count = self.function(list(inputs)), len(inputs)
        has_vectors = isinstance(given, tuple) and len(given) == 2 and _as_array(given[1]).ndim > 0
        numbers = _as_array(given[0] if has_vectors else given)
        if numbers.shape not in ((count,), (count, 1)):
            raise InputError(
                f"The function must give one number for each of {count} inputs, or a tuple of those numbers and "
                f"their vectors, but its numbers have the shape {numbers.shape}."
            )
        vectors = _as_array(given[1]) if has_vectors and self.keeps_vectors else np.zeros((count, 0))
        if vectors.ndim != 2 or len(vectors) != count:
            raise InputError(f"The function must give one vector for each of {count} inputs, not {vectors.shape}.")
        return numbers.ravel(), vectors.astype(np.float32)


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
