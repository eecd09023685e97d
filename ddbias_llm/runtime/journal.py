"""The two files beside its output from which a run can resume: the journal of its results, and the log of replies.

The journal is JSON Lines: a `Header`, and then `[first row, results]` for each part. The log is JSON Lines too: a
header for each run, and then a digest of each request with its value and any remark on it. In both, a line that a kill
or a full disk cut short is not JSON, and its work is done again.
"""

import hashlib
import json
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from pydantic import BaseModel, Field

from ddbias_llm.data.files import replacing
from ddbias_llm.errors import InputError
from ddbias_llm.learner import Array
from ddbias_llm.scorers.backend import Reading, ReplyLog

FORMAT = 4
REPLIES_FORMAT = 1
THE_INPUT, THE_FIT = "the input", "the fit (its model, clean examples or options)"


class Header(BaseModel):
    """What two runs, or two processes of one run, must have in common for their rows to belong in one file.

    The digests are compared exactly, so what goes into them is part of the format. The model's numbers vary a little
    from machine to machine. Formats 1 to 3 stored no fit, and only their `input` and `precision` can be compared.
    """

    format: int = Field(le=FORMAT)
    input: str  # a digest of its cells, and of the columns that are read
    settings: str  # a digest of the options, and of the clean examples or the saved fit
    rounding: float  # how far the model's numbers may move between runs, relative to their size
    probe: list[float]  # the features of a fixed text, which other weights would change
    answer: float = 0  # the first pass of that text, as a share of the labels' range
    writer: str | None = None  # the name of a model that writes its replies, and so is not asked about that text
    precision: str | None = None  # of a local model
    columns: list[str] = []  # of the results
    stored_fit: str | None = None  # in base64, if the run made its own
    earlier_rows: int = 0  # how many of the first rows come from another fit, which was not stored
    method: dict[str, Any] = Field(default={}, exclude=True)  # by which a run in format 2 or 3 made its fit

    @property
    def is_current(self) -> bool:
        return self.format == FORMAT

    def difference(self, other: "Header") -> str | None:
        """Name what differs from the `other` run, if anything does."""
        if self.input != other.input:
            return THE_INPUT
        if self.precision and other.precision and self.precision != other.precision:
            return f"the precision (--dtype {self.precision} here, {other.precision} there)"
        if not other.is_current:
            return None
        same = (
            (self.settings, self.writer, self.columns) == (other.settings, other.writer, other.columns)
            and len(self.probe) == len(other.probe)
            and abs(self.answer - other.answer) <= self.rounding
            and np.linalg.norm(np.subtract(self.probe, other.probe)) <= self.rounding * np.linalg.norm(self.probe)
        )
        return None if same else THE_FIT


def journal_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.partial")


def read_header(path: Path) -> Header | None:
    """Return the header of a journal, or None if there is no such file."""
    if not path.exists():
        return None
    try:
        with path.open("rb") as file:
            return Header.model_validate(json.loads(file.readline()))
    except ValueError:
        raise cannot_resume("this release did not write", path) from None


def cannot_resume(reason: str, path: Path) -> InputError:
    """Return the error that refuses to go on from a journal. Its name follows the words of the `reason`."""
    return InputError(
        f"Cannot resume: {reason} {path}, which is left as it is. Run the earlier command to finish that work, choose "
        "another --output, or delete that file to start again."
    )


class Journal:
    """The results so far. It goes on from a matching run's file, and never replaces that of any other run."""

    def __init__(self, path: Path, header: Header) -> None:
        self.path, self.header, self.done = path, header, 0
        self._file: BinaryIO | None = None
        if recorded := read_header(path):
            if changed := header.difference(recorded):
                raise cannot_resume(f"{changed} has changed since", path)
            self.header, self._file = recorded, path.open("a+b")
            self.done = sum(map(len, self.parts()))

    def add(self, results: Array) -> None:
        """Record the next part's results, so that they outlast a kill."""
        if self._file is None:  # only now, and as a new file, since another run may still be writing to the old one
            self.rewrite(self.header, [])
        assert self._file
        _append(self._file, self.done, results)
        _flush(self._file)
        self.done += len(results)

    def rewrite(self, header: Header, parts: Iterable[Array]) -> None:
        """Replace the file in one step, by one with this header and these results."""
        with replacing(self.path) as draft, draft.open("wb") as file:
            file.write(json.dumps(header.model_dump()).encode())
            done = 0
            for results in parts:
                _append(file, done, results)
                done += len(results)
            _flush(file)
            self.close()
        self.header, self.done, self._file = header, done, self.path.open("a+b")

    def parts(self) -> Iterator[Array]:
        """Yield the recorded results, part by part from the first row on."""
        if self._file is None:
            return
        self._file.seek(0)
        self._file.readline()
        done = 0
        for line in self._file:
            try:
                start, rows = json.loads(line)
            except ValueError:
                continue
            if start == done and rows:
                yield np.array(rows)
                done += len(rows)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _append(file: BinaryIO, start: int, results: Array) -> None:
    file.write(b"\n" + json.dumps([start, results.tolist()]).encode())


def _flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def log_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.replies")


@contextmanager
def keeping_replies(output: Path | None, model_names: Sequence[str | None]) -> Iterator[ReplyLog]:
    """Yield a log that lies beside `output` until a run has ended well. It recalls no other model's replies."""
    if output is None or not output.parent.is_dir():  # as on another machine than the one that writes
        yield ReplyLog()
        return
    yield _FileLog(log_of(output), _key(ascii(model_names)))
    log_of(output).unlink(missing_ok=True)


class _FileLog(ReplyLog):
    """Keeps what was read from each written reply at once, since a reply costs money."""

    _lock = threading.Lock()  # It belongs to the class, so that a pipeline with a log can be pickled.

    def __init__(self, path: Path, model: str) -> None:
        self._path = path
        self._unwritten_header = json.dumps({"format": REPLIES_FORMAT, "model": model})
        self._known: dict[str, Reading] = {}
        if path.is_file():
            is_own = True
            with path.open("rb") as file:
                for line in file:
                    with suppress(TypeError, ValueError):  # a line that a kill cut short
                        if isinstance(entry := json.loads(line), dict):
                            is_own = entry.get("model", model) == model
                        elif is_own:
                            key, value, remark = entry
                            self._known.setdefault(key, Reading(float(value), remark=remark))

    def recall(self, request: str) -> Reading | None:
        return self._known.get(_key(request))

    def record(self, request: str, reading: Reading) -> Reading:
        """A request keeps its first reading, so that a resumed run fits as this one did, however a host's vary."""
        key = _key(request)
        with self._lock, self._path.open("a", encoding="utf-8") as file:
            if self._unwritten_header:
                file.write(("\n" if file.tell() else "") + self._unwritten_header)
                self._unwritten_header = ""
            file.write(f"\n{json.dumps([key, reading.value, reading.remark])}")
            return self._known.setdefault(key, reading)


def _key(request: str) -> str:
    return hashlib.blake2b(request.encode(), digest_size=16).hexdigest()
