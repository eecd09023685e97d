"""The results of a run so far, from which it can resume.

The file is JSON Lines: a header that identifies the run, then each part's results. A line that a kill or a full disk
cut short is not JSON, and is computed again.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ddbias_llm.batch.identity import Identity
from ddbias_llm.core.learner import Array
from ddbias_llm.errors import InputError, warn
from ddbias_llm.files import replacing

FORMAT = 1


class Journal:
    def __init__(self, path: Path, identity: Identity, resume: bool) -> None:
        self.path, self._identity, self.done = path, identity, 0
        self._file: BinaryIO | None = None
        if path.exists() and resume:
            self._check_same_run()
            self._file = path.open("a+b")
            self.done = sum(1 for _ in self.rows())
        elif path.exists():
            warn(
                f"{path} holds the work of an earlier run, which this one replaces. To keep it, stop and add --resume."
            )

    def add(self, results: Array) -> None:
        if self._file is None:  # only now, and as a new file, since another run may still be writing to the old one
            with replacing(self.path) as draft:
                draft.write_text(json.dumps({"format": FORMAT, **self._identity._asdict()}), encoding="utf-8")
            self._file = self.path.open("a+b")
        self._file.write(b"\n" + json.dumps([self.done, results.tolist()]).encode())
        self._file.flush()
        os.fsync(self._file.fileno())
        self.done += len(results)

    def rows(self) -> Iterator[list[float]]:
        if self._file is None:
            return
        self._file.seek(0)
        self._file.readline()
        count = 0
        for line in self._file:
            try:
                start, rows = json.loads(line)
            except ValueError:
                continue
            if start == count:
                yield from rows
                count += len(rows)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _check_same_run(self) -> None:
        with self.path.open("rb") as file:
            try:
                header: dict[str, Any] = json.loads(file.readline())
                changed = header.pop("format") != FORMAT or self._identity.difference(Identity(**header))
            except (AttributeError, KeyError, TypeError, ValueError):
                changed = True
        if changed:
            reason = f"{changed} has changed since" if isinstance(changed, str) else "this release did not write"
            raise InputError(f"Cannot resume: {reason} {self.path}. Undo that, or leave out --resume to start again.")
