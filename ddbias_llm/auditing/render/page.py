"""An audit as one HTML page. This prepares the values, and `audit.html` lays them out."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses import Results
from ddbias_llm.auditing.analyses.biases import find_biases
from ddbias_llm.auditing.analyses.correction import judge_correction
from ddbias_llm.auditing.analyses.ranking import rank_systems
from ddbias_llm.auditing.analyses.raters import compare_raters
from ddbias_llm.auditing.labelling.command import Command, next_round_command
from ddbias_llm.auditing.labelling.sampler import Queue
from ddbias_llm.auditing.render.attributes import Drift
from ddbias_llm.auditing.render.charts import MAX_POINTS, bias_plot
from ddbias_llm.auditing.render.sentences import say
from ddbias_llm.auditing.render.wording import Wording
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.core.learner import Indices
from ddbias_llm.evaluation.axis import Axis
from ddbias_llm.evaluation.cases import FIRST_PASS, OURS
from ddbias_llm.evaluation.pages import write_page

CORRECTIONS_SHOWN = 5
TRAITS_SHOWN = 14
LEAST_AXIS = 0.1  # of the range, so that a trifle does not look large
LEAST_CORRECTION = 0.01  # of the range
NARROWINGS = (0.75, 0.5, 0.33)  # of the widest interval, for which the labels are counted
TIE_DECIMALS = 12  # to which the judge's means must agree to share a rank

METHODS = {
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


@dataclass(frozen=True)
class Report:
    record: dict[str, Any]  # as `Audit.to_dict` gives it
    sheet: Sheet
    rows: ScoredRows
    results: Results
    queue: Queue  # of the rows to label next
    wording: Wording

    def write(self, path: Path, drift: Drift | None) -> None:
        values = {
            **self.record,
            **self._ranking(),
            **self._biases(),
            "wording": self.wording,
            "rows": len(self.rows),
            "label_range": self.rows.label_range,
            "drift": drift.sentence if drift else None,
            "corrections": list(self._largest_corrections()),
            "errors": self.results.of(judge_correction).errors,
            "methods": METHODS,
            "ours": OURS,
            "raters": " ".join(say(remark, self.wording) for remark in self.results.of(compare_raters).remarks),
        }
        write_page(path, "auditing/render/audit.html", self.wording.places, **values)

    def _ranking(self) -> dict[str, Any]:
        means = self.results.of(rank_systems).means
        span = np.ptp(self.rows.layout.figure_range(self.rows.label_range))
        widest = float((means["upper"] - means["lower"]).max())
        plans = list(self._plans(widest))
        return {
            "mean_axis": Axis.around(means[["judge", "lower", "upper"]], LEAST_AXIS * span),
            "judge_ranks": means["judge"].round(TIE_DECIMALS).rank(method="min", ascending=False).tolist(),
            "widest": widest,
            "plans": plans,
            "command": self._command(plans[0]["evenly"]) if plans else None,
        }

    def _command(self, k: int) -> Command | None:
        return next_round_command(self.sheet.table, self.sheet.columns, self.sheet.filled_sheets, k)

    def _biases(self) -> dict[str, Any]:
        traits = {trait.name: trait for trait in self.results.of(find_biases).traits}
        biases = [
            bias | {"phrase": say(traits[bias["term"]].subject, self.wording)}
            for bias in sorted(self.record["biases"], key=_clearest_first)
        ]
        found = [bias for bias in biases if bias["found"]]
        shown = biases[: max(TRAITS_SHOWN, len(found))]
        return {
            "biases": shown,
            "terms": len(biases),
            "plots": [
                (bias, bias_plot(traits[bias["term"]], bias["effect"], self.rows, self.wording)) for bias in found
            ],
            "max_points": MAX_POINTS,
            "effect_axis": Axis.around([0, *(bias[end] for bias in shown for end in ("lower", "upper"))]),
        }

    def _largest_corrections(self) -> Iterator[dict[str, Any]]:
        rows, table, columns = self.rows, self.sheet.table, self.sheet.columns
        texts = table.texts(columns.texts)
        contexts = table.column(columns.context) if columns.context else None
        changes = pd.Series(np.abs(rows.corrected - rows.first_pass))
        large = changes[changes >= LEAST_CORRECTION * np.ptp(rows.label_range)]
        for row in large.nlargest(CORRECTIONS_SHOWN).index:
            position = rows.positions[row]
            systems = [rows.system_names[code] for code in rows.systems[row]]
            yield {
                "name": texts.index[position],
                "systems": systems if len(rows.system_names) > 1 else [],
                "context": None if contexts is None else contexts.iloc[position],
                "texts": texts.iloc[position].to_dict(),
                "before": rows.first_pass[row],
                "after": rows.corrected[row],
                "label": None if np.isnan(rows.labels[row]) else rows.labels[row],
            }

    def _plans(self, widest: float) -> Iterator[dict[str, Any]]:
        """For a few narrower widths, give the labels that `Audit.labels_needed` counts, and whose rows those are."""
        places = self.wording.width_places
        most_so_far = 0
        for share in NARROWINGS:
            width = round(share * widest, places)
            count = self.queue.count_above(width)
            if 0 < width < round(widest, places) and count > most_so_far:
                wanted = self.queue.rows[:count]
                by_system = pd.Series(self.rows.sheet.systems[wanted].ravel()).value_counts()
                systems = [(self.rows.system_names[code], labels) for code, labels in by_system.items()]
                yield {"width": width, "labels": count, "systems": systems, "evenly": self._drawn_evenly(wanted)}
                most_so_far = count

    def _drawn_evenly(self, wanted: Indices) -> int:
        """Count the rows that `ddbias label`, which evens out the labels, must draw to get the `wanted` numbers."""
        strata = self.rows.sheet.strata
        sizes = np.bincount(strata)
        labelled = np.bincount(strata[self.rows.sheet.labelled], minlength=len(sizes))
        further = np.bincount(strata[wanted], minlength=len(sizes))
        level = (labelled + further)[further > 0].max()  # to which every stratum is filled, if it has the rows
        return int((sizes.clip(max=level) - labelled).clip(min=0).sum())


def _clearest_first(bias: dict[str, Any]) -> tuple[int, float]:
    """Keep the found biases first, in their order. The others go by how far their intervals are from zero."""
    if bias["found"]:
        return 0, 0
    if bias["effect"] is None:
        return 2, 0
    return 1, -abs(bias["effect"]) / (bias["upper"] - bias["lower"] or 1)
