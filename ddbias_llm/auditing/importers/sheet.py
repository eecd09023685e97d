"""The answers of several logs as one sheet."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from ddbias_llm.auditing.importers.answer import Answer, Grade, Log
from ddbias_llm.auditing.importers.naming import named_answers
from ddbias_llm.auditing.importers.reading import read_log
from ddbias_llm.errors import InputError, warn
from ddbias_llm.io.files import is_stream
from ddbias_llm.io.tables import read_table
from ddbias_llm.io.tables.header import header_key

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
