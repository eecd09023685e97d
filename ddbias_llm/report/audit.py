"""An audit, or the audits of several criteria, as one HTML page. This gathers the values for `templates/`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses import Results
from ddbias_llm.auditing.analyses.biases import find_biases
from ddbias_llm.auditing.analyses.ranking import rank_slices, rank_systems
from ddbias_llm.auditing.analyses.raters import compare_raters
from ddbias_llm.auditing.analyses.scorecard import Compared, find_disagreements, score_judges
from ddbias_llm.auditing.analyses.trust import judge_correction
from ddbias_llm.auditing.scored import ScoredRows, SheetRows
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.data.tables import Table
from ddbias_llm.findings import Finding
from ddbias_llm.labels.arguments import TypedTable
from ddbias_llm.labels.blind_sheet import NOTES
from ddbias_llm.labels.draw import Queue
from ddbias_llm.learner import Indices
from ddbias_llm.report.charts import MAX_POINTS, bias_plot, confusion_table, duels, score_table, system_grid
from ddbias_llm.report.commands import next_round_command
from ddbias_llm.report.page import Axis, write_page
from ddbias_llm.report.sentences import listed, say
from ddbias_llm.report.text import Drift
from ddbias_llm.report.wording import Wording

# The opening of a page on several criteria: each answer is given once, with the criteria for which it holds.


def leaders(results: Mapping[str, Results]) -> list[str]:
    """Say which system is ahead on which criteria, and where that is open."""
    return _by_answer({criterion: _leader(result) for criterion, result in results.items()})


def trust(results: Mapping[str, Results]) -> list[str]:
    """Say which way the judge leans on which criteria, and where it has other biases."""
    sentences = _by_answer({criterion: _leaning(result) for criterion, result in results.items()})
    biased = [criterion for criterion, result in results.items() if _has_other_biases(result)]
    if biased:
        sentences.append(f"It also treats some kinds of answers unevenly on {_criteria(biased, len(results))}.")
    return sentences


def _leader(results: Results) -> str:
    headline = results.of(rank_systems).headline
    assert headline
    leaders = headline.facts.get("leaders", [headline])
    clear = [leader.facts["system"] for leader in leaders if _is_clear(leader)]
    if not clear:
        return "The labels cannot yet tell which is best"
    if len(clear) > 1:
        return f"{listed(clear)} are each ahead in their own league"
    if len(leaders) > 1 or headline.facts["league"]:
        return f"{clear[0]} is ahead in its own league"
    return f"{clear[0]} is ahead of every other system"


def _is_clear(leader: Finding) -> bool:
    return leader.code == "leader" and not leader.facts["rivals"] and not leader.facts["unlabelled_above"]


def _leaning(results: Results) -> str:
    biases = results.of(find_biases)
    if not biases.is_leaning:
        return "The labels do not show that the judge leans one way"
    is_above = biases.leaning.facts["effect"] > 0
    if biases.leaning.code == "leniency found":
        return f"The judge is too {'lenient' if is_above else 'harsh'}"
    return f"The judge favours the {'second' if is_above else 'first'} answer of a pair"


def _has_other_biases(results: Results) -> bool:
    biases = results.of(find_biases)
    return bool(biases.attributes["biases"]["found"].sum() > biases.is_leaning)


def _by_answer(answers: Mapping[str, str]) -> list[str]:
    criteria = defaultdict(list)
    for criterion, answer in answers.items():
        criteria[answer].append(criterion)
    return [f"{answer} on {_criteria(names, len(answers))}." for answer, names in criteria.items()]


def _criteria(names: list[str], count: int) -> str:
    return f"all {count} criteria" if len(names) == count > 2 else listed(names)


# The rows that a page quotes: those that the judge got most wrong, and those that are corrected most.

DISAGREEMENTS_SHOWN = 10
CORRECTIONS_SHOWN = 5
LEAST_CORRECTION = 0.01  # of the range


class QuotedRow(NamedTuple):
    name: Any
    systems: Sequence[Any]
    context: str | None
    texts: Sequence[tuple[str, str]]  # each under its caption
    judge: float
    label: float | None
    corrected: float | None = None
    notes: str = ""


def most_wrong(sheet: Sheet, rows: ScoredRows, compared: Compared) -> list[QuotedRow]:
    worst = find_disagreements(sheet, rows, compared, DISAGREEMENTS_SHOWN)
    return [
        _quote(sheet, position, judge, label)._replace(notes=notes)
        for position, judge, label, notes in worst[["position", "judge", "label", NOTES]].itertuples(index=False)
    ]


def most_corrected(sheet: Sheet, rows: ScoredRows) -> list[QuotedRow]:
    changes = pd.Series(np.abs(rows.corrected - rows.first_pass))
    large = changes[changes >= LEAST_CORRECTION * np.ptp(rows.label_range)]
    return [
        _quote(sheet, rows.positions[row], rows.first_pass[row], rows.labels[row])._replace(
            corrected=rows.corrected[row]
        )
        for row in large.nlargest(CORRECTIONS_SHOWN).index
    ]


def _quote(sheet: Sheet, position: int, judge: float, label: float) -> QuotedRow:
    columns = sheet.columns
    row = Table(sheet.table.path, sheet.table.cells.iloc[[position]])
    texts = {column: row.column(column).iloc[0] for column in columns.texts.values()}
    is_one_text = len(texts) == 1
    only_caption = "Answer" if columns.context else ""
    return QuotedRow(
        name=row.cells.index[0],
        systems=[sheet.system_names[code] for code in sheet.systems[position]] if len(sheet.system_names) > 1 else [],
        context=row.column(columns.context).iloc[0] if columns.context else None,
        texts=[(only_caption if is_one_text else column, text) for column, text in texts.items()],
        judge=judge,
        label=None if np.isnan(label) else label,
    )


# How many more labels would narrow an audit's intervals, for the page's section on what to label next.

NARROWINGS = (0.75, 0.5, 0.33)  # of the widest interval, for which the labels are counted


class Plan(NamedTuple):
    width: float
    labels: int  # as `Audit.labels_needed` counts them
    systems: list[tuple[Any, int]]  # how many of those each system gets, most first
    evenly: int  # how many rows `ddbias label` must draw for that


def plans(rows: ScoredRows, queue: Queue, widest: float, places: int) -> Iterator[Plan]:
    """Give a plan for each of a few widths below the `widest`, which are round to so many decimal `places`."""
    most_so_far = 0
    for share in NARROWINGS:
        width = round(share * widest, places)
        count = queue.count_above(width)
        if 0 < width < round(widest, places) and count > most_so_far:
            wanted = queue.rows[:count]
            by_system = pd.Series(rows.sheet.systems[wanted].ravel()).value_counts()
            systems = [
                (rows.system_names[code], labels) for code, labels in zip(by_system.index, by_system, strict=True)
            ]
            yield Plan(width, count, systems, _drawn_evenly(rows.sheet, wanted))
            most_so_far = count


def _drawn_evenly(sheet: SheetRows, wanted: Indices) -> int:
    """Count the rows that `ddbias label`, which evens out the labels, must draw to get the `wanted` numbers."""
    strata = sheet.strata
    sizes = np.bincount(strata)
    labelled = np.bincount(strata[sheet.labelled], minlength=len(sizes))
    further = np.bincount(strata[wanted], minlength=len(sizes))
    level = (labelled + further)[further > 0].max()  # to which every stratum is filled, if it has the rows
    return int((sizes.clip(max=level) - labelled).clip(min=0).sum())


AUDIT_TEMPLATE = "audit.html"
CRITERIA_TEMPLATE = "criteria.html"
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
        leaders=leaders(results),
        trust=trust(results),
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
