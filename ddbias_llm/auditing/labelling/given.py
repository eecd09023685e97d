"""Labels as people gave them: by whom, in which file and row, and for which row of the judged sheet."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Flags, Indices
from ddbias_llm.errors import InputError
from ddbias_llm.io.tables import Table

MAX_RATERS = 1000
UNNAMED_RATER = "(no name)"


@dataclass(frozen=True)
class GivenLabels:
    """One rater's labels in one column of one file."""

    path: Path
    column: str
    labels: pd.Series  # as they were typed, indexed by their row numbers in that file
    positions: Indices  # of the labelled rows in the judged sheet
    person: str | None = None  # the rater's name, if a column of names gives it

    def __len__(self) -> int:
        return len(self.positions)

    def only(self, kept: Flags | Indices) -> Self:
        return replace(self, labels=self.labels.iloc[kept], positions=self.positions[kept])


def name_key(name: str) -> str:
    """Return what the spellings of one name share, whatever their case, spaces, final stop or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")


def split_by_person(given: GivenLabels, names: pd.Series) -> Iterator[GivenLabels]:
    """Give each person's labels, under the first spelling of their name. `names` has an entry for each label."""
    names = names.str.strip()
    codes, people = pd.factorize(names.map(name_key))
    if len(people) > MAX_RATERS:
        raise InputError(
            f"{given.path}: {names.name!r} names {len(people):,} different raters; the limit is {MAX_RATERS:,}."
        )
    for code in range(len(people)):
        theirs = np.flatnonzero(codes == code)
        yield replace(given.only(theirs), person=names.iloc[theirs[0]] or None)


def has_names(table: Table, rater_column: str | None) -> bool:
    """Say whether a table has the column that says who gave each label."""
    return rater_column is not None and (table.has(rater_column) or table.has(rater_column.partition(".")[0]))
