"""An audit of classes as printed text, as Markdown and as a page."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses.classes import ClassRows, ClassScorecard
from ddbias_llm.auditing.scored import Settings
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.report import text as plain
from ddbias_llm.report.audit import DISAGREEMENTS_SHOWN, LEAST_AXIS, judge_name, noted_rows, quote, sheet_name
from ddbias_llm.report.charts import Axis
from ddbias_llm.report.commands import next_round_command
from ddbias_llm.report.page import QuotedRow, records, write_page
from ddbias_llm.report.tables import with_intervals
from ddbias_llm.report.verdict import FEWEST_ADVISED
from ddbias_llm.report.wording import Show, Wording, confidence, fixed

if TYPE_CHECKING:
    from ddbias_llm.auditing.class_result import ClassAudit

WORDING = Wording(places=2)
DIFFERENCES_SHOWN = 12  # of each kind
MANY_CLASSES = 12  # Among more, shares are so small that they get a decimal place.


def as_text(audit: "ClassAudit", level: float) -> str:
    """Print the summary, the tables and the notes."""
    tables = [f"{heading}:\n{plain.aligned(*cells)}" for heading, cells in _tables(audit, level, plain.one_line)]
    return plain.paragraphs(plain.wrapped(audit.summary), *tables, plain.wrapped(audit.notes))


def as_markdown(audit: "ClassAudit", level: float) -> str:
    """Write the same as Markdown."""
    tables = [
        f"### {heading}\n\n{plain.markdown_table(*cells)}" for heading, cells in _tables(audit, level, plain.escaped)
    ]
    notes = "\n".join(f"- {plain.escaped(note)}" for note in audit.notes)
    return plain.paragraphs(*map(plain.escaped, audit.summary), *tables, notes) + "\n"


def _tables(audit: "ClassAudit", level: float, escape: Callable[[Any], str]) -> Iterator[tuple[str, Any]]:
    """Give each table under its heading. A sheet without systems gets no column for them."""
    has_systems, share = len(audit.shares.index.unique("system")) > 1, _share_format(len(audit.scorecard))
    shares = {f"Shares, with {confidence(level)} intervals": audit.shares, "Shares by slice": audit.slices}
    for heading, table in shares.items():
        if table is not None:
            shown = table if has_systems else table.droplevel("system")
            yield heading, with_intervals(shown, lambda *_: share, "{} ({} to {})", escape, plain.UNKNOWN)
    for heading, table in {"The judge by class": audit.scorecard, "Over all classes": audit.judges}.items():
        yield heading, with_intervals(table, lambda *_: WORDING.number, "{} ({} to {})", escape, plain.UNKNOWN)


def _share_format(classes: int) -> Show:
    return lambda share: f"{fixed(100 * share, places=int(classes > MANY_CLASSES))}%"


def write_report(
    audit: "ClassAudit",
    sheet: Sheet,
    rows: ClassRows,
    settings: Settings,
    scores: ClassScorecard,
    on_shares: int,
    path: Path,
) -> None:
    """Write the page. The first `on_shares` sentences of the summary are about the shares."""
    shares, slices, source = audit.shares, audit.slices, sheet_name(sheet, WORDING)
    slice_names = [] if rows.slices is None else rows.slices.categories
    labels = int(rows.is_labelled.sum())
    more = min(max(labels, FEWEST_ADVISED), len(sheet) - labels)
    write_page(
        path,
        "classes.html",
        [source, *rows.classes, *sheet.system_names, *slice_names, *sheet.columns.unlabelled],
        title=f"Audit of {judge_name(sheet)} on {source}",
        audit=audit,
        settings=settings,
        on_shares=on_shares,
        row_count=len(sheet),
        labels=labels,
        scores=scores,
        more=more,
        command=next_round_command(sheet, audit.pipeline.get_params(deep=False), settings, path, more),
        share=_share_format(len(rows.classes)),
        axis=Axis.around(np.r_[0, shares[["judge", "upper"]].to_numpy().ravel()], LEAST_AXIS),
        by_system=_by_part(shares, ["system"]),
        by_slice=None if slices is None else _by_part(slices, ["slice", "system"]),
        slice_axis=None if slices is None else Axis.around(np.r_[0, slices[["judge", "upper"]].to_numpy().ravel()]),
        slice_column=sheet.columns.by,
        differences=_clearest(audit.differences),
        noted_rows=noted_rows(sheet),
        wrong_rows=_wrong_rows(sheet, rows),
    )


def _by_part(shares: pd.DataFrame, levels: list[str]) -> dict[Any, list[dict[Any, Any]]]:
    """Give the records of each system or slice. All list the classes in one order, the commonest first."""
    order = shares["share"].groupby("class").sum().sort_values(ascending=False, kind="stable").index
    return {
        names: records(table.droplevel(levels).reindex(order)) for names, table in shares.groupby(levels, sort=False)
    }


def _clearest(differences: pd.DataFrame) -> list[dict[Any, Any]]:
    """Give the records of the clearest differences between systems, and then of those between slices."""
    clearness = np.maximum(differences["lower"], -differences["upper"]).astype(float)
    by_kind = clearness.groupby(differences["between"], sort=False)
    return [row for _, kind in by_kind for row in records(differences.loc[kind.nlargest(DIFFERENCES_SHOWN).index])]


def _wrong_rows(sheet: Sheet, rows: ClassRows) -> list[QuotedRow]:
    """Quote labelled rows that the judge got wrong: one of each kind of mistake in turn, the commonest kind first."""
    wrong = pd.DataFrame({"answer": rows.judged, "label": rows.labels}).iloc[rows.compared].query("answer != label")
    kinds = wrong.groupby(["answer", "label"])
    order = np.lexsort((-kinds["label"].transform("size"), kinds.cumcount()))
    return [
        quote(sheet, position, rows.classes[answer], rows.classes[label])._replace(
            notes="\n".join(sheet.ratings.remarks.get(position, ()))
        )
        for position, answer, label in wrong.iloc[order[:DISAGREEMENTS_SHOWN]].itertuples()
    ]
