"""The file to which the labelling page appends each answer, as a line of JSON. docs/files.md has the format.

Each line stands alone and carries its time, so the lines may come in any order, as they do after a merge.
"""

import json
import math
import os
import re
import unicodedata
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

from ddbias_llm.auditing.labelling.blind_sheet import LABEL, NOTES
from ddbias_llm.auditing.labelling.record import completed
from ddbias_llm.errors import InputError, warn

FORMAT = 1
SUFFIXES = (".jsonl", ".ndjson")

Label = str | float

_OPENING = b'{"format": '
_ENDING = re.compile(rb'"time": "[^"]*"}')
_CONFLICT_MARKER = re.compile(rb"([<=>|])\1{6}")
_PADDING = b" \t\r\n\0"  # A power cut can leave zeros at the end of a file.
_LINES_TO_RECOGNISE = 20
_BYTES_TO_RECOGNISE = 1_000_000  # of each of those


@dataclass(frozen=True)
class Entry:
    """One rater's answer about one row: labels, or else the reason for a skip."""

    id: str
    rater: str
    time: datetime
    labels: Mapping[str, Label] = field(default_factory=dict)  # by criterion, or under "label"
    skip: str = ""
    note: str = ""
    swapped: bool = False  # whether a pair's second text was shown first; the labels are already turned back
    draw: str = ""  # the row's cell of the draw's record
    line: int = 0  # of the file, if it was read from one

    def as_json(self) -> str:
        optional = {"labels": dict(self.labels), "skip": self.skip, "note": self.note, "swapped": self.swapped}
        given = {name: value for name, value in (optional | {"draw": self.draw}).items() if value}
        time = self.time.isoformat(timespec="microseconds")
        record = {"format": FORMAT, "id": self.id, "rater": self.rater, **given, "time": time}
        return json.dumps(record, ensure_ascii=False)


def name_key(name: str) -> str:
    """Return what the spellings of one name share, whatever their case, spaces, final stop or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")


def append_entry(path: Path, entry: Entry) -> None:
    """Add a line, and return once it is on the disk. The file is opened anew, since git may have replaced it."""
    line = entry.as_json().encode(errors="backslashreplace") + b"\n"
    with path.open("a+b") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - 1, 0))
        ends_in_mid_line = file.read(1) not in (b"", b"\n")
        file.write(b"\n" + line if ends_in_mid_line else line)
        file.flush()
        os.fsync(file.fileno())
    if not size:
        _sync_folder(path.resolve().parent)


def is_label_file(path: Path) -> bool:
    """Tell such a file from a table, and above all from a blind sheet in JSON Lines."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        first_lines = islice(iter(lambda: file.readline(_BYTES_TO_RECOGNISE), b""), _LINES_TO_RECOGNISE)
        lines = list(filter(None, map(_bare, first_lines)))
    for line in lines:
        if (record := _as_record(line)) is not None:
            return isinstance(record.get("format"), int) and not {LABEL, NOTES} & set(record)
    return all(map(_is_cut, lines)) if lines else path.suffix.lower() in SUFFIXES


def read_entries(path: Path) -> list[Entry]:
    """Return each rater's latest entry for each row, the oldest first."""
    entries = []
    for number, line in enumerate(map(_bare, path.read_bytes().split(b"\n")), 1):
        if not line or _CONFLICT_MARKER.match(line):
            continue
        if (record := _as_record(line)) is not None:
            entries.append(_as_entry(record, path, number))
        elif _is_cut(line):
            warn(f"{path}, line {number} was cut short before it was saved, and is passed over. You may delete it.")
        else:
            raise InputError(f"{path}, line {number} is not a JSON object in UTF-8; mend the line, or delete it.")
    draws = completed([entry.draw for entry in entries])
    return _latest(replace(entry, draw=draw) for entry, draw in zip(entries, draws, strict=True))


def _latest(entries: Iterable[Entry]) -> list[Entry]:
    """Entries of the same moment are ordered by their content, so that their order in the file never matters."""
    in_order = sorted(entries, key=lambda entry: (entry.time, entry.as_json()))
    latest = {(name_key(entry.rater), entry.id): entry for entry in in_order}
    return sorted(latest.values(), key=lambda entry: (entry.time, entry.id, entry.rater))


def _as_entry(record: Mapping[str, Any], path: Path, number: int) -> Entry:
    version = record.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            f"{path}, line {number} has format {version}, and this release reads up to {FORMAT}. Upgrade ddbias-llm."
        )
    labels, skip, note = record.get("labels") or {}, record.get("skip") or "", record.get("note") or ""
    time, draw = _as_time(record.get("time")), record.get("draw") or ""
    is_met = {
        f'a "format" of {FORMAT}': version == FORMAT,
        'an "id"': isinstance(record.get("id"), str),
        'a "rater"': isinstance(record.get("rater"), str),
        'a "time" such as 2026-01-31T12:00:00+00:00': time is not None,
        'either "labels" or a "skip"': bool(labels) != bool(skip),
        '"labels" such as {"label": 4}': isinstance(labels, dict) and all(map(_is_label, labels.values())),
        'text as its "skip", "note" and "draw"': all(isinstance(text, str) for text in (skip, note, draw)),
    }
    if lacking := [need for need, met in is_met.items() if not met]:
        raise InputError(f"{path}, line {number} needs {lacking[0]}; mend the line, or delete it.")
    assert time
    return Entry(record["id"], record["rater"], time, labels, skip, note, bool(record.get("swapped")), draw, number)


def _as_time(text: Any) -> datetime | None:
    try:
        time = datetime.fromisoformat(text)
    except (TypeError, ValueError):
        return None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _is_label(value: Any) -> bool:
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))


def _bare(line: bytes) -> bytes:
    return line.removeprefix(BOM_UTF8).strip(_PADDING)


def _as_record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line.decode())
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


def _is_cut(line: bytes) -> bool:
    """Say whether a line that is no JSON starts as an entry does, and stops before its end."""
    return _OPENING.startswith(line[: len(_OPENING)]) and not _ENDING.search(line)


def _sync_folder(folder: Path) -> None:
    """Put a new file's name on the disk too, where the system allows that."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
