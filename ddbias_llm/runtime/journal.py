"""The results of a run so far, from which it can resume.

The file is JSON Lines: a header that identifies the run, then each part's results. A line that a kill or a full disk
cut short is not JSON, and is computed again.
"""

import hashlib
import json
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np

from ddbias_llm.data.files import replacing
from ddbias_llm.data.rows import Rows
from ddbias_llm.errors import InputError
from ddbias_llm.fitted import Format1, Method, recorded_method
from ddbias_llm.learner import Array
from ddbias_llm.scorers.backend import UNRECORDED, Reading, ReplyLog, current_log
from ddbias_llm.scorers.served.model import ServedModel, describe
from ddbias_llm.steps import Steps

# What two runs, or two processes of one run, must have in common for their rows to belong in one file.


class Identity(NamedTuple):
    """The input and the settings are compared exactly. The model's numbers vary a little from machine to machine.

    Journals record this, so what goes into the digests is part of their format.
    """

    input: str
    settings: str
    fit: list[float]  # the clean examples' first pass and errors, as shares of the range
    probe: list[float]  # the features of one text, which other weights would change
    rounding: float
    precision: str | None = None  # of a local model; the first journals did not record it

    @classmethod
    def of(cls, steps: Steps, input_digest: str, level: float) -> "Identity":
        wording, scale, label_range = steps.prompt
        probe = steps.read(Rows.of_texts([("A text by which to know the model.",) * len(wording.fields)]))
        scored, numbers = bool(steps.schema.judges), probe.values[0]
        settings: list[object] = [astuple(wording), astuple(cast(Any, scale)), label_range, scored]
        settings += [steps.rounding, level]
        settings += filter(None, (steps.parameters[name] for name in ("swap", "max_reply_tokens", "score_pattern")))
        settings += ["open-ended"] * steps.prompt.open_ended
        if steps.model.has_costly_replies:  # it was not asked, so only its name tells it from another
            model = steps.parameters["model"]
            settings.append(describe(model) if isinstance(model, ServedModel) else "written")
        if steps.examples and (fit := steps.fit):
            settings += [steps.parameters[name] for name in ("first_pass", "second_pass", "neighbours", "seed")]
            settings += [steps.examples.rows.texts, fit.clean.labels.tolist(), fit.clean.groups.tolist()]
            settings += ["confounded" not in fit.clean.first.features]
            numbers = np.r_[numbers, fit.clean.first.values[0], fit.errors[0], fit.corrector.proxy_effect[0]]
        numbers, features = numbers / np.ptp(label_range), np.nan_to_num(probe.vectors.ravel())
        digest = hashlib.sha256(ascii(settings).encode()).hexdigest()
        fit_numbers = np.nan_to_num(numbers).tolist()
        return cls(input_digest, digest, fit_numbers, features.tolist(), steps.rounding, steps.model.precision)

    @classmethod
    def recorded(cls, header: Mapping[str, Any]) -> "Identity":
        return cls(**{name: header[name] for name in cls._fields if name in header})

    def difference(self, other: "Identity") -> str | None:
        if self.input != other.input:
            return "the input"
        if self.precision and other.precision and self.precision != other.precision:
            return f"the precision (--dtype {self.precision} here, {other.precision} there)"
        tolerance = self.rounding
        same = (
            (self.settings, len(self.probe)) == (other.settings, len(other.probe))
            and np.allclose(self.fit, other.fit, rtol=0, atol=tolerance)
            and np.linalg.norm(np.subtract(self.probe, other.probe)) <= tolerance * np.linalg.norm(self.probe)
        )
        return None if same else "the fit (its model, clean examples or options)"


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


# What was read from each written reply of a run, kept at once, since a reply costs money.
#
# The file is JSON Lines: a header for each run, then a digest of each request with its value and any remark on it.

REPLIES_FORMAT = 1


def log_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.replies")


@contextmanager
def keeping_replies(output: Path | None, model_names: Sequence[str | None]) -> Iterator[None]:
    """Keep them beside `output` until the run has ended well. Those of a model with other names are not recalled."""
    if output is None or not output.parent.is_dir():  # as on another machine than the one that writes
        yield
        return
    token = current_log.set(_FileLog(log_of(output), _key(ascii(model_names))))
    try:
        yield
    finally:
        current_log.reset(token)
    log_of(output).unlink(missing_ok=True)


class _FileLog(ReplyLog):
    def __init__(self, path: Path, model: str) -> None:
        self._path, self._lock = path, threading.Lock()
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
