"""What was read from each written reply of a run, kept at once, since a reply costs money.

The file is JSON Lines: a header for each run, then a digest of each request with its value and any remark on it.
"""

import hashlib
import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ddbias_llm.models.replying import Reading, ReplyLog, current_log

FORMAT = 1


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
        self._unwritten_header = json.dumps({"format": FORMAT, "model": model})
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
