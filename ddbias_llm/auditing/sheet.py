"""A sheet of judged rows, a few of them labelled: its systems, groups and labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from ddbias_llm.auditing.scored import SheetRows
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import as_text
from ddbias_llm.data.tables import Table
from ddbias_llm.errors import InputError
from ddbias_llm.findings import Finding
from ddbias_llm.labels.arguments import StackedTable
from ddbias_llm.labels.columns import SheetColumns, as_keys, check_slices, read_slices, read_systems, strata_of
from ddbias_llm.labels.ratings import Ratings, read_ratings
from ddbias_llm.labels.runs import Runs
from ddbias_llm.learner import Array, Indices
from ddbias_llm.stats.raters import assess_raters

MAX_SYSTEMS = 200
FEW_ROWS = 5  # that a system may well give to one question
MANY_ANSWERS = 1.5  # on average, of one system in one group
ENOUGH_REPEATS = 10  # of answers, to see how far their scores agree
WORST_RUNS_NAMED = 5
UNLIKE = 0.5  # of the scores' variance


@dataclass(frozen=True)
class Sheet:
    """Its rows are answers. Where the judge was run on one several times, several of the user's rows are one here."""

    table: Table
    columns: SheetColumns
    ratings: Ratings
    filled_sheets: Sequence[Table]  # the blind sheets from which some of those came
    systems: Indices  # [rows, sides], as codes
    system_names: list[Any]
    groups: Indices
    whole: Table  # as the user gave it
    runs: Runs  # which lead from its rows to these
    disagreeing_runs: pd.DataFrame

    @classmethod
    def of(
        cls,
        table: Table,
        columns: SheetColumns,
        reader: ReplyReader,
        filled_sheets: Sequence[Table] = (),
        score_reader: Callable[[], ReplyReader] | None = None,
        must_be_certain: bool = False,
    ) -> Self:
        """Read a table's systems, groups and labels. `reader` turns a label into a number.

        `score_reader` gives the reader for the scores of repeated runs, if that is another one.
        """
        if not len(table.cells):
            raise InputError(f"{table.path} has no rows.")
        systems, names = read_systems(table, columns.systems)
        if len(names) > MAX_SYSTEMS:
            raise InputError(
                f"{columns.systems[0]!r} names {len(names):,} different systems; the limit is {MAX_SYSTEMS}."
            )
        check_slices(table, columns.by, len(names))
        runs = Runs.find(table, columns)
        ratings = read_ratings(table, columns, reader, filled_sheets, strata_of(systems), must_be_certain, runs)
        of_scores = score_reader() if score_reader and runs.repeats and columns.scores else reader
        merged = runs.merged(table, columns, of_scores) if runs.repeats else table
        disagreeing = runs.disagreeing(table, columns, of_scores)
        notes = [*ratings.notes, *(table.notes if isinstance(table, StackedTable) else ())]
        ratings = replace(ratings, notes=[*notes, *_notes_on_runs(runs, disagreeing)])
        described = systems[runs.firsts], names, _codes(merged, columns.group)
        return cls(merged, columns, ratings, filled_sheets, *described, table, runs, disagreeing)

    def __len__(self) -> int:
        return len(self.systems)

    @property
    def has_joined_labels(self) -> bool:
        return bool(self.filled_sheets)

    @property
    def labels(self) -> Array:
        """Each row's mean over its raters, which is NaN in most rows."""
        return self.ratings.table.mean(axis=1).to_numpy(float)

    @property
    def clusters(self) -> Indices:
        """Codes for the rows that are alike: their groups, or failing those their contexts."""
        return self.groups if self.columns.group else _codes(self.table, self.columns.context)

    @property
    def slices(self) -> pd.Categorical | None:
        return None if self.columns.by is None else read_slices(self.table, self.columns.by)

    @property
    def has_questions(self) -> bool:
        """Whether a column says which question the rows answer."""
        names = filter(None, [self.columns.context, self.columns.group])
        return any((self.table.column(name).str.strip() != "").any() for name in names)

    @property
    def questions(self) -> Indices:
        """The clusters, unless they hold all of some system's rows in one, which would say nothing of its spread."""
        clusters = self.clusters
        by_system = pd.Series(np.repeat(clusters, self.systems.shape[1])).groupby(self.systems.ravel())
        is_in_one = (by_system.nunique() == 1) & (by_system.size() > FEW_ROWS)
        return np.arange(len(self)) if is_in_one.any() else clusters

    @property
    def answers(self) -> Indices:
        """Codes for the rows that give the same answer to the same question. A row without a text is like no other."""
        columns, unrelated = self.columns, np.arange(len(self))
        if not (columns.texts and (columns.context or columns.group)):
            return unrelated
        names = filter(None, [columns.context, columns.group, *columns.texts.values()])
        codes = pd.DataFrame({name: _codes(self.table, name) for name in names})
        answers = codes.groupby(list(codes), sort=False).ngroup()
        # A group in which a system gives many different answers is no one question, and "Yes" may mean anything in it.
        answers_in_cell = answers.groupby([self.systems[:, 0], self.groups]).nunique()
        return answers.to_numpy() if columns.context or answers_in_cell.mean() < MANY_ANSWERS else unrelated

    def rows(self, scores: Array, label_range: tuple[float, float]) -> SheetRows:
        """Return the rows with labels net of the raters' offsets. The judge's `scores` help to tell a suspect rater."""
        ratings, raters = self.ratings.table.to_numpy(float), list(self.ratings.table)
        checks, offsets = assess_raters(ratings, scores, self.systems, strata_of(self.systems), label_range)
        codes = self.systems, self.groups, self.questions, _unless_unlike(self.answers, scores)
        return SheetRows(
            ratings,
            raters,
            offsets.labels,
            offsets.loadings,
            *codes,
            self.slices,
            suspect_raters=list(checks.suspects),
            pools=self.ratings.pools,
            has_questions=self.has_questions,
        )

    def inputs(self, covariate_kinds: Mapping[str, str] | None = None) -> dict[str, Any]:
        """Return the rows' `texts`, `scores`, `context` and `covariates`. A fit says how each covariate is read."""
        inputs = replace(self.columns, kinds=covariate_kinds or {}).arguments(self.table)
        if column := self.columns.system_covariate:
            names = np.array([as_text(name) for name in self.system_names], dtype=object)
            covariates = pd.DataFrame(inputs["covariates"], self.table.cells.index)
            covariates[column] = names[self.systems[:, 0]]
            inputs["covariates"] = covariates
        return inputs

    def with_results(self, details: pd.DataFrame, labels: Mapping[str, Any]) -> pd.DataFrame:
        """Return the user's table with these columns of `labels` and the `details`, each run with its answer's.

        A column that has the name of one of the details gets `_before` added.
        """
        answers = self.runs.answers
        cells = self.whole.cells.assign(**{name: np.asarray(values)[answers] for name, values in labels.items()})
        renamed = cells.rename(columns={name: f"{name}_before" for name in details})
        return pd.concat([renamed, details.iloc[answers].set_axis(cells.index)], axis=1)

    def with_users_positions(self, listed: pd.DataFrame) -> pd.DataFrame:
        """Turn a list's column `position` into positions in the user's table."""
        return listed.assign(position=self.runs.firsts[listed["position"].to_numpy(int)])


def _notes_on_runs(runs: Runs, disagreeing: pd.DataFrame) -> list[Finding]:
    notes = [Finding.of("repeated runs", rows=runs.repeats)] if runs.repeats else []
    if len(disagreeing):
        worst = "; ".join(
            f"rows {', '.join(map(str, rows))} ({', '.join(map(_as_shown, scores))})"
            for rows, scores in disagreeing[["rows", "scores"]][:WORST_RUNS_NAMED].to_numpy()
        )
        total = int((np.bincount(runs.answers) > 1).sum())
        notes.append(Finding.of("runs disagree", count=len(disagreeing), total=total, worst=worst))
    return notes


def _as_shown(score: float | str) -> str:
    return score if isinstance(score, str) else f"{score:g}"


def _unless_unlike(answers: Indices, scores: Array) -> Indices:
    """Equal texts whose scores differ about as much as any do only stand in for the answers, and share nothing."""
    by_answer = pd.Series(scores).groupby(answers)
    repeats = (by_answer.count() - 1).clip(lower=0)
    if repeats.sum() < ENOUGH_REPEATS:
        return answers
    variance_within = (by_answer.var() * repeats).sum() / repeats.sum()
    return np.arange(len(answers)) if variance_within > UNLIKE * np.nanvar(scores) else answers


def _codes(table: Table, column: str | None) -> Indices:
    """Give equal codes to the rows that have equal values. A row without a value is related to no other."""
    positions = np.arange(len(table.cells))
    if column is None:
        return positions
    values = as_keys(table, column)
    shared_codes = pd.factorize(values)[0]
    return pd.factorize(np.where(values == "", -1 - positions, shared_codes))[0]
