"""Reading Inspect's logs. An .eval log is a zip archive of the parts of a .json log."""

import json
import sys
import zlib
from collections.abc import Collection, Iterator
from io import BytesIO
from typing import Any

from ddbias_llm.data.replies import MISSING
from ddbias_llm.data.statements import is_notice
from ddbias_llm.data.tables.table import MAX_WHOLE_BYTES
from ddbias_llm.errors import InputError, first_line, warn
from ddbias_llm.importers.answer import RUN_FAILED, Answer, Grade, Run, fields_of, score_of, text_of, transcript

if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, zipfile

TOOL = "Inspect"

_HEADERS = ("header.json", "_journal/start.json")  # A run that never ended has only the second.
# These letters and words have the values that Inspect's `value_to_float` gives them.
_LETTERS = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_NOT_GRADES = (*MISSING, "NONE", "ERROR")  # A value that is one of these in upper case is no grade.
_SETTINGS = ("model", "task", "task_version", "task_args", "solver", "solver_args", "model_generate_config")
_EDITABLE_SETTINGS = ("tags", "metadata")  # The log's own have the later edits, and those under "eval" do not.
_USED_KEYS = ("id", "epoch", "input", "choices", "output", "scores", "error", "invalidation", "metadata")
_FAILURE_REASONS = ("grader_failed", "scoring_failed", "excluded")
_UNCHANGED = "UNCHANGED"  # An edit of a score has this for what it leaves alone.
_INVALID = "the sample was marked invalid"


def recognises(log: dict[str, Any]) -> bool:
    return isinstance(log.get("eval"), dict) and "task" in log["eval"]


def run(log: dict[str, Any]) -> Run:
    spec = log["eval"]
    settings = {name: spec.get(name) for name in _SETTINGS}
    settings |= {name: log.get(name, spec.get(name)) for name in _EDITABLE_SETTINGS}
    return Run(fields_of(settings), text_of(spec["task"]), text_of(spec.get("task_id")), text_of(spec.get("created")))


def answers(log: dict[str, Any], hidden: Collection[str]) -> Iterator[Answer]:
    task, model = text_of(log["eval"]["task"]), text_of(log["eval"]["model"])
    samples = sorted(log.get("samples") or [], key=lambda sample: (str(sample["id"]).zfill(20), sample["epoch"]))
    if samples and log.get("status") != "success":
        warn(f"The run of {model} on {task} did not finish, so its log may lack samples.")
    for sample in samples:
        failure = _failure(sample)
        scores = {} if failure else sample.get("scores") or {}
        yield Answer(
            text=_conversation(sample) or _completion(sample["output"]),
            context=_question(sample),
            system=model,
            group=f"{task}/{sample['id']}",
            grades=dict(_grades(scores)),
            failure=failure,
            model=model,
            overrides=dict(_overrides(scores)),
            fields=fields_of({"metadata": sample.get("metadata")}),
        )


def unpack(archive: bytes) -> dict[str, Any]:
    """Read an .eval log as a .json one, without the transcripts, which are most of it. Any other archive gives {}."""
    try:
        with zipfile.ZipFile(BytesIO(archive)) as file:
            members = {member.filename: member for member in file.infolist()}  # A retry's entry is the last.
            if not (header := next((name for name in _HEADERS if name in members), None)):
                return {}
            if any(member.file_size > MAX_WHOLE_BYTES for member in members.values()):
                raise InputError(f"a part of it unpacks to over {MAX_WHOLE_BYTES // 10**9} GB")
            names = [name for name in members if name.startswith("samples/") and name.endswith(".json")]
            samples = [_used_parts(json.loads(file.read(name))) for name in names]
            return json.loads(file.read(header)) | {"samples": samples}
    except (zipfile.BadZipFile, ZstdError, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"it is cut short or damaged ({first_line(error)})") from error


def _used_parts(sample: dict[str, Any]) -> dict[str, Any]:
    """Keep only what is read of a sample, so that a long log fits in memory."""
    used = {key: sample.get(key) for key in _USED_KEYS}
    messages = sample.get("messages") or []
    may_be_conversation = sum(message.get("role") == "user" for message in messages) > 1
    return used | {"messages": messages if may_be_conversation else []}


def _failure(sample: dict[str, Any]) -> str:
    """Return the reason why a sample's scores do not count, or "" if they do."""
    if sample.get("error"):
        return RUN_FAILED
    return _INVALID if sample.get("invalidation") else ""


def _conversation(sample: dict[str, Any]) -> str:
    """Return the whole conversation if the user spoke again after the model's first answer, and else nothing.

    The opening is the sample's own input, since a solver's prompts would show raters the system.
    """
    given = sample["input"]
    opening = [{"role": "user", "content": given}] if isinstance(given, str) else given
    messages = sample.get("messages") or []
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    generated = [at for at in replies if messages[at].get("source") == "generate"]
    own_replies = generated or replies[sum(message["role"] == "assistant" for message in opening) :]
    later = messages[own_replies[0] : replies[-1] + 1] if own_replies else []
    if not any(message["role"] == "user" for message in later):
        return ""
    turns = [(message["role"], _content(message)) for message in [*opening, *later]]
    return text_of(transcript([(role, said) for role, said in turns if said and role in ("user", "assistant")]))


def _question(sample: dict[str, Any]) -> str:
    """Return a sample's input as text, with its choices if it is a multiple-choice question."""
    given = sample["input"]
    if isinstance(given, list):
        turns = [(message["role"], _content(message)) for message in given]
        given = _content(given[0]) if len(given) == 1 else transcript(turns)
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
    """Yield each metric with its grade as the scorer gave it, before any edit."""
    for scorer, edited in scores.items():
        if (score := _before_edits(edited)) is None:
            continue
        explanation, metadata = text_of(score.get("explanation")), score.get("metadata") or {}
        by_model = "model_graded" in scorer or "grading" in metadata
        # Some releases and scorers mark an answer as incorrect when its grading fails.
        failed = score.get("reason") in _FAILURE_REASONS or explanation.startswith("Grade not found in")
        failed |= by_model and _number(score["value"]) == 0 and is_notice(explanation)
        for name, value in _values_by_metric(scorer, score["value"]).items():
            if failed:
                yield name, Grade(None, explanation, by_model)
            else:
                yield name, Grade(_number(value), explanation, by_model, word=_word(value))


def _before_edits(score: dict[str, Any]) -> dict[str, Any] | None:
    """Return a score as its scorer gave it, or None if an edit added it. The first edit puts that into the history."""
    history = score.get("history")
    if not history:
        return score
    return history[0] if len(history) > 1 and not history[0].get("provenance") else None


def _overrides(scores: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """Yield each metric whose value an edit has set, with that value."""
    for scorer, score in scores.items():
        original = _before_edits(score)
        edits = [edit for edit in score.get("history") or [] if edit is not original]
        if any(edit.get("value", _UNCHANGED) != _UNCHANGED for edit in edits):
            numbers = {name: _number(value) for name, value in _values_by_metric(scorer, score["value"]).items()}
            yield from ((name, number) for name, number in numbers.items() if number is not None)


def _values_by_metric(scorer: str, value: Any) -> dict[str, Any]:
    """Name a scorer's values. One that gives a dict has a metric for each key."""
    return {f"{scorer}.{key}": part for key, part in value.items()} if isinstance(value, dict) else {scorer: value}


def _word(value: Any) -> str:
    """Return a value if it is a grade in words or letters, and otherwise ""."""
    if not isinstance(value, str) or score_of(value) is not None:
        return ""
    return "" if value.strip().upper() in _NOT_GRADES or is_notice(value) else value


def _number(value: Any) -> float | None:
    if isinstance(value, str):
        value = _LETTERS.get(value, _WORDS.get(value.lower(), value))
    return score_of(value)
