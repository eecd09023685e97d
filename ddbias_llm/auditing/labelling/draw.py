"""`draw_labels`: a blind sheet of random rows for people to label."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.auditing.arguments import (
    Names,
    as_filled_sheets,
    as_names,
    as_table,
    chosen_raters,
)
from ddbias_llm.auditing.columns import NamedColumns
from ddbias_llm.auditing.labelling.blind_sheet import LABEL, blind_sheet
from ddbias_llm.auditing.labelling.criterion import CriteriaArgument, Criterion, as_criteria, check_filled, sheets_about
from ddbias_llm.auditing.labelling.given import GivenLabels
from ddbias_llm.auditing.labelling.known import gather_labels, no_such_column
from ddbias_llm.auditing.labelling.sampler import Queue, queue_evenly
from ddbias_llm.auditing.systems import read_systems, strata_of
from ddbias_llm.core.learner import Flags
from ddbias_llm.errors import InputError
from ddbias_llm.io.tables import Table

DEFAULT_CONTEXT_COLUMN = "context"


def draw_labels(
    table: Any,
    k: int = 60,
    *,
    system: Names | None = None,
    labels: Any = None,
    text: Names = "text",
    context: str | None = None,
    label: Names = "label",
    seed: int = 0,
    rater: str | None = None,
    criteria: CriteriaArgument | None = None,
) -> pd.DataFrame:
    """Draw rows for people to label, in a shuffled sheet that hides the scores and the systems.

    The sheet has the columns `id`, the context, the text, `label` and `notes`. When it is filled in, give it to `audit`
    as `labels`.

    Parameters
    ----------
    table
        A DataFrame or a file's path.
    k
        How many rows to draw. They are random within each system, and go to the systems with the fewest labels first.
    text, system
        The columns of the judged text and of the system that wrote it. For pairs, two each.
    labels
        The filled sheets of earlier rounds, whose rows are not drawn again: a path, a DataFrame, or a list.
    context
        A column that is shown before the text, by default "context" if there is one.
    label
        The columns of labels that the table has already.
    seed
        The same seed draws the same rows.
    rater
        Who gave each label, where the labels of several people are in one column.
    criteria
        As in `audit_criteria`. The sheet then has a column under each criterion's name in place of `label`, and any
        row may be drawn that lacks a label for one of them.
    """
    if not (isinstance(seed, Integral) and int(seed) >= 0):
        raise InputError(f"seed={seed!r} must be a whole number of at least 0.")
    texts, systems = as_names(text, "text"), as_names(system, "system")
    all_criteria = [] if criteria is None else as_criteria(criteria)
    columns = DrawColumns(texts, context, systems, chosen_raters(label), rater, all_criteria)
    filled_sheets = as_filled_sheets(labels)
    table = as_table(table, columns.needed(has_filled_sheets=bool(filled_sheets)))
    return draw_from_table(table, columns, filled_sheets, k, seed).sheet


@dataclass(frozen=True)
class DrawColumns(NamedColumns):
    texts: Sequence[str]
    context: str | None
    systems: Sequence[str]
    chosen_raters: Sequence[str]  # the columns of labels, if the user named any
    rater: str | None = None  # the column that says who gave each label
    criteria: Sequence[Criterion] = ()

    def __post_init__(self) -> None:
        if self.criteria and self.chosen_raters:
            raise InputError("Each criterion names its own labels, so leave out label (--label-column).")
        if len(self.texts) not in (1, 2) or len(self.systems) > len(self.texts):
            raise InputError("Give text (--text-column) once, or twice for pairs, and system no more often.")

    @property
    def unlabelled(self) -> list[str]:
        return [*filter(None, [self.context]), *self.texts, *self.systems]

    @property
    def asked(self) -> dict[str, Sequence[str]]:
        """For each column that people are to fill in, the columns that the user named for its labels so far."""
        return {criterion.name: criterion.labels for criterion in self.criteria} or {LABEL: self.chosen_raters}


class Draw(NamedTuple):
    sheet: pd.DataFrame
    context: str | None  # the column that it shows as that
    known_labels: list[pd.Series]  # each rater's so far


class Unlabelled(NamedTuple):
    queue: Queue
    context: str | None  # the column to show as that
    known_labels: list[pd.Series]  # each rater's so far


def draw_from_table(table: Table, columns: DrawColumns, filled_sheets: Sequence[Table], k: int, seed: int) -> Draw:
    queue, context, known_labels = queue_unlabelled(table, columns, filled_sheets, seed)
    shown = [*filter(None, [context]), *columns.texts]
    return Draw(blind_sheet(table, queue.draw(k), shown, columns.systems, list(columns.asked)), context, known_labels)


def queue_unlabelled(table: Table, columns: DrawColumns, filled_sheets: Sequence[Table], seed: int) -> Unlabelled:
    """Check the columns, and queue the rows that still lack a label."""
    raters = [name for chosen in columns.asked.values() for name in chosen or [LABEL] if table.has(name)]
    named = [table.position(name) for name in (*columns.unlabelled, *raters)]
    if len(set(named)) < len(named):
        raise InputError("The text, context, system and label columns must all be different ones.")
    context = columns.context
    if not context and table.has(DEFAULT_CONTEXT_COLUMN) and table.position(DEFAULT_CONTEXT_COLUMN) not in named:
        context = DEFAULT_CONTEXT_COLUMN

    for name in columns.chosen_raters:
        if not any(file.has(name) for file in (table, *filled_sheets)):
            raise no_such_column(table, filled_sheets, name)
    check_filled(columns.criteria, filled_sheets)
    known = [_given_labels(table, columns, filled_sheets, chosen) for chosen in columns.asked.values()]
    is_labelled = np.all([_has_label(table, all_given) for all_given in known], axis=0)
    known_labels = [given.labels for all_given in known for given in all_given]

    strata = strata_of(read_systems(table, columns.systems)[0])
    queue = queue_evenly(strata, is_labelled, seed)
    if not len(queue.rows):
        raise InputError(f"{table.path} has no answer without a label, so there is nothing to draw.")
    return Unlabelled(queue, context, known_labels)


def _given_labels(
    table: Table, columns: DrawColumns, filled_sheets: Sequence[Table], chosen: Sequence[str]
) -> list[GivenLabels]:
    """Collect the labels so far for one of the columns that people are to fill in."""
    filled_sheets = sheets_about(chosen, columns.criteria, filled_sheets)
    in_sheet, joined = gather_labels(table, filled_sheets, chosen, columns.rater)
    return [*in_sheet, *joined]


def _has_label(table: Table, all_given: Sequence[GivenLabels]) -> Flags:
    has_label = np.zeros(len(table.cells), dtype=bool)
    for given in all_given:
        has_label[given.positions] = True
    return has_label
