"""Which column of a sheet holds what."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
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

# What a row of a sheet is: one system's answer, or a pair of answers. That is decided once, by `choose_layout`.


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
    if not has_two_texts:
        return Answers()
    return Matches() if system_columns == 2 else Pairs()


# The columns that are used without being named. A name of "" says that there is none.
USUAL_COLUMNS = {"systems": "system", "context": "context", "group": "group"}


class NamedColumns(ABC):
    """The columns that a user has named, for an audit or for a draw."""

    systems: Sequence[str]
    chosen_raters: Sequence[str]
    rater: str | None

    @property
    @abstractmethod
    def unlabelled(self) -> list[str]:
        """The columns that any sheet must have, also one without labels."""

    @property
    @abstractmethod
    def shown(self) -> list[str]:
        """The columns that raters see."""

    @property
    @abstractmethod
    def sides(self) -> int:
        """How many answers a row has: 1, or 2 for pairs."""

    def usual_columns(self, tables: Sequence[Table], roles: Collection[str] = USUAL_COLUMNS) -> dict[str, Any]:
        """Give each open role its usual column, if all tables have that and it serves nothing else."""
        taken = set(map(header_key, [*self.unlabelled, *self.chosen_raters, self.rater]))
        usual = {
            role: name
            for role, name in USUAL_COLUMNS.items()
            if name not in taken and all(table.has(name) for table in tables)
        }
        named = {role: getattr(self, role) for role in roles if role != "systems"}
        columns = {role: (usual.get(role) if name is None else name) or None for role, name in named.items()}
        systems = self.systems or ([usual.get("systems", "")] if self.sides == 1 else [])
        return columns | {"systems": list(filter(None, systems))}

    def needed(self, has_filled_sheets: bool) -> list[str]:
        """Return the columns that the judged sheet must have. Those about labels may be in filled sheets."""
        if not isinstance(self.rater, str | None):
            raise InputError("rater takes the name of one column, which says who gave each label.")
        about_labels = [*self.chosen_raters, *filter(None, [self.rater])]
        return self.unlabelled if has_filled_sheets else [*self.unlabelled, *about_labels]


@dataclass(frozen=True)
class SheetColumns(NamedColumns):
    layout: Layout
    texts: Mapping[str, str]  # the column that fills each field of the prompt; empty for a sheet without texts
    scores: Sequence[str]
    systems: Sequence[str]  # none, or one for each side of a row
    context: str | None
    group: str | None
    covariates: Sequence[str]
    chosen_raters: Sequence[str]  # the columns of labels, if the user named any
    rater: str | None = None  # the column that says who gave each label
    by: str | None = None  # the column of slices
    criteria: Sequence[Criterion] = ()  # all that are audited together, if these columns are those of one

    def __post_init__(self) -> None:
        if not isinstance(self.by, str | None) or self.by in self.systems:
            raise InputError("by takes the name of one column of slices, such as a customer; not that of the systems.")
        if shared := set(self.raters) & set(self.unlabelled):
            raise InputError(f"The column {shared.pop()!r} cannot be the label and something else too.")

    @property
    def raters(self) -> Sequence[str]:
        return self.chosen_raters or [LABEL]

    @property
    def inputs(self) -> InputColumns:
        """The columns from which a score is corrected, apart from the system."""
        return InputColumns(self.texts, self.scores, self.context, self.covariates)

    @property
    def unlabelled(self) -> list[str]:
        return list(filter(None, [*self.inputs.names, *self.systems, self.group, self.by]))

    @property
    def shown(self) -> list[str]:
        return [*filter(None, [self.context]), *self.texts.values()]

    @property
    def sides(self) -> int:
        return 2 if self.layout.has_position else 1

    def with_usual_columns(self, tables: Sequence[Table]) -> Self:
        return replace(self, **self.usual_columns(tables))

    @property
    def system_covariate(self) -> str | None:
        """The column of the system, if the correction may depend on it."""
        return self.systems[0] if self.systems and self.layout.system_is_covariate else None


# Which system wrote each row of a table, and the strata within which rows are drawn for labelling.

ALL = "all"  # the one system of a sheet that names none
UNNAMED_SYSTEM = "(no system)"
MAX_NAMED_LOOKALIKES = 3  # sets of names in one warning


def read_systems(table: Table, columns: Sequence[str]) -> tuple[Indices, list[Any]]:
    """Return each row's systems as codes from 0, in an array [rows, sides], and the name for each code."""
    if not columns:
        return np.zeros((len(table.cells), 1), int), [ALL]
    codes, texts = pd.factorize(np.concatenate([as_keys(table, name) for name in columns]))
    cells = np.concatenate([table.cells_of(name).to_numpy(object) for name in columns])
    first_cells = cells[np.unique(codes, return_index=True)[1]]
    names = [_name(text, cell) for text, cell in zip(texts, first_cells, strict=True)]
    warn_of_lookalikes(names)
    return codes.reshape(len(columns), -1).T, names


def as_keys(table: Table, column: str) -> np.ndarray:
    """Return a column's texts without outer spaces and in one Unicode form, so that what looks equal is equal."""
    codes, texts = pd.factorize(table.column(column).to_numpy(object))
    return np.array([as_key(text) for text in texts], object)[codes]


def as_key(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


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


def strata_of(systems: Indices) -> Indices:
    """Give each row a code for its system, or for its pair of systems in either order."""
    count = systems.max(initial=0) + 1
    return pd.factorize(systems.min(1) * count + systems.max(1))[0]


def _name(text: str, cell: Any) -> Any:
    """A system that is a number stays one, so that the caller finds it under that."""
    if not text:
        return UNNAMED_SYSTEM
    return cell if isinstance(cell, int | float) else text


# To which slice each row of a table belongs.

MAX_SLICES = 200
MAX_CELLS = 2000  # slices times systems
UNNAMED_SLICE = "(no slice)"


def read_slices(table: Table, column: str) -> pd.Categorical:
    """Return each row's slice, with the categories in the order in which they first appear. A number stays one."""
    texts = table.column(column).str.strip().replace("", UNNAMED_SLICE)
    is_first = ~texts.duplicated().to_numpy()
    firsts = zip(texts[is_first], table.cells_of(column).to_numpy(object)[is_first], strict=True)
    names = [cell if isinstance(cell, int | float) and text != UNNAMED_SLICE else text for text, cell in firsts]
    return pd.Categorical.from_codes(pd.factorize(texts)[0], pd.Index(names, dtype=object))


def check_slices(table: Table, column: str | None, system_count: int) -> None:
    if column is None:
        return
    count = table.column(column).str.strip().nunique()
    if count > MAX_SLICES or count * system_count > MAX_CELLS:
        raise InputError(
            f"{column!r} names {count:,} slices; the limits are {MAX_SLICES} slices, and {MAX_CELLS:,} for slices "
            "times systems. Merge the small ones."
        )
