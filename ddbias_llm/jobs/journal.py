"""The results of a run so far, from which it can resume.

The file is JSON Lines: a header that identifies the run, then each part's results. A line that a kill or a full disk
cut short is not JSON, and is computed again.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ddbias_llm.core.learner import Array
from ddbias_llm.errors import InputError
from ddbias_llm.io.files import replacing
from ddbias_llm.jobs.identity import Identity
from ddbias_llm.models.precision import UNRECORDED
from ddbias_llm.steps.methods import Format1, Method, recorded_method

FORMAT = 3  # The first had no `method`, and releases that wrote the second know only methods 1 and 2.


def journal_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.partial")


def method_of(path: Path) -> Method:
    """By which the run in this journal began, or else today's."""
    with suppress(OSError, KeyError, TypeError, ValueError), path.open("rb") as file:
        header = json.loads(file.readline())
        return Format1() if header["format"] == 1 else recorded_method(header["method"])
    return Method()


def precision_of(path: Path) -> str | None:
    """Return the precision in which the run in this journal began, or None if there is no such run."""
    with suppress(OSError, AttributeError, ValueError), path.open("rb") as file:
        return str(json.loads(file.readline()).get("precision") or UNRECORDED)
    return None


class Journal:
    """It goes on from an earlier run's file if that run matches this one, and never replaces one that does not."""

    def __init__(self, path: Path, identity: Identity, method: Method) -> None:
        self.path, self._identity, self._method, self.done = path, identity, method, 0
        self._file: BinaryIO | None = None
        if path.exists():
            if reason := self._obstacle():
                raise InputError(
                    f"Cannot resume: {reason} {path}, which is left as it is. Run the earlier command to finish that "
                    "work, choose another --output, or delete that file to start again."
                )
            self._file = path.open("a+b")
            self.done = sum(1 for _ in self.rows())

    def add(self, results: Array) -> None:
        if self._file is None:  # only now, and as a new file, since another run may still be writing to the old one
            with replacing(self.path) as draft:
                header = {"format": FORMAT, "method": self._method.record(), **self._identity._asdict()}
                draft.write_text(json.dumps(header), encoding="utf-8")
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

    def _obstacle(self) -> str | None:
        """Why this run cannot go on from the file, in words that its name follows."""
        with self.path.open("rb") as file, suppress(AttributeError, KeyError, TypeError, ValueError):
            header = json.loads(file.readline())
            if header["format"] <= FORMAT:
                changed = self._identity.difference(Identity.recorded(header))
                return changed and f"{changed} has changed since"
        return "this release did not write"
