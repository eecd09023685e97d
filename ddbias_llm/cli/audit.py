"""`ddbias audit`, and `ddbias import`, which makes a sheet for it."""

import json
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ddbias_llm.cli.options import (
    AsJson,
    Criteria,
    EncodingOptions,
    IntervalOptions,
    LogOptions,
    ModelOptions,
    Names,
    Output,
    PromptOptions,
    SheetOptions,
    SystemFrom,
    with_groups,
)
from ddbias_llm.cli.reading import JudgedFiles, ReadingOptions
from ddbias_llm.cli.settings import as_typed
from ddbias_llm.errors import InputError


@with_groups
def audit(
    *,
    files: JudgedFiles,
    named: SheetOptions,
    criterion: Criteria = None,
    covariate: Annotated[Names, Option(help="A column by which the judge may be biased. Repeatable.")] = None,
    by: Annotated[str | None, Option(help="A column of slices, within each of which to rank too.")] = None,
    new: Annotated[Path | None, Option(help="A later sheet or log, to check for drift.")] = None,
    report: Annotated[Path | None, Option(help="Write an HTML page here.")] = None,
    as_json: AsJson = False,
    output: Annotated[Path | None, Option(help="Write the sheet with its corrected scores here.")] = None,
    save: Annotated[Path | None, Option(help="Save the fit in this folder, for `ddbias predict --fitted`.")] = None,
    logs: LogOptions,
    intervals: IntervalOptions,
    encodings: EncodingOptions,
    prompt: PromptOptions,
    loading: ModelOptions,
) -> None:
    """Rank the systems in a sheet of judged rows, and name the judge's biases. With --classes, give their shares."""
    from ddbias_llm.auditing.class_result import ClassAudit
    from ddbias_llm.auditing.criteria import CriteriaAudit, audit_plans, needed_columns, plan_audits
    from ddbias_llm.auditing.result import Audit, audit_table
    from ddbias_llm.auditing.scored import Settings
    from ddbias_llm.auditing.scoring import ClassJudge, Judge
    from ddbias_llm.auditing.sources import read_sources
    from ddbias_llm.data.files import check_output
    from ddbias_llm.data.tables import check_writable, write_table
    from ddbias_llm.labels.columns import NO_CRITERIA
    from ddbias_llm.labels.criteria import parse_criteria
    from ddbias_llm.runtime import saving as saved

    settings, labels = Settings(**vars(intervals)), named.label_files()
    reading = ReadingOptions(named, prompt, intervals, encodings, logs)
    if criteria := parse_criteria(criterion or []):
        _check_with_criteria(named.score_column, named.label_column, new, save)
    if prompt.classes is not None and (criteria or new):
        raise InputError(
            NO_CRITERIA if criteria else "--new checks scores for drift. For classes, audit that sheet too."
        )
    inputs = [*files, new, *labels, prompt.template_file, prompt.instruction_file]
    check_output(output, inputs)
    check_output(report, inputs)
    reading.check_is_apart("--output", output)
    if output and report and output.resolve() == report.resolve():
        raise InputError("--output and --report name the same file.")
    if save:
        saved.check_destination(save)
    kind: Any = Judge if prompt.classes is None else ClassJudge
    new_judge = partial(
        kind, **loading.arguments(), **prompt.arguments(), seed=settings.seed, score_pattern=named.score_pattern
    )
    shared = {**named.shared_columns(), "covariates": covariate, "by": by}

    result: Audit | ClassAudit | CriteriaAudit
    if criteria:
        plans = plan_audits(criteria, new_judge, **shared)
        of_all = replace(plans[0].columns, scores=[name for plan in plans for name in plan.columns.scores])
        table = reading.table(files, of_all, needed_columns(plans, has_filled_sheets=bool(labels)))
        check_writable(table.cells, output)
        result = audit_plans(plans, table, reading.filled_sheets(), settings)
        joined_columns = [one.labels[0] for one in criteria if len(one.labels) == 1]
        drift, save_report = None, result.save_report
    else:
        judge = new_judge()
        columns = judge.columns(score=named.score_column, chosen_raters=named.label_column or [], **shared)
        table = reading.table(files, columns, columns.needed(has_filled_sheets=bool(labels)))
        later = new and read_sources([new], columns, logs.metric, encodings.of_input, logs.system_from or [])[0]
        check_writable(table.cells, output)
        result = audit_table(judge, table, columns, reading.filled_sheets(), settings)
        joined_columns = [columns.raters[0]]
        drift, save_report = None, result.save_report
        if later and isinstance(result, Audit):
            drift = result.drift(later)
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
        print(result, file=stream)
        if drift:
            print(f"\n{drift}", file=stream)


def import_results(
    logs: Annotated[list[Path], Argument(help="Result files of promptfoo, Inspect or DeepEval.")],
    output: Output = None,
    metric: Annotated[
        str | None, Option(help="The metric for the column judge. By default one that a model graded.")
    ] = None,
    system_from: SystemFrom = None,
) -> None:
    """Turn the results of promptfoo, Inspect or DeepEval into a sheet to label and audit."""
    from ddbias_llm.data.files import check_output
    from ddbias_llm.data.tables import write_table
    from ddbias_llm.importers import check_unlabelled, import_logs
    from ddbias_llm.report.commands import FIRST_TODO, SHEET, Command

    check_output(output, logs)
    sheet = import_logs(logs, metric, system_from or [])
    rows = sheet.rows
    check_unlabelled(output, list(rows.columns))
    write_table(rows, output)

    name = output if output and str(output) != "-" else SHEET
    scale = (0, 1) if rows["judge"].dropna().between(0, 1).all() else None
    flags = {"--system-column": "system", "--context-column": "context", "--scale": scale}
    others = f" --metric chooses another: {', '.join(map(repr, sheet.others))}." if sheet.others else ""
    slices = f"An audit's --by can take {', '.join(map(repr, sheet.carried))}.\n" if sheet.carried else ""
    unscaled = "" if scale else "The scores do not lie from 0 to 1, so add the judge's --scale to both commands.\n"
    print(
        f"Rows: {len(rows):,}. Systems: {rows['system'].nunique():,}. The column judge is {sheet.metric!r}.{others}\n"
        f"{slices}{unscaled}Next, draw rows to label, fill them in, and audit:\n"
        f"  {as_typed(Command.of('label', [name], {'--output': FIRST_TODO} | flags))}\n"
        f"  {as_typed(Command.of('audit', [name], {'--labels': FIRST_TODO} | flags | {'--group': 'group'}))}",
        file=sys.stderr,
    )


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
