"""An audit, or the audits of several criteria, as one HTML page. The templates lay out what is gathered here."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses import Results
from ddbias_llm.auditing.analyses.biases import EFFECT_QUANTILES, Trait, find_biases
from ddbias_llm.auditing.analyses.ranking import rank_slices, rank_systems
from ddbias_llm.auditing.analyses.raters import compare_raters
from ddbias_llm.auditing.analyses.scorecard import NEAR, compare_judges, find_disagreements, list_notes, score_judges
from ddbias_llm.auditing.analyses.trust import ENOUGH_LABELS, judge_correction
from ddbias_llm.auditing.scored import ScoredRows, SheetRows
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.data.tables import Table
from ddbias_llm.findings import Finding
from ddbias_llm.labels.arguments import TypedTable
from ddbias_llm.labels.blind_sheet import NOTES
from ddbias_llm.labels.draw import Queue
from ddbias_llm.learner import Array, Indices
from ddbias_llm.report import tables
from ddbias_llm.report.charts import Axis, Chart, Series
from ddbias_llm.report.commands import next_round_command
from ddbias_llm.report.page import CORRECTIONS_SHOWN, QuotedRow, records, write_page
from ddbias_llm.report.sentences import say
from ddbias_llm.report.wording import Wording, listed

if TYPE_CHECKING:
    from ddbias_llm.auditing.result import Audit, Drift

DISAGREEMENTS_SHOWN = 10
NOTED_ROWS_SHOWN = 50
TRAITS_SHOWN = 14
LEAST_CORRECTION = 0.01  # of the range, for a row to be quoted
LEAST_AXIS = 0.1  # of the range, so that a trifle does not look large
TIE_DECIMALS = 12  # to which the judge's means must agree to share a rank


@dataclass(frozen=True)
class Report:
    """The page on one audit. The templates know it as `page`."""

    audit: "Audit"
    sheet: Sheet
    rows: ScoredRows
    results: Results
    queue: Queue  # of the rows to label next
    wording: Wording
    trust: Finding

    def write(self, path: Path, drift: "Drift | None") -> None:
        title = f"Audit of {self.judge_name} on {self.sheet_name}"
        write_page(path, "audit.html", self.names(), title=title, page=self.values(path), drift=drift)

    @property
    def judge_name(self) -> str:
        return judge_name(self.sheet)

    @property
    def sheet_name(self) -> str:
        return sheet_name(self.sheet, self.wording)

    @property
    def grade(self) -> str:
        """Whether the judge can be trusted: "yes", "partly", "no", or "not yet" if the labels cannot tell."""
        return self.trust.facts.get("grade", "not yet")

    def names(self) -> Iterator[Any]:
        """Yield the user's names that the page may show."""
        yield self.sheet_name
        yield from self.rows.system_names
        yield from self.rows.sheet.rater_names
        yield from self.sheet.columns.unlabelled
        yield from self._means_by_slice

    @cached_property
    def means(self) -> list[dict[str, Any]]:
        """A record for each system, best first, with its rank by the judge."""
        return records(_with_judge_ranks(self.results.of(rank_systems).means))

    @property
    def ranked_systems(self) -> list[Any]:
        return [row["system"] for row in self.means]

    def values(self, path: Path) -> dict[str, Any]:
        """Return what the page at this path shows: the analyses' results, and the charts and tables made of them."""
        return {
            "audit": self.audit,
            "wording": self.wording,
            "say": lambda finding: say(finding, self.wording),
            "settings": self.results.settings,
            "row_count": len(self.sheet),
            "labels": len(self.rows.sheet.labelled),
            "label_range": self.rows.label_range,
            **self._on_systems(),
            **self._on_judges(),
            **self._on_biases(),
            **self._on_next_labels(path),
        }

    def _on_systems(self) -> dict[str, Any]:
        ranking, systems, by_slice = self.results.of(rank_systems), self.ranked_systems, self._means_by_slice
        span = np.ptp(self.rows.layout.figure_range(self.rows.label_range))
        matches = [] if ranking.standings.head_to_head is None else records(ranking.standings.head_to_head)
        weaknesses = self.audit.weaknesses
        return {
            "means": self.means,
            "has_systems": len(systems) > 1,
            "mean_axis": Axis.around(ranking.means[["judge", "lower", "upper"]], LEAST_AXIS * span),
            "duels": tables.duels(matches, systems) if matches else None,
            "slice_ranking": self.results.of(rank_slices),
            "slice_column": self.sheet.columns.by,
            "slice_grid": None
            if weaknesses is None
            else tables.system_grid(by_slice, systems, self.wording.figure, weaknesses),
            "weaknesses": [] if weaknesses is None else weaknesses["sentence"].tolist(),
        }

    @cached_property
    def _means_by_slice(self) -> dict[Any, list[tables.Record]]:
        slices = self.results.of(rank_slices).slices
        by_slice: dict[Any, list[tables.Record]] = defaultdict(list)
        for row in [] if slices is None else records(slices):
            by_slice[row["slice"]].append(row)
        return by_slice

    def _on_judges(self) -> dict[str, Any]:
        scorecard, correction = self.results.of(score_judges), self.results.of(judge_correction)
        return {
            "scorecard": scorecard,
            "measures": tables.scorecard_measures(scorecard.table, self.wording),
            "confusion": tables.in_words(scorecard.tally, self.wording),
            "near": NEAR * np.ptp(self.rows.label_range),
            "judges": self.results.of(compare_judges),
            "raters": self.results.of(compare_raters),
            "correction": correction,
            "baseline_table": tables.baseline_table(correction.judgement, self.wording),
            "has_texts": bool(self.sheet.columns.texts),
            "worst_rows": self._most_wrong(),
            "noted_rows": noted_rows(self.sheet),
            "corrected_rows": self._most_corrected(),
        }

    def _most_wrong(self) -> list[QuotedRow]:
        worst = find_disagreements(self.sheet, self.rows, self.results.of(score_judges).compared, DISAGREEMENTS_SHOWN)
        return [
            quote(self.sheet, position, judge, label)._replace(notes=notes)
            for position, judge, label, notes in worst[["position", "judge", "label", NOTES]].itertuples(index=False)
        ]

    def _most_corrected(self) -> list[QuotedRow]:
        rows = self.rows
        changes = pd.Series(np.abs(rows.corrected - rows.first_pass))
        large = changes[changes >= LEAST_CORRECTION * np.ptp(rows.label_range)]
        return [
            quote(self.sheet, rows.positions[row], rows.first_pass[row], rows.labels[row], rows.corrected[row])
            for row in large.nlargest(CORRECTIONS_SHOWN).index
        ]

    def _on_biases(self) -> dict[str, Any]:
        result = self.results.of(find_biases)
        traits = {trait.name: trait for trait in result.traits}
        biases = sorted(records(result.table), key=_clearest_first)
        for bias in biases:
            bias["trait"] = traits[bias["term"]]
        found = [bias for bias in biases if bias["found"]]
        shown = biases[: max(TRAITS_SHOWN, len(found))]
        return {
            "biases": result,
            "clearest_biases": shown,
            "plots": [(bias, bias_plot(bias["trait"], bias["effect"], self.rows, self.wording)) for bias in found],
            "are_plots_sampled": len(self.rows.compared) > MAX_POINTS,
            "effect_axis": Axis.around([0, *(bias[end] for bias in shown for end in ("lower", "upper"))]),
        }

    def _on_next_labels(self, path: Path) -> dict[str, Any]:
        means, settings = self.results.of(rank_systems).means, self.results.settings
        widest = float((means["upper"] - means["lower"]).max())
        plans = list(labelling_plans(self.rows, self.queue, widest, self.wording.width_places))
        arguments = self.audit.pipeline.get_params(deep=False)
        command = next_round_command(self.sheet, arguments, settings, path, plans[0].evenly) if plans else None
        return {"widest": widest, "plans": plans, "command": command}


def judge_name(sheet: Sheet) -> str:
    scores = sheet.columns.scores
    return f"“{scores[0]}”" if scores else "the model"


def sheet_name(sheet: Sheet, wording: Wording) -> str:
    """Return the name of the sheet's file, or its size if it has none."""
    has_no_file = isinstance(sheet.table, TypedTable) or str(sheet.table.path) == "-"
    return f"a table of {len(sheet):,} {wording.row}s" if has_no_file else sheet.table.path.name


def _with_judge_ranks(means: pd.DataFrame) -> pd.DataFrame:
    """Add each system's rank by the judge within its league, and whether another is level with it."""
    leagues = means["league"].to_numpy() if "league" in means else np.ones(len(means))
    ranks = means["judge"].round(TIE_DECIMALS).groupby(leagues).rank(method="min", ascending=False)
    are_level = pd.DataFrame({"league": leagues, "rank": ranks}).duplicated(keep=False)
    return means.assign(judge_rank=ranks, is_level=are_level)


def _clearest_first(bias: dict[str, Any]) -> tuple[int, float]:
    """Keep the found biases first, in their order. The others go by how far their intervals are from zero."""
    if bias["found"]:
        return 0, 0
    if bias["effect"] is None:
        return 2, 0
    return 1, -abs(bias["effect"]) / (bias["upper"] - bias["lower"] or 1)


def quote(sheet: Sheet, position: int, judge: Any, label: Any, corrected: float | None = None) -> QuotedRow:
    """Quote one of the sheet's rows, with the judge's answer and the label."""
    columns = sheet.columns
    row = Table(sheet.table.path, sheet.table.cells.iloc[[position]])
    captions = {column: column for column in columns.texts.values()}
    if len(captions) == 1:
        captions = dict.fromkeys(captions, "Answer" if columns.context else "")
    texts = [(caption, row.column(column).iloc[0]) for column, caption in captions.items()]
    if columns.context and (question := row.column(columns.context).iloc[0]):
        texts.insert(0, ("Question", question))
    systems = [sheet.system_names[code] for code in sheet.systems[position]] if len(sheet.system_names) > 1 else []
    return QuotedRow(row.cells.index[0], texts, judge, None if pd.isna(label) else label, corrected, systems)


class NotedRows(NamedTuple):
    total: int
    shown: list[QuotedRow]


def noted_rows(sheet: Sheet) -> NotedRows:
    """Quote the first rows on which a rater wrote a note, or that one skipped."""
    notes = list_notes(sheet)
    first = notes[["position", NOTES]].head(NOTED_ROWS_SHOWN).itertuples(index=False)
    return NotedRows(len(notes), [quote(sheet, position, None, None)._replace(notes=text) for position, text in first])


# The plot of a bias.

MAX_POINTS = 300
MAX_CATEGORIES = 3  # A trait with more values is an amount.
JITTER = 0.25  # of a category's width, on either side
HALF_LINE = 0.3  # of a category's width: how far the line reaches where there is only one


class BiasPlot(NamedTuple):
    """The judge's errors against a trait. The chart's last series is the line of the effect."""

    chart: Chart
    categories: Sequence[str]  # that share the width evenly; none for an amount
    ends: Sequence[str]  # of an amount: what the line's ends stand for


def bias_plot(trait: Trait, effect: float, rows: ScoredRows, wording: Wording) -> BiasPlot:
    """Plot the labelled rows, and a line through their middle that rises by the `effect`."""
    values, errors = trait.values[rows.compared], rows.judge_errors[rows.compared]
    subject = say(trait.subject, wording)
    if trait.family in ("overall", "position"):  # Every row has it, so the line is level.
        return _level_plot(f"all {wording.row}s", errors, effect)
    intercept = errors.mean() - effect * values.mean() / trait.span
    if trait.family == "system" and not rows.layout.systems_have_scores:
        # A system's value is 1 where it is second in a pair, and -1 where it is first. Its effect is the mean error
        # in its favour, once the error that all pairs share is taken out.
        in_its_favour = (values * (errors - intercept))[values != 0]
        return _level_plot(f"the error in favour of {subject}, on whichever side they stand", in_its_favour, effect)

    is_category = values.dtype.kind == "i"
    ends = np.array([0, 1]) if is_category else _effect_span(trait)
    line = Series("effect", ends, intercept + effect * ends / trait.span).as_line()
    if is_category:
        return _plot(values, errors, line, categories=["the other rows", subject])
    return _plot(values, errors, line, ends=_end_names(trait, ends, wording))


def _level_plot(name: str, errors: Array, effect: float) -> BiasPlot:
    line = Series("effect", [1 - HALF_LINE, 1 + HALF_LINE], [effect, effect]).as_line()
    return _plot(np.ones(len(errors)), errors, line, categories=[name])


def _plot(
    values: Array, errors: Array, line: Series, categories: Sequence[str] = (), ends: Sequence[str] = ()
) -> BiasPlot:
    rng = np.random.default_rng(0)
    shown = _sample(values, rng)
    jitter = rng.uniform(-JITTER, JITTER, len(shown)) if categories else 0
    chart = Chart.around(Series("points", values[shown] + jitter, errors[shown]), line, from_zero=True)
    if categories:  # They stand at whole numbers, of which the last is 1.
        return BiasPlot(chart._replace(across=Axis(1.5 - len(categories), 1.5)), categories, ends)
    drops = [Series("move", [x, x], [y, chart.up.low]).as_line() for x, y in zip(line.x, line.y, strict=True)]
    return BiasPlot(chart._replace(series=[*drops, *chart.series]), categories, ends)


def _sample(values: Array, rng: np.random.Generator) -> Indices:
    """Choose the rows to show. Each category gets as many, so that a rare one still shows."""
    order = rng.permutation(len(values))
    categories = np.unique(values)
    if len(values) <= MAX_POINTS or len(categories) > MAX_CATEGORIES:
        return order[:MAX_POINTS]
    of_each = MAX_POINTS // len(categories)
    return np.concatenate([order[values[order] == category][:of_each] for category in categories])


def _effect_span(trait: Trait) -> Array:
    """Return the two values of an amount between which its effect is given."""
    low, high = np.quantile(trait.values, EFFECT_QUANTILES)
    return np.array([low, high] if low < high else [trait.values.min(), trait.values.max()])


def _end_names(trait: Trait, ends: Array, wording: Wording) -> Sequence[str]:
    if trait.family == "covariate":
        return [f"{end:z,.0f}" if abs(end) >= 1000 else f"{end:z.3g}" for end in ends]
    return wording.length_ends(ends) if trait.family == "length" else wording.style_ends


# What to label next.

NARROWINGS = (0.75, 0.5, 0.33)  # of the widest interval, for which the labels are counted


class LabellingPlan(NamedTuple):
    """How many more labels it takes to narrow the widest interval to a `width`."""

    width: float
    labels: int  # as `Audit.labels_needed` counts them
    systems: list[tuple[Any, int]]  # how many of those each system gets, most first
    evenly: int  # how many rows `ddbias label` must draw for that

    @property
    def saves_labels(self) -> bool:
        return self.labels < self.evenly


def labelling_plans(rows: ScoredRows, queue: Queue, widest: float, places: int) -> Iterator[LabellingPlan]:
    """Yield a plan for each of a few widths below the `widest`, which are round to so many decimal `places`."""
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
            yield LabellingPlan(width, count, systems, _drawn_evenly(rows.sheet, wanted))
            most_so_far = count


def _drawn_evenly(sheet: SheetRows, wanted: Indices) -> int:
    """Count the rows that `ddbias label`, which evens out the labels, must draw to get the `wanted` numbers."""
    strata = sheet.strata
    sizes = np.bincount(strata)
    labelled = np.bincount(strata[sheet.labelled], minlength=len(sizes))
    further = np.bincount(strata[wanted], minlength=len(sizes))
    level = (labelled + further)[further > 0].max()  # to which every stratum is filled, if it has the rows
    return int((sizes.clip(max=level) - labelled).clip(min=0).sum())


# The page on several criteria.


def write_criteria_report(
    reports: Mapping[str, Report], weaknesses: pd.DataFrame, notes: Sequence[str], path: Path
) -> None:
    """Write one page on several criteria of one sheet: a grid of systems by criteria, and then each one's audit."""
    first = next(iter(reports.values()))
    means = {criterion: report.means for criterion, report in reports.items()}
    other_judges = {report.judge_name for report in reports.values()} - {first.judge_name}
    judges = f"{first.judge_name} and {len(other_judges)} more" if other_judges else first.judge_name
    systems = _by_mean_place([report.ranked_systems for report in reports.values()])
    write_page(
        path,
        "criteria.html",
        [*reports, *(name for report in reports.values() for name in report.names())],
        title=f"Audit of {judges} on {first.sheet_name}",
        grid=tables.system_grid(means, systems, first.wording.figure, weaknesses),
        leaders=_by_answer({criterion: _leader(report) for criterion, report in reports.items()}),
        weaknesses=weaknesses["sentence"].tolist(),
        trust=_trust(reports),
        notes=notes,
        pages={criterion: report.values(path) for criterion, report in reports.items()},
    )


def _by_mean_place(rankings: list[list[Any]]) -> list[Any]:
    """Order the systems by their mean place in several rankings of them all."""
    return sorted(rankings[0], key=lambda system: sum(ranking.index(system) for ranking in rankings))


ON_A_CRITERION = {
    "yes": "It can be trusted",
    "partly": "It needs the labels' correction",
    "no": "It follows the labels too little",
    "not yet": "The labels cannot yet show how far it can be trusted",
}


def _overall_grade(reports: Mapping[str, Report]) -> str:
    grades = {report.grade for report in reports.values()}
    return "yes" if grades == {"yes"} else "partly" if grades & {"yes", "partly"} else "no"


def _trust(reports: Mapping[str, Report]) -> list[str]:
    """Answer for all criteria and then for each. Say which way the judge leans, and where it has other biases."""
    grades = _by_answer({criterion: ON_A_CRITERION[report.grade] for criterion, report in reports.items()})
    results = {criterion: report.results for criterion, report in reports.items()}
    sentences = [" ".join([f"{_overall_grade(reports).capitalize()}.", *grades])]
    sentences += _by_answer({criterion: _leaning(result) for criterion, result in results.items()})
    biased = [criterion for criterion, result in results.items() if _has_other_biases(result)]
    if biased:
        sentences.append(f"It also treats some kinds of answers unevenly on {_criteria(biased, len(results))}.")
    return sentences


def _leader(report: Report) -> str:
    """Say which system is ahead on one criterion, or that this is open. Doubtful labels make it no firm answer."""
    headline = report.results.of(rank_systems).headline
    leaders = headline.facts.get("leaders", [headline])
    clear = [leader.facts["system"] for leader in leaders if _is_clear(leader)]
    if not clear:
        return "The labels cannot yet tell which is best"
    is_firm = report.rows.has_typical_labels and len(report.rows.sheet.labelled) >= ENOUGH_LABELS
    opening = "" if is_firm else "By few or picked labels, "
    if len(clear) > 1:
        return f"{opening}{listed(clear)} {'are' if is_firm else 'seem'} each ahead in their own league"
    where = "in its own league" if len(leaders) > 1 or headline.facts["league"] else "of every other system"
    return f"{opening}{clear[0]} {'is' if is_firm else 'seems'} ahead {where}"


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
    return bool(biases.table["found"].sum() > biases.is_leaning)


def _by_answer(answers: Mapping[str, str]) -> list[str]:
    """Give each of the criteria's answers once, with the criteria for which it holds."""
    criteria = defaultdict(list)
    for criterion, answer in answers.items():
        criteria[answer].append(criterion)
    return [f"{answer} on {_criteria(names, len(answers))}." for answer, names in criteria.items()]


def _criteria(names: list[str], count: int) -> str:
    return f"all {count} criteria" if len(names) == count > 2 else listed(names)
