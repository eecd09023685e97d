"""An evaluation as one HTML page."""

from pathlib import Path
from typing import Any

import numpy as np

from ddbias_llm.core.geometry import Geometry
from ddbias_llm.core.two_passes import Fit
from ddbias_llm.data.rows import Rows, is_blank
from ddbias_llm.evaluation import charts
from ddbias_llm.evaluation.baseline_table import BaselineTable
from ddbias_llm.evaluation.cases import FIRST_PASS, OURS, Cases
from ddbias_llm.evaluation.pages import decimal_places, write_page

CORRECTIONS_SHOWN, EXAMPLES_SHOWN = 5, 3
FIELD_SEPARATOR = "\n\n"  # between the texts of a row that has several


def write_report(
    path: Path, summary: dict[str, Any], baselines: BaselineTable, fit: Fit, cases: Cases, clean: Rows, judged: Rows
) -> None:
    groups = summary["groups"] or {}
    sizes = [abs(group[when]) for group in groups.values() for when in ("before", "after")]
    write_page(
        path,
        "evaluation/templates/report.html",
        decimal_places(fit.clean.label_range),
        [*groups, *summary["suspects"]],
        **summary,
        baseline_table=baselines,
        cross_fitted=cases.cross_fitted,
        before=charts.against_truth(cases, FIRST_PASS, fit.clean.label_range),
        after=charts.against_truth(cases, OURS, fit.clean.label_range),
        curve=charts.error_by_labels(fit, baselines.measure),
        coverage=charts.coverage(fit, cases),
        largest_bias=max([*sizes, 1e-12]),
        corrections=_largest_corrections(fit, cases, clean, judged),
    )


def _shown(rows: Rows, row: int) -> str:
    if is_blank(rows.texts[row]):
        return f"(The saved fit does not keep the text of row {rows.names[row]}.)"
    return FIELD_SEPARATOR.join(rows.texts[row])


def _largest_corrections(fit: Fit, cases: Cases, clean: Rows, judged: Rows) -> list[dict[str, Any]]:
    first, ours = cases.predictions[FIRST_PASS], cases.predictions[OURS]
    largest = np.argsort(-np.abs(ours - first))[:CORRECTIONS_SHOWN]
    apart = Geometry(fit.clean.first).distances(cases.first.take(largest)).mean(0)[0]
    if cases.cross_fitted:
        apart[cases.groups[largest, None] == cases.groups] = np.inf
    return [
        {
            "name": judged.names[row],
            "text": _shown(judged, row),
            "before": first[row],
            "after": ours[row],
            "label": cases.labels[row],
            "behind": [
                {
                    "text": _shown(clean, near),
                    "before": fit.clean.first.values[0, near],
                    "label": fit.clean.labels[0, near],
                }
                for near in np.argsort(distances)[:EXAMPLES_SHOWN]
                if np.isfinite(distances[near])
            ],
        }
        for row, distances in zip(largest, apart, strict=True)
        if ours[row] != first[row]
    ]
