"""A comparison's page, and the chart of earlier decisions for that page and for Markdown."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ddbias_llm.report.charts import Axis
from ddbias_llm.report.page import write_page
from ddbias_llm.report.text import escaped, markdown_table, paragraphs
from ddbias_llm.report.wording import Wording, with_interval

if TYPE_CHECKING:
    from ddbias_llm.auditing.comparison import Comparison
    from ddbias_llm.auditing.history import PastDecision

DECISIONS_SHOWN = 12
RUNS_SHOWN = 20  # of the answers on which the judge's runs disagree
STRIP_WIDTH = 25  # in characters
SAME_UNIT = 1e-9


@dataclass(frozen=True)
class HistoryChart:
    """Each decision's interval on one axis. `decisions` ends with the present one, whose `wording` holds for all."""

    decisions: Sequence["PastDecision"]
    wording: Wording

    @cached_property
    def shown(self) -> list["PastDecision"]:
        """The latest decisions that are on the scale of the present one."""
        unit = self.decisions[-1].unit
        return [one for one in self.decisions if abs(one.unit - unit) < SAME_UNIT][-DECISIONS_SHOWN:]

    @property
    def left_out(self) -> str:
        count = len(self.decisions) - len(self.shown)
        return f"The history has {count:,} more, which are older or on another scale." if count else ""

    @cached_property
    def axis(self) -> Axis:
        """An interval without labels holds all that is possible, so it sets the axis only if no other does."""
        telling = [one for one in self.shown if one.labelled] or self.shown
        ends = [end for one in telling for end in (one.lower, one.upper)]
        return Axis.around([0, *ends, *(value for one in self.shown for value in (one.difference, -one.margin))])

    def place(self, value: float) -> float:
        """Return where a value lies on the axis, in percent. One beyond it is at its end."""
        return float(np.clip(self.axis(value), 0, 100))

    def figures(self, one: "PastDecision") -> str:
        return with_interval(self.wording.width, one.difference, one.lower, one.upper)

    def strip(self, one: "PastDecision") -> str:
        """Draw an interval in characters of equal width."""

        def column(value: float) -> int:
            return round(self.place(value) / 100 * (STRIP_WIDTH - 1))

        marks = ["─" if column(one.lower) <= at <= column(one.upper) else "·" for at in range(STRIP_WIDTH)]
        for value, mark in [(-one.margin, "┊"), (0, "│"), (one.difference, "●")]:
            marks[column(value)] = mark
        return "".join(marks)

    def as_markdown(self) -> str:
        rows = [
            {
                "date": f"{one.time:%Y-%m-%d}",
                "candidate": escaped(one.candidate),
                "baseline": escaped(one.baseline),
                "decision": one.decision,
                "worse ← → better": f"`{self.strip(one)}`",
                "difference": self.figures(one),
                "labels": f"{one.labelled:,}",
            }
            for one in self.shown
        ]
        key = f"● is the difference, within its interval. │ is no difference, and ┊ the margin. {self.left_out}"
        return paragraphs("#### History", markdown_table(pd.DataFrame(rows), name_columns=5), key.strip()) + "\n"


def write_comparison_report(path: Path, comparison: "Comparison", chart: HistoryChart) -> None:
    """Write one self-contained page with the decision, its notes and the history."""
    names = [name for one in chart.shown for name in (one.baseline, one.candidate)]
    present = chart.decisions[-1]
    title = f"{present.decision.capitalize()}: {present.candidate} against {present.baseline}"
    runs = comparison.disagreeing_runs
    values = {"comparison": comparison, "present": present, "chart": chart, "run_count": len(runs)}
    write_page(path, "comparison.html", names, title=title, runs=runs[:RUNS_SHOWN].to_dict("records"), **values)
