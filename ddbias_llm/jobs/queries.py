"""The input of a run. It is checked from end to end first, so that no mistake in it waits for hours of work."""

import hashlib
import pickle
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from ddbias_llm.core.learner import Flags
from ddbias_llm.data.details import COLUMNS, TERM_PREFIX
from ddbias_llm.data.rows import Rows, as_items, as_table, is_blank, name_rows
from ddbias_llm.errors import InputError, warn
from ddbias_llm.io.tables import Table, TableFile, check_writable
from ddbias_llm.io.tables.columns import InputColumns
from ddbias_llm.io.tables.header import summary_rows

CHECKED_AT_ONCE = 4096
SET_ASIDE_IN_MEMORY = 1_000_000  # bytes, past which cells that wait for their check go to a temporary file


class Queries:
    """`added` are the columns that the output gains, besides the terms if it is to `explain`."""

    def __init__(
        self, file: TableFile, columns: InputColumns, output: Path | None, *, extra: list[str], explain: bool
    ) -> None:
        self._file, self._columns, self._stamp = file, columns, _stamp(file.path)
        self.added, self.explain, self.originals = [*COLUMNS, *extra], explain, file.originals
        if taken := [name for name in file.header if name in self.added or (explain and name.startswith(TERM_PREFIX))]:
            raise InputError(
                f"{file.path} already has a column {taken[0]!r}, which the output adds; rename or remove it."
            )
        self._marks: dict[str, set[str]] = {name: set() for name in columns.numeric}
        self.count = 0
        with SpooledTemporaryFile(SET_ASIDE_IN_MEMORY) as set_aside:
            summaries = self._read_through(output, set_aside)
            self._check_numbers(set_aside)
        if summaries:
            warn(f"{file.path}, {name_rows(summaries)}: what looks like a summary of the rows above is predicted too.")

    def parts(self, rows: int, skip: int = 0) -> Iterator[Table]:
        for part in self._file.parts(rows, skip):
            self._check_unchanged()
            yield part
        self._check_unchanged()

    def of(self, part: Table) -> dict[str, Any]:
        """The arguments of `predict`."""
        return self._columns.arguments(part, self._marks)

    def blank(self, part: Table, among: Flags) -> Flags:
        """Which rows have no text. Only those `among` are looked at."""
        if not among.any():
            return among
        blank, texts = among.copy(), replace(part, cells=part.cells[among]).texts(self._columns.texts)
        blank[among] = [is_blank(tuple(row)) for row in texts.to_numpy()]
        return blank

    def _read_through(self, output: Path | None, set_aside: IO[bytes]) -> list[int]:
        """Count the rows, make their digest and check their texts. Return the last rows that look like a summary.

        How a number is read depends on its whole column, so the scores and covariates are `set_aside` for later.
        """
        columns = self._columns
        text_columns, others = replace(columns, scores=(), covariates=()), [*columns.scores, *columns.covariates]
        # Without the later options this is what format 1 recorded, as it must stay.
        read: list[object] = [self._file.header, columns.texts, next(iter(columns.scores), None), *columns.scores[1:]]
        read += filter(None, [columns.context, columns.covariates, self.explain])
        digest = hashlib.sha256(ascii(read).encode())
        for part in self.parts(CHECKED_AT_ONCE):
            self._marks = {name: marks | part.notations(name) for name, marks in self._marks.items()}
            check_writable(part.cells, output, self.count)
            given = text_columns.arguments(part)
            Rows.of(as_items(given.pop("texts"), "texts"), list(columns.texts), **given)
            if others:
                cells = part.cells.iloc[:, sorted(set(map(part.position, others)))]
                pickle.dump(replace(part, cells=cells, originals=None), set_aside)
            digest.update(ascii(part.cells.to_numpy().tolist()).encode())
            self.count += len(part.cells)
        self.digest = digest.hexdigest()
        return summary_rows(part.cells)

    def _check_numbers(self, set_aside: IO[bytes]) -> None:
        columns, end = replace(self._columns, texts={}, context=None), set_aside.tell()
        set_aside.seek(0)
        while set_aside.tell() < end:
            part = pickle.load(set_aside)
            given = columns.arguments(part, self._marks)
            for name in ("scores", "covariates"):
                if given[name] is not None:
                    as_table(given[name], name, len(part.cells))

    def _check_unchanged(self) -> None:
        if _stamp(self._file.path) != self._stamp:
            raise InputError(f"{self._file.path} changed while it was being read; run again once it is complete.")


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None
