"""The answers of several logs as one sheet."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from io import BytesIO, StringIO
from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd

from ddbias_llm.data.files import is_stream
from ddbias_llm.data.tables import read_table
from ddbias_llm.data.tables.table import MAX_WHOLE_BYTES, header_key
from ddbias_llm.data.tables.text import decode
from ddbias_llm.errors import InputError, first_line, warn
from ddbias_llm.importers import deepeval, inspect_ai, promptfoo
from ddbias_llm.importers.answer import Answer, Grade, Log, LogReader, group_of

# From a file to its answers, whichever tool wrote it.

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
    if data.startswith(b"PK\3\4"):
        return inspect_ai.unpack(data)
    text = "".join(decode(BytesIO(data)))
    if "\0" in text[:4]:
        raise UnicodeError("UTF-16 without a byte order mark, or UTF-32")
    return {"results": list(_json_lines(text))} if suffix == ".jsonl" else json.loads(text)


def _json_lines(text: str) -> Iterator[Any]:
    for number, line in enumerate(StringIO(text, newline=None), start=1):
        try:
            if line.strip():
                yield json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{error.msg}: line {number}") from error


# Which answers of several logs are of one system, and which are to one question.

_ARGUMENTS = "task_args."  # how the settings begin that are a task's arguments
_MAX_LISTED_FIELDS = 30  # fields in a message


def named_answers(logs: Sequence[Log], system_from: Sequence[str]) -> list[Answer]:
    """Return all the answers with their final systems and groups, and with their run's settings among their fields."""
    logs = _without_retried(logs)
    if system_from:
        logs = _named_by_fields(logs, system_from)
    logs = _with_questions_apart(logs, system_from)
    logs = _with_runs_apart(_named_by_arguments(logs))
    return [replace(answer, fields={**log.run.settings, **answer.fields}) for log in logs for answer in log.answers]


def _renamed(logs: Sequence[Log], name: Callable[[Log, Answer], str]) -> list[Log]:
    return [replace(log, answers=[replace(one, system=name(log, one)) for one in log.answers]) for log in logs]


def _is_retry(later: Log, earlier: Log) -> bool:
    if not (later.run.task_id and later.run.task_id == earlier.run.task_id and later.run.started > earlier.run.started):
        return False
    return {answer.group for answer in earlier.answers} <= {answer.group for answer in later.answers}


def _without_retried(logs: Sequence[Log]) -> list[Log]:
    """A retry copies the samples that were done and runs the others again, so it stands for the earlier log."""
    retried = [log.path for log in logs if any(_is_retry(other, log) for other in logs)]
    if retried:
        warn(f"Left out {', '.join(map(str, retried))}, since a later log is a retry of the same run.")
    return [log for log in logs if log.path not in retried]


def _chosen_name(log: Log, answer: Answer, system_from: Sequence[str]) -> str:
    """Return the name that the user's fields give an answer's system."""
    values = []
    for name in system_from:
        value = log.run.settings.get(name) or answer.fields.get(name) or (answer.model if name == "model" else "")
        if not value.strip():
            known = list({**log.run.settings, **answer.fields})[:_MAX_LISTED_FIELDS]
            raise InputError(f"--system-from {name!r}: a result in {log.path} has no such field; it has {known}.")
        values.append(" ".join(value.split()))
    return " / ".join(values)


def _named_by_fields(logs: Sequence[Log], system_from: Sequence[str]) -> list[Log]:
    """Name the systems as the user asks. If that would put two models under one name, all names get their model."""
    logs = _renamed(logs, lambda log, answer: _chosen_name(log, answer, system_from))
    pairs = {(answer.system, answer.model) for log in logs for answer in log.answers}
    if len(pairs) == len({system for system, _ in pairs}):
        return logs
    return _renamed(logs, lambda _, answer: " / ".join(filter(None, [answer.model, answer.system])))


def _with_questions_apart(logs: Sequence[Log], system_from: Sequence[str]) -> list[Log]:
    """Group a task's answers by their questions where one id stands for several, as under different arguments.

    Systems that the user has named may put one question in different words, so only their own logs are compared.
    """
    questions = defaultdict(set)
    for log in logs:
        for answer in log.answers:
            questions[log.run.task, answer.group, answer.system if system_from else ""].add(answer.context)
    unsteady = {task for (task, _, _), contexts in questions.items() if task and len(contexts) > 1}

    # A text that several samples of one log have, as beside different images, still needs the id.
    samples = {(log.path, answer.group, answer.context) for log in logs for answer in log.answers}
    uses = Counter((path, context) for path, _, context in samples)
    repeated = {context for (_, context), count in uses.items() if count > 1}

    def group(log: Log, answer: Answer) -> str:
        if log.run.task not in unsteady:
            return answer.group
        return f"{answer.group if answer.context in repeated else log.run.task}/{group_of(answer.context)}"

    return [replace(log, answers=[replace(one, group=group(log, one)) for one in log.answers]) for log in logs]


def _reruns(logs: Sequence[Log]) -> dict[str, list[tuple[Log, Log]]]:
    """Find for each system the pairs of logs in which it answered a same question."""
    sources = defaultdict(set)
    for number, log in enumerate(logs):
        for answer in log.answers:
            sources[answer.system, answer.group].add(number)
    distinct = {(system, tuple(sorted(numbers))) for (system, _), numbers in sources.items()}
    pairs = {(system, pair) for system, numbers in distinct for pair in combinations(numbers, 2)}
    reruns = defaultdict(list)
    for system, (first, second) in sorted(pairs):
        reruns[system].append((logs[first], logs[second]))
    return reruns


def _differing_settings(pairs: Iterable[tuple[Log, Log]]) -> list[str]:
    unequal = (one.run.settings.items() ^ other.run.settings.items() for one, other in pairs)
    return sorted({name for settings in unequal for name, _ in settings})


def _named_by_arguments(logs: Sequence[Log]) -> list[Log]:
    """Where a model answered the same questions under different arguments, those are part of its systems' names."""
    arguments = {
        system: [name for name in _differing_settings(pairs) if name.startswith(_ARGUMENTS)]
        for system, pairs in _reruns(logs).items()
    }

    def name(log: Log, answer: Answer) -> str:
        given = [setting for setting in arguments.get(answer.system, []) if setting in log.run.settings]
        values = ", ".join(f"{setting.removeprefix(_ARGUMENTS)}={log.run.settings[setting]}" for setting in given)
        return f"{answer.system} ({values})" if values else answer.system

    return _renamed(logs, name)


def _with_runs_apart(logs: Sequence[Log]) -> list[Log]:
    """The file names a system that its log does not, and tells apart runs of one system on the same test cases.

    A system with several tasks stays whole if one of them was merely run again.
    """
    split = set()
    for system, pairs in _reruns(logs).items():
        if not system:
            continue
        if differing := _differing_settings(pairs):
            split.add(system)
            warn(
                f"The runs of {system} differ in {differing[:_MAX_LISTED_FIELDS]}, and are named by their files. "
                f"To name them by such a field, give --system-from {differing[0]}."
            )
        elif _has_several_tasks(logs, system):
            again = sorted({str(log.path) for pair in pairs for log in pair})
            warn(f"{system} ran a task more than once, in {', '.join(again)}. Each run gives rows, as epochs do.")
        else:
            split.add(system)
    stems = Counter(log.path.stem for log in logs)

    def name(log: Log, answer: Answer) -> str:
        file = log.path.stem if stems[log.path.stem] == 1 else log.path.with_suffix("").as_posix()
        if not answer.system:
            return file
        return f"{answer.system} ({file})" if answer.system in split else answer.system

    return _renamed(logs, name)


def _has_several_tasks(logs: Sequence[Log], system: str) -> bool:
    """Say whether a system ran several tasks, or one with several sets of arguments."""
    runs = [log.run for log in logs if any(answer.system == system for answer in log.answers)]
    tasks = {
        (run.task, *sorted(item for item in run.settings.items() if item[0].startswith(_ARGUMENTS))) for run in runs
    }
    return len(tasks) > 1


_COLUMNS = re.compile(r"text|context|system|group|judge(_.*)?|reply|label")
_UNGRADED = Grade(None)
_MAX_LISTED = 12  # grades in a message

# These fields become columns, under their last names unless the commands give such a header a meaning.
_CARRIED = re.compile(r"(?:metadata|vars|task_args)\.(?P<name>[^_].*)|(?P<whole>tags)", re.DOTALL)
_MEANINGFUL = re.compile(rf"{_COLUMNS.pattern}|(human|label|text|system)(_.*)?|id|notes|rater|score")
MAX_CARRIED_CHARACTERS = 200  # A longer value is a document, and no name of a slice.


@dataclass(frozen=True)
class ImportedSheet:
    rows: pd.DataFrame
    metric: str  # the one in the column `judge`
    others: list[str]
    carried: list[str]  # the columns of metadata and variables


def import_logs(paths: Sequence[Path], metric: str | None = None, system_from: Sequence[str] = ()) -> ImportedSheet:
    """Read logs as one sheet. `system_from` names the fields, such as metadata.prompt, that tell the systems apart."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("A log is named twice, so its rows would count twice.")
    return sheet_of([read_log(path, system_from) for path in paths], metric, system_from)


def sheet_of(logs: Sequence[Log], metric: str | None, system_from: Sequence[str]) -> ImportedSheet:
    answers = _without_partial_scales(named_answers(logs, system_from))
    metric, others = choose_metric(answers, metric)
    columns = {
        field: pd.Series([getattr(answer, field) for answer in answers], dtype=object)
        for field in ("text", "context", "system", "group")
    }
    for name in (metric, *others):
        scores = [answer.grades.get(name, _UNGRADED).score for answer in answers]
        columns[_free("judge" if name == metric else f"judge_{_slug(name)}", columns)] = pd.Series(scores, dtype=float)
    grades = [answer.grades.get(metric, _UNGRADED) for answer in answers]
    columns["reply"] = pd.Series(["" if grade.score is None else grade.reason for grade in grades])
    columns["label"] = pd.Series([None] * len(answers), dtype=object)

    # Further columns go last, where they leave the ids of blind sheets that were drawn without them valid.
    columns |= _override_columns(answers, metric)
    carried = _carried_columns(answers, columns)
    _name_flipped(answers)
    _count_unscored(answers, metric)
    return ImportedSheet(pd.DataFrame(columns | carried), metric, others, list(carried))


def choose_metric(answers: Sequence[Answer], wanted: str | None) -> tuple[str, list[str]]:
    """Return the metric for the column `judge`, and the others that have scores."""
    metrics = list(dict.fromkeys(name for answer in answers for name in answer.grades))
    with_scores = {name for answer in answers for name, grade in answer.grades.items() if grade.score is not None}
    if not (scored := [name for name in metrics if name in with_scores]) and not _in_unknown_words(answers):
        raise InputError(f"None of the {len(answers):,} results has a score: they failed, or were not graded.")
    metric = _default_metric(answers) if wanted is None else _find_metric(wanted, metrics)
    if metric not in scored:
        others = f" With --metric, choose from {scored}." if scored else ""
        if words := _in_unknown_words(answers).get(metric):
            raise InputError(
                f"The metric {metric!r} grades with {words[:_MAX_LISTED]}, and the log does not say what those are "
                f"worth. Have its scorer give numbers, or put them in a sheet and name them with --choices.{others}"
            )
        raise InputError(f"The metric {metric!r} gave no score to any row.{others}")
    return metric, [name for name in scored if name != metric]


def check_unlabelled(output: Path | None, imported_columns: Collection[str] = ()) -> None:
    """Refuse to replace anything but an imported sheet to which nothing has been added."""
    if output is None or str(output) == "-" or is_stream(output) or not (output.exists() and output.stat().st_size):
        return
    refusal = InputError(f"{output} exists and may hold labels; choose another name, or delete it.")
    try:
        sheet = read_table(output, ["text", "judge", "label"])
    except InputError as error:
        raise refusal from error
    added = [name for name in sheet.cells.columns if name not in imported_columns and not _COLUMNS.fullmatch(name)]
    if sheet.filled("label").any() or added:
        raise refusal


def _in_unknown_words(answers: Sequence[Answer]) -> dict[str, list[str]]:
    """Find the metrics that gave a word or a letter of unknown value, each with all the words that it gave."""
    worded = [(name, grade) for answer in answers for name, grade in answer.grades.items() if grade.word]
    unknown = {name for name, grade in worded if grade.score is None}
    return {metric: sorted({grade.word for name, grade in worded if name == metric}) for metric in unknown}


def _without_partial_scales(answers: Sequence[Answer]) -> list[Answer]:
    """Take the numbers from such a metric's other words. Among the grades A to F, a C does not mean "correct"."""
    unknown = _in_unknown_words(answers)

    def checked(name: str, grade: Grade) -> Grade:
        return replace(grade, score=None) if grade.word and name in unknown else grade

    return [
        replace(answer, grades={name: checked(name, grade) for name, grade in answer.grades.items()})
        for answer in answers
    ]


def _free(header: str, taken: Collection[str]) -> str:
    while header_key(header) in map(header_key, taken):
        header += "_"
    return header


def _override_columns(answers: Sequence[Answer], metric: str) -> dict[str, pd.Series]:
    """Return the grades that people gave in place of the judge's, and say why they are not taken as labels."""
    columns: dict[str, pd.Series] = {}
    for name in dict.fromkeys(name for answer in answers for name in answer.overrides):
        header = _free("human" if name == metric else f"human_{_slug(name)}", columns)
        columns[header] = pd.Series([answer.overrides.get(name) for answer in answers], dtype=float)
    if columns:
        warn(
            f"A person set a grade in {sum(bool(answer.overrides) for answer in answers):,} of {len(answers):,} rows. "
            f"The judge's columns keep the judge's own, and `ddbias import` puts the person's into {list(columns)}. "
            "They are not taken as labels, since those rows were not drawn at random."
        )
    return columns


def _carried_columns(answers: Sequence[Answer], taken: Collection[str]) -> dict[str, pd.Series]:
    """Return the metadata and the variables that could name slices of the sheet."""
    columns: dict[str, pd.Series] = {}
    contexts = [answer.context for answer in answers]
    for field in dict.fromkeys(field for answer in answers for field in answer.fields):
        if not (match := _CARRIED.fullmatch(field)):
            continue
        values = [answer.fields.get(field, "") for answer in answers]
        if values == contexts or max(map(len, values)) > MAX_CARRIED_CHARACTERS:
            continue
        header = (match["name"] or match["whole"]).strip()
        if not header or _MEANINGFUL.fullmatch(header_key(header)) or _free(header, columns) != header:
            header = field
        columns[_free(header, [*taken, *columns])] = pd.Series(values, dtype=object)
    return columns


def _default_metric(answers: Sequence[Answer]) -> str:
    """Of the metrics that most answers have, prefer one that reads the answer, then a model's, then the most used.

    Among equals it is the first that the user listed. The order of a log's keys is no such list.
    """
    used = Counter(name for answer in answers for name in answer.grades)
    grades = [(name, grade) for answer in answers for name, grade in answer.grades.items()]
    by_model = {name for name, grade in grades if grade.by_model}
    reading = {name for name, grade in grades if grade.reads_answer}
    most = max(used.values())
    common = [name for name in used if 2 * used[name] > most]
    first_place = {name: min(grade.place for own, grade in grades if own == name) for name in common}
    merits = {name: (name in reading, name in by_model, used[name], -first_place[name]) for name in common}
    best = sorted(name for name in common if merits[name] == max(merits.values()))
    if len(best) > 1:
        raise InputError(f"Any of the metrics {best} could be the judge; choose one with --metric.")
    return best[0]


def _find_metric(wanted: str, metrics: list[str]) -> str:
    """Find a metric by its name, by its column's name, or by its first words."""
    key = _slug(wanted)
    for found in (
        [name for name in metrics if name == wanted],
        [name for name in metrics if key in (_slug(name), f"judge_{_slug(name)}")],
        [name for name in metrics if _slug(name).startswith(f"{key}_")],
    ):
        if len(found) == 1:
            return found[0]
    raise InputError(f"--metric {wanted!r} does not name one metric; choose from {metrics}.")


def _slug(name: str) -> str:
    return re.sub(r"\W+", "_", unicodedata.normalize("NFC", name).casefold()).strip("_")


def _name_flipped(answers: Sequence[Answer]) -> None:
    flipped = Counter(name for answer in answers for name, grade in answer.grades.items() if grade.is_flipped)
    if flipped:
        counts = ", ".join(f"{name!r} in {count:,} rows" for name, count in flipped.items())
        warn(f"Lower was better for {counts}. Those scores are flipped to 1 less the score, so that higher is better.")


def _why_unscored(answer: Answer, metric: str) -> str:
    if answer.failure:
        return answer.failure
    return "the grading gave no number" if metric in answer.grades else "it was not applied"


def _count_unscored(answers: Sequence[Answer], metric: str) -> None:
    unscored = [answer for answer in answers if answer.grades.get(metric, _UNGRADED).score is None]
    causes = Counter(_why_unscored(answer, metric) for answer in unscored)
    if unscored:
        warn(
            f"{len(unscored):,} of {len(answers):,} rows have no score for {metric!r}: "
            f"{', '.join(f'{count:,} where {cause}' for cause, count in causes.items())}."
        )
