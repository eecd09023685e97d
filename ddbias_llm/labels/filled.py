"""Labels from a labelling tool: the page's own file, and Label Studio's exports. Both become a `LabelTable`.

The page appends each answer to its file as a line of JSON, which docs/reference/formats.md describes. Each line stands
alone and carries its time, so the lines may come in any order, as they do after a merge.
"""

import json
import math
import os
import re
import unicodedata
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import count, islice
from pathlib import Path
from typing import Any

import pandas as pd

from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.tables import Table
from ddbias_llm.data.tables.table import header_key
from ddbias_llm.errors import InputError, warn
from ddbias_llm.labels.blind_sheet import DRAW, ID, LABEL, NOTES
from ddbias_llm.labels.record import completed, read_records

FORMAT = 1
SUFFIXES = (".jsonl", ".ndjson")

Label = str | float

_OPENING = b'{"format": '
_ENDING = re.compile(rb'"time": "[^"]*"}')
_CONFLICT_MARKER = re.compile(rb"([<=>|])\1{6}")
_PADDING = b" \t\r\n\0"  # A power cut can leave zeros at the end of a file.
_LINES_TO_RECOGNISE = 20
_BYTES_TO_RECOGNISE = 1_000_000  # of each of those

RATER, TIME, SKIP = "rater", "(time)", "(skip)"
REASONS_NAMED = 4
SWAPPED = "[Shown swapped: here A is the second text, and B the first.]"

ABOUT_AN_ANNOTATION = ("annotator", "annotation_id", "created_at", "updated_at", "lead_time")
OTHER_BOOKKEEPING = ("agreement", "history")
RENAMED_DATA = "_data_"  # opens the header of one of our columns that has a control's name
SKIP_REASON = "skipped in Label Studio"
LABEL_VALUES = ("rating", "number", "choices")  # the fields in which the controls keep a label


class LabelTable(Table):
    """A filled sheet with a row for each rater's answer, which also says who gave it, when, and why it was skipped."""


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
    append_line(path, entry.as_json())


def append_line(path: Path, text: str) -> None:
    """Add a line, and return once it is on the disk. The file is opened anew, since git may have replaced it."""
    line = text.encode(errors="backslashreplace") + b"\n"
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
        if (record := as_record(line)) is not None:
            return isinstance(record.get("format"), int) and not {LABEL, NOTES} & set(record)
    return all(map(_is_cut, lines)) if lines else path.suffix.lower() in SUFFIXES


def read_lines(path: Path) -> list[tuple[int, bytes]]:
    """Return the lines of such a file with their numbers, without the empty ones and git's conflict markers."""
    lines = enumerate(map(_bare, path.read_bytes().splitlines()), 1)
    return [(number, line) for number, line in lines if line and not _CONFLICT_MARKER.match(line)]


def read_entries(path: Path) -> list[Entry]:
    """Return each rater's latest entry for each row, the oldest first."""
    entries = []
    for number, line in read_lines(path):
        if (record := as_record(line)) is not None:
            entries.append(_as_entry(record, path, number))
        elif _is_cut(line):
            warn(f"{path}, line {number} was cut short before it was saved, and is passed over. You may delete it.")
        else:
            raise InputError(f"{path}, line {number} is not a JSON object in UTF-8; mend the line, or delete it.")
    draws = completed([entry.draw for entry in entries])
    return _latest(replace(entry, draw=draw) for entry, draw in zip(entries, draws, strict=True))


def read_earlier_entries(path: Path, criteria: Sequence[str], reader: ReplyReader) -> list[Entry]:
    """Read the file to which the page is to add lines, which must be the page's own and for the same task."""
    if RATER in map(header_key, criteria):
        raise InputError(f"On the page, a criterion cannot be called {RATER!r}.")
    if not (path.exists() and path.stat().st_size):
        return []
    if not is_label_file(path):
        raise InputError(f"{path} exists and is not a file of the labelling page; choose another --output.")
    entries = read_entries(path)
    for entry in entries:
        if entry.labels and set(entry.labels) != set(criteria):
            raise InputError(
                f"{path} has labels for {list(entry.labels)}, and this command asks for {list(criteria)}. "
                "Name the same criteria, or choose another --output."
            )
    for record in read_records(entry.draw for entry in entries).values():
        record.task.check(reader, path)
    return entries


def label_table(path: Path, entries: Sequence[Entry]) -> LabelTable:
    """Make a table of the page's entries. Its rows have their lines' numbers, and new entries the next ones."""
    new_numbers = count(max((entry.line for entry in entries), default=0) + 1)
    numbers = [entry.line or next(new_numbers) for entry in entries]
    about = [
        (one.id, one.rater, _with_sides(one.note, one), one.draw, one.time.timestamp(), _with_sides(one.skip, one))
        for one in entries
    ]
    cells = pd.DataFrame(about, numbers, [ID, RATER, NOTES, DRAW, TIME, SKIP], dtype=object)
    cells = cells.join(pd.DataFrame([entry.labels for entry in entries], numbers, dtype=object))
    return LabelTable(path, cells.where(cells.notna(), None))


def describe_skips(skips: Sequence[str]) -> str:
    """Count the skips and their commonest reasons in a sentence, which is empty if there are none.

    `skips` has each answer's reason, or else an empty text.
    """
    reasons = Counter(reason.removeprefix(SWAPPED).strip() for reason in skips if reason)
    if not reasons:
        return ""
    named = [f"{times:,} {reason[:60]!r}" for reason, times in reasons.most_common(REASONS_NAMED)]
    others = ", and others" if len(reasons) > REASONS_NAMED else ""
    return f"Raters skipped {reasons.total():,} of the {len(skips):,} rows shown ({', '.join(named)}{others})."


def _with_sides(words: str, entry: Entry) -> str:
    """Say which texts a rater's A and B were, where the pair was swapped. The rater's own words are never changed."""
    return f"{SWAPPED} {words}" if words and entry.swapped else words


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


def as_record(line: bytes) -> dict[str, Any] | None:
    """Return a line's JSON object, or None if it is none."""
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


def from_label_studio(table: Table) -> Table:
    """Return an export of Label Studio's with a row for each annotation, and any other table as it is.

    Its JSON has a task for each row, with our columns under `data`. Its CSV has those, and one for each control.
    """
    if table.has("annotations") and table.has("data"):
        return _as_label_table(table, list(_annotations(table)))
    if all(map(table.has, ABOUT_AN_ANNOTATION)):
        return _as_label_table(table, list(_flat_annotations(table)))
    return table


def _annotations(table: Table) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, data, annotations in table.cells[["data", "annotations"]].itertuples():
        try:
            for annotation in annotations:
                yield number, {ID: data[ID], DRAW: data.get(DRAW), **_answers(annotation)}
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{table.path}, task {number} is not a task of Label Studio's with the {ID!r} of a blind sheet."
            ) from error


def _answers(annotation: Mapping[str, Any]) -> dict[str, Any]:
    is_skipped = annotation.get("was_cancelled")
    results = [] if is_skipped else annotation["result"]
    values = {result["from_name"]: result["value"] for result in results if "value" in result}
    labels = {name: _label(value) for name, value in values.items() if set(value) & set(LABEL_VALUES)}
    notes = [line for value in values.values() if isinstance(value.get("text"), list) for line in value["text"]]
    rater = annotation.get("completed_by")
    return {
        **labels,
        NOTES: "\n".join(notes),
        RATER: rater.get("email", rater.get("id")) if isinstance(rater, Mapping) else rater,
        TIME: annotation.get("updated_at"),
        SKIP: SKIP_REASON if is_skipped else None,
    }


def _flat_annotations(table: Table) -> Iterator[tuple[int, dict[str, Any]]]:
    if len(table.cells) and table.column(ID).str.isdigit().all():
        raise InputError(
            f"{table.path} has Label Studio's own numbers in place of the rows' ids, as its JSON-MIN has. "
            "Export the project as JSON or CSV."
        )
    dropped = set(map(header_key, [ID, NOTES, DRAW, *ABOUT_AN_ANNOTATION, *OTHER_BOOKKEEPING]))
    kept = [name for name in table.cells if header_key(name) not in dropped]
    kept = [name for name in kept if not str(name).strip().lower().startswith(RENAMED_DATA)]
    about = {ID: table.column(ID), RATER: table.column("annotator"), TIME: table.column("updated_at")}
    about |= {name: table.column(name) for name in (NOTES, DRAW) if table.has(name)}
    for number in table.cells.index[table.filled("annotation_id")]:
        cells = {name: _unpacked(table.cells.at[number, name]) for name in kept}
        yield number, cells | {name: column[number] for name, column in about.items()}


def _unpacked(cell: Any) -> Any:
    """Take the label out of a cell such as `[{"rating": 4}]`."""
    if not (isinstance(cell, str) and cell.startswith(tuple(f'[{{"{field}":' for field in LABEL_VALUES))):
        return cell
    try:
        (value,) = json.loads(cell)
    except ValueError:
        return cell
    return _label(value)


def _label(value: Mapping[str, Any]) -> Any:
    """Return a control's label. Several choices stay a list."""
    label = next(value[field] for field in LABEL_VALUES if field in value)
    if not isinstance(label, list):
        return label
    return label[0] if len(label) == 1 else label or None


def _as_label_table(table: Table, annotations: list[tuple[int, dict[str, Any]]]) -> LabelTable:
    """Keep each rater's latest annotation of a row. A task's further annotations get numbers after the last task."""
    if not annotations:
        raise InputError(f"{table.path} holds no annotations yet.")
    numbers, rows = zip(*annotations, strict=True)
    index = pd.Series(numbers)
    is_further = index.duplicated()
    index[is_further] = index.max() + is_further.cumsum()[is_further]
    cells = pd.DataFrame(list(rows), index=index.to_numpy(), dtype=object)
    times = pd.to_datetime(cells[TIME], utc=True, format="ISO8601", errors="coerce")
    cells[TIME] = (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    cells = cells.sort_values(TIME, kind="stable", na_position="first")
    cells = cells.drop_duplicates([ID, RATER], keep="last").sort_index().astype(object)

    controls = cells.columns.difference([ID, RATER, NOTES, DRAW, TIME, SKIP])
    has_several = cells[controls].map(lambda label: isinstance(label, list)).any(axis=1)
    if has_several.any():
        raise InputError(f"{table.path}, row {has_several.idxmax()} has several choices for one label; keep one.")
    if len(controls) == 1:
        cells = cells.rename(columns={controls[0]: LABEL})
    return LabelTable(table.path, cells.where(cells.notna(), None))
