"""`Evaluation`, which says whether a correction helps, and whether the first pass is biased."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import stats

from ddbias_llm.correction.clean_set import NO_BOUNDS, Geometry
from ddbias_llm.correction.two_passes import Fit
from ddbias_llm.correction.verdict import (
    FIRST_PASS,
    LEVEL,
    MIN_LABELS,
    OURS,
    Cases,
    Judgement,
    PairedComparison,
    Sensitivity,
    Verdict,
    compare_methods,
    hsic_p_value,
)
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.rows import as_column, as_text
from ddbias_llm.data.scores import is_off_scale, off_scale_warning
from ddbias_llm.errors import InputError
from ddbias_llm.learner import Indices
from ddbias_llm.report import verdict as words
from ddbias_llm.report.evaluation import EvaluationPage
from ddbias_llm.report.text import evaluation_as_text
from ddbias_llm.variance import standard_error

MAX_GROUPS = 100
MAX_TESTED_ROWS = 1000  # Of more rows, the test of bias takes a sample.


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Whether a correction helps. Print it for a summary. Errors are mean absolute ones, and intervals are at `level`.

    Attributes
    ----------
    verdict, sentence
        "helps", "does not help" or "cannot tell"; and the same in words, with the figures.
    does_harm
        Whether the correction clearly raises the error. The verdict is then "does not help".
    errors
        For each method: its `error`, and DDbias's `gain` over it, between `lower` and `upper`. For two-valued
        labels also its `brier` score, by which the verdict then goes, and its `accuracy`.
    bias_p_value
        The p-value of the HSIC test that the first pass's errors depend on the text. None where it would mislead.
        It shows that the model and the labels disagree, which is evidence of bias only if you trust the labels.
    sensitivity
        The `share` of labels, or the `strength` of an error in all of them, that could flip the verdict. Both are
        worst cases, with the predictions held fixed.
    suspects
        The clean rows whose labels the others contradict.
    groups
        With `by`: each group's `rows`, and its mean signed error `before` and `after`, with their margins. There may
        be 100 groups.
    judgement
        The verdict with the figures that it rests on, all in the one measure by which it goes.
    """

    verdict: Verdict
    level: float
    errors: pd.DataFrame
    bias_p_value: float | None
    suspects: list[Any]
    groups: pd.DataFrame | None
    judgement: Judgement
    _fit: Fit
    _cases: Cases
    _page: EvaluationPage

    @classmethod
    def of(
        cls, fit: Fit, cases: Cases, clean: Examples, judged: Examples, by: Any, seed: int, level: float = LEVEL
    ) -> Self:
        """Evaluate a fit on the `cases`, which are the `judged` examples with each method's predictions."""
        judgement = Judgement.of(fit, cases, level)
        errors = judgement.errors
        if judgement.measure.is_of_probabilities:
            errors = compare_methods(cases, 1, level).assign(brier=errors["error"], accuracy=judgement.accuracy)
        return cls(
            verdict=judgement.verdict,
            level=level,
            errors=errors,
            bias_p_value=None if judgement.is_one_sided else _bias_p_value(cases, seed),
            suspects=[clean.rows.names[index] for index in np.flatnonzero(fit.corrector.suspect[0])],
            groups=None if by is None else _bias_by_group(cases, by, judged, level),
            judgement=judgement,
            _fit=fit,
            _cases=cases,
            _page=EvaluationPage(fit, cases, judgement, clean.rows, judged.rows),
        )

    @property
    def does_harm(self) -> bool:
        return self.judgement.does_harm

    @property
    def sentence(self) -> str:
        clean = self._fit.clean
        sentences = [words.in_full(self.judgement)]
        if clean.limits == NO_BOUNDS and is_off_scale(self._cases.first.values[0], *clean.label_range):
            sentences.insert(0, off_scale_warning(*clean.label_range))
        if self._cases.cross_fitted and clean.narrow[0] and not self.judgement.is_one_sided:
            sentences.append(words.reach(clean.labels.min(), clean.labels.max()))
        return " ".join(sentences)

    @cached_property
    def sensitivity(self) -> Sensitivity | None:
        if self.judgement.is_one_sided:
            return None
        comparison = PairedComparison.against(FIRST_PASS, self._cases, self.judgement.measure.power, self.level)
        return comparison.sensitivity(self._cases.labels)

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes in JSON's types. Each table is a dictionary of its rows."""
        return {
            "verdict": self.verdict,
            "does_harm": self.does_harm,
            "sentence": self.sentence,
            "labels": self.judgement.labels,
            "level": self.level,
            "errors": table_as_dict(self.errors),
            "bias_p_value": self.bias_p_value,
            "sensitivity": self.sensitivity and asdict(self.sensitivity),
            "suspects": self.suspects,
            "groups": table_as_dict(self.groups),
        }

    def save_report(self, path: str | os.PathLike[str], *, subject: str | None = None) -> None:
        """Write one self-contained HTML page, whose title names the `subject`. It quotes some of the texts."""
        self._page.write(
            Path(path), subject, self.sentence, self._findings(), self.groups, self._worsened, self.suspects
        )

    def __str__(self) -> str:
        remarks = [*self._findings(), words.next_step(self.judgement)]
        source = "the clean examples, each held out in turn" if self._cases.cross_fitted else "the test set"
        measure, errors = "Mean absolute error", self.judgement.errors
        if self.judgement.measure.is_of_probabilities:  # The gains are then in the measure that the verdict goes by.
            measure = self.judgement.measure.name
            errors = errors.rename(columns={"error": "brier"}).assign(accuracy=self.judgement.accuracy)
        tables = {f"{measure} on {source}, and DDbias's gain over each": errors}
        if self.groups is not None:
            tables["Mean signed error by group"] = self.groups
        return evaluation_as_text(self.sentence, tables, remarks)

    __repr__ = __str__

    @property
    def _worsened(self) -> list[Any]:
        """The groups in which the whole interval on the bias that is left lies beyond the size of the first pass's."""
        if self.groups is None:
            return []
        return self.groups.query("abs(after) - after_margin > abs(before)").index.tolist()

    def _findings(self) -> list[str]:
        """Say what was found besides the verdict."""
        findings = [words.worsened(self._worsened)] if self._worsened else []
        if self.bias_p_value is not None:
            overall = _bias(self._cases, np.arange(self.judgement.labels), self.level)
            findings.append(words.bias(overall["before"], overall["before_margin"], self.bias_p_value))
        if self.sensitivity:
            findings.append(words.sensitivity(self.verdict, self.sensitivity))
        if self.suspects:
            findings.append(words.suspects(self.suspects))
        return findings


def table_as_dict(table: pd.DataFrame | None) -> Any:
    """Return a table as a dictionary of its rows, in JSON's types."""
    return None if table is None else json.loads(table.to_json(orient="index"))


def _bias_p_value(cases: Cases, seed: int) -> float | None:
    """Test whether the first pass's errors depend on the text, if there are enough groups."""
    if len(np.unique(cases.groups)) < MIN_LABELS:
        return None
    rows = np.sort(np.random.default_rng(seed).permutation(len(cases.labels))[:MAX_TESTED_ROWS])
    first = cases.first.take(rows)
    distances = Geometry(first).distances(first).mean(0)[0]
    residuals = cases.labels[rows] - first.values[0]
    if cases.weights is not None:
        residuals = cases.weights[rows] * (residuals - np.average(residuals, weights=cases.weights[rows]))
    return hsic_p_value(distances, residuals, cases.groups[rows], seed)


def rows_by_group(by: Any, judged: Examples) -> Mapping[Any, Any]:
    """Return the positions of the judged rows that have each value of `by`."""
    values = as_column(by, "values of by", judged.given).iloc[judged.positions]
    names = values.map(lambda value: as_text(value).strip() or "(empty)")
    if names.nunique() > MAX_GROUPS:
        raise InputError(f"by (--by) has {names.nunique():,} different values; the limit is {MAX_GROUPS}.")
    return names.groupby(names.to_numpy()).indices


def _bias_by_group(cases: Cases, by: Any, judged: Examples, level: float) -> pd.DataFrame:
    """Return the bias among the judged rows that have each value of `by`."""
    members = rows_by_group(by, judged)
    biases = [_bias(cases, rows, level) for rows in members.values()]
    return pd.DataFrame(biases, pd.Index(list(members), name="group"))


def _bias(cases: Cases, rows: Indices, level: float) -> dict[str, float]:
    """Return some rows' number, and their mean signed error before and after the correction, each with a margin."""
    bias: dict[str, float] = {"rows": len(rows)}
    weights = None if cases.weights is None else cases.weights[rows]
    for when, method in (("before", FIRST_PASS), ("after", OURS)):
        errors = (cases.predictions[method] - cases.labels)[rows]
        spread, freedom = standard_error(errors, cases.groups[rows], weights)
        bias[when] = np.average(errors, weights=weights)
        bias[f"{when}_margin"] = stats.t.ppf((1 + level) / 2, freedom) * spread
    return bias
