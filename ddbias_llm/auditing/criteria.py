"""`audit_criteria`: an audit for each criterion on which the rows of one sheet were judged."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ddbias_llm.auditing.analyses.ranking import find_weaknesses
from ddbias_llm.auditing.analyses.scorecard import with_notes
from ddbias_llm.auditing.result import Audit
from ddbias_llm.auditing.scored import ScoredRows, Settings
from ddbias_llm.auditing.scoring import Judge
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.data.tables import Table
from ddbias_llm.errors import InputError, warn
from ddbias_llm.labels.arguments import Names, as_filled_sheets, as_table
from ddbias_llm.labels.columns import NO_CRITERIA, SheetColumns
from ddbias_llm.labels.criteria import CriteriaArgument, Criterion, as_criteria, check_filled
from ddbias_llm.report import audit as page
from ddbias_llm.report import text as plain

# The arguments of `audit` for which each criterion has its own.
PER_CRITERION = ("score", "label")


def audit_criteria(
    table: Any,
    criteria: CriteriaArgument,
    *,
    text: Names | None = "text",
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
    instruction: str | None = None,
    template: str | None = None,
    step: float | None = None,
    score_pattern: str | None = None,
    embedder: Any = None,
    level: float = 0.9,
    seed: int = 0,
    **options: Any,
) -> "CriteriaAudit":
    """Audit a judge on several criteria at once. Returns a mapping from each criterion's name to its `Audit`.

    The scores on the other criteria help to estimate each criterion's means, as far as its labels bear them out.
    The arguments that are not listed here are those of `audit`.

    Parameters
    ----------
    criteria
        For each name, its columns `(score, label)`. Either may be a list: of judges with the audited one first, or
        of raters. All criteria have the same scale.
    labels
        Filled blind sheets with a column for each criterion, as `draw_labels(criteria=...)` makes them.

    Examples
    --------
    >>> import pandas as pd
    >>> from ddbias_llm import audit_criteria
    >>> sheet = pd.DataFrame({"system": ["old", "new"] * 30, "tone": [2, 3, 3, 4, 1, 3] * 10})
    >>> sheet["facts"] = 5 - sheet["tone"]
    >>> sheet[["judge_tone", "judge_facts"]] = sheet[["tone", "facts"]] + 1
    >>> sheet.loc[30:, ["tone", "facts"]] = None
    >>> criteria = {"tone": ("judge_tone", "tone"), "facts": ("judge_facts", "facts")}
    >>> result = audit_criteria(sheet, criteria, text=None, scale=(1, 5))
    >>> {criterion: found.means.index[0] for criterion, found in result.items()}
    {'tone': 'new', 'facts': 'old'}
    """
    if misplaced := [name for name in PER_CRITERION if name in options]:
        raise InputError(f"audit_criteria takes no {misplaced[0]}; name each criterion's (score, label) in criteria.")
    if options.pop("classes", None) is not None:
        raise InputError(NO_CRITERIA)
    settings = Settings(level, seed, over)
    options.update(scale=scale, choices=choices, label_range=label_range, step=step, score_pattern=score_pattern)
    options.update(instruction=instruction, template=template, embedder=embedder, seed=seed)
    new_judge = partial(Judge, model, **options)
    shared = {"text": text, "system": system, "context": context, "group": group, "covariates": covariates}
    plans = plan_audits(as_criteria(criteria), new_judge, **shared, rater=rater, by=by)
    filled_sheets = as_filled_sheets(labels)
    table = as_table(table, needed_columns(plans, has_filled_sheets=bool(filled_sheets)))
    return audit_plans(plans, table, filled_sheets, settings)


class CriteriaAudit(Mapping[str, Audit]):
    """What `audit_criteria` found: each criterion's `Audit`, under its name. Print it for a grid and a summary."""

    def __init__(self, audits: Mapping[str, Audit], settings: Settings) -> None:
        self._audits, self._settings = dict(audits), settings

    def __getitem__(self, name: str) -> Audit:
        return self._audits[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._audits)

    def __len__(self) -> int:
        return len(self._audits)

    @property
    def means(self) -> pd.DataFrame:
        """Every audit's `means`, indexed by criterion and system."""
        return pd.concat({name: audit.means for name, audit in self.items()}, names=["criterion", "system"])

    @property
    def weaknesses(self) -> pd.DataFrame:
        """Each `criterion` on which a `system` has a `mean` that is much and clearly lower than `elsewhere`."""
        return self._first._with_sentences(find_weaknesses(self.means, self._first._scored, self._settings))

    @property
    def notes(self) -> list[str]:
        """What to bear in mind. A note that does not hold for all criteria names those for which it does."""
        return _each_once({name: audit.notes for name, audit in self.items()})

    @property
    def rows(self) -> pd.DataFrame:
        """The table with each criterion's labels and corrected scores, such as `coherence_prediction`.

        Labels from other files are filled in. A column that has one of the new names gets `_before` added.
        """
        joined = [audit._sheet for audit in self.values() if audit._sheet.has_joined_labels]
        labels = {sheet.columns.raters[0]: sheet.labels for sheet in joined if len(sheet.columns.raters) == 1}
        details = pd.concat([audit._details.add_prefix(f"{name}_") for name, audit in self.items()], axis=1)
        return self._first._sheet.with_results(with_notes(details, self._first._sheet), labels)

    def to_dict(self) -> dict[str, Any]:
        """Return the `level` and the properties other than `rows`, and under `criteria` each audit's `to_dict()`."""
        tables = {"means": self.means, "weaknesses": self.weaknesses}
        about = plain.as_json({"level": self._settings.level, "notes": self.notes, **tables})
        return about | {"criteria": {name: audit.to_dict() for name, audit in self.items()}}

    def save_report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page on all criteria. It quotes some of the texts."""
        reports = {name: audit._report() for name, audit in self.items()}
        page.write_criteria_report(reports, self.weaknesses, self.notes, Path(path))

    def __str__(self) -> str:
        summaries = {name: audit.summary for name, audit in self.items()}
        notes = list(filter(None, [*self.weaknesses["sentence"], self._first.order, *self.notes]))
        return plain.grid_as_text(self.means, summaries, notes, self._settings.level, self._first._wording)

    __repr__ = __str__

    @property
    def _first(self) -> Audit:
        """One of the audits, for the table and the wording that all of them share."""
        return next(iter(self.values()))


class CriterionSetup(NamedTuple):
    """A criterion with its judge and its columns, before the sheet is read."""

    criterion: Criterion
    judge: Judge
    columns: SheetColumns


def plan_audits(criteria: Sequence[Criterion], new_judge: Callable[[], Judge], **shared: Any) -> list[CriterionSetup]:
    """Give each criterion a judge of its own. The `shared` arguments are those of `Judge.columns`."""
    plans = []
    for criterion in criteria:
        judge = new_judge()
        columns = judge.columns(score=criterion.scores, chosen_raters=criterion.labels, **shared)
        plans.append(CriterionSetup(criterion, judge, replace(columns, criteria=criteria)))
    return plans


def needed_columns(plans: Sequence[CriterionSetup], has_filled_sheets: bool) -> list[str]:
    """Return the columns that any of the criteria reads."""
    return list(dict.fromkeys(name for plan in plans for name in plan.columns.needed(has_filled_sheets)))


def audit_plans(
    plans: Sequence[CriterionSetup], table: Table, filled_sheets: Sequence[Table], settings: Settings
) -> CriteriaAudit:
    """Audit a table on every criterion, and give each warning once."""
    check_filled([plan.criterion for plan in plans], filled_sheets)
    messages: dict[str, list[str]] = {plan.criterion.name: [] for plan in plans}
    judges, scorings = {}, {}
    for criterion, judge, columns in plans:
        name = criterion.name
        with _about(name, messages[name]):
            sheet = Sheet.of(
                table, columns.with_usual_columns([table]), judge.label_reader, filled_sheets, judge.score_reader
            )
            judges[name] = judge.fit(sheet)
            scorings[name] = judges[name].score(sheet, settings.level)

    rows = with_related_scores({name: scoring.rows for name, scoring in scorings.items()})
    audits = {}
    for name, scoring in scorings.items():
        with _about(name, messages[name]):
            audits[name] = Audit(judges[name], scoring._replace(rows=rows[name]), settings)
            messages[name] += audits[name].notes
    for message in _each_once(messages):
        warn(message)
    return CriteriaAudit(audits, settings)


def with_related_scores(rows_of: Mapping[str, ScoredRows]) -> dict[str, ScoredRows]:
    """Give each criterion's rows the audited judge's scores on the other criteria."""
    scores = pd.DataFrame({name: rows.on_sheet(rows.scores) for name, rows in rows_of.items()})
    return {
        name: replace(rows, related_scores=scores.drop(columns=name).iloc[rows.positions].reset_index(drop=True))
        for name, rows in rows_of.items()
    }


@contextmanager
def _about(name: str, messages: list[str]) -> Iterator[None]:
    """Collect the warnings about one criterion in `messages`, and name it in any error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        except InputError as error:
            raise type(error)(f"For the criterion {name!r}: {error}") from error
    for warning in caught:
        if warning.category is UserWarning:
            messages.append(str(warning.message))
        else:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def _each_once(messages_of: Mapping[str, Sequence[str]]) -> list[str]:
    """List the criteria's messages without repeats. One that only some criteria have begins with their names."""
    names_of = defaultdict(list)
    for name, messages in messages_of.items():
        for message in dict.fromkeys(messages):
            names_of[message].append(name)
    common = [message for message, names in names_of.items() if len(names) == len(messages_of)]
    others = [f"For {', '.join(names)}: {message}" for message, names in names_of.items() if message not in common]
    return common + others
