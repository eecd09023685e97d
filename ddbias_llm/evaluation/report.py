"""An evaluation as one HTML page."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ddbias_llm.core import DDbias
from ddbias_llm.core.geometry import Geometry
from ddbias_llm.evaluation.cases import FIRST_PASS, OURS, Cases
from ddbias_llm.io.files import replacing

CORRECTIONS_SHOWN, EXAMPLES_SHOWN = 5, 3


class Texts(NamedTuple):
    names: list[Any]
    texts: list[str]


def write_report(path: Path, summary: dict[str, Any], core: DDbias, cases: Cases, clean: Texts, judged: Texts) -> None:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    from ddbias_llm.evaluation import charts  # matplotlib takes a while to import

    pages = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    places = max(0, 2 - int(np.floor(np.log10(np.ptp(core.label_range)))))
    pages.filters["number"] = lambda value, sign="": "" if value is None else f"{value:{sign}z,.{places}f}"
    sizes = [abs(group[when]) for group in (summary["groups"] or {}).values() for when in ("before", "after")]
    page = pages.get_template("report.html").render(
        **summary,
        ours=OURS,
        cross_fitted=cases.cross_fitted,
        before=charts.against_truth(cases, FIRST_PASS, core.label_range),
        after=charts.against_truth(cases, OURS, core.label_range),
        curve=charts.error_by_labels(core),
        coverage=charts.coverage(core, cases),
        largest_bias=max([*sizes, 1e-12]),
        corrections=_largest_corrections(core, cases, clean, judged),
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")


def _largest_corrections(core: DDbias, cases: Cases, clean: Texts, judged: Texts) -> list[dict[str, Any]]:
    first, ours = cases.predictions[FIRST_PASS], cases.predictions[OURS]
    distances = Geometry(core.first_).distances(cases.first).mean(0)[0]
    if cases.cross_fitted:
        distances[cases.groups[:, None] == cases.groups] = np.inf
    return [
        {
            "name": judged.names[row],
            "text": judged.texts[row],
            "before": first[row],
            "after": ours[row],
            "label": cases.labels[row],
            "behind": [
                {"text": clean.texts[near], "before": core.first_.values[0, near], "label": core.labels_[0, near]}
                for near in np.argsort(distances[row])[:EXAMPLES_SHOWN]
                if np.isfinite(distances[row, near])
            ],
        }
        for row in np.argsort(-np.abs(ours - first))[:CORRECTIONS_SHOWN]
        if ours[row] != first[row]
    ]
