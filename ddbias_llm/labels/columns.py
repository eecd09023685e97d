"""What the columns of a judged sheet hold, what one of its rows is, and to which systems and slice a row belongs."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from ddbias_llm.data.columns import InputColumns
from ddbias_llm.data.rows import as_text
from ddbias_llm.data.tables import Table
from ddbias_llm.data.tables.table import header_key
from ddbias_llm.errors import InputError, warn
from ddbias_llm.labels.blind_sheet import LABEL
from ddbias_llm.labels.criteria import Criterion
from ddbias_llm.learner import Array, Indices

SYSTEM, CONTEXT, GROUP = "system", "context", "group"  # the columns that are used without being named

ALL = "all"  # the one system of a sheet that names none
UNNAMED_SYSTEM = "(no system)"
MAX_NAMED_LOOKALIKES = 3  # sets of names in one warning

MAX_SLICES = 200
MAX_CELLS = 2000  # slices times systems
UNNAMED_SLICE = "(no slice)"

NO_CRITERIA = (
    "Classes are for one question at a time. In place of criteria (--criterion), name one question's columns with "
    "score and label (--score-column, --label-column)."
)


class Answers:
    """Each row is one answer, and a system's figure is its mean label. The other layouts change what they must.

    `systems` is always an array [rows, sides] of codes from 0.
    """

    # A text's traits are given so that a high value goes with what a high score favours.
    trait_sign: ClassVar[int] = 1
    has_position: ClassVar[bool] = False  # whether the judge can favour a text for its place in the row
    system_is_covariate: ClassVar[bool] = True  # whether the correction may depend on a row's system
    systems_have_scores: ClassVar[bool] = True  # whether a row's score belongs to one system alone

    def figure_range(self, label_range: tuple[float, float]) -> tuple[float, float]:
        """Return the range in which a system's figure is given."""
        return label_range

    def credit(self, shares: Array) -> Array:
        """Say what scores, as shares of the range, count for the systems of their rows. Returns [rows, sides]."""
        return shares[:, None]


class Pairs(Answers):
    """Each row is two answers whose systems are not both named. A high score favours the second answer."""

    trait_sign = -1  # A pair's features are those of its first text less those of its second.
    has_position = True
    system_is_covariate = False


class Matches(Pairs):
    """Each row is two named systems' answers, and a system's figure is its win rate."""

    systems_have_scores = False

    def figure_range(self, label_range: tuple[float, float]) -> tuple[float, float]:
        return 0, 1

    def credit(self, shares: Array) -> Array:
        return np.column_stack([1 - shares, shares])


Layout = Answers


def choose_layout(has_two_texts: bool, system_columns: int) -> Layout:
    """Decide once what a row is, so that nothing later needs to ask."""
    if not has_two_texts:
        return Answers()
    return Matches() if system_columns == 2 else Pairs()


@dataclass(frozen=True, kw_only=True)
class SheetColumns(InputColumns):
    """The columns of a judged sheet: those from which a score is corrected, and those that describe its row.

    A sheet of scores or votes alone has no `texts`.
    """

    layout: Layout
    systems: Sequence[str] = ()  # none, or one for each side of a row
    group: str | None = None
    chosen_raters: Sequence[str] = ()  # the columns of labels, if the user named any
    rater: str | None = None  # the column that says who gave each label
    by: str | None = None  # the column of slices
    criteria: Sequence[Criterion] = ()  # all that are asked for together

    def __post_init__(self) -> None:
        if not isinstance(self.rater, str | None):
            raise InputError("rater takes the name of one column, which says who gave each label.")
        if not isinstance(self.by, str | None) or self.by in self.systems:
            raise InputError("by takes the name of one column of slices, such as a customer; not that of the systems.")
        if shared := set(self.raters) & set(self.unlabelled):
            raise InputError(f"The column {shared.pop()!r} cannot be the label and something else too.")

    @classmethod
    def of(cls, texts: Sequence[str], systems: Sequence[str], **others: Any) -> Self:
        """Describe a sheet whose texts fill no prompt. It has one of them in a row, or two for pairs."""
        if len(texts) > 2 or len(systems) > (len(texts) or 2):
            raise InputError("Give text (--text-column) once, or twice for pairs, and system no more often.")
        fields = dict(zip(["a", "b"] if len(texts) == 2 else ["text"], texts, strict=False))
        layout = choose_layout((len(texts) or len(systems)) == 2, len(systems))
        return cls(texts=fields, layout=layout, systems=systems, **others)

    @property
    def raters(self) -> Sequence[str]:
        """The columns in which the sheet may have labels."""
        return self.chosen_raters or [LABEL]

    @property
    def asked(self) -> dict[str, Sequence[str]]:
        """For each column that people are to fill in, the columns that the user named for its labels so far."""
        return {criterion.name: criterion.labels for criterion in self.criteria} or {LABEL: self.chosen_raters}

    @property
    def unlabelled(self) -> list[str]:
        """The columns that any sheet must have, also one without labels."""
        return list(filter(None, [*self.names, *self.systems, self.group, self.by]))

    @property
    def shown(self) -> list[str]:
        """The columns that raters see."""
        return [*filter(None, [self.context]), *self.texts.values()]

    @property
    def sides(self) -> int:
        """How many answers a row has: 1, or 2 for pairs."""
        return 2 if self.layout.has_position else 1

    @property
    def system_covariate(self) -> str | None:
        """The column of the system, if the correction may depend on it."""
        return self.systems[0] if self.systems and self.layout.system_is_covariate else None

    def needed(self, has_filled_sheets: bool) -> list[str]:
        """Return the columns that the judged sheet must have. Those about labels may be in filled sheets."""
        about_labels = [*self.chosen_raters, *filter(None, [self.rater])]
        return self.unlabelled if has_filled_sheets else [*self.unlabelled, *about_labels]

    def check_for_classes(self) -> None:
        """Refuse pairs and criteria, which are for scores."""
        if self.sides == 2:
            raise InputError(
                "Classes are for one text and one system in a row. Give a second text as context (--context-column)."
            )
        if self.criteria:
            raise InputError(NO_CRITERIA)

    def with_usual_columns(self, tables: Sequence[Table]) -> Self:
        """Give the system, the context and the group their usual columns, where the user named none.

        All tables must have such a column, and it must serve nothing else. A name of "" says that there is none.
        """
        taken = set(map(header_key, [*self.unlabelled, *self.chosen_raters, self.rater]))

        def column(named: str | None, usual: str) -> str | None:
            is_usual = named is None and usual not in taken and all(table.has(usual) for table in tables)
            return usual if is_usual else named or None

        systems = self.systems if self.systems or self.sides == 2 else [column(None, SYSTEM) or ""]
        context, group = column(self.context, CONTEXT), column(self.group, GROUP)
        return replace(self, systems=list(filter(None, systems)), context=context, group=group)


def read_systems(table: Table, columns: Sequence[str]) -> tuple[Indices, list[Any]]:
    """Return each row's systems as codes from 0, in an array [rows, sides], and the name for each code."""
    if not columns:
        return np.zeros((len(table.cells), 1), int), [ALL]
    codes, names = _codes_and_names(table, columns, UNNAMED_SYSTEM)
    warn_of_lookalikes(names)
    return codes.reshape(len(columns), -1).T, names


def strata_of(systems: Indices) -> Indices:
    """Give each row a code for its system, or for its pair of systems in either order."""
    count = systems.max(initial=0) + 1
    return pd.factorize(systems.min(1) * count + systems.max(1))[0]


def warn_of_lookalikes(*name_lists: Iterable[Any]) -> None:
    """Warn of names that differ only in case, spaces, hyphens or underscores, since they may be one system's."""
    spellings = defaultdict(list)
    for name in dict.fromkeys(as_text(name) for names in name_lists for name in names):
        spellings[re.sub(r"[\s_-]+", " ", name.casefold())].append(name)
    lookalikes = [" and ".join(map(repr, alike)) for alike in spellings.values() if len(alike) > 1]
    if lookalikes:
        more = "; and more" if len(lookalikes) > MAX_NAMED_LOOKALIKES else ""
        warn(
            f"Some systems' names are nearly the same: {'; '.join(lookalikes[:MAX_NAMED_LOOKALIKES])}{more}. "
            "They count as different systems; if they are one, spell them alike."
        )


def read_slices(table: Table, column: str) -> pd.Categorical:
    """Return each row's slice, with the categories in the order in which they first appear. A number stays one."""
    codes, names = _codes_and_names(table, [column], UNNAMED_SLICE)
    return pd.Categorical.from_codes(codes, pd.Index(names, dtype=object))


def check_slices(table: Table, column: str | None, system_count: int) -> None:
    """Refuse more slices than the grid of slices and systems can take."""
    if column is None:
        return
    count = table.column(column).str.strip().nunique()
    if count > MAX_SLICES or count * system_count > MAX_CELLS:
        raise InputError(
            f"{column!r} names {count:,} slices; the limits are {MAX_SLICES} slices, and {MAX_CELLS:,} for slices "
            "times systems. Merge the small ones."
        )


def as_keys(table: Table, column: str) -> np.ndarray:
    """Return a column's texts without outer spaces and in one Unicode form, so that what looks equal is equal."""
    codes, texts = pd.factorize(table.strings(column))
    return np.array([as_key(text) for text in texts], object)[codes]


def key_codes(table: Table, names: Sequence[str]) -> Indices:
    """Give equal codes to the rows that look equal in all of these columns."""
    if not names:
        return np.zeros(len(table.cells), int)
    values = pd.DataFrame({number: as_keys(table, name) for number, name in enumerate(names)})
    return values.groupby(list(values), sort=False).ngroup().to_numpy()


def as_key(text: str) -> str:
    """Return one text as `as_keys` would."""
    return unicodedata.normalize("NFC", text.strip())


def _codes_and_names(table: Table, columns: Sequence[str], unnamed: str) -> tuple[Indices, list[Any]]:
    """Number the names in some columns in the order in which they first appear, one column after the other.

    A name that is a number stays one, so that the caller finds it under that.
    """
    codes, texts = pd.factorize(np.concatenate([as_keys(table, name) for name in columns]))
    cells = np.concatenate([table.cells_of(name).to_numpy(object) for name in columns])
    firsts = zip(texts, cells[np.unique(codes, return_index=True)[1]], strict=True)
    return codes, [cell if text and isinstance(cell, int | float) else text or unnamed for text, cell in firsts]
