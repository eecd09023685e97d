"""`ddbias audit`"""

import json
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ddbias_llm.cli.models import ModelOptions
from ddbias_llm.cli.options import EncodingOptions, PromptOptions, with_groups
from ddbias_llm.cli.sheet_options import AsJson, IntervalOptions, Names, SheetOptions
from ddbias_llm.errors import InputError


@with_groups
def audit(
    *,
    sheet: Annotated[Path, Argument(help="The judged rows, a few of them labelled.")],
    named: SheetOptions,
    criterion: Annotated[
        Names, Option(metavar="NAME=SCORE:LABEL", help="One of several criteria, with its two columns. Repeatable.")
    ] = None,
    covariate: Annotated[Names, Option(help="A column by which the judge may be biased. Repeatable.")] = None,
    by: Annotated[str | None, Option(help="A column of slices, within each of which to rank too.")] = None,
    new: Annotated[Path | None, Option(help="A later sheet, to check for drift.")] = None,
    report: Annotated[Path | None, Option(help="Write an HTML page here.")] = None,
    as_json: AsJson = False,
    output: Annotated[Path | None, Option(help="Write the sheet with its corrected scores here.")] = None,
    save: Annotated[Path | None, Option(help="Save the fit in this folder, for `ddbias predict --fitted`.")] = None,
    intervals: IntervalOptions,
    encodings: EncodingOptions,
    prompt: PromptOptions,
    loading: ModelOptions,
) -> None:
    """Rank the systems in a sheet of judged rows, and name the judge's biases."""
    from ddbias_llm.auditing.analyses.base import Settings
    from ddbias_llm.auditing.arguments import as_filled_sheets
    from ddbias_llm.auditing.criteria import CriteriaAudit, audit_plans, needed_columns, plan_audits
    from ddbias_llm.auditing.labelling.criterion import parse_criteria
    from ddbias_llm.auditing.result import Audit
    from ddbias_llm.auditing.running import audit_table
    from ddbias_llm.auditing.scoring import Judge
    from ddbias_llm.io import saved
    from ddbias_llm.io.files import check_output
    from ddbias_llm.io.tables import check_writable, read_table, write_table

    settings, labels = Settings(**vars(intervals)), named.labels
    if criteria := parse_criteria(criterion or []):
        _check_with_criteria(named.score_column, named.label_column, new, save)
    inputs = [sheet, new, *(labels or []), prompt.template_file, prompt.instruction_file]
    check_output(output, inputs)
    check_output(report, inputs)
    if output and report and output.resolve() == report.resolve():
        raise InputError("--output and --report name the same file.")
    if save:
        saved.check_destination(save)
    new_judge = partial(
        Judge, **loading.arguments(), **prompt.arguments(), seed=settings.seed, score_pattern=named.score_pattern
    )
    shared = {**named.columns(), "covariates": covariate, "by": by}

    result: Audit | CriteriaAudit
    if criteria:
        plans = plan_audits(criteria, new_judge, **shared)
        table = read_table(sheet, needed_columns(plans, has_filled_sheets=bool(labels)), encodings.of_input)
        check_writable(table.cells, output)
        result = audit_plans(plans, table, as_filled_sheets(labels, encodings.of_clean), settings)
        joined_columns = [one.labels[0] for one in criteria if len(one.labels) == 1]
        drift, save_report = None, result.save_report
    else:
        judge = new_judge()
        columns = judge.columns(score=named.score_column, chosen_raters=named.label_column or [], **shared)
        table = read_table(sheet, columns.needed(has_filled_sheets=bool(labels)), encodings.of_input)
        later = new and read_table(new, columns.unlabelled, encodings.of_input)
        check_writable(table.cells, output)
        result = audit_table(judge, table, columns, as_filled_sheets(labels, encodings.of_clean), settings)
        joined_columns = [columns.raters[0]]
        drift = result.drift(later) if later else None
        save_report = partial(result.save_report, drift=drift)
        if save:
            result.pipeline.save(save)

    if output:
        changed = [*result.rows.columns[table.cells.shape[1] :], *(joined_columns if labels else [])]
        write_table(result.rows, output, originals=table.originals and table.originals.without(changed))
    if report:
        save_report(report)
    stream = sys.stderr if "-" in (str(output), str(report)) else sys.stdout
    if as_json:
        print(json.dumps(result.to_dict() | ({"drift": asdict(drift)} if drift else {}), indent=2), file=stream)
    else:
        print(result, *[drift] * bool(drift), sep="\n\n", file=stream)


def _check_with_criteria(score_column: Names, label_column: Names, new: Path | None, save: Path | None) -> None:
    """Refuse the flags that are about one criterion alone."""
    if score_column or label_column:
        raise InputError(
            "--criterion names its own columns, so leave out --score-column and --label-column. "
            "For a further judge or rater, repeat --criterion with the same name."
        )
    if new or save:
        raise InputError(
            f"{'--new' if new else '--save'} takes one fit, and --criterion makes one for each criterion. "
            "Audit that criterion alone, with --score-column and --label-column."
        )
