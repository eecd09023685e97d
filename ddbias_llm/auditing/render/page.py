"""An audit, or the audits of several criteria, as one HTML page. This gathers the values for `templates/`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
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
from ddbias_llm.auditing.analyses.scorecard import score_judges
from ddbias_llm.auditing.analyses.slices import rank_slices
from ddbias_llm.auditing.arguments import TypedTable
from ddbias_llm.auditing.labelling.command import next_round_command
from ddbias_llm.auditing.labelling.sampler import Queue
from ddbias_llm.auditing.render import overview
from ddbias_llm.auditing.render.attributes import Drift
from ddbias_llm.auditing.render.charts import MAX_POINTS, bias_plot
from ddbias_llm.auditing.render.duels import duels
from ddbias_llm.auditing.render.plans import plans
from ddbias_llm.auditing.render.quoted_rows import most_corrected, most_wrong
from ddbias_llm.auditing.render.score_tables import confusion_table, score_table
from ddbias_llm.auditing.render.sentences import say
from ddbias_llm.auditing.render.system_grid import system_grid
from ddbias_llm.auditing.render.wording import Wording
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.evaluation.axis import Axis
from ddbias_llm.evaluation.pages import write_page

AUDIT_TEMPLATE = "auditing/render/templates/audit.html"
CRITERIA_TEMPLATE = "auditing/render/templates/criteria.html"
TRAITS_SHOWN = 14
LEAST_AXIS = 0.1  # of the range, so that a trifle does not look large
TIE_DECIMALS = 12  # to which the judge's means must agree to share a rank


@dataclass(frozen=True)
class Report:
    record: dict[str, Any]  # as `Audit.to_dict` gives it
    sheet: Sheet
    rows: ScoredRows
    results: Results
    queue: Queue  # of the rows to label next
    wording: Wording

    def write(self, path: Path, drift: Drift | None) -> None:
        title = f"Audit of {self.judge_name} on {self.sheet_name}"
        write_page(path, AUDIT_TEMPLATE, self.wording.places, self.names(), title=title, page=self.values(drift))

    @property
    def judge_name(self) -> str:
        scores = self.sheet.columns.scores
        return f"“{scores[0]}”" if scores else "the model"

    @property
    def sheet_name(self) -> str:
        """The name of the sheet's file, or its size if it has none."""
        table = self.sheet.table
        has_no_file = isinstance(table, TypedTable) or str(table.path) == "-"
        return f"a table of {len(self.sheet):,} {self.wording.row}s" if has_no_file else table.path.name

    def names(self) -> Iterator[Any]:
        """Give the user's names that the page may show."""
        yield self.sheet_name
        yield from self.rows.system_names
        yield from self.rows.sheet.rater_names
        yield from self.sheet.columns.unlabelled
        yield from (row["slice"] for row in self.record["slices"] or ())

    def values(self, drift: Drift | None = None) -> dict[str, Any]:
        """Return the audit's attributes, and what the templates need besides."""
        return {
            **self.record,
            **self._ranking(),
            **self._slices(),
            **self._judge(),
            **self._biases(),
            **self._plans(),
            "wording": self.wording,
            "row_count": len(self.sheet),
            "label_range": self.rows.label_range,
            "confidence": f"{100 * self.record['level']:g}%",
            "allows_for_other_questions": self.results.settings.allows_for_other_questions,
            "drift": drift.sentence if drift else None,
        }

    @property
    def ranked_systems(self) -> list[Any]:
        return [row["system"] for row in self.record["means"]]

    def _ranking(self) -> dict[str, Any]:
        means = self.results.of(rank_systems).means
        span = np.ptp(self.rows.layout.figure_range(self.rows.label_range))
        head_to_head = self.record["head_to_head"]
        return {
            "means": [row | rank for row, rank in zip(self.record["means"], _judge_ranks(means), strict=True)],
            "has_systems": len(means) > 1,
            "mean_axis": Axis.around(means[["judge", "lower", "upper"]], LEAST_AXIS * span),
            "duels": duels(head_to_head, self.ranked_systems) if head_to_head else None,
        }

    def _slices(self) -> dict[str, Any]:
        by_slice = defaultdict(list)
        for row in self.record["slices"] or ():
            by_slice[row["slice"]].append(row)
        remarks = self.results.of(rank_slices).remarks
        return {
            "slice_column": self.sheet.columns.by,
            "slice_grid": system_grid(by_slice, self.ranked_systems, self.wording.figure) if by_slice else None,
            "slices_remark": say(remarks[0], self.wording) if remarks else "",
        }

    def _judge(self) -> dict[str, Any]:
        scorecard = self.results.of(score_judges)
        rater_remarks = self.results.of(compare_raters).remarks
        return {
            "is_two_valued": scorecard.compared.two_valued,
            "score_table": score_table(scorecard.attributes["scorecard"], self.wording),
            "confusion_table": confusion_table(scorecard.attributes["confusion"]),
            "worst_rows": most_wrong(self.sheet, self.rows, scorecard.compared),
            "corrected_rows": most_corrected(self.sheet, self.rows),
            "baseline_table": self.results.of(judge_correction).baselines,
            "agreement_remark": " ".join(say(remark, self.wording) for remark in rater_remarks),
        }

    def _biases(self) -> dict[str, Any]:
        result = self.results.of(find_biases)
        traits = {trait.name: trait for trait in result.traits}
        biases = [
            bias | {"phrase": say(traits[bias["term"]].subject, self.wording)}
            for bias in sorted(self.record["biases"], key=_clearest_first)
        ]
        found = [bias for bias in biases if bias["found"]]
        plots = [(bias, bias_plot(traits[bias["term"]], bias["effect"], self.rows, self.wording)) for bias in found]
        shown = biases[: max(TRAITS_SHOWN, len(plots))]
        return {
            "biases_headline": say(result.headline, self.wording) if result.headline else "",
            "clearest_biases": shown,
            "plots": plots,
            "are_plots_sampled": len(self.rows.compared) > MAX_POINTS,
            "effect_axis": Axis.around([0, *(bias[end] for bias in shown for end in ("lower", "upper"))]),
        }

    def _plans(self) -> dict[str, Any]:
        means, sheet = self.results.of(rank_systems).means, self.sheet
        widest = float((means["upper"] - means["lower"]).max())
        found = list(plans(self.rows, self.queue, widest, self.wording.width_places))
        command = None
        if found:
            command = next_round_command(sheet.table, sheet.columns, sheet.filled_sheets, found[0].evenly)
        return {"widest": widest, "plans": found, "command": command}


def write_criteria_report(reports: Mapping[str, Report], path: Path) -> None:
    """Write one page on several criteria of one sheet: a grid of systems by criteria, and then each one's audit."""
    first = next(iter(reports.values()))
    means = {criterion: report.record["means"] for criterion, report in reports.items()}
    other_judges = {report.judge_name for report in reports.values()} - {first.judge_name}
    judges = f"{first.judge_name} and {len(other_judges)} more" if other_judges else first.judge_name
    systems = _by_mean_place([report.ranked_systems for report in reports.values()])
    results = {criterion: report.results for criterion, report in reports.items()}
    write_page(
        path,
        CRITERIA_TEMPLATE,
        first.wording.places,
        [*reports, *(name for report in reports.values() for name in report.names())],
        title=f"Audit of {judges} on {first.sheet_name}",
        grid=system_grid(means, systems, first.wording.figure),
        leaders=overview.leaders(results),
        trust=overview.trust(results),
        pages={criterion: report.values() for criterion, report in reports.items()},
    )


def _by_mean_place(rankings: list[list[Any]]) -> list[Any]:
    """Order the systems by their mean place in several rankings of them all."""
    return sorted(rankings[0], key=lambda system: sum(ranking.index(system) for ranking in rankings))


def _judge_ranks(means: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Give each system's rank by the judge within its league, and whether another is level with it."""
    leagues = means["league"].to_numpy() if "league" in means else np.ones(len(means))
    ranks = means["judge"].round(TIE_DECIMALS).groupby(leagues).rank(method="min", ascending=False)
    are_level = pd.DataFrame({"league": leagues, "rank": ranks}).duplicated(keep=False)
    for rank, is_level in zip(ranks, are_level, strict=True):
        yield {"judge_rank": None if np.isnan(rank) else int(rank), "is_level": is_level}


def _clearest_first(bias: dict[str, Any]) -> tuple[int, float]:
    """Keep the found biases first, in their order. The others go by how far their intervals are from zero."""
    if bias["found"]:
        return 0, 0
    if bias["effect"] is None:
        return 2, 0
    return 1, -abs(bias["effect"]) / (bias["upper"] - bias["lower"] or 1)
