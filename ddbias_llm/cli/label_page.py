"""`ddbias label --page`"""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlencode

from typer import Option

from ddbias_llm.cli.label_request import Flags, LabelRequest, in_words
from ddbias_llm.cli.options import Ends, parse_choices
from ddbias_llm.errors import InputError, warn

if TYPE_CHECKING:
    import pandas as pd

    from ddbias_llm.auditing.labelling.page.answers import Answers
    from ddbias_llm.auditing.labelling.page.desk import Desk
    from ddbias_llm.auditing.labelling.page.opening import Contest
    from ddbias_llm.web import Listener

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
    from ddbias_llm.auditing.arguments import as_filled_sheets
    from ddbias_llm.auditing.labelling.draw import draw_evenly
    from ddbias_llm.auditing.labelling.page.opening import desk_for_a_draw
    from ddbias_llm.io.tables import read_table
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
    from ddbias_llm.auditing.labelling.page.opening import desk_for_a_decision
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
    from ddbias_llm.auditing.analyses.base import Settings
    from ddbias_llm.auditing.arguments import DEFAULT_SCORE_COLUMN, as_filled_sheets
    from ddbias_llm.auditing.labelling.page.opening import Contest
    from ddbias_llm.auditing.scoring import Judge
    from ddbias_llm.auditing.weekly import sources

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
    from ddbias_llm.auditing.labelling.label_file import SUFFIXES
    from ddbias_llm.io.files import check_output, is_stream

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
    from ddbias_llm.auditing.labelling.drop_down import used_options

    numbers = [option for option in used_options(known_labels) if not isinstance(option, str)]
    if not numbers:
        raise InputError("The labels so far are words; list them from worst to best, as in --choices no,yes.")
    scale = min(numbers), max(numbers)
    warn(f"The page offers --scale {in_words(scale)}. For other labels, give --scale or --choices.")
    return replace(request, scale=scale, step=1)


def _answers(request: LabelRequest) -> "Answers":
    from ddbias_llm.auditing.labelling.page.answers import Answers

    choices = parse_choices(request.choices) if request.choices else None
    return Answers.of(request.scale, request.step, choices, is_pair=len(request.columns.texts) == 2)


def _compare_command(request: LabelRequest, page: PageOptions) -> str:
    command = request.command("compare", replace(page, label_range=None).decision_flags())
    return f"{command} --label-range {in_words(page.label_range)}" if page.label_range else command


def _serve(
    listener: "Listener", request: LabelRequest, desk: "Desk", answers: "Answers", rubric: str, next_command: str
) -> None:
    from ddbias_llm.auditing.labelling.page.app import Task, make_app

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
    from ddbias_llm.auditing.labelling.label_table import describe_skips

    progress = desk.progress()
    sentences = [f"{progress.done:,} of {'about ' * progress.is_estimate}{progress.total:,} rows are done."]
    if progress.stage == "settled":
        sentences.append("That is enough to decide.")
    elif progress.stage == "done":
        sentences.append("For more, raise -k." if desk.plan.outlook.goal is None else "No other row bears on it.")
    return " ".join(filter(None, [*sentences, describe_skips([entry.skip for entry in desk.entries])]))


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
