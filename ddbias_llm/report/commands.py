"""The commands that a message or a page tells its reader to run next."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from ddbias_llm.auditing.scored import Settings
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.data.answers import Classes
from ddbias_llm.data.files import is_stream
from ddbias_llm.data.tables import Table
from ddbias_llm.labels.arguments import DEFAULT_SCORE_COLUMN, ReadTable, TypedTable
from ddbias_llm.labels.columns import CONTEXT, GROUP, SYSTEM, SheetColumns
from ddbias_llm.labels.criteria import FLAG, flag_values
from ddbias_llm.scorers.prompts import USUAL_REQUEST
from ddbias_llm.scorers.served.model import NamedByFit, ServedModel

# What stands in a command for a table that is in no file.
SHEET, FILLED = "SHEET", "FILLED"
FIRST_TODO = Path("todo.xlsx")
DEFAULT_ENCODING = "utf-8"
# The estimator's arguments that have a flag of the same name: those that `label` takes too, and those for a model.
OF_ANSWERS = ("scale", "step", "label_range", "score_pattern")
OF_MODELS = ("model", "revision", "tokenizer", "embedder", "embedder_revision", "device", "device_map", "dtype")


class Command(NamedTuple):
    parts: list[str]  # such as a flag with its value, quoted for a shell
    placeholders: Sequence[str] = ()

    @classmethod
    def of(cls, name: str, files: Sequence[Path | str], flags: Mapping[str, Any]) -> "Command":
        """Write a command. A flag is repeated for a list, takes all of a tuple, and is left out for None or False.

        >>> print(Command.of("audit", ["my sheet.csv"], {"--scale": (1.0, 5.0), "--labels": ["a", "b"]}))
        ddbias audit 'my sheet.csv' --scale 1 5 --labels a --labels b
        """
        paths = [f"./{path}" if len(path) > 1 and path.startswith("-") else path for path in map(str, files)]
        return cls([shlex.join(["ddbias", name, *paths]), *_written(flags)])

    def __str__(self) -> str:
        return " ".join(self.parts)


def _written(flags: Mapping[str, Any]) -> Iterator[str]:
    for flag, given in flags.items():
        for value in given if isinstance(given, list) else [given]:
            if value is not None and value is not False:
                yield shlex.join([flag, *_words(value)])


def next_round_command(
    sheet: Sheet, arguments: Mapping[str, Any], settings: Settings, report: Path, k: int
) -> Command | None:
    """Write the command for `k` more rows, which in turn prints one that repeats this audit with their labels.

    The `arguments` are those of the audit's estimator. A sheet without texts or systems has nothing to show a rater.
    """
    table, columns, filled_sheets = sheet.table, sheet.columns, sheet.filled_sheets
    if not (columns.texts or columns.systems):
        return None
    names, of_logs = _sources(sheet.whole)
    rounds = [_file_name(filled) or f"{FILLED}_{number}" for number, filled in enumerate(filled_sheets, 1)]
    for_the_audit = {"--by": columns.by, "--covariate": list(columns.covariates), **_model_flags(arguments)}
    for_the_audit["--report"] = None if str(report) == "-" else report
    usual = vars(Settings())
    flags = {
        "-k": k,
        **of_logs,
        **_column_flags(sheet),
        **_answer_flags(arguments),
        **{_flag(setting): value for setting, value in vars(settings).items() if value != usual[setting]},
        "--labels": rounds,
        "--input-encoding": _unusual_encodings([table]),
        "--clean-encoding": _unusual_encodings(filled_sheets),
        "--output": unused_name(FIRST_TODO, taken=rounds),
        "--audit-flags": " ".join(_written(for_the_audit)) or None,
    }
    unsaved = [name for name, filled in zip(rounds, filled_sheets, strict=True) if not _file_name(filled)]
    command = Command.of("label", names or [SHEET], flags)
    return command._replace(placeholders=unsaved if names else [SHEET, *unsaved])


def _sources(table: Table) -> tuple[list[str], Mapping[str, Any]]:
    """Return the files from which a judged table can be read again, and the flags that logs among them need."""
    if isinstance(table, ReadTable) and not any(str(file) == "-" or is_stream(file) for file in table.files):
        return list(map(str, table.files)), table.flags
    return list(filter(None, [_file_name(table)])), {}


def _column_flags(sheet: Sheet) -> dict[str, Any]:
    columns, files = sheet.columns, (sheet.table, *sheet.filled_sheets)
    texts, context = _shown_columns(columns)
    raters = [name for name in columns.chosen_raters if any(file.has(name) for file in files)]
    has_usual_scores = columns.criteria or list(columns.scores) == [DEFAULT_SCORE_COLUMN]

    def unless_named(usual: str) -> str | None:
        """Return the empty name that leaves out a column which would otherwise be taken without being named."""
        return "" if sheet.table.has(usual) else None

    return {
        "--text-column": [] if texts == ["text"] else texts,
        "--no-text": not texts,
        "--context-column": context or unless_named(CONTEXT),
        "--system-column": list(columns.systems) or (unless_named(SYSTEM) if columns.sides == 1 else None),
        "--score-column": [] if has_usual_scores else list(columns.scores),
        "--group": columns.group or unless_named(GROUP),
        "--label-column": [] if columns.criteria else raters,
        FLAG: flag_values(columns.criteria),
        "--rater-column": columns.rater,
    }


def _answer_flags(arguments: Mapping[str, Any]) -> dict[str, Any]:
    flags = {_flag(name): arguments.get(name) for name in OF_ANSWERS}
    flags = {flag: tuple(value) if isinstance(value, list) else value for flag, value in flags.items()}
    choices, classes = arguments.get("choices"), arguments.get("classes")
    if isinstance(choices, Mapping):
        choices = [f"{word}={value:.12g}" for word, value in choices.items()]
    if classes is not None:
        classes = Classes.of(classes).listed
    for flag, words in {"--choices": choices, "--classes": classes}.items():
        flags[flag] = None if words is None else ",".join(map(str, words))
    return flags


def _model_flags(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags for the models that have a name or a server. One that was handed over loaded has none."""
    flags = {_flag(name): arguments[name] for name in OF_MODELS if isinstance(arguments[name], str | Path)}
    for name in ("template", "instruction"):
        if arguments[name] not in (None, USUAL_REQUEST):
            flags[_flag(name)] = arguments[name].replace("\n", "\\n")
    if isinstance(served := arguments["model"], ServedModel):
        flags |= {"--server": _url(served), "--model": served.model, "--server-api": served.api}
        flags |= {"--server-window": served.window, "--api-key-env": served.api_key_env}
    if isinstance(served := arguments["embedder"], ServedModel):
        flags |= {"--embedder-server": _url(served), "--embedder": served.model}
    return flags


def _url(served: ServedModel) -> str | None:
    """Return a server's URL if the user named it. As a flag, one that only a file named would be sent the key."""
    return None if isinstance(served, NamedByFit) else served.url


def _flag(argument: str) -> str:
    return f"--{argument.replace('_', '-')}"


def unused_name(path: Path, taken: Sequence[str] = ()) -> Path:
    """Return the path, or else the first of its successors that is free, such as todo-2.xlsx after todo.xlsx."""
    return next(name for name in _numbered(path) if not name.exists() and str(name) not in taken)


def _numbered(path: Path) -> Iterator[Path]:
    stem, dot, suffixes = path.name.partition(".")
    start, _, number = stem.rpartition("-")
    stem, first = (start, int(number) + 1) if start and number.isdecimal() else (stem, 2)
    yield path
    yield from (path.with_name(f"{stem}-{number}{dot}{suffixes}") for number in count(first))


def _words(value: Any) -> list[str]:
    values = () if value is True else value if isinstance(value, tuple) else (value,)
    return [f"{one:.12g}" if isinstance(one, float) else str(one) for one in values]


def _file_name(table: Table) -> str | None:
    """Return the name under which a table can be read again, unless it came from memory or through a pipe."""
    if isinstance(table, TypedTable) or str(table.path) == "-" or is_stream(table.path):
        return None
    return str(table.path)


def _shown_columns(columns: SheetColumns) -> tuple[list[str], str | None]:
    """Return the texts and the context. A prompt's further field, such as a question, can serve as the context."""
    sides = columns.sides
    fields = sorted(columns.texts, key=lambda field: field == "text" and sides == 1)
    names = [columns.texts[field] for field in fields]
    return names[-sides:], columns.context or next(iter(names[:-sides]), None)


def _unusual_encodings(tables: Sequence[Table]) -> list[str]:
    return sorted({table.encoding for table in tables} - {DEFAULT_ENCODING})
