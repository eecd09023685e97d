"""`audit`: from one sheet of judged rows, a few of them labelled, the better system and the judge's biases."""

from collections.abc import Mapping, Sequence
from typing import Any

from ddbias_llm.auditing.analyses.base import Settings
from ddbias_llm.auditing.arguments import Names, as_filled_sheets, as_table, chosen_raters
from ddbias_llm.auditing.columns import SheetColumns
from ddbias_llm.auditing.result import Audit
from ddbias_llm.auditing.scoring import Judge
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.errors import warn
from ddbias_llm.io.tables import Table


def audit(
    table: Any,
    *,
    text: Names | None = "text",
    label: Names = "label",
    score: Names | None = None,
    scale: tuple[float, float] | None = None,
    system: Names | None = None,
    context: str | None = None,
    group: str | None = None,
    covariates: Names | None = None,
    labels: Any = None,
    rater: str | None = None,
    over: str = "questions",
    by: str | None = None,
    choices: Sequence[str] | Mapping[str, float] | None = None,
    label_range: tuple[float, float] | None = None,
    model: Any = None,
    embedder: Any = None,
    level: float = 0.9,
    seed: int = 0,
    **options: Any,
) -> Audit:
    """Rank the systems in a sheet of judged rows, and name the judge's biases. The arguments name its columns.

    Parameters
    ----------
    table
        A DataFrame or a file's path.
    text, system
        The judged text, and which system wrote it. For pairs, two columns each: a high score favours the second.
        The columns "system", "context" and "group" are used without being named; a name of "" leaves one out.
        `text=None` audits scores or votes that have no texts.
    label
        Empty in most rows. The labels are taken as a random draw within each system, or within bands of the
        score where they look picked by it. Several raters are averaged.
    score
        The judge's scores or replies, by default "judge"; or several judges', the audited one first. Without it, a
        `model` is the judge.
    context, group, covariates
        As in `DDbiasPipeline.fit`. The judge is tested for a bias by each covariate.
    labels
        Blind sheets from `draw_labels` or `ddbias label` that people have filled in: a path, a DataFrame, or a list.
    rater
        Who gave each label, where the labels of several people are in one column.
    over
        With "questions", the intervals allow for other questions like the sheet's. With "sheet", they are for its rows.
    by
        A column of slices, such as customers or languages, within each of which the systems are ranked too.
    level
        The probability with which each interval holds.
    scale, choices, label_range, model, embedder, seed, options
        The arguments of `DDbiasPipeline`.
    """
    settings = Settings(level, seed, over)
    judge = Judge(model, scale=scale, choices=choices, label_range=label_range, embedder=embedder, seed=seed, **options)
    columns = judge.columns(text, score, system, context, group, covariates, chosen_raters(label), rater, by)
    filled_sheets = as_filled_sheets(labels)
    table = as_table(table, columns.needed(has_filled_sheets=bool(filled_sheets)))
    return audit_table(judge, table, columns, filled_sheets, settings)


def audit_table(
    judge: Judge, table: Table, columns: SheetColumns, filled_sheets: Sequence[Table], settings: Settings
) -> Audit:
    """Audit a table whose columns are known, and warn of what the result's notes say."""
    sheet = Sheet.of(table, columns.with_usual_columns([table]), judge.label_reader, filled_sheets)
    fitted = judge.fit(sheet)
    result = Audit(fitted, fitted.score(sheet, settings.level), settings)
    for note in result.notes:
        warn(note)
    return result
