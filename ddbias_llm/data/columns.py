"""The columns of a row besides its texts: which ones a fit has (`Schema`), and where a table holds them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from ddbias_llm.data.answers import Classes
from ddbias_llm.data.proxy import MAX_CODES
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import STOCK_COPIES, Rows, as_numbers, as_text, numbers_in, unread
from ddbias_llm.data.scores import Conversion
from ddbias_llm.data.tables.table import Table
from ddbias_llm.errors import InputError
from ddbias_llm.findings import Diagnostic, about_rows

Kind = Literal["number", "category", "code"]  # A code is both: a whole number with few values.

PROBABILITY_PREFIX = "probability_"  # of the column of each class in results, which may be given as scores again
MIN_COLUMNS_OF_CLASSES = 2  # A lone column that is named like a class is a judge's.
ROUNDING = 1e-6  # by which a probability may pass 1
_OTHER_WORDS = "choices (--choices) names words that have an order, and classes (--classes) those that have none. "


@dataclass(frozen=True)
class Schema:
    """The columns that a fit has besides the texts. Every later row must have the same."""

    judges: Sequence[str] = ()  # the columns of scores
    context: bool = False
    covariates: Mapping[str, Kind] = field(default_factory=dict)
    numeric_fields: Sequence[int] = ()  # the positions of the prompt's fields that hold numbers
    stock_texts: Sequence[int] = ()  # the digests of the texts that several clean examples have
    stand_ins: Sequence[Conversion] = ()  # for each further judge; without any, their scores stand in as they are
    probabilities: int = 0  # how many of the first columns of scores hold the probabilities of classes, in their order

    @classmethod
    def of(cls, clean: Rows) -> Self:
        """Find the columns of the clean examples, and the kind of each."""
        covariates = (
            {} if clean.covariates is None else {name: kind_of_covariate(own) for name, own in clean.covariates.items()}
        )
        fields = [[value for value in field if value.strip()] for field in zip(*clean.texts, strict=True)]
        numeric = [number for number, values in enumerate(fields) if values and np.isfinite(numbers_in(values)).all()]
        digests, counts = np.unique(clean.text_digests, return_counts=True)
        judges = [] if clean.scores is None else list(clean.scores)
        return cls(judges, clean.context is not None, covariates, numeric, digests[counts >= STOCK_COPIES].tolist())

    def with_probabilities(self, scores: pd.DataFrame, classes: Classes) -> Self:
        """Find the columns of the clean examples' `scores` that hold the classes' probabilities, and put those first.

        They are named after the classes. Columns without names are in the order in which the classes were listed.
        """
        names = {name: classes.read(name.removeprefix(PROBABILITY_PREFIX)) for name in scores}
        if list(scores) == [str(position) for position in range(scores.shape[1])]:
            numbers = scores.apply(numbers_in).dropna()
            are_answers = (numbers % 1 == 0).all(axis=None) and not (numbers.sum(axis=1) == 1).all()
            if scores.shape[1] != len(classes.names) or numbers.empty or are_answers:
                return self
            if None in names.values():
                names = {name: classes.names.index(own) for name, own in zip(scores, classes.listed, strict=True)}
        column_of = {position: name for name, position in names.items() if position is not None}
        if len(column_of) < MIN_COLUMNS_OF_CLASSES:
            return self
        if missing := [name for position, name in enumerate(classes.names) if position not in column_of]:
            raise InputError(f"The scores have a column of probabilities for some classes, but not for {missing[0]!r}.")
        own = [column_of[position] for position in sorted(column_of)]
        return replace(self, judges=[*own, *(name for name in scores if name not in own)], probabilities=len(own))

    @property
    def further_judges(self) -> Sequence[str]:
        """The columns of scores that are no part of the first pass."""
        return self.judges[max(self.probabilities, 1) :]

    def conform(self, rows: Rows, reader: ReplyReader) -> tuple[Rows, list[Diagnostic]]:
        """Give the rows their columns in the fit's order and kinds. The `reader` reads the judges' replies."""
        _check_given("scores", "--score-column", bool(self.judges), rows.scores is not None)
        _check_given("context", "--context-column", self.context, rows.context is not None)
        _check_given("covariates", "--covariate", bool(self.covariates), rows.covariates is not None)
        diagnostics: list[Diagnostic] = []
        if rows.scores is not None:
            given = _matched(rows.scores, self.judges, "scores")
            scores, diagnostics = _read_scores(given.iloc[:, self.probabilities :], reader)
            if self.probabilities:
                probabilities, unreadable = _read_probabilities(given.iloc[:, : self.probabilities])
                scores, diagnostics = pd.concat([probabilities, scores], axis=1), unreadable + diagnostics
            rows = replace(rows, scores=scores)
        if rows.covariates is not None:
            given = _matched(rows.covariates, list(self.covariates), "covariates")
            columns = {
                name: [as_text(value).strip() for value in given[name]]
                if kind == "category"
                else as_numbers(given[name], f"covariate {name!r}")
                for name, kind in self.covariates.items()
            }
            rows = replace(rows, covariates=pd.DataFrame(columns))
        return rows, diagnostics


def diagnose_covariates(clean: Rows) -> list[Diagnostic]:
    """Report each covariate of the clean examples that is like an id."""
    found = []
    for name, column in () if clean.covariates is None else clean.covariates.items():
        if kind_of_covariate(column) == "category" and column.map(as_text).nunique() == len(column) > MAX_CODES:
            words = f"The covariate {name!r} is a different text in every row, like an id, so it says nothing."
            found.append(Diagnostic("covariate like an id", words))
    return found


def kind_of_covariate(column: pd.Series) -> Kind:
    """Return a covariate's kind. It goes by the type, so that codes such as postal ones can be passed as text."""
    numeric = ("integer", "floating", "mixed-integer-float", "decimal")
    if pd.api.types.infer_dtype(column) in numeric:
        values = column.dropna().astype(float)
        return "code" if 2 < values.nunique() <= MAX_CODES and (values % 1 == 0).all() else "number"
    return "category"


def _read_scores(scores: pd.DataFrame, reader: ReplyReader) -> tuple[pd.DataFrame, list[Diagnostic]]:
    """Return the number in each judge's replies, which is NaN where there is none, and report those that have none."""
    columns, diagnostics = np.empty(scores.shape, order="F"), []
    for position, (name, replies) in enumerate(scores.items()):
        columns[:, position] = numbers = reader.column(replies)
        if np.isnan(numbers).any():
            lost = unread(replies, numbers)
            whose = f" of {name!r}" if scores.shape[1] > 1 else ""
            words = (
                f"The score{whose} cannot be read in {{rows}}, and counts as missing: "
                f"{{quote}} has no answer, two different ones, or one that is not {reader}. "
                f"{_OTHER_WORDS * (not reader.words)}score_pattern (--score-pattern) finds an answer in another form."
            )
            quotes = tuple(f"{reply!r:.60}" for reply in lost.to_numpy())
            diagnostics += about_rows("unreadable score", words, lost.index, quotes=quotes)
        reader = reader.on_any_scale()  # Further judges may be on any scale.
    return pd.DataFrame(columns, scores.index, scores.columns, copy=False), diagnostics


def _read_probabilities(table: pd.DataFrame) -> tuple[pd.DataFrame, list[Diagnostic]]:
    """Scale each row's probabilities to a sum of one. A row in which any is no probability is missing, and reported."""
    columns = [own if pd.api.types.is_float_dtype(own) else numbers_in(own) for _, own in table.items()]
    numbers = np.array(columns, dtype=float).T
    is_read = ((numbers >= 0) & (numbers <= 1 + ROUNDING)).all(1) & numbers.any(1)
    numbers /= np.where(is_read, numbers.sum(1), np.nan)[:, None]
    lost = table[~is_read].dropna(how="all")
    words = (
        "The probabilities cannot be read in {rows}, and count as missing: each class needs a number from 0 to 1, "
        "and one such row has {quote}. Divide percentages by 100, and take the softmax of logits."
    )
    quotes = tuple(f"{row.tolist()!r:.60}" for row in lost.to_numpy())
    diagnostics = about_rows("unreadable score", words, lost.index, quotes=quotes)
    return pd.DataFrame(numbers, table.index, table.columns, copy=False), diagnostics


def _check_given(what: str, flag: str, fitted: bool, given: bool) -> None:
    if fitted and not given:
        raise InputError(f"This pipeline was fitted with {what}, so it needs them here too: {what} ({flag}).")
    if given and not fitted:
        raise InputError(f"To give {what} ({flag}), use a pipeline that was fitted with the clean examples' {what}.")


def _matched(table: pd.DataFrame, names: Sequence[str], what: str) -> pd.DataFrame:
    """Return the columns with these `names`, or by position where either side has none. A lone judge may have any."""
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


@dataclass(frozen=True)
class InputColumns:
    """Which of a table's columns a prediction takes, and how each is read."""

    texts: Mapping[str, str]  # the column that fills each field of the prompt
    scores: Sequence[str] = ()
    context: str | None = None
    covariates: Sequence[str] = ()
    kinds: Mapping[str, str] = field(default_factory=dict)  # of the covariates in a fit; else their cells decide
    words: Sequence[str] = ()  # the legal answers, of which one may look like a missing value

    @property
    def names(self) -> list[str]:
        return [*self.texts.values(), *self.scores, *filter(None, [self.context]), *self.covariates]

    @property
    def numeric(self) -> list[str]:
        return [*self.scores, *(name for name in self.covariates if self.kinds.get(name, "category") != "category")]

    def arguments(self, table: Table, marks: Mapping[str, set[str]] | None = None) -> dict[str, Any]:
        """Return the arguments of `predict`. A part of a file needs the whole file's notations of numbers (`marks`)."""
        answers = partial(table.answers, choices=self.words)
        numbers = {
            name: (answers if name in self.scores else table.numbers)(name, marks[name] if marks else None)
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
