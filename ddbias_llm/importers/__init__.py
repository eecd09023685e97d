"""Reading the logs of evaluation tools as one sheet for an audit. A new tool is a module, and a name in `READERS`."""

import json
from collections.abc import Collection, Iterator, Sequence
from io import BytesIO, StringIO
from pathlib import Path
from typing import Any

from ddbias_llm.data.tables.formats import files_of
from ddbias_llm.data.tables.table import MAX_WHOLE_BYTES
from ddbias_llm.data.tables.text import decode
from ddbias_llm.errors import InputError, first_line
from ddbias_llm.importers import deepeval, inspect_ai, promptfoo
from ddbias_llm.importers.answer import QUESTION_GROUP, Log, LogReader
from ddbias_llm.importers.sheet import ImportedSheet, check_unlabelled, choose_metric, sheet_of

__all__ = [
    "QUESTION_GROUP",
    "ImportedSheet",
    "Log",
    "check_unlabelled",
    "choose_metric",
    "import_logs",
    "read_log",
    "sheet_of",
]

READERS: tuple[LogReader, ...] = (promptfoo, inspect_ai, deepeval)

_KINDS = "promptfoo's .json or .jsonl output, an Inspect .eval or .json log, or a DeepEval test run's .json"
_LOG_FORMATS = (".eval", ".json", ".jsonl")  # that are read in a folder
_ZIP_SIGNATURE = b"PK\3\4"


def import_logs(paths: Sequence[Path], metric: str | None = None, system_from: Sequence[str] = ()) -> ImportedSheet:
    """Read logs as one sheet. `system_from` names the fields, such as metadata.prompt, that tell the systems apart."""
    paths = [file for path in paths for file in files_of(path, _LOG_FORMATS)]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("A log is named twice, so its rows would count twice.")
    return sheet_of([read_log(path, system_from) for path in paths], metric, system_from)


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
        raise InputError(
            f"{path} is cut short, or is not UTF-8 text. Save it as UTF-8; it must be {_KINDS}."
        ) from error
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
    """Return a log's content as one JSON value. Only promptfoo writes JSON Lines, with a result on each line."""
    if data.startswith(_ZIP_SIGNATURE):
        return inspect_ai.unpack(data)
    text = "".join(decode(BytesIO(data)))
    if "\0" in text[:4]:  # JSON never starts so, and its parser's message would hide the cause.
        raise UnicodeError("UTF-16 without a byte order mark, or UTF-32")
    return {"results": list(_json_lines(text))} if suffix == ".jsonl" else json.loads(text)


def _json_lines(text: str) -> Iterator[Any]:
    for number, line in enumerate(StringIO(text, newline=None), start=1):
        try:
            if line.strip():
                yield json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{error.msg}: line {number}") from error
