"""What `DDbiasPipeline.evaluate` returns."""

import json
import os
import textwrap
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from ddbias_llm.correction.clean_set import Geometry
from ddbias_llm.correction.intervals import standard_error
from ddbias_llm.correction.two_passes import Fit
from ddbias_llm.correction.verdict import (
    BRIER_SCORE,
    FIRST_PASS,
    LEVEL,
    MEAN_ERROR,
    MIN_LABELS,
    OURS,
    Cases,
    Comparison,
    Measure,
    Sensitivity,
    Verdict,
    hsic_p_value,
)
from ddbias_llm.data.examples import Examples
from ddbias_llm.data.rows import as_column, as_text
from ddbias_llm.data.scores import is_off_scale, off_scale_warning
from ddbias_llm.errors import InputError
from ddbias_llm.learner import Indices
from ddbias_llm.report import verdict as sentences
from ddbias_llm.report.evaluation import BaselineTable, write_report
from ddbias_llm.report.page import decimal_places

MAX_GROUPS = 100
MAX_TESTED_ROWS = 1000  # the test of bias takes a sample of more


class Evaluation:
    """Whether a correction helps. Print it for a summary. Errors are mean absolute ones, and intervals are at `level`.

    Attributes
    ----------
    verdict, sentence
        "helps", "does not help" or "cannot tell"; and the same in words, with the figures.
    errors
        For each method: its `error`, and DDbias's `gain` over it, between `lower` and `upper`. For two-valued
        labels also its `brier` score, by which the verdict then goes, and its `accuracy`.
    bias_p_value
        Of the HSIC test that the first pass's errors depend on the text. None where it would mislead.
    sensitivity
        The `share` of labels, or the `strength` of an error in all of them, that could flip the verdict.
    suspects
        Clean rows whose labels the others contradict.
    groups
        With `by`: each group's `rows`, and its mean signed error `before` and `after`, with their margins.
    """

    def __init__(
        self, fit: Fit, cases: Cases, clean: Examples, judged: Examples, by: Any, seed: int, level: float = LEVEL
    ) -> None:
        self.level = level
        self._fit, self._cases, self._clean, self._judged = fit, cases, clean.rows, judged.rows
        labels, (low, high) = cases.labels, fit.clean.label_range
        self._two_valued = bool(fit.clean.two_valued[0] and np.isin(labels, (low, high)).all())
        self.errors = self._deciding = _errors(cases, 1, level)
        if self._two_valued:
            self._deciding = _errors(cases, 2, level) / (high - low) ** 2
            right = [np.mean((values > (low + high) / 2) == (labels == high)) for values in cases.predictions.values()]
            self.errors = self.errors.assign(brier=self._deciding["error"], accuracy=right)
        self._comparison = _against(FIRST_PASS, cases, 1 + self._two_valued, level)

        # Labels picked from one end of the scale differ from any model's, in a way that the correction then fits.
        one_sided = cases.cross_fitted and bool(fit.clean.one_sided[0])
        self.verdict: Verdict = "cannot tell" if one_sided else self._comparison.verdict(labels)
        self._one_sided = one_sided
        self.bias_p_value = None
        if not one_sided and len(np.unique(cases.groups)) >= MIN_LABELS:
            rows = np.sort(np.random.default_rng(seed).permutation(len(labels))[:MAX_TESTED_ROWS])
            first = cases.first.take(rows)
            distances = Geometry(first).distances(first).mean(0)[0]
            self.bias_p_value = hsic_p_value(distances, labels[rows] - first.values[0], cases.groups[rows], seed)
        self.suspects = [clean.rows.names[index] for index in np.flatnonzero(fit.corrector.suspect[0])]
        self.groups = None
        if by is not None:
            members = _members(by, judged)
            biases = [self._bias(rows) for rows in members.values()]
            self.groups = pd.DataFrame(biases, pd.Index(list(members), name="group"))

    @classmethod
    def of(
        cls, fit: Fit, cases: Cases, clean: Examples, judged: Examples, by: Any, seed: int, level: float = LEVEL
    ) -> "Evaluation":
        """Evaluate a fit on the `cases`, which are the `judged` examples with each method's predictions."""
        return cls(fit, cases, clean, judged, by, seed, level)

    @property
    def sentence(self) -> str:
        measure, labels = self._measure.name, len(self._cases.labels)
        verdict = sentences.verdict(self.verdict, self._deciding, measure, labels, self._one_sided, self.level)
        clean = self._fit.clean
        if self._cases.cross_fitted and clean.narrow[0] and not self._one_sided:
            verdict += sentences.reach(clean.labels.min(), clean.labels.max())
        if is_off_scale(self._cases.first.values[0], *clean.label_range):
            verdict = f"{off_scale_warning(*clean.label_range)} {verdict}"
        return verdict + sentences.fallback(self._fit.corrector.weights.get("median", [0])[0])

    @cached_property
    def sensitivity(self) -> Sensitivity | None:
        return None if self._one_sided else self._comparison.sensitivity(self._cases.labels)

    def __str__(self) -> str:
        tables = [self.errors] if self.groups is None else [self.errors, self.groups]
        shown = [table.to_string(float_format="{:.3f}".format, na_rep="", index_names=False) for table in tables]
        paragraphs = [textwrap.fill(text, 100) for text in (self.sentence, *self._findings(), self._next_step)]
        source = "the clean examples, each held out in turn" if self._cases.cross_fitted else "the test set"
        headings = [f"Mean absolute error on {source}, and DDbias's gain over each:", "Mean signed error by group:"]
        return "\n\n".join(
            [paragraphs[0], *(f"{a}\n{b}" for a, b in zip(headings, shown, strict=False)), *paragraphs[1:]]
        )

    __repr__ = __str__

    def to_dict(self) -> dict[str, Any]:
        """The attributes, in JSON's types."""

        def plain(table: pd.DataFrame | None) -> Any:
            return None if table is None else json.loads(table.to_json(orient="index"))

        return {
            "verdict": self.verdict,
            "sentence": self.sentence,
            "labels": len(self._cases.labels),
            "level": self.level,
            "errors": plain(self.errors),
            "bias_p_value": self.bias_p_value,
            "sensitivity": self.sensitivity and asdict(self.sensitivity),
            "suspects": self.suspects,
            "groups": plain(self.groups),
        }

    def save_report(self, path: str | os.PathLike[str], *, subject: str | None = None) -> None:
        """Write one self-contained HTML page, whose title names the `subject`. It quotes some of the texts."""
        summary = self.to_dict() | {
            "title": f"Does correcting {subject or 'the scores'} help?",
            "findings": self._findings(),
            "next_step": self._next_step,
        }
        write_report(Path(path), summary, self.baseline_table(), self._fit, self._cases, self._clean, self._judged)

    @property
    def _measure(self) -> Measure:
        return BRIER_SCORE if self._two_valued else MEAN_ERROR

    @property
    def _next_step(self) -> str:
        return sentences.next_step(self.verdict, self._deciding, len(self._cases.labels), self._one_sided)

    def baseline_table(self) -> BaselineTable:
        """Return what a report shows of the `errors`: every method by the one measure that the verdict goes by."""
        places = decimal_places(self._fit.clean.label_range)
        return BaselineTable.of(self._deciding, self.errors.get("accuracy"), self._measure, places, self.level)

    def _findings(self) -> list[str]:
        overall = self._bias(np.arange(len(self._cases.labels)))
        findings = [
            sentences.bias(overall["before"], overall["before_margin"], self.bias_p_value),
            sentences.sensitivity(self.verdict, self.sensitivity),
            sentences.suspects(self.suspects),
        ]
        return [finding for finding in findings if finding]

    def _bias(self, rows: Indices) -> dict[str, float]:
        result: dict[str, float] = {"rows": len(rows)}
        for when, method in (("before", FIRST_PASS), ("after", OURS)):
            errors = (self._cases.predictions[method] - self._cases.labels)[rows]
            spread, freedom = standard_error(errors, self._cases.groups[rows])
            result |= {when: errors.mean(), f"{when}_margin": stats.t.ppf((1 + self.level) / 2, freedom) * spread}
        return result


def _against(rival: str, cases: Cases, power: int, level: float) -> Comparison:
    ours, theirs = cases.predictions[OURS], cases.predictions[rival]
    return Comparison(ours, theirs, cases.groups, cases.cross_fitted, power, level)


def _errors(cases: Cases, power: int, level: float) -> pd.DataFrame:
    table = {
        name: [
            np.mean(np.abs(cases.labels - values) ** power),
            *([np.nan] * 3 if name == OURS else _against(name, cases, power, level).gain(cases.labels)),
        ]
        for name, values in cases.predictions.items()
    }
    return pd.DataFrame(table, ["error", "gain", "lower", "upper"]).T.rename_axis("method")


def _members(by: Any, judged: Examples) -> dict[str, Indices]:
    """The judged rows that have each value of `by`."""
    values = as_column(by, "values of by", judged.given).iloc[judged.positions]
    names = values.map(lambda value: as_text(value).strip() or "(empty)")
    if names.nunique() > MAX_GROUPS:
        raise InputError(f"by (--by) has {names.nunique():,} different values; the limit is {MAX_GROUPS}.")
    return names.groupby(names.to_numpy()).indices
