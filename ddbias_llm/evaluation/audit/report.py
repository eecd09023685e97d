"""An audit as one HTML page."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Indices
from ddbias_llm.evaluation.audit.charts import MAX_POINTS, Axis, bias_plot
from ddbias_llm.evaluation.audit.findings import Findings
from ddbias_llm.evaluation.audit.judged import Judged
from ddbias_llm.evaluation.cases import FIRST_PASS, OURS
from ddbias_llm.evaluation.pages import write_page

CORRECTIONS_SHOWN, TERMS_SHOWN = 5, 14
LEAST_AXIS, LEAST_CORRECTION = 0.1, 0.01  # of the scale, so that a trifle does not look large
NARROWINGS = (0.75, 0.5, 0.33)  # of the widest interval, for which the labels are counted

_METHODS = {
    OURS: "The corrected scores",
    FIRST_PASS: "The judge as it is",
    "clean median": "Always the labels' median",
    "clean mean": "Always the labels' mean",
    "mean shift": "The judge plus a constant",
    "affine": "A line through the judge's scores",
    "affine with length": "A line through scores and lengths",
    "isotonic": "A rising curve through the scores",
    "neighbours' mean residual": "The judge, less its error on like rows",
    "ridge on the labels": "The text alone, without the judge",
}


def write_report(path: Path, findings: Findings) -> None:
    summary, judged = findings.summary, findings.judged
    means, span = findings.ranking.means, float(np.ptp(findings.label_range))
    widest = float((means["upper"] - means["lower"]).max())
    terms = {term.name: term for term in findings.terms}
    pairs = any(term.family == "position" for term in findings.terms)  # which need not name their systems
    biases = [bias | {"phrase": terms[bias["term"]].phrase} for bias in sorted(summary["biases"], key=_plainness)]
    found = [bias for bias in biases if bias["found"]]
    shown = biases[: max(TERMS_SHOWN, len(found))]
    write_page(
        path,
        "audit/report.html",
        findings.places,
        **summary | {"biases": shown},
        rows=len(judged.labels),
        label_range=findings.label_range,
        pairs=pairs,
        win_rates=judged.paired,
        drift=findings.drift,
        mean_axis=Axis.around(means[["judge", "lower", "upper"]], LEAST_AXIS * (1 if judged.paired else span)),
        judge_ranks=means["judge"].round(12).rank(method="min", ascending=False).tolist(),
        plots=[(bias, bias_plot(terms[bias["term"]], bias["effect"], judged, pairs)) for bias in found],
        max_points=MAX_POINTS,
        effect_axis=Axis.around([0, *(bias[end] for bias in shown for end in ("lower", "upper"))]),
        terms=len(biases),
        corrections=list(_largest_corrections(findings)),
        widest=widest,
        plans=list(_plans(findings, widest)),
        errors=findings.errors.sort_values("brier" if "brier" in findings.errors else "error", kind="stable"),
        methods=_METHODS,
        ours=OURS,
        raters=findings.agreement,
    )


def _plainness(bias: dict[str, Any]) -> tuple[int, float]:
    """Found ones stay first, in their order. The others go by how far their intervals are from zero."""
    if bias["found"] or bias["effect"] is None:
        return (0 if bias["found"] else 2), 0
    return 1, -abs(bias["effect"]) / (bias["upper"] - bias["lower"] or 1)


def _largest_corrections(findings: Findings) -> Iterator[dict[str, Any]]:
    judged, measures = findings.judged, findings.judged.measures
    changes = (measures["prediction"] - measures["first_pass"]).abs().reset_index(drop=True)
    for row in changes[changes >= LEAST_CORRECTION * np.ptp(findings.label_range)].nlargest(CORRECTIONS_SHOWN).index:
        position = judged.positions[row]
        yield {
            "name": findings.texts.index[position],
            "systems": [judged.names[side] for side in judged.sides[row]] if len(judged.names) > 1 else [],
            "context": None if findings.contexts is None else findings.contexts.iloc[position],
            "texts": findings.texts.iloc[position].to_dict(),
            "before": measures["first_pass"].iloc[row],
            "after": measures["prediction"].iloc[row],
            "label": None if np.isnan(judged.labels[row]) else judged.labels[row],
        }


def _plans(findings: Findings, widest: float) -> Iterator[dict[str, Any]]:
    """For a few narrower widths, the labels that `Audit.labels_needed` counts, and whose rows those are."""
    judged, (rows, widths), last = findings.judged, findings.ranking.queue, 0
    places = 2 if judged.paired else findings.places
    for width in (round(share * widest, places) for share in NARROWINGS):
        if 0 < width < round(widest, places) and (count := int((widths > width).sum())) > last:
            counts = pd.Series(judged.sides[rows[:count]].ravel()).value_counts()
            systems = [(judged.names[code], own) for code, own in counts.items()]
            yield {"width": width, "labels": count, "systems": systems, "evenly": _drawn_evenly(judged, rows[:count])}
            last = count


def _drawn_evenly(judged: Judged, wanted: Indices) -> int:
    """How many rows `ddbias label`, which evens out the labels, must draw to give each system its `wanted` ones."""
    rows = np.bincount(strata := judged.strata)
    labelled, more = (np.bincount(strata[own], minlength=len(rows)) for own in (judged.labelled, wanted))
    return int((rows.clip(max=(labelled + more)[more > 0].max()) - labelled).clip(min=0).sum())
