"""`audit`, which ranks the systems in a sheet of judged rows and names the judge's biases, and its result."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, overload

import pandas as pd

from ddbias_llm.auditing.analyses import Results
from ddbias_llm.auditing.analyses.biases import find_biases
from ddbias_llm.auditing.analyses.decision import Evidence
from ddbias_llm.auditing.analyses.drift import find_drift
from ddbias_llm.auditing.analyses.ranking import rank_slices, rank_systems
from ddbias_llm.auditing.analyses.raters import RaterAgreement, compare_raters
from ddbias_llm.auditing.analyses.regression import Outcomes, regress_on
from ddbias_llm.auditing.analyses.scorecard import (
    compare_judges,
    find_disagreements,
    find_threshold,
    list_notes,
    score_judges,
    with_notes,
)
from ddbias_llm.auditing.analyses.trust import assess_trust, judge_correction
from ddbias_llm.auditing.class_result import ClassAudit
from ddbias_llm.auditing.comparison import Comparison
from ddbias_llm.auditing.scored import Settings
from ddbias_llm.auditing.scoring import ClassJudge, FittedJudge, Judge, Scoring
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.correction.verdict import Verdict
from ddbias_llm.data.tables import Table
from ddbias_llm.errors import InputError, warn
from ddbias_llm.findings import Finding
from ddbias_llm.labels.arguments import Names, as_filled_sheets, as_table, chosen_raters
from ddbias_llm.labels.columns import SheetColumns, warn_of_lookalikes
from ddbias_llm.labels.draw import Queue
from ddbias_llm.learner import Indices
from ddbias_llm.report import audit as page
from ddbias_llm.report import text as plain
from ddbias_llm.report.latex import PaperTable
from ddbias_llm.report.sentences import say
from ddbias_llm.report.wording import Wording, wording_for

DISAGREEMENTS_IN_JSON = 10
# The properties of an `Audit` that `to_dict` gives as they are.
JSON_FIELDS = (
    "notes", "means", "differences", "leaders", "head_to_head", "slices", "reversals", "weaknesses", "biases",
    "scorecard", "confusion", "judges", "best_judge", "judges_sentence", "verdict", "does_harm", "sentence",
    "agreement", "raters", "rater_notes", "trust", "order", "disagreeing_runs",
)  # fmt: skip


@overload
def audit(table: Any, *, classes: None = None, **arguments: Any) -> "Audit": ...
@overload
def audit(table: Any, *, classes: Sequence[Any] | Mapping[Any, str], **arguments: Any) -> ClassAudit: ...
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
    classes: Sequence[Any] | Mapping[Any, str] | None = None,
    label_range: tuple[float, float] | None = None,
    model: Any = None,
    instruction: str | None = None,
    template: str | None = None,
    step: float | None = None,
    score_pattern: str | None = None,
    embedder: Any = None,
    level: float = 0.9,
    seed: int = 0,
    **options: Any,
) -> "Audit | ClassAudit":
    """Rank the systems in a sheet of judged rows, and name the judge's biases. The arguments name its columns.

    Parameters
    ----------
    table
        A DataFrame or a file's path.
    text
        The judged text. For pairs, two columns: a high score favours the second. `text=None` audits scores or votes
        that have no texts, and then no bias of length or style is tested.
    system
        Which system wrote the text, or for pairs two columns. There may be 200 systems. The columns "system",
        "context" and "group" are used without being named; a name of "" leaves one out.
    label
        Empty in most rows. The labels are taken as a random draw within each system, or within bands of the
        score where they look picked by it. Several raters are averaged.
    score
        The judge's scores or replies, by default "judge"; or several judges', the audited one first. Without it, a
        `model` is the judge.
    context
        What each text answers or summarises.
    group
        What marks related rows, such as the question's id.
    covariates
        Numbers or categories by which the judge may be biased. It is tested for a bias by each.
    labels
        Blind sheets from `draw_labels` or `ddbias label` that people have filled in: a path, a DataFrame, or a list.
    rater
        Who gave each label, where the labels of several people are in one column.
    over
        With "questions", the intervals allow for other questions like the sheet's. With "sheet", they are for its rows.
    by
        A column of slices, such as customers or languages, within each of which the systems are ranked too. There may
        be 200 slices, and 2,000 slices times systems.
    level
        The probability with which each interval holds.
    scale
        The lowest and the highest score that the judge may give.
    choices
        In place of a scale, the judge's answers in words. Those of a list count 0, 1, 2 and so on.
    label_range
        The labels' range, if it is not the scale.
    step
        The spacing of the numbers that a `model` may write.
    classes
        In place of a scale, answers that have no order, such as topics. The result is then a `ClassAudit`, which has
        each class's share. `score` may then also name a column of probabilities for each class, under its name.
    score_pattern
        A regular expression that finds the score in a judge's written reply.
    model
        A language model that judges the texts, as for `DDbiasPipeline`.
    instruction
        That model's prompt, as a request that goes through its chat template.
    template
        In place of an instruction, its prompt as literal text with fields such as `{text}`.
    embedder
        A sentence encoder, by which the correction tells like texts.
    seed
        The seed of the random draws.
    options
        Further arguments of `DDbiasPipeline`, such as the `device` on which a `model` runs.

    Examples
    --------
    This judge is one point too generous, and half of the rows have a label.

    >>> import pandas as pd
    >>> from ddbias_llm import audit
    >>> sheet = pd.DataFrame({"system": ["old", "new"] * 30, "label": [2, 3, 3, 4, 1, 3] * 10})
    >>> sheet["judge"] = sheet["label"] + 1
    >>> sheet.loc[30:, "label"] = None
    >>> result = audit(sheet, text=None, scale=(1, 5))
    >>> result.means[["judge", "mean"]].round(1).to_dict("index")
    {'new': {'judge': 4.3, 'mean': 3.3}, 'old': {'judge': 3.0, 'mean': 2.0}}
    """
    settings = Settings(level, seed, over)
    options.update(scale=scale, choices=choices, label_range=label_range, step=step, score_pattern=score_pattern)
    options.update(instruction=instruction, template=template, embedder=embedder, seed=seed)
    judge = Judge(model, **options) if classes is None else ClassJudge(model, classes=classes, **options)
    about_labels: dict[str, Any] = {"chosen_raters": chosen_raters(label), "rater": rater}
    columns = judge.columns(
        text, score, system, context=context, group=group, covariates=covariates, by=by, **about_labels
    )
    filled_sheets = as_filled_sheets(labels)
    table = as_table(table, columns.needed(has_filled_sheets=bool(filled_sheets)))
    return audit_table(judge, table, columns, filled_sheets, settings)


def audit_table(
    judge: Judge | ClassJudge, table: Table, columns: SheetColumns, filled_sheets: Sequence[Table], settings: Settings
) -> "Audit | ClassAudit":
    """Audit a table whose columns are known, and warn of what the result's notes say."""
    sheet = Sheet.of(table, columns.with_usual_columns([table]), judge.label_reader, filled_sheets, judge.score_reader)
    result: Audit | ClassAudit
    if isinstance(judge, ClassJudge):
        result = ClassAudit(judge.classify(sheet, settings), settings)
    else:
        fitted = judge.fit(sheet)
        result = Audit(fitted, fitted.score(sheet, settings.level), settings)
    for note in result.notes:
        warn(note)
    return result


@dataclass(frozen=True)
class Drift:
    """Whether a later sheet is so unlike the audited one that the fit needs new labels."""

    drifted: bool
    sentence: str

    def __str__(self) -> str:
        return self.sentence


@dataclass(frozen=True)
class Threshold:
    """Rows with a score of `value` or more pass. The `precision` and the `recall` are those on the labels."""

    value: float
    precision: float
    recall: float
    reached: bool  # whether those figures reach the aim
    sentence: str

    def __str__(self) -> str:
        return self.sentence


class Agreement(RaterAgreement):
    """How far two ratings of one row differ, as a caller gets it."""

    def sentence(self, places: int) -> str:
        """Say it in words, with so many decimal places."""
        return say(self.finding, Wording(places))


class Audit:
    """What `audit` found. Print it for a summary. Figures are in the labels' units, or win rates for pairs.

    Only `audit` makes one. Each analysis runs when one of its properties is first read.

    Attributes
    ----------
    pipeline
        The fit that corrects the scores, for use on later rows. It takes the system as a covariate.

    Examples
    --------
    >>> import pandas as pd
    >>> from ddbias_llm import audit
    >>> sheet = pd.DataFrame({"system": ["old", "new"] * 30, "label": [2, 3, 3, 4, 1, 3] * 10})
    >>> sheet["judge"] = sheet["label"] + 1
    >>> sheet.loc[30:, "label"] = None
    >>> result = audit(sheet, text=None, scale=(1, 5))
    >>> list(result.means.index), bool(result.biases.loc["overall", "found"])
    (['new', 'old'], True)
    >>> result.compare(baseline="old", candidate="new").decision
    'pass'
    """

    def __init__(self, judge: FittedJudge, scoring: Scoring, settings: Settings) -> None:
        self.pipeline = judge.pipeline
        self._judge, self._sheet, self._settings = judge, judge.sheet, settings
        self._details, self._scored = scoring
        self._results = Results(self._scored, settings)
        self._wording = wording_for(self._scored.layout, self._scored.label_range, judge.label_reader.words)

    @property
    def summary(self) -> list[str]:
        """The answer in three parts: the systems, the judge and the correction."""
        biases = self._results.of(find_biases)
        return [
            (f"{self.trust} " if result is biases else "") + say(result.headline, self._wording)
            for result in self._results
            if result.headline
        ]

    @cached_property
    def notes(self) -> list[str]:
        """What to bear in mind when reading the figures."""
        notes = [*self._sheet.ratings.notes, *(note for result in self._results for note in result.notes)]
        return [say(note, self._wording) for note in notes]

    @property
    def order(self) -> str:
        """For a list of three or more `choices`, the order that was assumed, in words. It is empty otherwise."""
        return self.pipeline.prompt_settings().order_remark

    # The systems

    @property
    def means(self) -> pd.DataFrame:
        """A row for each system, best first.

        It has the system's `rows`, how many are `labelled`, the `judge`'s mean, the label's `mean` between `lower` and
        `upper`, and its `best_rank` and `worst_rank`. For pairs, it also has its Elo `rating`, between `rating_lower`
        and `rating_upper`. Rows in which further judges stand in count in the `mean`, but not in the `judge`'s.
        """
        return self._results.of(rank_systems).means

    @property
    def differences(self) -> pd.DataFrame:
        """For each two systems, the mean of `a` less that of `b`: the `difference`, between `lower` and `upper`."""
        return self._results.of(rank_systems).differences

    @cached_property
    def leaders(self) -> pd.DataFrame | None:
        """For pairs whose systems form leagues that never meet, each league's leading `system` and a `sentence`."""
        leaders = self._results.of(rank_systems).leaders
        return None if leaders is None else self._with_sentences(leaders)

    @property
    def head_to_head(self) -> pd.DataFrame | None:
        """For pairs, the `votes` and `win_rate` of each system `a` against each `b` that it met."""
        return self._results.of(rank_systems).standings.head_to_head

    @property
    def slices(self) -> pd.DataFrame | None:
        """With `by`, the `means` of each system in each slice."""
        return self._results.of(rank_slices).slices

    @cached_property
    def reversals(self) -> pd.DataFrame | None:
        """With `by`, each slice in which a system `a` is clearly ahead of a system `b` that beats it overall."""
        reversals = self._results.of(rank_slices).reversals
        return None if reversals is None else self._with_sentences(reversals)

    @cached_property
    def weaknesses(self) -> pd.DataFrame | None:
        """With `by`, each `slice` in which a `system` has a `mean` that is much and clearly lower than `elsewhere`."""
        weaknesses = self._results.of(rank_slices).weaknesses
        return None if weaknesses is None else self._with_sentences(weaknesses)

    # The judges

    @cached_property
    def trust(self) -> str:
        """Whether the judge can be trusted: "Yes", "Partly" or "No", and why. The summary's second part opens so."""
        return say(self._trust, self._wording)

    @cached_property
    def biases(self) -> pd.DataFrame:
        """For each term, the `effect` by which the judge overrates, its interval and a `sentence`.

        `found` says whether the effect is beyond chance in spite of the number of terms. The first term is the
        "overall" leniency, or for pairs the "position".
        """
        return self._with_sentences(self._results.of(find_biases).table)

    @property
    def scorecard(self) -> pd.DataFrame:
        """For each judge and for the "corrected" scores, the `offset`, `error` and `correlation`.

        Those are its mean less the labels', its mean absolute error, and Pearson's correlation. The corrected scores
        are held out. A further judge on another scale has only its correlation.

        Two-valued labels add the `accuracy`, Cohen's `kappa`, the `tpr` and the `tnr`. The last two are the shares of
        the passing rows that the judge passes, and of the failing ones that it fails. A score above the middle of the
        scale is a pass. Each measure lies between `NAME_lower` and `NAME_upper`, and is NaN if it cannot be measured.
        """
        return self._results.of(score_judges).table

    @property
    def confusion(self) -> pd.DataFrame:
        """The labelled rows, counted by the first judge's answer and by the label. Over 11 values go into 5 bins."""
        return self._results.of(score_judges).confusion

    @cached_property
    def disagreements(self) -> pd.DataFrame:
        """The labelled rows in which the first judge is off, worst first, under the table's own index.

        Each has the `judge`'s score, the `label`, their signed `error`, its `position`, its texts and the `notes`.
        """
        return self._disagreements(limit=None)

    @property
    def disagreeing_runs(self) -> pd.DataFrame:
        """The answers on which the judge's runs disagree, the worst first, with their `rows`, `scores` and `spread`."""
        return self._sheet.disagreeing_runs

    @property
    def judges(self) -> pd.DataFrame:
        """Each judge's `error` after recalibration and its `difference` from the least, also for all "combined"."""
        return self._results.of(compare_judges).table

    @property
    def best_judge(self) -> str | None:
        """The name of the best of several judges, if the labels can tell."""
        return self._results.of(compare_judges).best_judge

    @property
    def judges_sentence(self) -> str | None:
        """With several judges, their comparison in words."""
        finding = self._results.of(compare_judges).finding
        return None if finding is None else say(finding, self._wording)

    # The raters

    @property
    def raters(self) -> pd.DataFrame:
        """Each rater's `labels`, `offset` and agreement with the others, and whether they are `suspect`.

        The offset, between `offset_lower` and `offset_upper`, says how much more lenient they are than the average
        rater, or in pairs how much more they favour the second answer. `shared` counts their rows that another rater
        labelled too, and `difference` and `correlation` set them against the others' mean on those.
        """
        return self._results.of(compare_raters).table

    @cached_property
    def rater_notes(self) -> pd.DataFrame:
        """The rows on which a rater wrote a note or that one skipped: their `position`, texts and `notes`."""
        return self._sheet.with_users_positions(list_notes(self._sheet))

    @property
    def agreement(self) -> Agreement | None:
        """With several ratings of a row, their mean `difference` and the `floor` that it sets to the error."""
        agreement = self._results.of(compare_raters).agreement
        return None if agreement is None else Agreement(**vars(agreement))

    # The correction of single scores

    @property
    def verdict(self) -> Verdict:
        """Whether correcting single scores helps, as `DDbiasPipeline.evaluate` says it."""
        return self._results.of(judge_correction).verdict

    @property
    def does_harm(self) -> bool:
        """Whether correcting single scores clearly raises their error. The `verdict` is then "does not help"."""
        return self.verdict == "does not help" and self._results.of(judge_correction).judgement.does_harm

    @property
    def sentence(self) -> str:
        """The `verdict` in words, with its figures."""
        return say(self._results.of(judge_correction).finding, self._wording)

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The table with the columns of `predict_details`, and with the labels from other files filled in.

        A column that has one of the new names gets `_before` added.
        """
        sheet = self._sheet
        labels = {sheet.columns.raters[0]: sheet.labels} if sheet.has_joined_labels else {}
        return sheet.with_results(with_notes(self._details, sheet), labels)

    # Further questions

    def threshold(self, *, precision: float | None = None, recall: float | None = None) -> Threshold:
        """For two-valued labels, find the judge's score from which rows should pass to reach a precision or a recall.

        If no score reaches the aim, the nearest is given, `reached` is false, and the `sentence` says so.
        """
        cutoff, finding = find_threshold(self._scored, self._settings, precision, recall)
        figures = cutoff.value, cutoff.precision.value, cutoff.recall.value
        return Threshold(*figures, reached=cutoff.reach != "missed", sentence=say(finding, self._wording))

    def compare(self, baseline: Any, candidate: Any, margin: float | None = None) -> Comparison:
        """Decide whether the candidate is at most `margin` worse than the baseline (by default 5% of the range)."""
        about = self._sheet.ratings.notes_for_a_decision, self.order, self._sheet
        return Comparison(Evidence.of(self._scored), self._settings, baseline, candidate, margin, *about)

    def regress(self, columns: Names, *, link: str = "identity") -> pd.DataFrame:
        """Regress the label on some columns over all rows. Returns each `coefficient`, between `lower` and `upper`.

        For two-valued labels, `link="logit"` gives the higher one's log odds, with a `standard_error` and a `p_value`.
        An intercept is added, and each category is set against its first level. A coefficient that the labelled rows
        cannot determine has infinite bounds. The table's `to_latex()` is fit for a paper.
        """
        outcomes = Outcomes.of_scores(self._scored, link)
        return PaperTable(regress_on(self._sheet.table, columns, outcomes, self._settings.level, link))

    def labels_needed(self, width: float = 0.2) -> int:
        """Estimate how many more labels, chosen by `to_label`, make every mean's interval at most so wide.

        That many are enough in about four cases of five.
        """
        if not (isinstance(width, Real) and width > 0):
            raise InputError(f"width={width!r} must be a number above zero, in the units of the means.")
        if (self.means["upper"] - self.means["lower"]).max() <= width:
            return 0
        count = self._queue.count_above(width)
        if count == len(self._queue.rows) and self._settings.allows_for_other_questions:
            warn(f"Even with every row labelled, a width of {width:g} may need more questions than the sheet has.")
        return count

    def to_label(self, k: int = 30) -> Indices:
        """Return the positions of `k` rows to label next: random ones, of the systems whose intervals are widest."""
        return self._sheet.runs.firsts[self._queue.draw(k)]

    def drift(self, table: Any) -> Drift:
        """Say whether a later sheet with the same columns has `drifted` so far that the fit needs new labels."""
        columns = self._sheet.columns
        later = Sheet.of(
            as_table(table, columns.unlabelled), columns, self._judge.label_reader, (), self._judge.score_reader
        )
        warn_of_lookalikes(self._sheet.system_names, later.system_names)
        result = find_drift(self._scored, self._settings, self._judge.score(later, level=None).rows)
        return Drift(result.drifted, say(result.finding, self._wording))

    # Output

    def to_dict(self) -> dict[str, Any]:
        """Return the properties other than `rows` in JSON's types. Each table is a list of records.

        Of the `disagreements` it has the worst few, without their index.
        """
        worst = self._disagreements(DISAGREEMENTS_IN_JSON).reset_index(drop=True)
        about = {"summary": self.summary, "level": self._settings.level, "labels": len(self._scored.sheet.labelled)}
        return plain.as_json(about | {name: getattr(self, name) for name in JSON_FIELDS} | {"disagreements": worst})

    def save_report(self, path: str | os.PathLike[str], *, drift: Drift | None = None) -> None:
        """Write one self-contained HTML page, with a later sheet's `drift` if given. It quotes some of the texts."""
        self._report().write(Path(path), drift)

    def __str__(self) -> str:
        remarks = [say(remark, self._wording) for result in self._results for remark in result.remarks]
        remarks += filter(None, [self.order])
        tables = [table for table in (self.means, self.slices) if table is not None]
        return plain.audit_as_text(self.summary, tables, remarks, self.notes, self._settings.level, self._wording)

    __repr__ = __str__

    def _report(self) -> page.Report:
        return page.Report(self, self._sheet, self._scored, self._results, self._queue, self._wording, self._trust)

    def _disagreements(self, limit: int | None) -> pd.DataFrame:
        return self._sheet.with_users_positions(
            find_disagreements(self._sheet, self._scored, self._results.of(score_judges).compared, limit)
        )

    def _with_sentences(self, table: pd.DataFrame) -> pd.DataFrame:
        """Replace a table's column `finding` by a column `sentence`."""
        sentences = table["finding"].map(lambda finding: say(finding, self._wording))
        return table.assign(sentence=sentences).drop(columns="finding")

    @cached_property
    def _trust(self) -> Finding:
        scorecard, biases = self._results.of(score_judges), self._results.of(find_biases)
        return assess_trust(self._scored, scorecard, biases, self._results.of(rank_systems).standings)

    @property
    def _queue(self) -> Queue:
        return self._results.of(rank_systems).standings.queue
