"""A request's rows, which may hold any JSON, as the pipeline's `Rows`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ddbias_llm.data.rows import Rows
from ddbias_llm.errors import InputError
from ddbias_llm.steps.steps import Steps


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
