"""Which column of a sheet holds what."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from ddbias_llm.auditing.labelling.blind_sheet import LABEL
from ddbias_llm.auditing.labelling.criterion import Criterion
from ddbias_llm.auditing.layouts import Layout
from ddbias_llm.errors import InputError
from ddbias_llm.io.tables import Table
from ddbias_llm.io.tables.columns import InputColumns
from ddbias_llm.io.tables.header import header_key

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
