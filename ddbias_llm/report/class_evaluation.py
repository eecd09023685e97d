"""An evaluation of classes in words, as printed text, and as the page of templates/class_evaluation.html."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from ddbias_llm.correction.verdict import FIRST_PASS, OURS
from ddbias_llm.data.rows import Rows
from ddbias_llm.learner import Array
from ddbias_llm.report import text, verdict
from ddbias_llm.report.charts import Chart, Series
from ddbias_llm.report.evaluation import diagonal, quote_row
from ddbias_llm.report.page import CORRECTIONS_SHOWN, write_page
from ddbias_llm.report.wording import confidence, listed
from ddbias_llm.tally import Tally

if TYPE_CHECKING:
    from ddbias_llm.class_evaluation import ClassEvaluation

WEAK_ACCURACY = 0.5
PRINTED_GROUPS = 12  # Of more groups the worst are printed, and of more classes no confusion matrix.


def sentence(evaluation: "ClassEvaluation") -> str:
    """Give the verdict, which is on the probabilities, and then what became of the accuracy."""
    before, after = map("{:.0%}".format, evaluation.errors["accuracy"][[FIRST_PASS, OURS]])
    change = f"stays at {after}" if before == after else f"goes from {before} to {after}"
    return f"{verdict.in_full(evaluation.judgement)} The accuracy {change}."


def weak_groups(evaluation: "ClassEvaluation") -> list[Any]:
    """Name the groups whose corrected classes are clearly wrong more often than right, by a binomial test."""
    groups = evaluation.groups.sort_values("after", kind="stable")
    chances = stats.binom.cdf((groups["after"] * groups["rows"]).round(), groups["rows"], WEAK_ACCURACY)
    return groups.index[chances <= (1 - evaluation.level) / 2].tolist()


def findings(evaluation: "ClassEvaluation") -> list[str]:
    """Name the worst group and the weak ones, and say how large the sets of candidates are."""
    groups = evaluation.groups
    name, worst = groups["after"].idxmin(), groups.iloc[groups["after"].argmin()]
    where = f"among the rows labelled {name}" if groups.index.name == "label" else f"in the group {name}"
    of_worst = f"The accuracy is lowest {where}: {worst['after']:.0%} of {worst['rows']:,.0f}"
    sets = f"At {confidence(evaluation.level)}, a row has {evaluation.candidates:.1f} candidates on average"
    held = "" if evaluation.coverage is None else f", which hold {evaluation.coverage:.0%} of the labels"
    weak = f" It is clearly below half for {listed(names)}." if (names := weak_groups(evaluation)) else ""
    return [f"{of_worst}, and {worst['before']:.0%} before the correction.{weak}", f"{sets}{held}."]


def as_text(evaluation: "ClassEvaluation") -> str:
    """Print the verdict, the tables and the advice."""
    source = "the clean examples, each held out" if evaluation.coverage is None else "the test set"
    groups = evaluation.groups.nsmallest(PRINTED_GROUPS, "after")
    tables = {
        f"On {source}, with DDbias's gain in the Brier score over each": evaluation.errors,
        f"Accuracy by {groups.index.name}, the worst first": groups,
        "How often predictions of each probability are right": evaluation.calibration,
    }
    if len(evaluation.confusion) <= PRINTED_GROUPS:
        tables["Confusion: a row for each prediction, and a column for each label"] = evaluation.confusion
    remarks = [*findings(evaluation), verdict.next_step(evaluation.judgement, "classes")]
    return text.evaluation_as_text(evaluation.sentence, tables, remarks)


@dataclass(frozen=True, eq=False)
class ClassPage:
    """What the page shows besides an evaluation's attributes. Each array has a class for each of the `rows`."""

    rows: Rows
    labels: NDArray[Any]
    before: NDArray[Any]
    after: NDArray[Any]
    calibration_before: pd.DataFrame
    weights: Array | None

    def write(self, path: Path, subject: str | None, evaluation: "ClassEvaluation") -> None:
        changed = np.flatnonzero(self.before != self.after)
        is_right = self.after[changed] == self.labels[changed]
        shown = [*changed[is_right][:CORRECTIONS_SHOWN], *changed[~is_right][:CORRECTIONS_SHOWN]]
        curves = [_curve("before", self.calibration_before), _curve("after", evaluation.calibration)]
        classes = evaluation.confusion.index
        answers, labels = (classes.get_indexer(pd.Index(names)) for names in (self.after, self.labels))
        by_class = {"labels": self.labels, "before": self.before, "after": self.after}
        write_page(
            path,
            "class_evaluation.html",
            [*classes, *evaluation.groups.index],
            title=f"Does correcting {subject or 'the classes'} help?",
            evaluation=evaluation,
            outcome=verdict.outcome(evaluation.judgement),
            next_step=verdict.next_step(evaluation.judgement, "classes"),
            weak=weak_groups(evaluation),
            tally=Tally.of_classes(classes, answers, labels, self.weights),
            findings=findings(evaluation),
            methods=evaluation.errors.sort_values("brier", kind="stable").rename(verdict.METHODS | OWN_METHODS),
            ours=OWN_METHODS[OURS],
            counts=pd.DataFrame({name: pd.Series(own).value_counts() for name, own in by_class.items()}, classes),
            calibration=Chart.around(diagonal((0, 100)), *curves, x_name="probability (%)", y_name="right (%)"),
            changed=len(changed),
            mended=int(is_right.sum()),
            spoiled=int(np.sum(self.before[changed] == self.labels[changed])),
            quoted_rows=[
                quote_row(self.rows, row, self.before[row], self.labels[row])._replace(corrected=self.after[row])
                for row in shown
            ],
        )


OWN_METHODS = {OURS: "the corrected classes", FIRST_PASS: "the first pass as it is"}


def _curve(role: Any, calibration: pd.DataFrame) -> Series:
    probability, accuracy = 100 * calibration[["probability", "accuracy"]].to_numpy().T
    return Series(role, probability, accuracy, has_line=True)
