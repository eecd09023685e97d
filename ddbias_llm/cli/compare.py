"""`ddbias compare`"""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

from typer import Exit, Option

from ddbias_llm.cli.options import (
    AsJson,
    DecisionOptions,
    ScaleOptions,
    flags_of,
    with_groups,
)
from ddbias_llm.cli.reading import JudgedFiles, ReadingOptions, sheet_to_fill
from ddbias_llm.cli.running import crashing_as_a_mistake
from ddbias_llm.cli.settings import as_typed
from ddbias_llm.errors import InputError, check_choice

if TYPE_CHECKING:
    from ddbias_llm.auditing.comparison import Comparison, Contest
    from ddbias_llm.report.history import HistoryChart

EXIT_STATUS = {"pass": 0, "fail": 1, "undecided": 3}


@dataclass
class ResultOptions:
    topic: ClassVar = "Results"

    undecided: Annotated[
        str | None, Option(metavar="pass|fail", help="Exit with that status, in place of 3, while it is undecided.")
    ] = None
    as_json: AsJson = False
    markdown: Annotated[Path | None, Option(help="Write a summary for a pull request here.")] = None
    report: Annotated[Path | None, Option(help="Write an HTML page here.")] = None
    history: Annotated[Path | None, Option(help="Add the decision to this .jsonl file, and chart those in it.")] = None
    todo: Annotated[Path | None, Option(help="If it is undecided, write rows to label to this file or folder.")] = None
    k: Annotated[int | None, Option("-k", min=1, help="How many rows. By default as many as should settle it.")] = None


@with_groups
def compare(
    *,
    files: JudgedFiles,
    decision: DecisionOptions,
    results: ResultOptions,
    reading: ReadingOptions,
) -> None:
    """Decide whether a candidate may replace a baseline. Exit status: 0 pass, 1 fail, 2 a mistake, 3 undecided."""
    with crashing_as_a_mistake():
        from ddbias_llm.auditing.history import append_decision, read_history
        from ddbias_llm.labels.blind_sheet import asked_options, write_blind_sheet

        todo = sheet_to_fill(results.todo)
        labels = reading.sheet.label_files(todo)
        _check_outputs(replace(results, todo=todo), reading, [*files, *labels])
        earlier = read_history(results.history, [*files, *labels]) if results.history else []
        contest, scale = read_contest(files, decision, reading, todo)
        compared = contest.compare()
        comparison = compared.comparison

        advice = None
        if comparison.decision == "undecided" and comparison.labels_needed and not reading.sheet.no_text:
            rows = ()
            if todo:
                rows = compared.draw(results.k or comparison.labels_needed).blind_sheet()
                write_blind_sheet(rows, todo, asked_options(*scale.of_labels()))
            advice = _next_step(len(rows), todo, files, decision, results, reading)
        elif todo and todo == results.todo:
            advice = f"No further label is needed or left, so {todo} was not written."

        chart = None
        if results.history or results.report:
            flags = flags_of(decision) | replace(reading, scale=scale).flags(None) | flags_of(results)
            chart = compared.chart(earlier, files, labels, flags)
            if results.history:
                append_decision(results.history, chart.decisions[-1])
        _show(comparison, chart, results, advice)
    is_undecided = comparison.decision == "undecided"
    raise Exit(EXIT_STATUS[results.undecided if is_undecided and results.undecided else comparison.decision])


def read_contest(
    files: Sequence[Path], decision: DecisionOptions, reading: ReadingOptions, output: Path | None
) -> tuple["Contest", ScaleOptions]:
    """Read the files and their labels, and fill in what the flags leave open. Also return the scale that holds.

    The `output` is where further labels go.
    """
    from ddbias_llm.auditing.comparison import Contest
    from ddbias_llm.auditing.scored import Settings
    from ddbias_llm.auditing.scoring import Judge
    from ddbias_llm.auditing.sources import guess_scale
    from ddbias_llm.labels.arguments import DEFAULT_SCORE_COLUMN
    from ddbias_llm.labels.columns import SYSTEM

    if reading.scale.classes is not None:
        raise InputError(
            "Classes have no order, so no system is better than another. `ddbias audit` with the same --classes gives "
            "the difference between two systems in each class's share. For a decision, score and label each row with "
            "a number, such as 1 for the class that you want and 0 for the others, and give --scale 0 1."
        )
    if decision.baseline is None or decision.candidate is None:
        raise InputError("A decision needs both --baseline and --candidate.")
    sheet, scale = reading.sheet, reading.scale
    settings, scores = Settings(**vars(reading.intervals)), sheet.score_column or [DEFAULT_SCORE_COLUMN]
    named = sheet.columns(scores=scores)
    tables = reading.tables(files, named)
    if not (named.systems or tables[0].has(SYSTEM)):
        raise InputError(
            f"{tables[0].path} has no column {SYSTEM!r}; name the one that says which system gave each answer with "
            "--system-column, or give a file for each system."
        )
    if not (scale.scale or scale.choices):
        guessed = guess_scale(tables, scores[0], sheet.score_pattern, has_label_range=scale.label_range is not None)
        scale = replace(scale, scale=guessed)

    judge = Judge(None, **scale.arguments(), score_pattern=sheet.score_pattern)
    columns = judge.columns(score=scores, covariates=None, chosen_raters=named.chosen_raters, **sheet.shared_columns())
    filled_sheets = reading.filled_sheets(output)
    question = decision.baseline, decision.candidate, decision.margin
    return Contest(judge, tables, columns.with_usual_columns(tables), filled_sheets, settings, *question), scale


def _check_outputs(results: ResultOptions, reading: ReadingOptions, inputs: Sequence[Path]) -> None:
    from ddbias_llm.data.files import check_output
    from ddbias_llm.labels.blind_sheet import check_unfilled

    if results.undecided is not None:
        check_choice("--undecided", results.undecided, ["pass", "fail"])
    outputs = {flag: path for flag, path in flags_of(results).items() if isinstance(path, Path)}
    for flag, path in outputs.items():
        check_output(path, inputs)
        if flag != "--todo":
            reading.check_is_apart(flag, path)
    check_unfilled(results.todo)
    for (flag, path), (other_flag, other) in combinations(outputs.items(), 2):
        if path.resolve() == other.resolve():
            raise InputError(f"{flag} and {other_flag} name the same file.")
    if results.todo and reading.sheet.no_text:
        raise InputError("--todo needs texts for the raters to read; leave out --no-text.")
    if results.k and not results.todo:
        raise InputError("-k says how many rows go into --todo; name that file.")


def _next_step(
    drawn: int,
    todo: Path | None,
    files: Sequence[Path],
    decision: DecisionOptions,
    results: ResultOptions,
    reading: ReadingOptions,
) -> str:
    """Say what to do next, with this command as it is to be run then. So many rows were `drawn` into `todo`."""
    from ddbias_llm.report.commands import FILLED, FIRST_TODO, Command, unused_name

    later = results if todo != results.todo else None  # A folder takes any number of rounds.
    todo = None if str(todo) == "-" else todo
    advice, filled = "To draw the rows that would settle it, run:", None
    if drawn:
        where, filled = todo or "standard output", todo or FILLED
        advice = f"Wrote {drawn:,} rows to {where}. Fill in the column 'label' from the top, then run:"
    later = later or replace(results, todo=unused_name(todo or FIRST_TODO))
    flags = flags_of(decision) | reading.flags(filled) | flags_of(later)
    return f"{advice}\n  {as_typed(Command.of('compare', files, flags))}"


def _show(comparison: "Comparison", chart: "HistoryChart | None", results: ResultOptions, advice: str | None) -> None:
    from ddbias_llm.data.files import replacing
    from ddbias_llm.report.history import write_comparison_report

    summary = comparison.to_markdown()
    if chart and results.history:
        summary += f"\n{chart.as_markdown()}"
    if str(results.markdown) == "-":
        print(summary, end="")
    elif results.markdown:
        with replacing(results.markdown) as draft:
            draft.write_text(summary, encoding="utf-8")
    if chart and results.report:
        write_comparison_report(results.report, comparison, chart)
    stream = sys.stderr if "-" in map(str, [results.markdown, results.todo, results.report]) else sys.stdout
    print(json.dumps(comparison.to_dict(), indent=2) if results.as_json else comparison, file=stream, flush=True)
    if advice:
        print(advice, file=sys.stderr)
