"""`ddbias compare`"""

import json
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from ddbias_llm.cli.audit import SystemFrom
from ddbias_llm.cli.options import AsJson, EncodingOptions, IntervalOptions, ScaleOptions, SheetOptions, with_groups
from ddbias_llm.cli.running import crashing_as_a_mistake
from ddbias_llm.errors import InputError, check_choice

if TYPE_CHECKING:
    from ddbias_llm.auditing.comparison import ComparedFiles

EXIT_STATUS = {"pass": 0, "fail": 1, "undecided": 3}
FIRST_TODO = Path("todo.xlsx")
MAX_SEED = 2**32 - 1


@dataclass(kw_only=True)
class DecisionOptions:
    baseline: Annotated[str, Option(help="The system that is in use.")]
    candidate: Annotated[str, Option(help="The system that may replace it.")]
    margin: Annotated[
        float | None, Option(help="How much worse it may be, in the labels' units. By default 5% of their range.")
    ] = None
    metric: Annotated[str | None, Option(help="A log's metric. By default one that a model graded.")] = None
    system_from: SystemFrom = None
    undecided: Annotated[
        str | None, Option(metavar="pass|fail", help="Exit with that status, in place of 3, while it is undecided.")
    ] = None


@dataclass
class ResultOptions:
    as_json: AsJson = False
    markdown: Annotated[Path | None, Option(help="Write a summary for a pull request here.")] = None
    todo: Annotated[Path | None, Option(help="If it is undecided, write a blind sheet of rows to label here.")] = None
    k: Annotated[int | None, Option("-k", min=1, help="How many rows. By default as many as should settle it.")] = None


@with_groups
def compare(
    *,
    files: Annotated[list[Path], Argument(help="Sheets of judged rows, or logs of promptfoo, Inspect or DeepEval.")],
    decision: DecisionOptions,
    results: ResultOptions,
    sheet: SheetOptions,
    scale: ScaleOptions,
    intervals: IntervalOptions,
    encodings: EncodingOptions,
) -> None:
    """Decide whether a candidate may replace a baseline. Exit status: 0 pass, 1 fail, 2 a mistake, 3 undecided."""
    with crashing_as_a_mistake():
        if decision.undecided is not None:
            check_choice("--undecided", decision.undecided, ["pass", "fail"])
        _check_outputs(results, sheet, files)
        compared = _compare_files(files, decision, sheet, scale, intervals, encodings)
        comparison = compared.comparison

        advice = None
        if comparison.decision == "undecided" and comparison.labels_needed and not sheet.no_text:
            drawn = _write_todo(compared, results, scale)
            advice = _next_step(drawn, files, results, sheet, [decision, scale, intervals, encodings])
        elif results.todo:
            advice = f"No further label is needed or left, so {results.todo} was not written."
        _show(compared, results, advice)
    is_undecided = comparison.decision == "undecided"
    raise Exit(EXIT_STATUS[decision.undecided if is_undecided and decision.undecided else comparison.decision])


def _check_outputs(results: ResultOptions, sheet: SheetOptions, files: Sequence[Path]) -> None:
    from ddbias_llm.data.files import check_output
    from ddbias_llm.labels.blind_sheet import check_unfilled

    for output in (results.markdown, results.todo):
        check_output(output, [*files, *(sheet.labels or [])])
    check_unfilled(results.todo)
    if results.markdown and results.todo and results.markdown.resolve() == results.todo.resolve():
        raise InputError("--markdown and --todo name the same file.")
    if results.todo and sheet.no_text:
        raise InputError("--todo needs texts for the raters to read; leave out --no-text.")
    if results.k and not results.todo:
        raise InputError("-k says how many rows go into --todo; name that file.")


def _compare_files(
    files: Sequence[Path],
    decision: DecisionOptions,
    sheet: SheetOptions,
    scale: ScaleOptions,
    intervals: IntervalOptions,
    encodings: EncodingOptions,
) -> "ComparedFiles":
    """Read the files, fill in what the flags leave open, and compare."""
    from ddbias_llm.auditing import sources
    from ddbias_llm.auditing.comparison import ComparedFiles
    from ddbias_llm.auditing.scored import Settings
    from ddbias_llm.auditing.scoring import Judge
    from ddbias_llm.labels.arguments import DEFAULT_SCORE_COLUMN, as_filled_sheets

    settings = Settings(**vars(intervals))
    if not 0 <= settings.seed <= MAX_SEED:
        raise InputError(f"--seed must be from 0 to {MAX_SEED}.")
    flags, scores = sheet.columns(), sheet.score_column or [DEFAULT_SCORE_COLUMN]
    named = sources.Roles(flags["text"] or [], scores, flags["system"] or [], flags["context"], flags["group"])
    tables = sources.read_sources(files, named, decision.metric, encodings.of_input, decision.system_from or [])
    if not (scale.scale or scale.choices):
        has_label_range = scale.label_range is not None
        scale = replace(scale, scale=sources.guess_scale(tables, scores[0], sheet.score_pattern, has_label_range))

    judge = Judge(None, **scale.arguments(), score_pattern=sheet.score_pattern)
    columns = judge.columns(*named, covariates=None, chosen_raters=sheet.label_column or [], rater=flags["rater"])
    columns = columns.with_usual_columns(tables)
    filled_sheets = as_filled_sheets(sheet.labels, encodings.of_clean)
    systems = decision.baseline, decision.candidate
    return ComparedFiles.of(judge, tables, columns, filled_sheets, settings, *systems, decision.margin)


def _write_todo(compared: "ComparedFiles", results: ResultOptions, scale: ScaleOptions) -> int:
    """Write the blind sheet if one was asked for, and return the number of its rows."""
    from ddbias_llm.labels.blind_sheet import asked_options, write_blind_sheet

    if results.todo is None:
        return 0
    rows = compared.draw(results.k or compared.comparison.labels_needed).blind_sheet()
    if choices := scale.arguments()["choices"]:
        options = asked_options(None, None, choices)
    else:
        options = asked_options(compared.label_range, None if scale.label_range else scale.step, None)
    write_blind_sheet(rows, results.todo, options)
    return len(rows)


def _next_step(
    drawn: int, files: Sequence[Path], results: ResultOptions, sheet: SheetOptions, other_options: Sequence[Any]
) -> str:
    """Say what to do next, with this command as it is to be run then."""
    advice, labels = "To draw the rows that would settle it, run:", sheet.labels or []
    todo = results.todo if results.todo and str(results.todo) != "-" else None
    if drawn:
        advice = (
            f"Wrote {drawn:,} rows to {todo or 'standard output'}. Fill in the column 'label' from the top, then run:"
        )
        labels = [*labels, todo or Path("FILLED")]
    later = replace(results, todo=next(path for path in _numbered(todo or FIRST_TODO) if not path.exists()))
    flags = [flag for options in (*other_options, replace(sheet, labels=labels), later) for flag in _flags(options)]
    paths = [f"./{path}" if len(str(path)) > 1 and str(path).startswith("-") else str(path) for path in files]
    return f"{advice}\n  ddbias compare {shlex.join([*paths, *flags])}"


def _numbered(path: Path) -> Iterator[Path]:
    """Give the path, and then its successors, such as todo-2.xlsx after todo.xlsx and todo-3.xlsx after that."""
    stem, dot, suffixes = path.name.partition(".")
    start, _, number = stem.rpartition("-")
    stem, first = (start, int(number) + 1) if start and number.isdecimal() else (stem, 2)
    yield path
    yield from (path.with_name(f"{stem}-{number}{dot}{suffixes}") for number in count(first))


def _flags(options: Any) -> Iterator[str]:
    """Give the words that set a group of options, apart from those that have their defaults."""
    for field in fields(options):
        value = getattr(options, field.name)
        if value == field.default:
            continue
        flag = {"as_json": "--json", "k": "-k"}.get(field.name, f"--{field.name.replace('_', '-')}")
        for one in value if isinstance(value, list) else [value]:
            parts = () if one is True else one if isinstance(one, tuple) else (one,)
            yield from (flag, *(f"{part:.12g}" if isinstance(part, float) else str(part) for part in parts))


def _show(compared: "ComparedFiles", results: ResultOptions, advice: str | None) -> None:
    from ddbias_llm.data.files import replacing

    comparison = compared.comparison
    if str(results.markdown) == "-":
        print(comparison.to_markdown(), end="")
    elif results.markdown:
        with replacing(results.markdown) as draft:
            draft.write_text(comparison.to_markdown(), encoding="utf-8")
    stream = sys.stderr if "-" in (str(results.markdown), str(results.todo)) else sys.stdout
    print(json.dumps(comparison.to_dict(), indent=2) if results.as_json else comparison, file=stream, flush=True)
    if advice:
        print(advice, file=sys.stderr)
