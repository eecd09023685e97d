"""The input of a run. It is checked from end to end first, so that no mistake in it waits for hours of work."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ddbias_llm.data.details import COLUMNS
from ddbias_llm.data.rows import Rows, as_items
from ddbias_llm.errors import InputError
from ddbias_llm.io.tables import Table, TableFile, check_writable

CHECKED_AT_ONCE = 4096


class Queries:
    """`columns` names the one that fills each field of the prompt. `added` are those that the output gains."""

    def __init__(
        self, file: TableFile, columns: dict[str, str], scores: str | None, output: Path | None, flag_far: bool
    ) -> None:
        self._file, self._columns, self._scores, self._stamp = file, columns, scores, _stamp(file.path)
        self.added = [*COLUMNS, "far"] if flag_far else COLUMNS
        if taken := [name for name in self.added if name in file.header]:
            raise InputError(
                f"{file.path} already has a column {taken[0]!r}, which the output adds; rename or remove it."
            )
        self._marks = (
            set().union(*(part.decimal_marks(scores) for part in self.parts(CHECKED_AT_ONCE))) if scores else None
        )
        self.count, digest = 0, hashlib.sha256(ascii([file.header, columns, scores]).encode())
        for part in self.parts(CHECKED_AT_ONCE):
            check_writable(part.cells, output, self.count)
            given = self.of(part)
            Rows.of(as_items(given.pop("texts"), "texts"), list(columns), **given)
            digest.update(ascii(part.cells.to_numpy().tolist()).encode())
            self.count += len(part.cells)
        self.digest = digest.hexdigest()

    def parts(self, rows: int, skip: int = 0) -> Iterator[Table]:
        for part in self._file.parts(rows, skip):
            self._check_unchanged()
            yield part
        self._check_unchanged()

    def of(self, part: Table) -> dict[str, Any]:
        """The arguments of `predict`."""
        scores = part.numbers(self._scores, self._marks) if self._scores else None
        return {"texts": part.texts(self._columns), "scores": scores}

    def _check_unchanged(self) -> None:
        if _stamp(self._file.path) != self._stamp:
            raise InputError(f"{self._file.path} changed while it was being read; run again once it is complete.")


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None
