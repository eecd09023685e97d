"""`ddbias evaluate`"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from ddbias_llm.cli.options import with_groups
from ddbias_llm.cli.source import Fitted, PipelineOptions
from ddbias_llm.errors import InputError


@with_groups
def evaluate(
    *,
    fitted: Fitted = None,
    test: Annotated[Path | None, Option(help="Other trusted labels to judge on, in place of the clean ones.")] = None,
    by: Annotated[str | None, Option(help="Column for whose groups the bias is given, before and after.")] = None,
    level: Annotated[float, Option(help="Coverage of the intervals, by which the verdict goes.")] = 0.9,
    report: Annotated[Path | None, Option(help="Also write an HTML page here.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of text.")] = False,
    source: PipelineOptions,
) -> None:
    """Say whether the model is biased and whether the correction helps, beside the simple baselines."""
    from ddbias_llm.core.intervals import check_level
    from ddbias_llm.io.files import check_output

    check_level(level)
    files = source.using(fitted, labels_elsewhere=test is not None)
    if not (fitted or source.clean):
        raise InputError("Give the labels that you trust with --clean, or a saved fit with --fitted.")
    if by and fitted and not test:
        raise InputError("A saved fit keeps no other columns, so --by needs --test, or --clean in place of --fitted.")
    check_output(report, [test, *files.paths])
    table, rows = files.read_labelled([test], [by], files.fitted_columns()) if test else (None, {})
    pipe, clean = files.pipeline(needed=None if test else by)
    judged = table or clean
    evaluation = pipe.evaluate(**rows, by=judged.column(by) if by and judged else None, level=level)
    said = json.dumps(evaluation.to_dict(), indent=2) if as_json else evaluation
    print(said, file=sys.stderr if str(report) == "-" else sys.stdout)
    if report:
        evaluation.save_report(report, subject=_subject(source, [test] if test else source.clean or [fitted]))


def _subject(source: PipelineOptions, labels: Sequence[Path | None]) -> str:
    """Name the judge and the files of labels, for the report's title."""
    judge = source.score_column[0] if source.score_column else source.loading.model
    name = f"“{judge}”" if judge else "the scores"
    return f"{name} on {' and '.join(path.name for path in labels if path)}"
