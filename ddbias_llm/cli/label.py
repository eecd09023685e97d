"""`ddbias label`"""

import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlencode

from typer import Argument, Context, Option

from ddbias_llm.cli.options import EncodingOptions, Ends, Output, parse_choices, with_groups
from ddbias_llm.errors import InputError, warn

if TYPE_CHECKING:
    import pandas as pd

    from ddbias_llm.data.replies import ReplyReader
    from ddbias_llm.labels.draw import DrawColumns
    from ddbias_llm.labels.page.app import Answers
    from ddbias_llm.labels.page.desk import Desk
    from ddbias_llm.labels.page.opening import Contest
    from ddbias_llm.web import Listener

# What `ddbias label` was asked, whether for a sheet or for the page, and the command that reads the labels.

Flags = Mapping[str, Sequence[object]]  # the values with which each flag is given


@dataclass(frozen=True)
class LabelRequest:
    sheet: Path
    output: Path | None
    rounds: Sequence[Path]  # the files of earlier labels
    columns: "DrawColumns"
    scale: Ends
    step: float | None
    choices: str | None
    seed: int
    encodings: EncodingOptions

    @property
    def reader(self) -> "ReplyReader":
        """The reader of the labels that are asked for."""
        from ddbias_llm.labels.blind_sheet import label_reader

        return label_reader(self.scale, self.step, None if self.choices is None else parse_choices(self.choices))

    def audit_command(self) -> str:
        score = "" if self.columns.criteria else " --score-column JUDGE"
        return self.command("audit", {}) + score

    def command(self, name: str, further_flags: Flags) -> str:
        """Write a command that reads the sheet and all its labels."""
        from ddbias_llm.labels.criteria import FLAG, flag_values

        columns, output, encoding = self.columns, self.output, self.encodings.of_input
        flags: Flags = {
            "--labels": [*self.rounds, output if output and str(output) != "-" else "FILLED"],
            "--text-column": [] if list(columns.texts) == ["text"] else columns.texts,
            "--context-column": [columns.context] if columns.context else [],
            "--system-column": columns.systems,
            "--label-column": columns.chosen_raters,
            FLAG: flag_values(columns.criteria),
            "--rater-column": [columns.rater] if columns.rater else [],
            "--input-encoding": [encoding] if encoding != "utf-8" else [],
            "--choices": [self.choices] if self.choices else [],
            **further_flags,
        }
        words = [str(word) for flag, values in flags.items() for value in values for word in (flag, value)]
        scale = "" if self.choices else f" --scale {in_words(self.scale)}"
        return f"ddbias {name} {shlex.join([str(self.sheet), *words])}{scale}"


def in_words(ends: Ends) -> str:
    return f"{ends[0]:.12g} {ends[1]:.12g}" if ends else "LOW HIGH"


# `ddbias label --page`

DEFAULT_PORT = 8377  # It is fixed, so that open pages find the server again after a restart.
MAX_PORT = 65_535
OF_ANY_PAGE = ("page", "rubric", "overlap", "host", "port")  # The other options are those of a decision.


@dataclass
class PageOptions:
    page: Annotated[bool, Option("--page", help="Label on a local web page, into a .jsonl --output.")] = False
    rubric: Annotated[Path | None, Option(help="A UTF-8 text that the page shows above each row.")] = None
    overlap: Annotated[int, Option(min=0, help="How many rows the page gives to a second rater.")] = 0
    host: Annotated[str, Option(help="0.0.0.0 lets in other machines, by a link with a token.")] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=MAX_PORT, help="0 takes any free one.")] = DEFAULT_PORT
    baseline: Annotated[str | None, Option(help="With --candidate: label until `ddbias compare` can decide.")] = None
    candidate: Annotated[str | None, Option(help="The system that may replace the baseline.")] = None
    margin: Annotated[float | None, Option(help="How much worse it may be. By default 5% of the range.")] = None
    score_column: Annotated[list[str] | None, Option(help="As in `ddbias compare`, as are the next six.")] = None
    score_pattern: Annotated[str | None, Option(help="A regular expression whose group is the score.")] = None
    metric: Annotated[str | None, Option(help="A log's metric.")] = None
    group: Annotated[str | None, Option(help="Column whose equal values mark related rows.")] = None
    label_range: Annotated[Ends, Option(metavar="LOW HIGH", help="The labels' range, if it is not the scale.")] = None
    over: Annotated[str, Option(help="questions or sheet.")] = "questions"
    level: Annotated[float, Option(help="Of the interval.")] = 0.9

    def check(self) -> None:
        """Refuse a flag that would have no effect."""
        given = self._given()
        if given and not self.page:
            raise InputError(f"{_flag(next(iter(given)))} is for the web page; add --page.")
        if self.decision_flags() and None in (self.baseline, self.candidate):
            raise InputError(f"{next(iter(self.decision_flags()))} needs both --baseline and --candidate.")

    def decision_flags(self) -> Flags:
        """Return those that were given, and that `ddbias compare` takes too."""
        given = {name: value for name, value in self._given().items() if name not in OF_ANY_PAGE}
        return {_flag(name): value if isinstance(value, list) else [value] for name, value in given.items()}

    def _given(self) -> dict[str, object]:
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) != field.default}


def label_on_a_page(request: LabelRequest, page: PageOptions, k: int) -> None:
    """Serve the `k` rows that a blind sheet would have."""
    from ddbias_llm.data.tables import read_table
    from ddbias_llm.labels.arguments import as_filled_sheets
    from ddbias_llm.labels.draw import draw_evenly
    from ddbias_llm.labels.page.opening import desk_for_a_draw
    from ddbias_llm.web import listen

    request, output = _checked(request, page)
    rubric = _read_rubric(page.rubric)
    with listen(page.host, page.port, makes_token=True) as listener:
        needed = request.columns.needed(has_filled_sheets=bool(request.rounds))
        table = read_table(request.sheet, needed, request.encodings.of_input)
        filled_sheets = as_filled_sheets(request.rounds, request.encodings.of_clean)
        if not (request.scale or request.choices):
            known_labels = draw_evenly(table, request.columns, filled_sheets, request.reader, 1, 0).known_labels
            request = _with_usual_answers(request, known_labels)
        draw, columns, _ = draw_evenly(table, request.columns, filled_sheets, request.reader, k, request.seed)
        request = replace(request, columns=columns)
        answers = _answers(request)
        desk = desk_for_a_draw(draw, columns.sides, request.reader, output, page.overlap)
        _serve(listener, request, desk, answers, rubric, request.audit_command())


def label_for_a_decision(request: LabelRequest, page: PageOptions) -> None:
    """Serve the rows that bear on a comparison, which is made just as `ddbias compare` makes it."""
    from ddbias_llm.labels.page.opening import desk_for_a_decision
    from ddbias_llm.web import listen

    if request.columns.criteria:
        raise InputError("A decision is about one criterion; name its --score-column in place of --criterion.")
    request, output = _checked(request, page)
    rubric = _read_rubric(page.rubric)
    with listen(page.host, page.port, makes_token=True) as listener:
        request, contest = _read_contest(request, page)
        answers = _answers(replace(request, scale=page.label_range, choices=None) if page.label_range else request)
        desk = desk_for_a_decision(contest, output, page.overlap)
        _serve(listener, request, desk, answers, rubric, _compare_command(request, page))


def _read_contest(request: LabelRequest, page: PageOptions) -> tuple[LabelRequest, "Contest"]:
    """Read the sheet or log and the earlier labels, and fill in what the flags leave open."""
    from ddbias_llm.auditing import sources
    from ddbias_llm.auditing.scored import Settings
    from ddbias_llm.auditing.scoring import Judge
    from ddbias_llm.labels.arguments import DEFAULT_SCORE_COLUMN, as_filled_sheets
    from ddbias_llm.labels.page.opening import Contest

    settings = Settings(page.level, request.seed, page.over)
    flags, scores = request.columns, page.score_column or [DEFAULT_SCORE_COLUMN]
    named = sources.Roles(flags.texts, scores, flags.systems, flags.context, page.group)
    tables = sources.read_sources([request.sheet], named, page.metric, request.encodings.of_input)
    if not (request.scale or request.choices):
        has_label_range = page.label_range is not None
        request = replace(request, scale=sources.guess_scale(tables, scores[0], page.score_pattern, has_label_range))

    choices = parse_choices(request.choices) if request.choices else None
    reading = {"label_range": page.label_range, "score_pattern": page.score_pattern}
    judge = Judge(None, scale=request.scale, choices=choices, **reading)
    columns = judge.columns(*named, covariates=None, chosen_raters=flags.chosen_raters, rater=flags.rater)
    columns = columns.with_usual_columns(tables)
    request = replace(request, columns=replace(flags, systems=columns.systems, context=columns.context))
    filled_sheets = as_filled_sheets(request.rounds, request.encodings.of_clean)
    # A table's originals serve only to write it again, and need not go to another process.
    table, *rounds = (replace(read, originals=None) for read in (*tables, *filled_sheets))
    question = str(page.baseline), str(page.candidate), page.margin
    return request, Contest(judge, table, columns, rounds, settings, *question)


def _checked(request: LabelRequest, page: PageOptions) -> tuple[LabelRequest, Path]:
    """Check the output. Its labels count anyway, so it is dropped from the earlier rounds if it is among them."""
    from ddbias_llm.data.files import check_output, is_stream
    from ddbias_llm.labels.filled import SUFFIXES

    output = request.output
    if output is None or output.suffix.lower() not in SUFFIXES or is_stream(output):
        raise InputError("--page saves its labels in a file of JSON Lines; name one, as in --output labels.jsonl.")
    rounds = [path for path in request.rounds if path.resolve() != output.resolve()]
    check_output(output, [request.sheet, page.rubric, *rounds])
    return replace(request, rounds=rounds), output


def _read_rubric(path: Path | None) -> str:
    try:
        return path.read_text(encoding="utf-8-sig").strip() if path else ""
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as that.") from error


def _with_usual_answers(request: LabelRequest, known_labels: "pd.Series") -> LabelRequest:
    """Without a scale or choices, take the whole numbers that a workbook's drop-down would offer."""
    from ddbias_llm.labels.blind_sheet import used_options

    numbers = [option for option in used_options(known_labels) if not isinstance(option, str)]
    if not numbers:
        raise InputError("The labels so far are words; list them from worst to best, as in --choices no,yes.")
    scale = min(numbers), max(numbers)
    warn(f"The page offers --scale {in_words(scale)}. For other labels, give --scale or --choices.")
    return replace(request, scale=scale, step=1)


def _answers(request: LabelRequest) -> "Answers":
    from ddbias_llm.labels.page.app import Answers

    choices = parse_choices(request.choices) if request.choices else None
    return Answers.of(request.scale, request.step, choices, is_pair=len(request.columns.texts) == 2)


def _compare_command(request: LabelRequest, page: PageOptions) -> str:
    command = request.command("compare", replace(page, label_range=None).decision_flags())
    return f"{command} --label-range {in_words(page.label_range)}" if page.label_range else command


def _serve(
    listener: "Listener", request: LabelRequest, desk: "Desk", answers: "Answers", rubric: str, next_command: str
) -> None:
    from ddbias_llm.labels.page.app import Task, make_app

    app = make_app(Task(desk, answers, list(request.columns.asked), rubric), listener.host_names, listener.token)
    query = f"?{urlencode({'token': listener.token})}" if listener.token else ""
    lines = [
        f"Label at {listener.url}/{query}",
        f"{_progress_in_words(desk)} Each label is saved in {request.output} at once.",
        f"Ctrl+C stops, and the same command goes on. For the result, run:\n  {next_command}",
    ]
    listener.run(app, "\n".join(lines))
    desk.plan.finish()
    print(f"\n{_progress_in_words(desk)}")


def _progress_in_words(desk: "Desk") -> str:
    from ddbias_llm.labels.filled import describe_skips

    progress = desk.progress()
    sentences = [f"{progress.done:,} of {'about ' * progress.is_estimate}{progress.total:,} rows are done."]
    if progress.stage == "settled":
        sentences.append("That is enough to decide.")
    elif progress.stage == "done":
        sentences.append("For more, raise -k." if desk.plan.outlook.goal is None else "No other row bears on it.")
    return " ".join(filter(None, [*sentences, describe_skips([entry.skip for entry in desk.entries])]))


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


Names = list[str] | None


@with_groups
def label(
    *,
    context: Context,
    sheet: Annotated[Path, Argument(help="The judged rows.")],
    k: Annotated[int, Option("-k", min=1, help="How many rows to draw.")] = 60,
    output: Output = None,
    text_column: Annotated[Names, Option(help="The text to label, by default text. Twice for pairs.")] = None,
    context_column: Annotated[str | None, Option(help="Shown before it, by default context if there is one.")] = None,
    system_column: Annotated[Names, Option(help="Who wrote it, by default system. Twice for pairs.")] = None,
    label_column: Annotated[Names, Option(help="Labels that the sheet has, by default label. Repeatable.")] = None,
    criterion: Annotated[
        Names, Option(metavar="NAME=SCORE:LABEL", help="Ask for this criterion, in a column of its own. Repeatable.")
    ] = None,
    labels: Annotated[list[Path] | None, Option(help="A filled sheet of an earlier round. Repeatable.")] = None,
    rater_column: Annotated[str | None, Option(help="Who gave each label, if all are in one column.")] = None,
    scale: Annotated[Ends, Option(metavar="LOW HIGH", help="The numbers in a workbook's drop-down.")] = None,
    step: Annotated[float | None, Option(help="Their spacing, such as 0.5. By default whole numbers.")] = None,
    choices: Annotated[str | None, Option(help="In place of a scale, words: no,yes or poor=1,fair=2.")] = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Of the draw.")] = 0,
    page: PageOptions,
    encodings: EncodingOptions,
) -> None:
    """Draw rows for people to label, in a shuffled sheet or on a web page, without the scores and the systems."""
    from ddbias_llm.data.files import check_output
    from ddbias_llm.data.tables import read_table
    from ddbias_llm.labels.arguments import as_filled_sheets
    from ddbias_llm.labels.blind_sheet import asked_options, check_unfilled, used_options, write_blind_sheet
    from ddbias_llm.labels.criteria import parse_criteria
    from ddbias_llm.labels.draw import DrawColumns, draw_evenly

    rounds = labels or []
    criteria = parse_criteria(criterion or [])
    columns = DrawColumns(
        text_column or ["text"], context_column, system_column or [], label_column or [], rater_column, criteria
    )
    options = asked_options(scale, step, None if choices is None else parse_choices(choices))
    request = LabelRequest(sheet, output, rounds, columns, scale, step, choices, seed, encodings)
    page.check()
    if page.baseline is not None:
        source = context.get_parameter_source("k")
        if source and source.name != "DEFAULT":
            raise InputError("With --baseline, the page goes on until it can decide, so leave out -k.")
        return label_for_a_decision(request, page)
    if page.page:
        return label_on_a_page(request, page, k)

    check_output(output, [sheet, *rounds])
    check_unfilled(output)
    table = read_table(sheet, columns.needed(has_filled_sheets=bool(rounds)), encodings.of_input)

    filled_sheets = as_filled_sheets(rounds, encodings.of_clean)
    draw, columns, known_labels = draw_evenly(table, columns, filled_sheets, request.reader, k, seed)
    write_blind_sheet(draw.blind_sheet(), output, options or used_options(known_labels), list(columns.asked))

    asked = f"column{'s' * (len(columns.asked) > 1)} {', '.join(map(repr, columns.asked))}"
    print(
        f"Drew {len(draw.rows):,} of {len(table.cells):,} rows. Fill in the {asked} from the top, keep the "
        f"ids, and then run:\n  {replace(request, columns=columns).audit_command()}",
        file=sys.stderr,
    )
