"""The answers of several logs as one sheet: its columns, the metric that is the judge, and the systems' names."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import pandas as pd

from ddbias_llm.data.files import is_stream
from ddbias_llm.data.tables import read_table
from ddbias_llm.data.tables.table import header_key
from ddbias_llm.errors import InputError, warn
from ddbias_llm.importers.answer import Answer, Grade, Log, group_of

_OWN_COLUMNS = re.compile(r"text|context|system|group|judge(_.*)?|reply|label")
_UNGRADED = Grade(None)
_MAX_LISTED_GRADES = 12

# These fields become columns, under their last names unless the commands give such a header a meaning.
_CARRIED = re.compile(r"(?:metadata|vars|task_args)\.(?P<name>[^_].*)|(?P<whole>tags)", re.DOTALL)
_RESERVED = re.compile(rf"{_OWN_COLUMNS.pattern}|(human|label|text|system)(_.*)?|id|notes|rater|score")
MAX_CARRIED_CHARACTERS = 200  # A longer value is a document, and no name of a slice.


@dataclass(frozen=True)
class ImportedSheet:
    """The rows of an imported sheet, and what its columns hold."""

    rows: pd.DataFrame
    metric: str  # Its scores are in the column `judge`.
    others: list[str]  # Each of these metrics has a column `judge_NAME`.
    carried: list[str]  # These columns hold the logs' metadata and variables.


def sheet_of(logs: Sequence[Log], metric: str | None, system_from: Sequence[str]) -> ImportedSheet:
    """Make a row for each answer, with a column for each metric and an empty one for the labels."""
    answers = _without_partial_scales(_named_answers(logs, system_from))
    metric, others = choose_metric(answers, metric)
    columns = {
        field: pd.Series([getattr(answer, field) for answer in answers], dtype=object)
        for field in ("text", "context", "system", "group")
    }
    for name in (metric, *others):
        scores = [answer.grades.get(name, _UNGRADED).score for answer in answers]
        header = _unused_header("judge" if name == metric else f"judge_{_slug(name)}", columns)
        columns[header] = pd.Series(scores, dtype=float)
    grades = [answer.grades.get(metric, _UNGRADED) for answer in answers]
    columns["reply"] = pd.Series(["" if grade.score is None else grade.reason for grade in grades])
    columns["label"] = pd.Series([None] * len(answers), dtype=object)

    # Further columns go last, where they leave the ids of blind sheets that were drawn without them valid.
    columns |= _override_columns(answers, metric)
    carried = _carried_columns(answers, columns)
    _warn_of_flipped(answers)
    _warn_of_unscored(answers, metric)
    return ImportedSheet(pd.DataFrame(columns | carried), metric, others, list(carried))


def choose_metric(answers: Sequence[Answer], wanted: str | None) -> tuple[str, list[str]]:
    """Return the metric for the column `judge`, and the others that have scores."""
    metrics = list(dict.fromkeys(name for answer in answers for name in answer.grades))
    with_scores = {name for answer in answers for name, grade in answer.grades.items() if grade.score is not None}
    scored = [name for name in metrics if name in with_scores]
    unknown_words = _metrics_with_unknown_words(answers)
    if not scored and not unknown_words:
        raise InputError(f"None of the {len(answers):,} results has a score: they failed, or were not graded.")
    metric = _default_metric(answers) if wanted is None else _find_metric(wanted, metrics)
    if metric not in scored:
        others = f" With --metric, choose from {scored}." if scored else ""
        if words := unknown_words.get(metric):
            raise InputError(
                f"The metric {metric!r} grades with {words[:_MAX_LISTED_GRADES]}, and the log does not say what "
                "those are worth. Have its scorer give numbers, or put them in a sheet and audit them as "
                f"--classes.{others}"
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
    added = [name for name in sheet.cells.columns if name not in imported_columns and not _OWN_COLUMNS.fullmatch(name)]
    if sheet.filled("label").any() or added:
        raise refusal


def _metrics_with_unknown_words(answers: Sequence[Answer]) -> dict[str, list[str]]:
    """Find the metrics that gave a word or a letter of unknown value, each with all the words that it gave."""
    worded = [(name, grade) for answer in answers for name, grade in answer.grades.items() if grade.word]
    unknown = {name for name, grade in worded if grade.score is None}
    return {metric: sorted({grade.word for name, grade in worded if name == metric}) for metric in unknown}


def _without_partial_scales(answers: Sequence[Answer]) -> list[Answer]:
    """Drop the values of the known words in a metric that also has unknown ones. Among A to F, C is not "correct"."""
    unknown = _metrics_with_unknown_words(answers)

    def checked(name: str, grade: Grade) -> Grade:
        return replace(grade, score=None) if grade.word and name in unknown else grade

    return [
        replace(answer, grades={name: checked(name, grade) for name, grade in answer.grades.items()})
        for answer in answers
    ]


def _unused_header(header: str, taken: Collection[str]) -> str:
    """Add underscores to a header until it differs from all that are taken."""
    while header_key(header) in map(header_key, taken):
        header += "_"
    return header


def _override_columns(answers: Sequence[Answer], metric: str) -> dict[str, pd.Series]:
    """Return the grades that people gave in place of the judge's, and say why they are not taken as labels."""
    columns: dict[str, pd.Series] = {}
    for name in dict.fromkeys(name for answer in answers for name in answer.overrides):
        header = _unused_header("human" if name == metric else f"human_{_slug(name)}", columns)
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
        if not header or _RESERVED.fullmatch(header_key(header)) or _unused_header(header, columns) != header:
            header = field
        columns[_unused_header(header, [*taken, *columns])] = pd.Series(values, dtype=object)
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
    first_place = {name: min(grade.place for metric, grade in grades if metric == name) for name in common}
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
    """Return a metric's name in lower case and with underscores, as a column's header has it."""
    return re.sub(r"\W+", "_", unicodedata.normalize("NFC", name).casefold()).strip("_")


def _warn_of_flipped(answers: Sequence[Answer]) -> None:
    flipped = Counter(name for answer in answers for name, grade in answer.grades.items() if grade.is_flipped)
    if flipped:
        counts = ", ".join(f"{name!r} in {count:,} rows" for name, count in flipped.items())
        warn(f"Lower was better for {counts}. Those scores are flipped to 1 less the score, so that higher is better.")


def _why_unscored(answer: Answer, metric: str) -> str:
    """Return the reason why an answer has no score, as a clause for a warning."""
    if answer.failure:
        return answer.failure
    return "the grading gave no number" if metric in answer.grades else "it was not applied"


def _warn_of_unscored(answers: Sequence[Answer], metric: str) -> None:
    unscored = [answer for answer in answers if answer.grades.get(metric, _UNGRADED).score is None]
    causes = Counter(_why_unscored(answer, metric) for answer in unscored)
    if unscored:
        warn(
            f"{len(unscored):,} of {len(answers):,} rows have no score for {metric!r}: "
            f"{', '.join(f'{count:,} where {cause}' for cause, count in causes.items())}."
        )


# Deciding which answers of several logs are of one system, and which are to one question.

_ARGUMENT_PREFIX = "task_args."  # A setting whose name begins so is one of the task's arguments.
_MAX_LISTED_FIELDS = 30


def _named_answers(logs: Sequence[Log], system_from: Sequence[str]) -> list[Answer]:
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
    """Say whether a later log repeats the same run, and has all of the earlier one's samples."""
    if not (later.run.task_id and later.run.task_id == earlier.run.task_id and later.run.started > earlier.run.started):
        return False
    return {answer.group for answer in earlier.answers} <= {answer.group for answer in later.answers}


def _without_retried(logs: Sequence[Log]) -> list[Log]:
    """Leave out a log that was retried. A retry copies the samples that were done, and runs the others again."""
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
    ambiguous_tasks = {task for (task, _, _), contexts in questions.items() if task and len(contexts) > 1}

    # A text that several samples of one log have, as beside different images, still needs the id.
    samples = {(log.path, answer.group, answer.context) for log in logs for answer in log.answers}
    uses = Counter((path, context) for path, _, context in samples)
    repeated = {context for (_, context), count in uses.items() if count > 1}

    def group(log: Log, answer: Answer) -> str:
        if log.run.task not in ambiguous_tasks:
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
    """Add a task's arguments to a system's name where it answered the same questions under different ones."""
    arguments = {
        system: [name for name in _differing_settings(pairs) if name.startswith(_ARGUMENT_PREFIX)]
        for system, pairs in _reruns(logs).items()
    }

    def name(log: Log, answer: Answer) -> str:
        given = [setting for setting in arguments.get(answer.system, []) if setting in log.run.settings]
        values = ", ".join(f"{setting.removeprefix(_ARGUMENT_PREFIX)}={log.run.settings[setting]}" for setting in given)
        return f"{answer.system} ({values})" if values else answer.system

    return _renamed(logs, name)


def _with_runs_apart(logs: Sequence[Log]) -> list[Log]:
    """Name a system by its file if its log names none, or to tell apart its runs on the same test cases.

    A system with several tasks stays whole if one of them was merely run again.
    """
    named_by_file = set()
    for system, pairs in _reruns(logs).items():
        if not system:
            continue
        if differing := _differing_settings(pairs):
            named_by_file.add(system)
            warn(
                f"The runs of {system} differ in {differing[:_MAX_LISTED_FIELDS]}, and are named by their files. "
                f"To name them by such a field, give --system-from {differing[0]}."
            )
        elif _has_several_tasks(logs, system):
            again = sorted({str(log.path) for pair in pairs for log in pair})
            warn(f"{system} ran a task more than once, in {', '.join(again)}. Each run gives rows, as epochs do.")
        else:
            named_by_file.add(system)
    stems = Counter(log.path.stem for log in logs)

    def name(log: Log, answer: Answer) -> str:
        file = log.path.stem if stems[log.path.stem] == 1 else log.path.with_suffix("").as_posix()
        if not answer.system:
            return file
        return f"{answer.system} ({file})" if answer.system in named_by_file else answer.system

    return _renamed(logs, name)


def _has_several_tasks(logs: Sequence[Log], system: str) -> bool:
    """Say whether a system ran several tasks, or one with several sets of arguments."""
    runs = [log.run for log in logs if any(answer.system == system for answer in log.answers)]
    tasks = {
        (run.task, *sorted(item for item in run.settings.items() if item[0].startswith(_ARGUMENT_PREFIX)))
        for run in runs
    }
    return len(tasks) > 1
