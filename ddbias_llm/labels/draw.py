"""Drawing rows for people to label. Every draw, for an audit, a decision or the page, is a `Draw` from a `Queue`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ddbias_llm.data.replies import ClassReader, ReplyReader
from ddbias_llm.data.tables import Table
from ddbias_llm.data.tables.table import header_key
from ddbias_llm.errors import InputError, check_count, warn
from ddbias_llm.labels.arguments import Names, as_filled_sheets, as_names, as_table, chosen_raters
from ddbias_llm.labels.blind_sheet import DRAW, ID, LABEL, NOTES, label_reader, shown_header
from ddbias_llm.labels.columns import SheetColumns, read_systems, strata_of
from ddbias_llm.labels.criteria import CriteriaArgument, as_criteria, check_filled, sheets_about
from ddbias_llm.labels.ids import make_ids
from ddbias_llm.labels.join import Request, join_labels, no_such_column
from ddbias_llm.labels.record import MAX_POOLS, Mark, Record, ShownRows, Task, record_pools, with_copies
from ddbias_llm.labels.runs import Runs
from ddbias_llm.learner import Array, Flags, Indices

PLACE = "where"  # the column that says which row is meant, where a sheet has no texts

Need = Callable[[Indices, Indices], Array]  # It takes some strata, and how many further labels each has by then.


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
    scale: tuple[float, float] | None = None,
    choices: Sequence[str] | Mapping[str, float] | None = None,
    classes: Sequence[Any] | Mapping[Any, str] | None = None,
) -> pd.DataFrame:
    """Draw rows for people to label, in a shuffled sheet that hides the scores and the systems.

    The sheet has the columns `id`, the context, the text, `label`, `notes` and `draw`, which records what the rows
    were drawn from. When it is filled in, give it to `audit` as `labels`.

    Parameters
    ----------
    table
        A DataFrame or a file's path.
    k
        How many rows to draw. They are random within each system, and go to the systems with the fewest labels first.
    text
        The column of the judged text, or for pairs two.
    system
        The column of the system that wrote it, by default "system" if there is one, or for pairs two.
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
    scale
        The range of the numbers that the raters will be asked for. An audit on another scale then refuses their labels.
    choices
        In place of a scale, the words that they will choose among, in order.
    classes
        In place of a scale, the classes that they will choose among.

    Examples
    --------
    >>> import pandas as pd
    >>> from ddbias_llm import draw_labels
    >>> sheet = pd.DataFrame({"system": ["old", "new"] * 20, "text": [f"Answer {number}." for number in range(40)]})
    >>> todo = draw_labels(sheet, k=10, scale=(1, 5))
    >>> len(todo), list(todo.columns)
    (10, ['id', 'text', 'label', 'notes', 'draw'])
    """
    if not (isinstance(seed, Integral) and int(seed) >= 0):
        raise InputError(f"seed={seed!r} must be a whole number of at least 0.")
    texts, systems = as_names(text, "text"), as_names(system, "system")
    all_criteria = [] if criteria is None else as_criteria(criteria)
    about_labels = {"chosen_raters": chosen_raters(label), "rater": rater, "criteria": all_criteria}
    columns = SheetColumns.of(texts, systems, context=context, **about_labels)
    filled_sheets = as_filled_sheets(labels)
    table = as_table(table, columns.needed(has_filled_sheets=bool(filled_sheets)))
    reader = label_reader(scale, None, choices, classes)
    return draw_evenly(table, columns, filled_sheets, reader, k, seed).draw.blind_sheet()


@dataclass(frozen=True)
class Queue:
    """Rows in the order in which to label them."""

    rows: Indices
    needs: Array  # that each row meets when its turn comes, which fall along the queue
    seed: int

    def draw(self, k: int) -> Indices:
        """Return the first `k` rows, shuffled so that their order says nothing of their systems."""
        check_count("k", k)
        if len(self.rows) < k:
            warn(f"Only {len(self.rows):,} rows are left to label, of the {k:,} asked for.")
        return np.random.default_rng([self.seed, k]).permutation(self.rows[:k])

    def count_above(self, need: float) -> int:
        """Count the rows that must be labelled before no stratum has a greater need than this."""
        return int((self.needs > need).sum())


def make_queue(strata: Indices, is_candidate: Flags, need: Need, seed: int) -> Queue:
    """Queue the candidate rows. `strata` [rows, sides] has each row's strata, of which the neediest counts.

    This is the one sampler. Its draw is random within each stratum. What callers choose is only how the labels are
    shared among the strata, by saying how much a stratum needs one more.
    """
    rng = np.random.default_rng(seed)
    rows = rng.permutation(np.flatnonzero(is_candidate))
    memberships = strata[rows].ravel()
    earlier_in_stratum = pd.Series(memberships).groupby(memberships).cumcount().to_numpy()
    needs = need(memberships, earlier_in_stratum).reshape(len(rows), strata.shape[1]).max(1)
    tie_breaks = rng.random(len(rows))
    order = np.lexsort((tie_breaks, -needs))
    return Queue(rows[order], needs[order], seed)


def queue_evenly(strata: Indices, is_labelled: Flags, seed: int, is_eligible: Flags | bool = True) -> Queue:
    """Queue the unlabelled rows so that each is of the stratum that then has the fewest labels."""
    labels_so_far = np.bincount(strata, weights=is_labelled).astype(float)

    def need(stratum: Indices, further_labels: Indices) -> Array:
        return -(labels_so_far[stratum] + further_labels)

    return make_queue(strata[:, None], is_eligible & ~is_labelled, need, seed)


@dataclass(frozen=True)
class Draw:
    """Rows of a table in the order in which to label them, each with its id and its cell of the draw's record."""

    table: Table
    rows: Indices
    ids: list[str]
    cells: list[str]
    record: Record
    has_texts: bool = True

    @classmethod
    def of(
        cls,
        table: Table,
        columns: SheetColumns,
        rows: Indices,
        pools: Sequence[Indices],
        chances: Sequence[float | None],
        task: Task,
        seed: int,
        round: int,
    ) -> Self:
        """Record that the `rows` were drawn from the `pools`, within each of which all had the same chance.

        A sheet without texts shows its systems, and says where each row is, so that its texts can be looked up.
        """
        shown = columns.shown if columns.texts else columns.systems
        answers = ShownRows(table, shown, strata_of(read_systems(table, columns.systems)[0]))
        record = Record(answers.shown, task, record_pools(answers, pools, chances), int(seed), round)
        pool_of = np.zeros(len(table.cells), int)
        for number, members in enumerate(pools):
            pool_of[members] = number
        ids = make_ids(table, rows, shown, columns.systems)
        marks = (Mark(record.name, int(pool_of[row]), int(answers.texts[row])) for row in rows)
        cells = [mark.cell(row_id) for mark, row_id in zip(marks, ids, strict=True)]
        return cls(table, rows, list(map(str, ids)), cells, record, bool(columns.texts))

    def blind_sheet(self) -> pd.DataFrame:
        """Make the sheet that people fill in, with an empty column for each criterion."""
        drawn, asked = Table(self.table.path, self.table.cells.iloc[self.rows]), self.record.task.criteria
        texts = {shown_header(name): drawn.column(name).tolist() for name in self.record.shown}
        if not self.has_texts:
            texts[PLACE] = [f"{self.table.path.name}, row {number}" for number in drawn.cells.index]
        if taken := [name for name in asked if header_key(name) in map(header_key, texts)]:
            raise InputError(
                f"A criterion cannot be called {taken[0]!r}, since the raters are shown a column of that name."
            )
        to_fill = dict.fromkeys([*asked, NOTES])
        return pd.DataFrame({ID: self.ids, **texts, **to_fill, DRAW: with_copies(self.cells, self.record)})


class EvenDraw(NamedTuple):
    draw: Draw
    columns: SheetColumns  # with those that were used without being named
    known_labels: pd.Series  # as they were typed


def draw_evenly(
    table: Table, columns: SheetColumns, filled_sheets: Sequence[Table], reader: ReplyReader, k: int, seed: int
) -> EvenDraw:
    """Draw `k` of the rows that still lack a label, from the systems that have the fewest labels first."""
    if columns.criteria and columns.chosen_raters:
        raise InputError("Each criterion names its own labels, so leave out label (--label-column).")
    if isinstance(reader, ClassReader):
        columns.check_for_classes()
    raters = [name for chosen in columns.asked.values() for name in chosen or [LABEL] if table.has(name)]
    named = [table.position(name) for name in (*columns.shown, *filter(None, columns.systems), *raters)]
    if len(set(named)) < len(named):
        raise InputError("The text, context, system and label columns must all be different ones.")
    columns = columns.with_usual_columns([table])
    if not (columns.texts or columns.systems):
        raise InputError("Raters need texts to read; name their column with text (--text-column).")
    for name in columns.chosen_raters:
        if not any(file.has(name) for file in (table, *filled_sheets)):
            raise no_such_column([table, *filled_sheets], name)
    check_filled(columns.criteria, filled_sheets, needs_labels=False)

    by_criterion = []
    for chosen in columns.asked.values():
        request = Request(chosen, columns.rater, reader, columns.sides)
        by_criterion.append(join_labels(table, sheets_about(chosen, columns.criteria, filled_sheets), request))
    runs = Runs.find(table, columns)  # An answer that was judged several times is drawn as its first row.
    each = np.arange(len(runs.firsts))
    is_labelled = np.all([np.isin(each, runs.answers[joined.found["position"]]) for joined in by_criterion], axis=0)
    if is_labelled.all():
        raise InputError(f"{table.path} has no answer without a label, so there is nothing to draw.")

    strata = strata_of(read_systems(table, columns.systems)[0][runs.firsts])
    rows = queue_evenly(strata, is_labelled, seed).draw(k)
    task, round = Task.of(list(columns.asked), reader), max(joined.next_round for joined in by_criterion)
    pools, chances = _even_pools(strata, is_labelled, rows)
    draw = Draw.of(table, columns, runs.firsts[rows], [runs.firsts[pool] for pool in pools], chances, task, seed, round)
    return EvenDraw(draw, columns, pd.concat([joined.found["label"] for joined in by_criterion]))


def _even_pools(strata: Indices, is_labelled: Flags, rows: Indices) -> tuple[list[Indices], list[float | None]]:
    """Make each stratum a pool, with its unlabelled rows' chance. Very many strata are grouped by their chances."""
    chances: Array = np.bincount(strata[rows], minlength=strata.max() + 1) / np.bincount(strata, ~is_labelled).clip(1)
    pools = strata
    if len(chances) > MAX_POOLS:
        pools = pd.factorize(np.round(10 * np.log(chances.clip(1 / len(strata) ** 2))))[0][strata]
    members = list(pd.Series(pools).groupby(pools).indices.values())
    return members, [float(f"{chances[strata[rows]].mean():.3g}") for rows in members]
