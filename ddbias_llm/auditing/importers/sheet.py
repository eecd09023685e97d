"""The answers of several logs as one sheet."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from ddbias_llm.auditing.importers.answer import Answer, Grade
from ddbias_llm.auditing.importers.reading import read_log
from ddbias_llm.errors import InputError, warn
from ddbias_llm.io.files import is_stream
from ddbias_llm.io.tables import read_table

_COLUMNS = re.compile(r"text|context|system|group|judge(_.*)?|reply|label")
_UNGRADED = Grade(None)


@dataclass(frozen=True)
class ImportedSheet:
    rows: pd.DataFrame
    metric: str  # the one in the column `judge`
    others: list[str]


def import_logs(paths: Sequence[Path], metric: str | None = None) -> ImportedSheet:
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("A log is named twice, so its rows would count twice.")
    answers = _with_systems({path: read_log(path) for path in paths})
    metrics = list(dict.fromkeys(name for answer in answers for name in answer.grades))
    grades = {name: [answer.grades.get(name, _UNGRADED) for answer in answers] for name in metrics}
    scored = [name for name in metrics if any(grade.score is not None for grade in grades[name])]
    if not scored:
        raise InputError(f"None of the {len(answers):,} results has a score: they failed, or were not graded.")
    metric = _default_metric(answers) if metric is None else _find_metric(metric, metrics)
    if metric not in scored:
        raise InputError(f"The metric {metric!r} gave no score to any row. With --metric, choose from {scored}.")
    others = [name for name in scored if name != metric]
    columns = {
        field: pd.Series([getattr(answer, field) for answer in answers], dtype=object)
        for field in ("text", "context", "system", "group")
    }
    for name in (metric, *others):
        header = "judge" if name == metric else f"judge_{_slug(name)}"
        while header in columns:
            header += "_"
        columns[header] = pd.Series([grade.score for grade in grades[name]], dtype=float)
    replies = ["" if grade.score is None else grade.reason for grade in grades[metric]]
    _count_unscored(answers, metric)
    return ImportedSheet(pd.DataFrame({**columns, "reply": replies, "label": None}), metric, others)


def check_unlabelled(output: Path | None) -> None:
    """Refuse to replace anything but an imported sheet to which nothing has been added."""
    if output is None or str(output) == "-" or is_stream(output) or not (output.exists() and output.stat().st_size):
        return
    refusal = InputError(f"{output} exists and may hold labels; choose another name, or delete it.")
    try:
        sheet = read_table(output, ["text", "judge", "label"])
    except InputError as error:
        raise refusal from error
    if sheet.filled("label").any() or not all(map(_COLUMNS.fullmatch, sheet.cells.columns)):
        raise refusal


def _with_systems(logs: dict[Path, list[Answer]]) -> list[Answer]:
    """The file names a system that its log does not, and tells apart runs of one system on the same test cases."""
    stems = Counter(path.stem for path in logs)
    sources = defaultdict(set)
    for path, answers in logs.items():
        for answer in answers:
            sources[answer.system, answer.group].add(path)
    rerun = {system for (system, _), paths in sources.items() if len(paths) > 1}

    def name(system: str, path: Path) -> str:
        file = path.stem if stems[path.stem] == 1 else path.with_suffix("").as_posix()
        if not system:
            return file
        return f"{system} ({file})" if system in rerun else system

    return [replace(answer, system=name(answer.system, path)) for path, answers in logs.items() for answer in answers]


def _default_metric(answers: Sequence[Answer]) -> str:
    """Choose a model's grade if most answers have it. Among equals choose the most used, and then the first."""
    used = Counter(name for answer in answers for name in answer.grades)
    by_model = {name for answer in answers for name, grade in answer.grades.items() if grade.by_model}
    most = max(used.values())
    return max(used, key=lambda name: (name in by_model and 2 * used[name] > most, used[name]))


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


def _why_unscored(answer: Answer, metric: str) -> str:
    if answer.failed:
        return "the run failed"
    return "the grading gave no number" if metric in answer.grades else "it was not applied"


def _count_unscored(answers: Sequence[Answer], metric: str) -> None:
    unscored = [answer for answer in answers if answer.grades.get(metric, _UNGRADED).score is None]
    causes = Counter(_why_unscored(answer, metric) for answer in unscored)
    if unscored:
        warn(
            f"{len(unscored):,} of {len(answers):,} rows have no score for {metric!r}, and an audit leaves them out: "
            f"{', '.join(f'{count:,} where {cause}' for cause, count in causes.items())}."
        )
