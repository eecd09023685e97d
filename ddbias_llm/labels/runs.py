"""Repeated runs of a judge on one answer, which are rows that count as one.

A system that was sampled several times may also repeat an answer, and then the repeats are part of its mean. Such a
system shows itself by giving different answers to some question, and its rows stay as they are.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from ddbias_llm.data.replies import ClassReader, ReplyReader
from ddbias_llm.data.tables import Table
from ddbias_llm.data.tables.table import header_key
from ddbias_llm.labels.columns import SheetColumns, as_keys, key_codes
from ddbias_llm.learner import Indices


@dataclass(frozen=True)
class Runs:
    """Which rows of a table judge the same answer. The answers are numbered in the order of their first rows."""

    answers: Indices  # [rows]

    @classmethod
    def find(cls, table: Table, columns: SheetColumns) -> Self:
        """Find the rows in which one system gives the same text to the same question."""
        each, asked = np.arange(len(table.cells)), list(filter(None, [columns.context, columns.group]))
        if not (asked and columns.texts):
            return cls(each)
        has_question = np.any([as_keys(table, name) != "" for name in asked], axis=0)
        questions = key_codes(table, [*asked, *columns.covariates, *filter(None, [columns.by])])
        rows = pd.DataFrame({"system": key_codes(table, columns.systems), "question": questions})
        rows["question"] = rows["question"].where(has_question, -1 - each)
        if not rows.duplicated().any():
            return cls(each)
        rows["text"] = key_codes(table, list(columns.texts.values()))
        texts_per_question = rows.groupby(["system", "question"])["text"].transform("nunique")
        is_sampled = texts_per_question.groupby(rows["system"]).transform("max") > 1
        rows["apart"] = np.where(is_sampled | _have_stand_in_texts(rows), each, -1)
        return cls(rows.groupby(list(rows), sort=False).ngroup().to_numpy())

    @cached_property
    def firsts(self) -> Indices:
        """The position of each answer's first row."""
        return np.unique(self.answers, return_index=True)[1]

    @property
    def repeats(self) -> int:
        """How many rows are further runs."""
        return len(self.answers) - len(self.firsts)

    def merged(self, table: Table, columns: SheetColumns, reader: ReplyReader) -> Table:
        """Return a row for each answer, with the mean of its readable scores, or with its commonest class."""
        cells = table.cells.iloc[self.firsts].copy()
        for name in columns.scores:
            given, values = (
                score_cells(table, name, reader).to_numpy(object),
                self._values(table, columns, name, reader),
            )
            if _holds_classes(name, reader):
                votes = values.groupby([self.answers, values.fillna(-1)]).transform("count")
                scores = given[votes.groupby(self.answers).idxmax()]
            else:
                by_answer = values.groupby(self.answers)
                scores = np.where(
                    (by_answer.size() > 1) & (by_answer.count() > 0), by_answer.mean(), given[self.firsts]
                )
            header = table.cells.columns[table.position(name)] if table.has(name) else name
            cells[header] = pd.Series(scores, cells.index, object).infer_objects()
        return replace(table, cells=cells, originals=None)

    def disagreeing(self, table: Table, columns: SheetColumns, reader: ReplyReader) -> pd.DataFrame:
        """List the answers whose runs of the first judge differ, under their first rows' index, the worst first.

        The `spread` is the highest score less the lowest or, for classes, the share of runs outside the commonest.
        """
        found = pd.DataFrame({"rows": [], "scores": [], "spread": []})
        if not (self.repeats and columns.scores):
            return found
        name = columns.scores[0]
        values = self._values(table, columns, name, reader)
        rows = pd.DataFrame({"rows": table.cells.index, "scores": values, "answer": self.answers}).dropna()
        rows = rows[rows.groupby("answer")["scores"].transform("nunique") > 1]
        if rows.empty:
            return found
        found = rows.groupby("answer").agg(pd.Series.tolist)
        if _holds_classes(name, reader):
            class_of = {value: word for word, value in reversed(reader.words)}
            found["spread"] = [1 - max(map(runs.count, runs)) / len(runs) for runs in found["scores"]]
            found["scores"] = [[class_of[value] for value in runs] for runs in found["scores"]]
        else:
            found["spread"] = [max(runs) - min(runs) for runs in found["scores"]]
        first_rows = Table(table.path, table.cells.iloc[self.firsts[found.index]])
        for shown in (*columns.systems, *columns.shown):
            found[f"{shown} (sheet)" if shown in found else shown] = first_rows.column(shown).to_numpy()
        return found.set_axis(first_rows.cells.index).sort_values("spread", ascending=False, kind="stable")

    def _values(self, table: Table, columns: SheetColumns, name: str, reader: ReplyReader) -> pd.Series:
        """Read a judge's scores. One that is off the scale, such as a -1 for a failure, is missing."""
        cells = score_cells(table, name, reader)
        if not _holds_classes(name, reader):
            if isinstance(reader, ClassReader):
                reader = ReplyReader()  # The column holds probabilities.
            elif name != columns.scores[0]:
                reader = reader.on_any_scale()
        values = pd.Series(reader.column(cells))
        return values.where(values.between(reader.low, reader.high))


def score_cells(table: Table, name: str, reader: ReplyReader) -> pd.Series:
    """Return a judge's column, with numerals as numbers. A class such as 01 is a name, and stays as it is."""
    if _holds_classes(name, reader):
        return table.cells_of(name)
    return table.answers(name, choices=[word for word, _ in reader.words])


def _holds_classes(name: str, reader: ReplyReader) -> bool:
    """Say whether a column has classes. One that is named after a class has its probabilities."""
    return isinstance(reader, ClassReader) and header_key(name) not in {header_key(word) for word, _ in reader.words}


def _have_stand_in_texts(rows: pd.DataFrame) -> pd.Series:
    """Mark the rows whose texts are no answers, since they depend on the system alone, or on the question alone."""
    by_system, by_question = rows.groupby("system"), rows.groupby("question")
    is_constant = (by_system["text"].transform("nunique") == 1) & (by_system["question"].transform("nunique") > 1)
    is_shared = by_question["system"].nunique() > 1
    return is_constant | bool(is_shared.all() and (by_question["text"].nunique() == 1).all())
