"""`ClassEvaluation`, which says whether the correction of classes helps, where it errs, and how sure it may be."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.metrics import confusion_matrix, f1_score
from sklearn.model_selection import GroupKFold
from threadpoolctl import threadpool_limits

from ddbias_llm.correction.class_baselines import CLASS_BASELINES
from ddbias_llm.correction.classes import ClassFit, are_candidates
from ddbias_llm.correction.verdict import (
    FIRST_PASS,
    OURS,
    Cases,
    Judgement,
    Measure,
    PairedComparison,
    Verdict,
    compare_methods,
    seen_of,
)
from ddbias_llm.data.answers import Classes
from ddbias_llm.data.examples import Examples
from ddbias_llm.evaluation import rows_by_group, table_as_dict
from ddbias_llm.learner import Array, Indices, Output
from ddbias_llm.report import class_evaluation as report
from ddbias_llm.variance import relative_weights

FOLDS = 10  # in which the baselines hold the clean examples out
CONFIDENCE_BINS = 5
BRIER_SCORE = Measure(
    "Brier score",
    "The Brier score adds up the squared errors of a row's probabilities: 0 is perfect, and a sure mistake costs 2.",
    True,
)


@dataclass(frozen=True, eq=False)
class ClassEvaluation:
    """Whether a correction of classes helps. Print it for a summary.

    Attributes
    ----------
    verdict, sentence
        "helps", "does not help" or "cannot tell", by the Brier score; and the same in words, with the figures.
    does_harm
        Whether the correction clearly raises that score. The verdict is then "does not help".
    errors
        For each method: its `accuracy`, `macro_f1`, the accuracy in its `worst_group`, its `brier` score, and DDbias's
        `gain` in that score, between `lower` and `upper` at `level`. A judge's bare answer counts with the probability
        that such answers were right.
    groups
        For each value of `by`, or else for each label: its `rows`, and its accuracy `before` and `after`.
    confusion
        The number of rows that have each prediction (a row) and each label (a column).
    calibration
        For predictions whose probability lies in each band: their `rows`, mean `probability` and `accuracy`.
    coverage, candidates
        The share of labels among the candidates at `level`, and the mean number of those. On the clean examples, from
        which the candidates are calibrated, that share would say nothing and is None.
    """

    judgement: Judgement
    errors: pd.DataFrame
    groups: pd.DataFrame
    confusion: pd.DataFrame
    calibration: pd.DataFrame
    coverage: float | None
    candidates: float
    _page: report.ClassPage

    @classmethod
    def of(
        cls,
        fit: ClassFit,
        classes: Classes,
        clean: Examples,
        test: tuple[Examples, Output] | None,
        by: Any,
        level: float,
    ) -> Self:
        """Evaluate a fit on a `test` set with its first pass, or else on its `clean` examples, each held out."""
        judged, first = test or (clean, fit.clean.first)
        probabilities = _of_test_set(fit, clean, *test) if test else _of_clean_set(fit, clean)
        labels, weights = judged.labels.astype(int), relative_weights(judged.weights)
        indicators = labels[:, None] == np.arange(len(classes.names))
        predicted = pd.DataFrame({method: own.argmax(1) for method, own in probabilities.items()})
        is_right = predicted.eq(labels, axis="index")
        names = np.array(classes.names, dtype=object)
        members = rows_by_group(by, judged) if by is not None else pd.Series(labels).groupby(names[labels]).indices
        by_group = pd.DataFrame({name: _mean(is_right, rows, weights) for name, rows in members.items()}).T

        # A row's Brier score is its squared distance from the label, so distances are compared as errors are.
        distances = {method: np.linalg.norm(own - indicators, axis=1) for method, own in probabilities.items()}
        cases = Cases(np.zeros(len(labels)), judged.groups, first, distances, test is None, weights=weights)
        brier, accuracy = compare_methods(cases, 2, level), _mean(is_right, np.arange(len(labels)), weights)
        verdict = PairedComparison.against(FIRST_PASS, cases, 2, level).verdict(cases.labels)
        macro_f1 = predicted.apply(lambda own: f1_score(labels, own, average="macro", sample_weight=weights))
        measures = pd.DataFrame({"accuracy": accuracy, "macro_f1": macro_f1, "worst_group": by_group.min()})

        is_candidate = are_candidates(probabilities[OURS], fit.least_probability(level))
        counts = confusion_matrix(labels, predicted[OURS], labels=np.arange(len(names))).T
        groups = {"rows": [len(rows) for rows in members.values()], "before": by_group[FIRST_PASS]}
        return cls(
            judgement=Judgement(verdict, BRIER_SCORE, brier, len(labels), level, accuracy),
            errors=measures.join(brier.rename(columns={"error": "brier"})).rename_axis("method"),
            groups=pd.DataFrame(groups | {"after": by_group[OURS]}).rename_axis("label" if by is None else "group"),
            confusion=pd.DataFrame(counts, pd.Index(names, name="prediction"), pd.Index(names, name="label")),
            calibration=_calibration(probabilities[OURS], labels, weights),
            coverage=float(np.average(is_candidate[indicators], weights=weights)) if test else None,
            candidates=float(np.average(is_candidate.sum(1), weights=weights)),
            _page=report.ClassPage(
                judged.rows,
                names[labels],
                names[predicted[FIRST_PASS]],
                names[predicted[OURS]],
                _calibration(probabilities[FIRST_PASS], labels, weights),
                weights,
            ),
        )

    @property
    def verdict(self) -> Verdict:
        return self.judgement.verdict

    @property
    def does_harm(self) -> bool:
        return self.judgement.does_harm

    @property
    def level(self) -> float:
        return self.judgement.level

    @property
    def sentence(self) -> str:
        return report.sentence(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes in JSON's types. Each table is a dictionary of its rows."""
        names = "verdict", "does_harm", "sentence", "level", "coverage", "candidates"
        figures = {name: getattr(self, name) for name in names}
        tables = {name: table_as_dict(getattr(self, name)) for name in ("errors", "groups", "confusion", "calibration")}
        return {**figures, "labels": self.judgement.labels, **tables}

    def save_report(self, path: str | os.PathLike[str], *, subject: str | None = None) -> None:
        """Write one self-contained HTML page, whose title names the `subject`. It quotes some of the texts."""
        self._page.write(Path(path), subject, self)

    def __str__(self) -> str:
        return report.as_text(self)

    __repr__ = __str__


def _of_clean_set(fit: ClassFit, clean: Examples) -> dict[str, Array]:
    """Return each method's probabilities for the clean examples, from a fit without each one's fold or group."""
    seen, labels, groups = seen_of(fit.clean.first, clean), clean.labels.astype(int), fit.clean.groups
    rivals = {name: seen.values.copy() for name in CLASS_BASELINES}
    if (count := fit.clean.group_count) > 1:
        with threadpool_limits(1):
            for rest, held in GroupKFold(min(count, FOLDS)).split(groups, groups=groups):
                for name, baseline in CLASS_BASELINES.items():
                    rivals[name][held] = baseline(seen.take(rest), labels[rest], seen.take(held))
    return {OURS: fit.held_out.T, **rivals}


def _of_test_set(fit: ClassFit, clean: Examples, test: Examples, first: Output) -> dict[str, Array]:
    """Return each method's probabilities for the test rows, from all the clean examples."""
    given = seen_of(fit.clean.first, clean), clean.labels.astype(int), seen_of(first, test)
    rivals = {name: baseline(*given) for name, baseline in CLASS_BASELINES.items()}
    return {OURS: fit.predict(test.rows.inputs, first).T, **rivals}


def _mean(table: pd.DataFrame, rows: Indices, weights: Array | None) -> pd.Series:
    """Return each column's mean over some rows."""
    return table.iloc[rows].apply(np.average, weights=None if weights is None else weights[rows])


def _calibration(probabilities: Array, labels: Indices, weights: Array | None) -> pd.DataFrame:
    """Set the predictions' probabilities against how often they are right, in bands of equal width."""
    table = pd.DataFrame({"probability": probabilities.max(1), "accuracy": probabilities.argmax(1) == labels})
    bands = np.minimum(CONFIDENCE_BINS * table["probability"], CONFIDENCE_BINS - 1).astype(int)
    members: Mapping[Any, Any] = table.groupby(bands).indices
    names = [f"{band / CONFIDENCE_BINS:.0%} to {(band + 1) / CONFIDENCE_BINS:.0%}" for band in members]
    means = [{"rows": len(rows), **_mean(table, rows, weights)} for rows in members.values()]
    return pd.DataFrame(means, pd.Index(names, name="band"))
