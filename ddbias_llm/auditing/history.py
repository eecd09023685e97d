"""The history of decisions, a file to which each run of `compare` adds a line. See docs/reference/formats.md."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from ddbias_llm import __version__
from ddbias_llm.data.files import check_output, is_pattern, is_stream, matches
from ddbias_llm.errors import InputError, warn
from ddbias_llm.labels.filled import SUFFIXES, append_line, as_record, read_lines

FORMAT = 1
_OPENING = b'{"history_format":'


class Input(BaseModel):
    """A file from which a decision was made. What came through a pipe or from the Hub has no digest."""

    path: str
    sha256: str | None


class PastDecision(BaseModel):
    """One line of the history."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    history_format: int = FORMAT
    time: datetime
    decision: Literal["pass", "fail", "undecided"]
    baseline: str
    candidate: str
    margin: float
    difference: float
    lower: float
    upper: float
    judge_difference: float
    differing: int
    labelled: int
    level: float
    unit: float  # the range of a system's figure
    sentence: str
    sheets: list[Input]
    labels: list[Input]
    flags: dict[str, Any]
    version: str

    @classmethod
    def now(
        cls, figures: Mapping[str, Any], sheets: Sequence[Path], labels: Sequence[Path], flags: Mapping[str, Any]
    ) -> "PastDecision":
        """Describe a decision that has just been made, from its `figures` and its files."""
        files = {"sheets": sheets, "labels": labels}
        inputs: dict[str, Any] = {
            kind: [Input(path=path.as_posix(), sha256=_digest(path)) for path in paths] for kind, paths in files.items()
        }
        plain_flags = json.loads(json.dumps(flags, default=Path.as_posix), parse_constant=str)
        time = datetime.now(UTC).replace(microsecond=0)
        return cls(time=time, **figures, **inputs, flags=plain_flags, version=__version__)

    @field_validator("time")
    @classmethod
    def _with_zone(cls, time: datetime) -> datetime:
        return time if time.tzinfo else time.replace(tzinfo=UTC)


def read_history(path: Path, inputs: Sequence[Path] = ()) -> list[PastDecision]:
    """Return the decisions so far, the oldest first. Refuse a file to which none may be added, such as an input."""
    if path.suffix.lower() not in SUFFIXES or is_stream(path):
        raise InputError("--history takes a file of JSON Lines; name one, as in --history decisions.jsonl.")
    check_output(path, inputs)
    decisions = []
    for number, line in read_lines(path) if path.exists() else ():
        if (record := as_record(line)) is not None:
            decisions.append(_as_decision(record, f"{path}, line {number}"))
        elif _OPENING.startswith(line[: len(_OPENING)]):
            warn(f"{path}, line {number} is damaged or cut short, and is passed over. Mend it, or delete it.")
        else:
            raise InputError(f"{path}, line {number} is not a JSON object in UTF-8; mend the line, or delete it.")
    return sorted(decisions, key=lambda one: one.time)


def append_decision(path: Path, decision: PastDecision) -> None:
    record = decision.model_dump() | {"time": decision.time.isoformat()}
    append_line(path, json.dumps(record, ensure_ascii=False))


def last_looks(decisions: Sequence[PastDecision]) -> list[PastDecision]:
    """Keep the last of the runs that compared the same two systems in the same sheets, which has the most labels."""
    last: dict[Any, PastDecision] = {}
    for one in decisions:
        columns = str([one.flags.get(flag) for flag in ("--score-column", "--metric", "--label-column")])
        key = one.baseline, one.candidate, frozenset(sheet.sha256 or one.time for sheet in one.sheets), columns
        last.pop(key, None)
        last[key] = one
    return list(last.values())


def _as_decision(record: Mapping[str, Any], where: str) -> PastDecision:
    version = record.get("history_format")
    if not isinstance(version, int):
        raise InputError(f"{where} is no decision of `ddbias compare`; choose another --history.")
    if version > FORMAT:
        raise InputError(f"{where} has format {version}, and this release reads up to {FORMAT}. Upgrade ddbias-llm.")
    try:
        return PastDecision.model_validate(record)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{where}, {fault['loc'][0]!r}: {fault['msg']}. Mend the line, or delete it.") from error


def _digest(path: Path) -> str | None:
    """Return a file's SHA-256 or, for a folder or a pattern, that of its files' digests."""
    if path.is_dir() or is_pattern(path):
        files = sorted(path.rglob("*")) if path.is_dir() else matches(path)
        parts = [_digest(file) for file in files if file.is_file()]
        return hashlib.sha256(str(parts).encode()).hexdigest()
    if str(path) == "-" or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
