"""`ddbias label`"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from ddbias_llm.cli.label_page import PageOptions, label_for_a_decision, label_on_a_page
from ddbias_llm.cli.label_request import LabelRequest
from ddbias_llm.cli.options import EncodingOptions, Ends, Output, parse_choices, with_groups
from ddbias_llm.errors import InputError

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
    from ddbias_llm.auditing.arguments import as_filled_sheets
    from ddbias_llm.auditing.labelling.blind_sheet import check_unfilled, write_blind_sheet
    from ddbias_llm.auditing.labelling.criterion import parse_criteria
    from ddbias_llm.auditing.labelling.draw import DrawColumns, draw_evenly
    from ddbias_llm.auditing.labelling.drop_down import asked_options, used_options
    from ddbias_llm.io.files import check_output
    from ddbias_llm.io.tables import read_table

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
