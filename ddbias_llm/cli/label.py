"""`ddbias label`, for a blind sheet or on a web page."""

import shlex
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar
from urllib.parse import urlencode

from typer import Argument, Option

from ddbias_llm.cli.compare import read_contest
from ddbias_llm.cli.options import MAX_PORT, Criteria, DecisionOptions, Output, ScaleOptions, flags_of, with_groups
from ddbias_llm.cli.reading import ReadingOptions, sheet_to_fill
from ddbias_llm.cli.settings import as_typed
from ddbias_llm.errors import InputError, warn

if TYPE_CHECKING:
    from ddbias_llm.labels.draw import EvenDraw
    from ddbias_llm.labels.page.app import Buttons, ClassButtons, Labelling
    from ddbias_llm.labels.page.desk import Desk
    from ddbias_llm.report.commands import Command

DEFAULT_ROWS = 60
DEFAULT_PORT = 8377  # It is fixed, so that open pages find the server again after a restart.


@dataclass
class PageOptions:
    topic: ClassVar = "The web page"

    page: Annotated[bool, Option("--page", help="Label on a local web page, into a .jsonl --output.")] = False
    rubric: Annotated[Path | None, Option(help="A UTF-8 text that the page shows above each row.")] = None
    overlap: Annotated[int, Option(min=0, help="How many rows the page gives to a second rater.")] = 0
    host: Annotated[str, Option(help="0.0.0.0 lets in other machines, by a link with a token.")] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=MAX_PORT, help="0 takes any free one.")] = DEFAULT_PORT


@dataclass(kw_only=True)
class LabelRequest:
    """Which rows are to be labelled, and where the labels go."""

    judged: Annotated[Path, Argument(metavar="SHEET", help="Judged rows, or a log of promptfoo, Inspect or DeepEval.")]
    others: Annotated[list[Path] | None, Argument(help="Further sheets or logs.", show_default=False)] = None
    k: Annotated[int | None, Option("-k", min=1, help=f"How many rows to draw. By default {DEFAULT_ROWS}.")] = None
    output: Output = None
    criterion: Criteria = None
    audit_flags: Annotated[
        str, Option(metavar="FLAGS", help="Further flags for the audit command that is printed.")
    ] = ""
    reading: ReadingOptions

    def __post_init__(self) -> None:
        try:
            shlex.split(self.audit_flags)
        except ValueError as error:
            raise InputError(f"--audit-flags cannot be read as a shell would read it: {error}.") from error

    @property
    def files(self) -> list[Path]:
        return [self.judged, *(self.others or [])]

    def draw(self, scale: ScaleOptions) -> "EvenDraw":
        """Read the sheet and its labels so far, and draw rows to be labelled on this scale."""
        from ddbias_llm.labels.blind_sheet import label_reader
        from ddbias_llm.labels.criteria import parse_criteria
        from ddbias_llm.labels.draw import draw_evenly

        sheet, filled_sheets = self.reading.sheet, self.reading.filled_sheets(self.output)
        columns, reader = sheet.columns(criteria=parse_criteria(self.criterion or [])), label_reader(*scale.of_labels())
        table = self.reading.table(self.files, columns, columns.needed(has_filled_sheets=bool(filled_sheets)))
        return draw_evenly(table, columns, filled_sheets, reader, self.k or DEFAULT_ROWS, self.reading.intervals.seed)

    def audit_command(self, drawn: "EvenDraw") -> "Command":
        """Write the command that reads the labels. It has a placeholder if nothing says where the scores are."""
        from ddbias_llm.labels.arguments import DEFAULT_SCORE_COLUMN
        from ddbias_llm.report.commands import FILLED, Command

        filled = self.output if self.output and str(self.output) != "-" else FILLED
        flags = {"--labels": None, "--criterion": self.criterion} | self.reading.flags(filled)
        further = shlex.split(self.audit_flags)
        if not (self.criterion or drawn.draw.table.has(DEFAULT_SCORE_COLUMN) or {"--model", "--server"} & set(further)):
            flags.setdefault("--score-column", "JUDGE")
        command = as_typed(Command.of("audit", self.files, flags))
        return command._replace(parts=[*command.parts, *([shlex.join(further)] if further else [])])


@with_groups
def label(*, request: LabelRequest, page: PageOptions, decision: DecisionOptions) -> None:
    """Draw rows for people to label, in a shuffled sheet or on a web page, without the scores and the systems.

    With --baseline and --candidate, the page goes on until `ddbias compare` can decide.
    """
    if page.page:
        return label_on_a_page(request, page, decision)
    for flag in flags_of(page, decision):
        raise InputError(f"{flag} is for the web page; add --page.")

    from ddbias_llm.data.files import check_output
    from ddbias_llm.labels.blind_sheet import asked_options, check_unfilled, used_options, write_blind_sheet

    options = asked_options(*request.reading.scale.of_labels())
    request = replace(request, output=sheet_to_fill(request.output))
    check_output(request.output, [*request.files, *request.reading.sheet.label_files(request.output)])
    check_unfilled(request.output)
    drawn = request.draw(request.reading.scale)
    asked = drawn.draw.record.task.criteria
    if not options and (words := _words_found(drawn, request)):
        warn(words)
    write_blind_sheet(drawn.draw.blind_sheet(), request.output, options or used_options(drawn.known_labels), asked)

    columns = f"column{'s' * (len(asked) > 1)} {', '.join(map(repr, asked))}"
    table = drawn.draw.table
    where = f" into {request.output}" if request.output and str(request.output) != "-" else ""
    print(
        f"Drew {len(drawn.draw.rows):,} of {len(table.cells):,} rows{where}. Fill in the {columns} from the top, "
        f"keep the ids, and then run:\n  {request.audit_command(drawn)}",
        file=sys.stderr,
    )


def label_on_a_page(request: LabelRequest, page: PageOptions, decision: DecisionOptions) -> None:
    """Serve the rows that a blind sheet would have, or those that bear on a decision, until Ctrl+C."""
    from ddbias_llm.labels.page.app import make_app
    from ddbias_llm.web import listen

    if request.reading.sheet.no_text:
        raise InputError("Raters need texts to read; leave out --no-text.")
    request, output = _with_checked_output(request, page)
    with listen(page.host, page.port, makes_token=True) as listener:
        if flags_of(decision):
            labelling, next_command = _for_a_decision(request, output, page, decision)
        else:
            labelling, next_command = _for_a_draw(request, output, page)
        query = f"?{urlencode({'token': listener.token})}" if listener.token else ""
        lines = [
            f"Label at {listener.url}/{query}",
            f"{_progress_in_words(labelling.desk)} Each label is saved in {output} at once.",
            f"Ctrl+C stops, and the same command goes on. For the result, run:\n  {next_command}",
        ]
        listener.run(make_app(labelling, listener.host_names, listener.token), "\n".join(lines))
    labelling.desk.plan.finish()
    print(f"\n{_progress_in_words(labelling.desk)}")


def _for_a_draw(request: LabelRequest, output: Path, page: PageOptions) -> tuple["Labelling", "Command"]:
    from ddbias_llm.labels.blind_sheet import label_reader
    from ddbias_llm.labels.filled import read_earlier_entries
    from ddbias_llm.labels.page.app import Labelling
    from ddbias_llm.labels.page.desk import BlindRows, Desk, Plan

    scale = request.reading.scale
    drawn = request.draw(scale)
    if not any(scale.of_labels()):
        scale = _usual_scale(drawn, request)
        request = replace(request, reading=replace(request.reading, scale=scale))
        drawn = request.draw(scale)
    criteria, sides = drawn.draw.record.task.criteria, drawn.columns.sides
    earlier = read_earlier_entries(output, criteria, label_reader(*scale.of_labels()))
    desk = Desk(output, BlindRows(drawn.draw, sides, earlier), Plan(drawn.draw), page.overlap)
    return Labelling(desk, _buttons(scale, sides), criteria, _read_rubric(page.rubric)), request.audit_command(drawn)


def _for_a_decision(
    request: LabelRequest, output: Path, page: PageOptions, decision: DecisionOptions
) -> tuple["Labelling", "Command"]:
    from ddbias_llm.labels.blind_sheet import LABEL
    from ddbias_llm.labels.filled import label_table, read_earlier_entries
    from ddbias_llm.labels.page.app import Labelling
    from ddbias_llm.labels.page.desk import BlindRows, Desk, UntilSettled
    from ddbias_llm.report.commands import Command

    if request.criterion:
        raise InputError("A decision is about one criterion; name its --score-column in place of --criterion.")
    if request.k:
        raise InputError("With --baseline, the page goes on until it can decide, so leave out -k.")
    contest, scale = read_contest(request.files, decision, request.reading, output)
    # A table's originals serve only to write it again, and need not go to another process.
    tables, rounds = (
        [replace(one, originals=None) for one in read] for read in (contest.sources, contest.filled_sheets)
    )
    contest, sides = replace(contest, sources=tables, filled_sheets=rounds), contest.columns.sides

    earlier = read_earlier_entries(output, [LABEL], contest.judge.label_reader)
    draw = contest.compare(label_table(output, earlier)).draw(k=None)
    rows = BlindRows(draw, sides, earlier)
    with_rows = {entry.line for entry in rows.earlier}
    compare = partial(contest.compare_with_entries, output, [entry for entry in earlier if entry.line not in with_rows])
    desk = Desk(output, rows, UntilSettled(draw, compare), page.overlap)
    flags = flags_of(decision) | replace(request.reading, scale=scale).flags(output)
    labelling = Labelling(desk, _buttons(scale, sides), [LABEL], _read_rubric(page.rubric))
    return labelling, as_typed(Command.of("compare", request.files, flags))


def _with_checked_output(request: LabelRequest, page: PageOptions) -> tuple[LabelRequest, Path]:
    """Check the output. Its labels count anyway, so it is dropped from the earlier rounds if it is among them."""
    from ddbias_llm.data.files import check_output, is_stream
    from ddbias_llm.labels.filled import SUFFIXES

    output, reading = request.output, request.reading
    if output is None or output.suffix.lower() not in SUFFIXES or is_stream(output):
        raise InputError("--page saves its labels in a file of JSON Lines; name one, as in --output labels.jsonl.")
    rounds = [path for path in reading.sheet.labels or [] if path.resolve() != output.resolve()]
    sheet = replace(reading.sheet, labels=rounds)
    check_output(output, [*request.files, page.rubric, *sheet.label_files(output)])
    return replace(request, reading=replace(reading, sheet=sheet)), output


def _read_rubric(path: Path | None) -> str:
    try:
        return path.read_text(encoding="utf-8-sig").strip() if path else ""
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as that.") from error


def _usual_scale(drawn: "EvenDraw", request: LabelRequest) -> ScaleOptions:
    """Return the whole numbers that a workbook's drop-down would offer."""
    from ddbias_llm.labels.blind_sheet import used_options

    numbers = [option for option in used_options(drawn.known_labels) if not isinstance(option, str)]
    if (words := _words_found(drawn, request)) or not numbers:
        raise InputError(words or "The labels so far are no numbers; give their --scale, or list them as --classes.")
    warn(f"The page offers --scale {min(numbers):g} {max(numbers):g}. For other labels, give --scale or --classes.")
    return ScaleOptions(scale=(min(numbers), max(numbers)), step=1)


def _words_found(drawn: "EvenDraw", request: LabelRequest) -> str:
    """Say what to do if the labels so far are words or, where there are none, the judge's answers are."""
    from ddbias_llm.labels.arguments import DEFAULT_SCORE_COLUMN
    from ddbias_llm.labels.blind_sheet import advice_on_words

    table, score = drawn.draw.table, (request.reading.sheet.score_column or [DEFAULT_SCORE_COLUMN])[0]
    what, cells = "labels so far", drawn.known_labels
    if not len(cells) and table.has(score):
        what, cells = f"answers in {score!r}", table.cells_of(score).iloc[drawn.draw.rows]
    advice = advice_on_words(cells)
    return advice and f"The {what} are words. {advice}"


def _buttons(scale: ScaleOptions, sides: int) -> "Buttons | ClassButtons":
    from ddbias_llm.labels.page.app import make_buttons

    return make_buttons(*scale.of_labels(), is_pair=sides == 2)


def _progress_in_words(desk: "Desk") -> str:
    from ddbias_llm.labels.filled import describe_skips

    progress = desk.progress()
    sentences = [f"{progress.done:,} of {'about ' * progress.is_estimate}{progress.total:,} rows are done."]
    if progress.stage == "settled":
        sentences.append("That is enough to decide.")
    elif progress.stage == "done":
        sentences.append("For more, raise -k." if desk.plan.outlook.goal is None else "No other row bears on it.")
    return " ".join(filter(None, [*sentences, describe_skips([entry.skip for entry in desk.entries])]))
