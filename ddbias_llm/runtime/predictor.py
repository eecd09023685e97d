"""Predictions for the rows of several clients in one pass, each with the results and warnings that it would get alone.

A pydantic model, made from the fit's columns, checks each row's shape and describes it to clients. A row that is bad
in any way gets no numbers and a warning, and spoils no other. `BatchPredictor` keeps bad rows apart in the same way.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

import pandas as pd
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WithJsonSchema, create_model

from ddbias_llm.data.chats import PROMPT_COLUMNS, as_prompt
from ddbias_llm.data.columns import Schema
from ddbias_llm.errors import InputError
from ddbias_llm.estimator import Estimator
from ddbias_llm.findings import Diagnostic
from ddbias_llm.prediction import TERM_PREFIX, Prediction
from ddbias_llm.scorers.prompts import Whole

BLANK = "The text is empty, so there is no prediction."
UNREAD = "The row has no score or answer that can be used, so there is no prediction."
FAR = "The text is far from every clean example, so the correction and the interval are guesses."
FAILED = "The server failed on this row, and its log says why."
_REWORDED = {"blank": BLANK, "unread": UNREAD, "far": FAR}  # by the kind of diagnostic

Cell = str | bool | int | float | None
Row = TypeVar("Row")

_log = logging.getLogger(__name__)


class ModelUnavailable(Exception):
    """The model or the embedder fails on any row, as when its server is down."""


def apart_from_bad_rows(
    pipe: Estimator,
    rows: Sequence[Row],
    arguments: Callable[[Sequence[Row]], dict[str, Any]],
    run: Callable[..., Prediction],
) -> Iterator[tuple[Sequence[Row], Prediction | Exception]]:
    """Yield the good rows with what `run` gives for their `arguments`, and each bad row alone with its error.

    Rows whose values the fit cannot take are found by halving, which asks no model. The others share one pass. If the
    model or the embedder fails on that, each gets its own, unless it fails on a fixed text too: `ModelUnavailable`.
    """
    readable: list[Row] = []

    def sort_out(some: Sequence[Row]) -> Iterator[tuple[Sequence[Row], Exception]]:
        try:
            pipe.passes().rows(**arguments(some))
        except Exception as error:
            if len(some) == 1:
                yield some, error
            else:
                yield from sort_out(some[: len(some) // 2])
                yield from sort_out(some[len(some) // 2 :])
        else:
            readable.extend(some)

    def attempt(some: Sequence[Row]) -> Prediction | Exception:
        try:
            return run(**arguments(some))
        except Exception as error:
            try:
                pipe.check_model()
            except Exception as failure:
                raise ModelUnavailable from failure
            return error

    if rows:
        yield from sort_out(rows)
    if readable:
        outcome = attempt(readable)
        if isinstance(outcome, Exception) and len(readable) > 1:
            yield from (([row], attempt([row])) for row in readable)
        else:
            yield readable, outcome


@dataclass(frozen=True)
class Request:
    """What one client asked. Its rows may hold any JSON."""

    rows: Sequence[Any]
    level: float
    explain: bool


@dataclass
class _Task:
    """One row of a request, and what is known of it so far."""

    position: int  # in its own request, which is what messages call it
    values: dict[str, Any] = field(default_factory=dict)  # under the row's fields; empty if it has the wrong shape
    results: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


class Predictor:
    """Answers requests from a fitted pipeline. `row` and `result` are the models of what goes in and comes out."""

    def __init__(self, pipe: Estimator) -> None:
        self._pipe, self._passes = pipe, pipe.passes()
        self._terms = [name for name in pipe.result_columns(explain=True) if name.startswith(TERM_PREFIX)]
        self._names = _names_in_a_row(self._passes.prompt.wording.fields, self._passes.schema)
        self._takes_prompts = isinstance(self._passes.prompt.wording, Whole)
        self.row = _row_model(self._names, self._takes_prompts)
        self.result = _result_model(self._passes.result_types, self._terms)

    def __call__(self, requests: Sequence[Request]) -> list[list[dict[str, Any]]]:
        """Return the results of each request's rows. Requests with the same level share a pass."""
        tasks = [[self._task(row, position) for position, row in enumerate(request.rows)] for request in requests]
        tasks_by_level: dict[float, list[_Task]] = {}
        for request, its_tasks in zip(requests, tasks, strict=True):
            tasks_by_level.setdefault(request.level, []).extend(task for task in its_tasks if task.values)
        for level, well_shaped in tasks_by_level.items():
            self._predict(well_shaped, level)
        return [
            [self._as_json(task, request.explain) for task in its_tasks]
            for request, its_tasks in zip(requests, tasks, strict=True)
        ]

    def _task(self, row: Any, position: int) -> _Task:
        """Check a row's shape, so that it cannot change how the rows beside it are read."""
        try:
            if self._takes_prompts and isinstance(row, dict):
                row = _with_prompt_as_text(row, position)
            return _Task(position, self.row.model_validate(row).model_dump(by_alias=True))
        except InputError as error:
            return _Task(position, warnings=[str(error)])
        except ValidationError as error:
            return _Task(position, warnings=[_fault_of_shape(error, row, self._names)])

    def _arguments(self, tasks: Sequence[_Task]) -> dict[str, Any]:
        """Return some rows as the arguments of `predict`. A row that is alone keeps its position as its name."""
        index = [tasks[0].position] if len(tasks) == 1 else range(len(tasks))
        columns = {name: [task.values[name] for task in tasks] for name in self._names}
        arguments = {"texts": pd.Series([list(text.values()) for text in columns.pop("text")], index, dtype=object)}
        for name, values in columns.items():
            # In a table of objects, no value takes its type from another row.
            arguments[name] = pd.DataFrame(values, index, dtype=object) if self._names[name] else values
        return arguments

    def _predict(self, tasks: list[_Task], level: float) -> None:
        """Give each row its results and warnings, or else the reason why it has none."""

        def run(**arguments: Any) -> Prediction:
            return self._pipe.run(**arguments, level=level, explain=True, each_row=True)

        try:
            for some, outcome in apart_from_bad_rows(self._pipe, tasks, self._arguments, run):
                if isinstance(outcome, Exception):
                    some[0].warnings.append(_for_a_client(outcome))
                    continue
                table, diagnostics = outcome
                for task, name, results in zip(some, table.index, table.to_numpy(dtype=object).tolist(), strict=True):
                    task.results = dict(zip(table.columns, results, strict=True))
                    task.warnings += _warnings_of_row(diagnostics, name, task.position)
        except ModelUnavailable as failure:
            _log.error("Error: %s", _for_a_client(failure.__cause__))
            raise

    def _as_json(self, task: _Task, explain: bool) -> dict[str, Any]:
        names = [*self._passes.result_types, *(self._terms if explain else [])]
        results = {name: _finite_or_none(task.results.get(name)) for name in names}
        return {**results, "warnings": list(dict.fromkeys(task.warnings))}


def _finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _warnings_of_row(diagnostics: Sequence[Diagnostic], name: int, position: int) -> Iterator[str]:
    """Yield what a pass said of the row that it called `name`, or of no row in particular."""
    for diagnostic in diagnostics:
        if name in diagnostic.rows:
            yield _REWORDED.get(diagnostic.kind) or diagnostic.of_row(name, position).message(total=1)
        elif not diagnostic.rows:
            yield diagnostic.message(total=1)


def _for_a_client(error: BaseException | None) -> str:
    """Put a mistake into words. A crash is only logged, since its message might hold anything."""
    if isinstance(error, InputError):
        return str(error)
    _log.error("A prediction failed.", exc_info=error)
    return FAILED


# The models of a row and of its result


def _names_in_a_row(fields: Sequence[str], schema: Schema) -> dict[str, list[str]]:
    """Return the fields that a fit needs in every row, each with the names inside it. A context has none."""
    names = {"text": list(fields)}
    if schema.judges:
        names["scores"] = list(schema.judges)
    if schema.context:
        names["context"] = []
    if schema.covariates:
        names["covariates"] = list(schema.covariates)
    return names


def _with_prompt_as_text(row: dict[str, Any], position: int) -> dict[str, Any]:
    """Put a row's whole prompt, under whichever name it came, into its `text`."""
    given = {name: row[name] for name in (*PROMPT_COLUMNS, "text") if name in row}
    if len(given) != 1:
        raise InputError("This fit takes whole prompts, so a row needs just one of `messages`, `prompt` and `text`.")
    others = {name: value for name, value in row.items() if name not in given}
    return others | {"text": as_prompt(given, position)}


def _row_model(names: dict[str, list[str]], takes_prompts: bool) -> type[BaseModel]:
    fields: dict[str, Any] = {name: (_cells(name, inner) if inner else Cell, ...) for name, inner in names.items()}
    if takes_prompts:  # Its description shows the chat that a client may send, and which arrives here as a text.
        described = WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "object"}}]})
        meaning = "A whole prompt: a string, or a chat of roles and contents. It may be named `prompt` or `messages`."
        text, _ = fields["text"]
        fields["text"] = Annotated[text, described], Field(description=meaning)
    return create_model("Row", __config__=ConfigDict(strict=True, extra="forbid"), **fields)


def _cells(title: str, names: Sequence[str]) -> Any:
    """Return the type of an object with a cell under each name. A single cell may stand without the object."""
    # A user's names go into aliases, since pydantic reserves some names of fields.
    fields: dict[str, Any] = {f"cell_{number}": (Cell, Field(alias=name)) for number, name in enumerate(names)}
    model = create_model(title.capitalize(), __config__=ConfigDict(strict=True), **fields)
    if len(names) > 1:
        return model

    def as_object(given: Any) -> Any:
        return given if isinstance(given, dict) else {names[0]: given}

    return Annotated[model, BeforeValidator(as_object, json_schema_input_type=Cell | model)]


def _result_model(types: Mapping[str, Any], terms: Sequence[str]) -> type[BaseModel]:
    fields: dict[str, Any] = {
        f"result_{number}": (kind | None, Field(alias=name)) for number, (name, kind) in enumerate(types.items())
    }
    for number, term in enumerate(terms):
        fields[f"term_{number}"] = (float | None, Field(None, alias=term, description="Only with explain."))
    return create_model("Result", **fields, warnings=(list[str], ...))


def _fault_of_shape(error: ValidationError, row: Any, names: dict[str, list[str]]) -> str:
    """Say in plain words what is wrong with a row's shape."""
    if not isinstance(row, dict):
        return f"A row must be an object with the fields {list(names)}."
    if set(row) != set(names):
        return f"This fit takes the fields {list(names)}, but the row has {list(row)!r:.200}."
    fault = error.errors()[0]
    outer, *inner = map(str, fault["loc"])
    if fault["type"] == "model_type":
        return f"`{outer}` must be an object with the fields {names[outer]}."
    if fault["type"] == "missing":
        return f"`{outer}` has no field {inner[0]!r}; this fit needs {names[outer]}."
    cell = f"{outer}.{inner[0]}" if len(names[outer]) > 1 else outer
    return f"`{cell}` must be a text, a number or null."
