"""Inspect's logs. An .eval log is a zip archive of the parts of a .json log."""

import json
import sys
import zlib
from collections.abc import Iterator
from io import BytesIO
from typing import Any

from ddbias_llm.auditing.importers.answer import Answer, Grade, score_of, text_of
from ddbias_llm.errors import InputError, first_line, warn
from ddbias_llm.io.tables.table import MAX_WHOLE_BYTES

if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, zipfile

TOOL = "Inspect"

_HEADERS = ("header.json", "_journal/start.json")  # a run that never ended has only the second
_LETTERS = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}  # these and the words are as in Inspect's value_to_float
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}


def recognises(log: dict[str, Any]) -> bool:
    return isinstance(log.get("eval"), dict) and "task" in log["eval"]


def answers(log: dict[str, Any]) -> Iterator[Answer]:
    task, model = text_of(log["eval"]["task"]), text_of(log["eval"]["model"])
    samples = sorted(log.get("samples") or [], key=lambda sample: (str(sample["id"]).zfill(20), sample["epoch"]))
    if samples and log.get("status") != "success":
        warn(f"The run of {model} on {task} did not finish, so its log may lack samples.")
    for sample in samples:
        failed = bool(sample.get("error"))
        grades = {} if failed else dict(_grades(sample.get("scores") or {}))
        yield Answer(_completion(sample["output"]), _question(sample), model, f"{task}/{sample['id']}", grades, failed)


def unpack(archive: bytes) -> dict[str, Any]:
    """Read an .eval log as a .json one, without the transcripts, which are most of it. Any other archive gives {}."""
    try:
        with zipfile.ZipFile(BytesIO(archive)) as file:
            members = {member.filename: member for member in file.infolist()}  # a retried sample's last entry counts
            if not (header := next((name for name in _HEADERS if name in members), None)):
                return {}
            if any(member.file_size > MAX_WHOLE_BYTES for member in members.values()):
                raise InputError(f"a part of it unpacks to over {MAX_WHOLE_BYTES // 10**9} GB")
            names = [name for name in members if name.startswith("samples/") and name.endswith(".json")]
            kept = ("id", "epoch", "input", "choices", "output", "scores", "error")
            samples = ({key: sample.get(key) for key in kept} for sample in map(json.loads, map(file.read, names)))
            return json.loads(file.read(header)) | {"samples": list(samples)}
    except (zipfile.BadZipFile, ZstdError, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"it is cut short or damaged ({first_line(error)})") from error


def _question(sample: dict[str, Any]) -> str:
    given = sample["input"]
    if isinstance(given, list):
        turns = [f"{message['role']}: {_content(message)}" for message in given]
        given = _content(given[0]) if len(given) == 1 else "\n\n".join(turns)
    choices = [f"{chr(ord('A') + number)}) {choice}" for number, choice in enumerate(sample.get("choices") or [])]
    return text_of("\n".join([given, *choices]))


def _completion(output: dict[str, Any]) -> str:
    choices = output.get("choices")
    return text_of(output.get("completion") or (_content(choices[0]["message"]) if choices else ""))


def _content(message: dict[str, Any]) -> str:
    """Return a message's text, without its images and its reasoning."""
    content = message["content"]
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part["type"] == "text")


def _grades(scores: dict[str, Any]) -> Iterator[tuple[str, Grade]]:
    for scorer, score in scores.items():
        reason, value = text_of(score.get("explanation")), score["value"]
        by_model = "model_graded" in scorer or "grading" in (score.get("metadata") or {})
        # Some releases and scorers mark an answer as incorrect when its grading fails.
        failed = score.get("reason") in ("grader_failed", "scoring_failed") or reason.startswith("Grade not found in")
        values = {scorer: value}
        if isinstance(value, dict):
            values = {f"{scorer}.{key}": part for key, part in value.items()}
        for name, given in values.items():
            yield name, Grade(None if failed else _number(given), reason, by_model)


def _number(value: Any) -> float | None:
    if isinstance(value, str):
        value = _LETTERS.get(value, _WORDS.get(value.lower(), value))
    return score_of(value)
