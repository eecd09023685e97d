"""The columns that a fit has besides the text. Every later row must have the same."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from ddbias_llm.data.proxy import MAX_CODES
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import STOCK_COPIES, Rows, as_numbers, as_text, name_rows, numbers_in, unread
from ddbias_llm.data.scores import Conversion
from ddbias_llm.data.tables.table import Table
from ddbias_llm.errors import InputError, warn

Kind = Literal["number", "category", "code"]  # a code is both: a whole number with few values


@dataclass(frozen=True)
class Schema:
    judges: Sequence[str] = ()
    context: bool = False
    covariates: Mapping[str, Kind] = field(default_factory=dict)
    numeric_fields: Sequence[int] = ()  # among the prompt's
    stock_texts: Sequence[int] = ()  # the digests of those that several clean examples have
    stand_ins: Sequence[Conversion] = ()  # for each further judge; without any, their scores stand in as they are

    @classmethod
    def of(cls, clean: Rows) -> Self:
        covariates = {} if clean.covariates is None else {name: _kind(own) for name, own in clean.covariates.items()}
        fields = [[value for value in field if value.strip()] for field in zip(*clean.texts, strict=True)]
        numeric = [number for number, values in enumerate(fields) if values and np.isfinite(numbers_in(values)).all()]
        digests, counts = np.unique(clean.text_digests, return_counts=True)
        judges = [] if clean.scores is None else list(clean.scores)
        return cls(judges, clean.context is not None, covariates, numeric, digests[counts >= STOCK_COPIES].tolist())

    def conform(self, rows: Rows, reader: ReplyReader) -> Rows:
        """With their columns in the fit's order and kinds. The `reader` is that of the first judge's replies."""
        _check_given("scores", "--score-column", bool(self.judges), rows.scores is not None)
        _check_given("context", "--context-column", self.context, rows.context is not None)
        _check_given("covariates", "--covariate", bool(self.covariates), rows.covariates is not None)
        if rows.scores is not None:
            rows = replace(rows, scores=_read(_matched(rows.scores, self.judges, "scores"), reader))
        if rows.covariates is not None:
            given = _matched(rows.covariates, list(self.covariates), "covariates")
            columns = {
                name: [as_text(value).strip() for value in given[name]]
                if kind == "category"
                else as_numbers(given[name], f"covariate {name!r}")
                for name, kind in self.covariates.items()
            }
            rows = replace(rows, covariates=pd.DataFrame(columns))
        return rows


def _kind(column: pd.Series) -> Kind:
    """By its type, so that codes such as postal ones can be passed as text."""
    numeric = ("integer", "floating", "mixed-integer-float", "decimal")
    if pd.api.types.infer_dtype(column) in numeric:
        values = column.dropna().astype(float)
        return "code" if 2 < values.nunique() <= MAX_CODES and (values % 1 == 0).all() else "number"
    if column.map(as_text).nunique() == len(column) > MAX_CODES:
        warn(f"The covariate {column.name!r} is a different text in every row, like an id, so it says nothing.")
    return "category"


def _read(scores: pd.DataFrame, reader: ReplyReader) -> pd.DataFrame:
    columns = {}
    for name, replies in scores.items():
        columns[name] = reader.column(replies)
        if np.isnan(columns[name]).any() and len(lost := unread(replies, columns[name])):
            whose = f" of {name!r}" if scores.shape[1] > 1 else ""
            warn(
                f"The score{whose} cannot be read in {name_rows(lost.index)}, and counts as missing: "
                f"{lost.iloc[0]!r:.60} has no answer, two different ones, or one that is not {reader}. "
                "choices (--choices) names words, and score_pattern (--score-pattern) another form."
            )
        reader = reader.on_any_scale()  # as further judges may be
    return pd.DataFrame(np.stack(list(columns.values())).T, scores.index, scores.columns, copy=False)


def _check_given(what: str, flag: str, fitted: bool, given: bool) -> None:
    if fitted and not given:
        raise InputError(f"This pipeline was fitted with {what}, so it needs them here too: {what} ({flag}).")
    if given and not fitted:
        raise InputError(f"To give {what} ({flag}), use a pipeline that was fitted with the clean examples' {what}.")


def _matched(table: pd.DataFrame, names: Sequence[str], what: str) -> pd.DataFrame:
    """By name, or by position where either side has no names. A single judge's column may have any name."""
    given = table.columns.tolist()
    if given == list(names):
        return table
    if set(names) <= set(given):
        return table[list(names)]
    positions = [str(position) for position in range(len(names))]
    unnamed = positions in (list(names), given) or (what, len(names)) == ("scores", 1)
    if table.shape[1] == len(names) and unnamed:
        return table.set_axis(names, axis=1)
    raise InputError(f"This pipeline was fitted with the {what} {list(names)}, but these are {given}.")


# Which of a table's columns a prediction takes, and how each is read.


@dataclass(frozen=True)
class InputColumns:
    texts: Mapping[str, str]  # the column that fills each field of the prompt
    scores: Sequence[str] = ()
    context: str | None = None
    covariates: Sequence[str] = ()
    kinds: Mapping[str, str] = field(default_factory=dict)  # of the covariates in a fit; else their cells decide

    @property
    def names(self) -> list[str]:
        return [*self.texts.values(), *self.scores, *filter(None, [self.context]), *self.covariates]

    @property
    def numeric(self) -> list[str]:
        return [*self.scores, *(name for name in self.covariates if self.kinds.get(name, "category") != "category")]

    def arguments(self, table: Table, marks: Mapping[str, set[str]] | None = None) -> dict[str, Any]:
        """Those of `predict`. A part of a file needs the notations (`marks`) of the whole's `numeric` columns."""
        numbers = {
            name: (table.answers if name in self.scores else table.numbers)(name, marks[name] if marks else None)
            for name in self.numeric
        }
        covariates = {
            name: numbers.get(name, table.column(name)) if self.kinds else table.values([name])[name]
            for name in self.covariates
        }
        return {
            "texts": table.texts(self.texts),
            "scores": pd.DataFrame({name: numbers[name] for name in self.scores}) if self.scores else None,
            "context": table.column(self.context) if self.context else None,
            "covariates": pd.DataFrame(covariates) if covariates else None,
        }
