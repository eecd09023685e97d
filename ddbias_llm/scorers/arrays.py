"""A model that learns in context from vectors of numbers, as the synthetic transformers do.

A row carries its vector as one text, so it is compared, hashed and saved like any other row.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ddbias_llm.data.rows import Rows
from ddbias_llm.errors import InputError
from ddbias_llm.learner import Array, Inputs, Output
from ddbias_llm.scorers.language_model import LanguageModel

FOR_TEXTS = (
    *("tokenizer", "instruction", "scale", "step", "choices", "swap", "embedder", "score_pattern"),
    *("device", "device_map", "dtype", "revision", "batch_size"),
)
TEMPLATE = "{text}"  # It only names the row's one field.
ANY_LABEL = (-math.inf, math.inf)


class ArrayModel(LanguageModel):
    """Runs a model's `learn(x, y, queries)` on the vectors that rows carry. A row's features are its vector."""

    gives_states = True

    def __init__(self, model: Any) -> None:
        self._model = model
        self.residual_learner = self.learn

    def learn(self, inputs: Inputs, labels: Array, queries: Inputs, /) -> Output:
        if not labels.shape[1]:
            raise InputError("This model knows only what its examples show. Call fit with two or more different rows.")
        examples, asked = np.split(_vectors(np.concatenate([inputs, queries], axis=1)), [labels.shape[1]], axis=1)
        answer = self._model.learn(examples, np.array(labels), asked)
        values = np.asarray(answer.values if isinstance(answer, Output) else answer, dtype=float)
        if values.shape != queries.shape:
            raise InputError(f"learn must give one number for each query, {queries.shape}, and gave {values.shape}.")
        return Output(np.where(np.isfinite(values), values, np.nan))

    def read(self, rows: Rows) -> Output:
        return Output(np.zeros((1, len(rows))), {"hidden": _vectors(rows.inputs)})


def takes_arrays(model: Any) -> bool:
    """Tell whether a user's model learns from arrays, which it does by a method named `learn`."""
    return callable(getattr(model, "learn", None)) and not isinstance(model, LanguageModel | type)


def arguments_for_arrays(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a pipeline's arguments as they apply to such a model, whose first pass always shows the examples."""
    given = [name for name in FOR_TEXTS if arguments[name] is not None]
    if given or arguments["template"] not in (None, TEMPLATE):
        raise InputError(f"{next(iter(given), 'template')} does not apply to a model of arrays; leave it out.")
    own = {"model": ArrayModel(arguments["model"]), "template": TEMPLATE, "first_pass": "context"}
    return {**arguments, **own, "label_range": arguments["label_range"] or ANY_LABEL}


def vector_as_text(item: Any, name: Any) -> str:
    """Return the text that carries a vector without loss. Messages call the row `name`."""
    try:
        vector = np.asarray(item.tolist() if hasattr(item, "tolist") else item, dtype=float)
    except (TypeError, ValueError):
        raise _no_vector(name) from None
    if vector.ndim != 1 or not vector.size or not np.isfinite(vector).all():
        raise _no_vector(name)
    return json.dumps(vector.tolist())


def _no_vector(name: Any) -> InputError:
    return InputError(f"Row {name} is no vector of finite numbers; pass an array of the shape [rows, dimensions].")


def _vectors(inputs: Inputs) -> Array:
    """Return the vectors [batch, rows, dimensions] that a learner's inputs carry."""
    vectors = {row: json.loads(row[0]) for row in set(inputs.flat)}
    if len(lengths := sorted(set(map(len, vectors.values())))) > 1:
        raise InputError(f"Some rows have {lengths[0]} numbers and some {lengths[-1]}; give all the same length.")
    return np.array([vectors[row] for row in inputs.flat]).reshape(*inputs.shape, -1)
