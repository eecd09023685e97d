"""The result of an audit of classes."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses import classes as analyses
from ddbias_llm.auditing.analyses.regression import Outcomes, regress_on
from ddbias_llm.auditing.analyses.scorecard import list_notes, with_notes
from ddbias_llm.auditing.scored import Settings
from ddbias_llm.auditing.scoring import Classified
from ddbias_llm.data.answers import Classes
from ddbias_llm.errors import InputError, check_choice
from ddbias_llm.labels.arguments import Names
from ddbias_llm.report import classes as report
from ddbias_llm.report import text as plain
from ddbias_llm.report.latex import PaperTable
from ddbias_llm.report.sentences import say

JSON_FIELDS = (
    "summary",
    "notes",
    "shares",
    "slices",
    "differences",
    "scorecard",
    "judges",
    "rater_notes",
    "disagreeing_runs",
)


class ClassAudit:
    """What `audit` found of classes that have no order. Print it for a summary.

    The `to_latex()` of each table is fit for a paper.

    Attributes
    ----------
    pipeline
        The `DDbiasClassifier` that corrects the judge's answers, for use on later rows. It takes the system as a
        covariate.

    Examples
    --------
    This judge calls half of the rows bugs, where the labels show that a quarter are.

    >>> import pandas as pd
    >>> from ddbias_llm import audit
    >>> answers, labels = ["bug", "bug", "other", "other"], ["bug", "other", "other", "other"]
    >>> sheet = pd.DataFrame({"judge": answers * 25, "label": labels * 10 + [None] * 60})
    >>> result = audit(sheet, text=None, classes=["bug", "other"])
    >>> result.shares.loc[("all", "bug"), ["judge", "share"]].round(2).tolist()
    [0.5, 0.25]
    """

    def __init__(self, classified: Classified, settings: Settings) -> None:
        self.pipeline, self._sheet, self._details, self._rows = classified
        self._settings = settings

    @cached_property
    def summary(self) -> list[str]:
        """The answer in a few parts: the shares, the judge, the correction and the raters."""
        findings = [*self._on_shares, self._scores.headline, *self._scores.remarks, analyses.compare_votes(self._rows)]
        return [say(finding, report.WORDING) for finding in findings if finding]

    @cached_property
    def notes(self) -> list[str]:
        """What to bear in mind when reading the figures."""
        notes = [*self._sheet.ratings.notes, *analyses.find_class_caveats(self._rows)]
        return [say(note, report.WORDING) for note in notes]

    @cached_property
    def shares(self) -> pd.DataFrame:
        """For each system and class, the `share` between `lower` and `upper`, and the `judge`'s own.

        `labelled` counts the labels that have the class. A sheet without systems has one, called "all".
        """
        return PaperTable(analyses.estimate_shares(self._rows, self._settings))

    @cached_property
    def slices(self) -> pd.DataFrame | None:
        """With `by`, the `shares` within each slice."""
        if self._rows.slices is None:
            return None
        return PaperTable(analyses.estimate_shares(self._rows, self._settings, by_slice=True))

    @cached_property
    def differences(self) -> pd.DataFrame:
        """Each class's share in `a` less that in `b`, between `lower` and `upper`.

        They are `between` two "systems", or between two "slices" `within` one system.
        """
        return PaperTable(analyses.estimate_differences(self._rows, self._settings))

    @property
    def scorecard(self) -> pd.DataFrame:
        """For each class, the first judge's `precision`, `recall` and `f1`, between `NAME_lower` and `NAME_upper`."""
        return PaperTable(self._scores.table)

    @property
    def disagreeing_runs(self) -> pd.DataFrame:
        """The answers on which the judge's runs disagree, the worst first, with their `rows`, `scores` and `spread`."""
        return self._sheet.disagreeing_runs

    @property
    def judges(self) -> pd.DataFrame:
        """For each judge and for the "corrected" classes, the overall `accuracy` and `kappa`, with their intervals."""
        return PaperTable(self._scores.judges)

    @property
    def confusion(self) -> pd.DataFrame:
        """The labelled rows, counted by the first judge's answer and by the label."""
        return PaperTable(self._scores.confusion)

    @cached_property
    def rater_notes(self) -> pd.DataFrame:
        """The rows on which a rater wrote a note or that one skipped: their `position`, texts and `notes`."""
        return self._sheet.with_users_positions(list_notes(self._sheet))

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The table with the columns of `predict_details` and each class's probability, and with the joined labels.

        A column that has one of the new names gets `_before` added.
        """
        sheet, names = self._sheet, np.array([*self._rows.classes, None], dtype=object)
        labels = {sheet.columns.raters[0]: names[self._rows.labels]} if sheet.has_joined_labels else {}
        return sheet.with_results(with_notes(self._details, sheet), labels)

    def regress(self, columns: Names, *, of: Any = None, link: str = "logit") -> pd.DataFrame:
        """Regress whether a row is `of` one class on some columns, over all rows.

        Returns each `coefficient` in log odds, between `lower` and `upper`, with its `standard_error` and `p_value`.
        With `link="identity"` the coefficients are differences in the share, by least squares.
        """
        check_choice("link", link, ["logit", "identity"])
        rows, classes = self._rows, Classes.of(self.pipeline.classes)
        if of is None:
            raise InputError(f"Name the class to explain, as in regress(columns, of={rows.classes[0]!r}).")
        if (position := classes.read(str(of))) is None:
            raise InputError(f"of={of!r} is no class; the nearest is {classes.nearest(str(of))!r}.")
        labels = np.where(rows.is_labelled, rows.labels == position, np.nan)
        is_unknown = rows.sampling.is_unknown(rows.is_labelled)
        outcomes = Outcomes(labels, rows.probabilities[:, int(position)], rows.questions, rows.sampling, is_unknown)
        return PaperTable(regress_on(self._sheet.table, columns, outcomes, self._settings.level, link))

    def to_dict(self) -> dict[str, Any]:
        """Return the properties other than `rows` in JSON's types. Each table is a list of records.

        The `confusion` has a record for each `judge`'s answer and `label` that occur together, with their `count`.
        """
        counts = self.confusion.stack().rename("count")
        about = {"level": self._settings.level, "labels": int(self._rows.is_labelled.sum())}
        about |= {"classes": self._rows.classes.tolist(), "confusion": counts[counts > 0].reset_index()}
        return plain.as_json({name: getattr(self, name) for name in JSON_FIELDS} | about)

    def to_markdown(self) -> str:
        """Return the summary, the tables and the notes as Markdown."""
        return report.as_markdown(self, self._settings.level)

    def save_report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page. It quotes some of the texts."""
        report.write_report(
            self, self._sheet, self._rows, self._settings, self._scores, len(self._on_shares), Path(path)
        )

    def __str__(self) -> str:
        return report.as_text(self, self._settings.level)

    __repr__ = __str__

    @cached_property
    def _on_shares(self) -> list[Any]:
        return analyses.summarise_shares(self._rows, self._settings)

    @cached_property
    def _scores(self) -> analyses.ClassScorecard:
        return analyses.score_classes(self._rows, self._settings)
