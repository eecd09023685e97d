"""What was read from each written reply of a run, kept at once, since a reply costs money.

The file is JSON Lines: a header, then a digest of each request with its value and any remark on it.
"""

import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ddbias_llm.models.replying import Reading, ReplyLog, current_log

FORMAT = 1


def log_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.replies")


@contextmanager
def keeping_replies(output: Path | None, resume: bool) -> Iterator[None]:
    """Beside `output`, until the run has ended well."""
    if output is None or not output.parent.is_dir():  # as on another machine than the one that writes
        yield
        return
    token = current_log.set(_FileLog(log_of(output), resume))
    try:
        yield
    finally:
        current_log.reset(token)
    log_of(output).unlink(missing_ok=True)


class _FileLog(ReplyLog):
    def __init__(self, path: Path, resume: bool) -> None:
        self._path, self._lock, self._mode = path, threading.Lock(), "a" if resume else "w"
        self._known: dict[str, Reading] = {}
        if resume and path.is_file():
            with path.open("rb") as file:
                for line in file:
                    with suppress(TypeError, ValueError):  # the header, or a line that a kill cut short
                        key, value, remark = json.loads(line)
                        self._known.setdefault(key, Reading(float(value), remark=remark))

    def recall(self, request: str) -> Reading | None:
        return self._known.get(_key(request))

    def record(self, request: str, reading: Reading) -> Reading:
        """A request keeps its first reading, so that a resumed run fits as this one did, however a host's vary."""
        key = _key(request)
        with self._lock, self._path.open(self._mode, encoding="utf-8") as file:
            header, self._mode = "" if file.tell() else json.dumps({"format": FORMAT}), "a"
            file.write(f"{header}\n{json.dumps([key, reading.value, reading.remark])}")
            return self._known.setdefault(key, reading)


def _key(request: str) -> str:
    return hashlib.blake2b(request.encode(), digest_size=16).hexdigest()
