"""Rows from several clients in one pass, each with the results and the warnings that it would get alone.

The pipeline warns about a call as a whole, in words that may quote any of its rows. So nothing that it says of several
rows is passed on. The cheap checks are repeated on fewer rows until the cause is found, and the rest is read from each
row's results.
"""

import logging
import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from warnings import WarningMessage

import numpy as np
import pandas as pd

from ddbias_llm import errors
from ddbias_llm import steps as details
from ddbias_llm.data import columns as schema
from ddbias_llm.data.rows import Rows
from ddbias_llm.errors import InputError
from ddbias_llm.scorers import base as scorers
from ddbias_llm.steps import FLAGS, TERM_PREFIX, Steps

# A request's rows, which may hold any JSON, as the pipeline's `Rows`.


@dataclass(frozen=True)
class Query:
    """One row of a request, with its values in the fit's order."""

    position: int  # in its own request, which is what messages call it
    text: list[Any]
    scores: list[Any]
    context: Any
    covariates: list[Any]


class Fields:
    """The fields that a fit needs in every row."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        schema = steps.schema
        self.texts = list(steps.prompt.wording.fields)
        self.judges = list(schema.judges)
        self.covariates = list(schema.covariates)
        is_needed = {"text": True, "scores": self.judges, "context": schema.context, "covariates": self.covariates}
        self.needed = [name for name, needed in is_needed.items() if needed]

    def query(self, row: Any, position: int) -> Query:
        """Check a row's shape, so that it cannot change how the rows beside it are read."""
        if not isinstance(row, dict):
            raise InputError(f"A row must be an object with the fields {self.needed}.")
        if set(row) != set(self.needed):
            raise InputError(f"This fit takes the fields {self.needed}, but the row has {list(row)!r:.200}.")
        return Query(
            position,
            _values(row["text"], self.texts, "text"),
            _values(row["scores"], self.judges, "scores") if self.judges else [],
            _plain(row.get("context"), "context"),
            _values(row["covariates"], self.covariates, "covariates") if self.covariates else [],
        )

    def rows(self, queries: Sequence[Query]) -> Rows:
        """Read some queries as `predict_details` would. One that is alone keeps its position as its name."""
        names = [queries[0].position] if len(queries) == 1 else range(len(queries))
        texts = pd.Series([query.text for query in queries], names, dtype=object)
        scores = _table([query.scores for query in queries], self.judges)
        context = [query.context for query in queries] if "context" in self.needed else None
        covariates = _table([query.covariates for query in queries], self.covariates)
        return self._steps.conform(Rows.of(texts, self.texts, scores, context, covariates))


def _values(given: Any, names: Sequence[str], what: str) -> list[Any]:
    """Return a value for each name. Where there is one name, the value may stand without an object around it."""
    if not isinstance(given, dict):
        if len(names) > 1:
            raise InputError(f"`{what}` must be an object with the fields {list(names)}.")
        return [_plain(given, what)]
    if missing := [name for name in names if name not in given]:
        raise InputError(f"`{what}` has no field {missing[0]!r}; this fit needs {list(names)}.")
    return [_plain(given[name], f"{what}.{name}") for name in names]


def _plain(value: Any, what: str) -> Any:
    if isinstance(value, dict | list):
        raise InputError(f"`{what}` must be a text, a number or null.")
    return value


def _table(rows: list[list[Any]], names: Sequence[str]) -> pd.DataFrame | None:
    """Return a table of objects, in which no value takes its type from another row."""
    return pd.DataFrame(rows, columns=names, dtype=object) if names else None


RESULTS = ("first_pass", "correction", "prediction", "lower", "upper")

BLANK = "The text is empty, so there is no prediction."
UNREAD = "The row has no score or answer that can be used, so there is no prediction."
FAR = "The text is far from every clean example, so the correction and the interval are guesses."
FAILED = "The server failed on this row, and its log says why."

_PACKAGE = Path(errors.__file__).parent
# What these modules say during a shared pass is found for each row without asking the model again.
_TRACED_FILES = {module.__file__ for module in (details, schema, scorers)}

_log = logging.getLogger(__name__)


class ModelUnavailable(Exception):
    """The model or the embedder fails on any row, as when its server is down."""


@dataclass(frozen=True)
class Request:
    """What one client asked."""

    rows: Sequence[Any]
    level: float
    explain: bool


@dataclass
class _Answer:
    """What is known of one row so far."""

    numbers: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


_Task = tuple[Query, _Answer]


class Predictor:
    """Answers requests from a fit. Python's warnings are global, so only one thread may call it at a time."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._reported: set[tuple[str, int]] = set()
        self.fields = Fields(steps)
        self.terms = [name for name in steps.columns(explain=True) if name.startswith(TERM_PREFIX)]

    def __call__(self, requests: Sequence[Request]) -> list[list[dict[str, Any]]]:
        """Return the results of each request's rows. Requests with the same level share a pass."""
        answers = [[_Answer() for _ in request.rows] for request in requests]
        tasks_by_level: dict[float, list[_Task]] = {}
        for request, its_answers in zip(requests, answers, strict=True):
            tasks_by_level.setdefault(request.level, []).extend(self._tasks(request, its_answers))
        for level, tasks in tasks_by_level.items():
            self._predict(self._screen(tasks), level)
        return [
            [self._as_json(answer, request.explain) for answer in its_answers]
            for request, its_answers in zip(requests, answers, strict=True)
        ]

    def _tasks(self, request: Request, answers: Sequence[_Answer]) -> Iterator[_Task]:
        """Yield the rows that have the right shape, and tell the others what is wrong."""
        for position, (row, answer) in enumerate(zip(request.rows, answers, strict=True)):
            try:
                yield self.fields.query(row, position), answer
            except InputError as error:
                answer.warnings.append(str(error))

    def _screen(self, tasks: list[_Task]) -> list[_Task]:
        """Return the rows that can be read, and give each the warnings about its values. No model is asked."""
        if not tasks:
            return []
        with _listening() as heard:
            rows = self.fields.rows([query for query, _ in tasks])
            if self.fields.judges:
                self._steps.scorer.score(rows)
        if not (heard.warnings or heard.error):
            return tasks
        if len(tasks) > 1:
            middle = len(tasks) // 2
            return self._screen(tasks[:middle]) + self._screen(tasks[middle:])
        [(_, answer)] = tasks
        answer.warnings += heard.messages()
        return [] if heard.error else tasks

    def _predict(self, tasks: list[_Task], level: float) -> None:
        """Predict the rows together. If the model or the embedder objects to any, predict each by itself."""
        if not tasks:
            return
        with _listening() as heard:
            rows = self.fields.rows([query for query, _ in tasks])
            table = self._steps.details(rows, level, True, set())
        heard.forget(_TRACED_FILES)
        if heard.error:
            self._check_model()
        if len(tasks) > 1 and (heard.warnings or heard.error):
            for warning in heard.warnings:
                self._report(warning)
            for task in tasks:
                self._predict([task], level)
            return
        for _, answer in tasks:
            answer.warnings += heard.messages()
        if heard.error:
            return
        for (_, answer), values, is_blank in zip(tasks, table.to_numpy(dtype=float), rows.blank, strict=True):
            answer.numbers = dict(zip(table.columns, values.tolist(), strict=True))
            answer.warnings += [BLANK] if is_blank else self._warnings_about(answer.numbers, level)

    def _check_model(self) -> None:
        """Tell a bad row from a model that is down, by reading a fixed text."""
        with _listening() as heard:
            self._steps.read(self._steps.fixed_rows.take(np.arange(1)))
        if heard.error:
            _log.error("Error: %s", heard.error)
            raise ModelUnavailable

    def _report(self, warning: WarningMessage) -> None:
        """Log the first warning from each line of the package, since some are not given a second time."""
        if (source := (warning.filename, warning.lineno)) not in self._reported:
            self._reported.add(source)
            _log.warning("Warning: %s", warning.message)

    def _warnings_about(self, numbers: dict[str, float], level: float) -> list[str]:
        """Return the warnings that follow from one row's results."""
        if math.isnan(numbers["prediction"]):
            return [UNREAD]
        steps = self._steps
        assert steps.examples and steps.fit
        is_far, is_shortened = (numbers[flag] == 1 for flag in FLAGS)
        with _listening() as heard:
            details.warn_of_fit(len(steps.examples.rows), level, set())
            details.warn_of_mass(np.array([numbers["numeric_mass"]]), set())
            details.warn_of_reach(steps.fit, np.array([[numbers["first_pass"]]]), set())
            details.warn_of_shortening(int(is_shortened), steps.model.window)
        return heard.messages() + [FAR] * is_far

    def _as_json(self, answer: _Answer, explain: bool) -> dict[str, Any]:
        names = [*RESULTS, *self.terms] if explain else RESULTS
        numbers = {name: answer.numbers.get(name, math.nan) for name in names}
        results = {name: number if math.isfinite(number) else None for name, number in numbers.items()}
        return {**results, "warnings": list(dict.fromkeys(answer.warnings))}


@dataclass
class _Heard:
    """The package's warnings during a call, and the error that ended it, if any."""

    warnings: list[WarningMessage] = field(default_factory=list)
    error: str | None = None

    def forget(self, files: Collection[str | None]) -> None:
        self.warnings = [warning for warning in self.warnings if warning.filename not in files]

    def messages(self) -> list[str]:
        return [*(str(warning.message) for warning in self.warnings), *filter(None, [self.error])]


@contextmanager
def _listening() -> Iterator[_Heard]:
    """Collect what the package says. Only a mistake is put into words for a client, and a crash is logged."""
    heard = _Heard()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            yield heard
        except InputError as error:
            heard.error = str(error)
        except Exception:
            _log.exception("A prediction failed.")
            heard.error = FAILED
    heard.warnings = [one for one in caught if one.category is UserWarning and _PACKAGE in Path(one.filename).parents]
