"""How many more labels would narrow an audit's intervals, for the page's section on what to label next."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ddbias_llm.auditing.labelling.sampler import Queue
from ddbias_llm.auditing.scored import ScoredRows, SheetRows
from ddbias_llm.core.learner import Indices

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
