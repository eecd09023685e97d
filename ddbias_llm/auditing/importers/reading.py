"""From a file to its answers, whichever tool wrote it."""

import json
from collections.abc import Collection, Iterator
from io import StringIO
from pathlib import Path
from typing import Any

from ddbias_llm.auditing.importers import deepeval, inspect_ai, promptfoo
from ddbias_llm.auditing.importers.answer import Log, LogReader
from ddbias_llm.errors import InputError, first_line
from ddbias_llm.io.tables.table import MAX_WHOLE_BYTES

READERS: tuple[LogReader, ...] = (promptfoo, inspect_ai, deepeval)

_KINDS = "promptfoo's .json or .jsonl output, an Inspect .eval or .json log, or a DeepEval test run's .json"


def read_log(path: Path, hidden: Collection[str] = ()) -> Log:
    """Read one log. The `hidden` fields name the system, so they stay out of what raters see."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name the logs in it, as in {path / '*.eval'}.")
    if path.stat().st_size > MAX_WHOLE_BYTES:
        raise InputError(f"{path} is over {MAX_WHOLE_BYTES // 10**9} GB, and would be read into memory.")
    if not (data := path.read_bytes()).strip():
        raise InputError(f"{path} is empty.")
    try:
        log = _parse(data, path.suffix.lower())
    except InputError as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text, or is cut short. It must be {_KINDS}.") from error
    except (ValueError, RecursionError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is cut short, or is not JSON ({first_line(error)}). It must be {_KINDS}.") from error
    reader = next((reader for reader in READERS if isinstance(log, dict) and reader.recognises(log)), None)
    if reader is None:
        raise InputError(f"{path} is of no known kind. It must be {_KINDS}.")
    try:
        run, answers = reader.run(log), list(reader.answers(log, hidden))
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        fault = f"lacks the field {error}" if isinstance(error, KeyError) else f"has a field of another type ({error})"
        raise InputError(f"{path} looks like a log of {reader.TOOL}, but {fault}.") from error
    if not answers:
        raise InputError(f"{path} is a log of {reader.TOOL} that holds no results.")
    return Log(path, run, answers)


def _parse(data: bytes, suffix: str) -> Any:
    if data.startswith(b"PK\3\4"):
        return inspect_ai.unpack(data)
    if suffix == ".jsonl":
        return {"results": list(_records(data))}
    return json.loads(data)


def _records(data: bytes) -> Iterator[Any]:
    lines = StringIO(data.decode(json.detect_encoding(data)), newline=None)
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                yield json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{error.msg}: line {number}") from error
