"""`ddbias compare`"""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from typer import Argument, Exit, Option

from ddbias_llm.cli.options import (
    AsJson,
    DecisionOptions,
    EncodingOptions,
    IntervalOptions,
    LogOptions,
    ScaleOptions,
    SheetOptions,
    flags_of,
    with_groups,
)
from ddbias_llm.cli.running import crashing_as_a_mistake
from ddbias_llm.errors import InputError, check_choice

if TYPE_CHECKING:
    from ddbias_llm.auditing.comparison import Comparison, Contest

EXIT_STATUS = {"pass": 0, "fail": 1, "undecided": 3}


@dataclass
class ReadingOptions:
    """How `compare` and `label` read judged rows and their labels."""

    sheet: SheetOptions
    scale: ScaleOptions
    intervals: IntervalOptions
    encodings: EncodingOptions
    logs: LogOptions = field(default_factory=LogOptions)

    def flags(self, further_labels: Path | str | None) -> dict[str, Any]:
        """Return the flags with which a later command reads the same, and a further file of labels."""
        flags = flags_of(self.scale, self.intervals, self.encodings, self.logs, self.sheet)
        given = self.sheet.labels or []
        is_among_them = further_labels and any(
            Path(further_labels).resolve().is_relative_to(one.resolve()) for one in given
        )
        return flags | {"--labels": given if is_among_them else [*given, further_labels]}


@dataclass
class ResultOptions:
    topic: ClassVar = "Results"

    undecided: Annotated[
        str | None, Option(metavar="pass|fail", help="Exit with that status, in place of 3, while it is undecided.")
    ] = None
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
    reading: ReadingOptions,
) -> None:
    """Decide whether a candidate may replace a baseline. Exit status: 0 pass, 1 fail, 2 a mistake, 3 undecided."""
    with crashing_as_a_mistake():
        from ddbias_llm.labels.blind_sheet import asked_options, write_blind_sheet

        _check_outputs(results, reading.sheet, files)
        contest, scale = read_contest(files, decision, reading)
        compared = contest.compare()
        comparison = compared.comparison

        advice = None
        if comparison.decision == "undecided" and comparison.labels_needed and not reading.sheet.no_text:
            rows = ()
            if results.todo:
                rows = compared.draw(results.k or comparison.labels_needed).blind_sheet()
                write_blind_sheet(rows, results.todo, asked_options(*scale.of_labels()))
            advice = _next_step(len(rows), files, decision, results, reading)
        elif results.todo:
            advice = f"No further label is needed or left, so {results.todo} was not written."
        _show(comparison, results, advice)
    is_undecided = comparison.decision == "undecided"
    raise Exit(EXIT_STATUS[results.undecided if is_undecided and results.undecided else comparison.decision])


def read_contest(
    files: Sequence[Path], decision: DecisionOptions, reading: ReadingOptions
) -> tuple["Contest", ScaleOptions]:
    """Read the files and their labels, and fill in what the flags leave open. Also return the scale that holds."""
    from ddbias_llm.auditing.comparison import Contest
    from ddbias_llm.auditing.scored import Settings
    from ddbias_llm.auditing.scoring import Judge
    from ddbias_llm.auditing.sources import guess_scale, read_sources
    from ddbias_llm.labels.arguments import DEFAULT_SCORE_COLUMN, as_filled_sheets

    if reading.scale.classes is not None:
        raise InputError(
            "Classes have no order, so no system is better than another. `ddbias audit` with the same --classes gives "
            "the difference between two systems in each class's share. For a decision, score and label each row with "
            "a number, such as 1 for the class that you want and 0 for the others, and give --scale 0 1."
        )
    if decision.baseline is None or decision.candidate is None:
        raise InputError("A decision needs both --baseline and --candidate.")
    sheet, scale, encodings = reading.sheet, reading.scale, reading.encodings
    settings, scores = Settings(**vars(reading.intervals)), sheet.score_column or [DEFAULT_SCORE_COLUMN]
    named = sheet.columns(scores=scores)
    tables = read_sources(files, named, reading.logs.metric, encodings.of_input, reading.logs.system_from or [])
    if not (scale.scale or scale.choices):
        guessed = guess_scale(tables, scores[0], sheet.score_pattern, has_label_range=scale.label_range is not None)
        scale = replace(scale, scale=guessed)

    judge = Judge(None, **scale.arguments(), score_pattern=sheet.score_pattern)
    columns = judge.columns(score=scores, covariates=None, chosen_raters=named.chosen_raters, **sheet.shared_columns())
    filled_sheets = as_filled_sheets(sheet.labels, encodings.of_clean)
    question = decision.baseline, decision.candidate, decision.margin
    return Contest(judge, tables, columns.with_usual_columns(tables), filled_sheets, settings, *question), scale


def _check_outputs(results: ResultOptions, sheet: SheetOptions, files: Sequence[Path]) -> None:
    from ddbias_llm.data.files import check_output
    from ddbias_llm.labels.blind_sheet import check_unfilled

    if results.undecided is not None:
        check_choice("--undecided", results.undecided, ["pass", "fail"])
    for output in (results.markdown, results.todo):
        check_output(output, [*files, *(sheet.labels or [])])
    check_unfilled(results.todo)
    if results.markdown and results.todo and results.markdown.resolve() == results.todo.resolve():
        raise InputError("--markdown and --todo name the same file.")
    if results.todo and sheet.no_text:
        raise InputError("--todo needs texts for the raters to read; leave out --no-text.")
    if results.k and not results.todo:
        raise InputError("-k says how many rows go into --todo; name that file.")


def _next_step(
    drawn: int, files: Sequence[Path], decision: DecisionOptions, results: ResultOptions, reading: ReadingOptions
) -> str:
    """Say what to do next, with this command as it is to be run then."""
    from ddbias_llm.report.commands import FILLED, FIRST_TODO, Command, unused_name

    todo = None if str(results.todo) == "-" else results.todo
    advice, filled = "To draw the rows that would settle it, run:", None
    if drawn:
        where, filled = todo or "standard output", todo or FILLED
        advice = f"Wrote {drawn:,} rows to {where}. Fill in the column 'label' from the top, then run:"
    later = replace(results, todo=unused_name(todo or FIRST_TODO))
    return f"{advice}\n  {Command.of('compare', files, flags_of(decision) | reading.flags(filled) | flags_of(later))}"


def _show(comparison: "Comparison", results: ResultOptions, advice: str | None) -> None:
    from ddbias_llm.data.files import replacing

    if str(results.markdown) == "-":
        print(comparison.to_markdown(), end="")
    elif results.markdown:
        with replacing(results.markdown) as draft:
            draft.write_text(comparison.to_markdown(), encoding="utf-8")
    stream = sys.stderr if "-" in (str(results.markdown), str(results.todo)) else sys.stdout
    print(json.dumps(comparison.to_dict(), indent=2) if results.as_json else comparison, file=stream, flush=True)
    if advice:
        print(advice, file=sys.stderr)
