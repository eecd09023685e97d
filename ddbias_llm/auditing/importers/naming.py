"""Which answers of several logs are of one system, and which are to one question."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import combinations

from ddbias_llm.auditing.importers.answer import Answer, Log, group_of
from ddbias_llm.errors import InputError, warn

_ARGUMENTS = "task_args."  # how the settings begin that are a task's arguments
_MAX_LISTED = 30  # fields in a message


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
            known = list({**log.run.settings, **answer.fields})[:_MAX_LISTED]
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
                f"The runs of {system} differ in {differing[:_MAX_LISTED]}, and are named by their files. "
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
