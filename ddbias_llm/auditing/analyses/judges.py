"""Which of several judges is best, and whether combining them beats it. `core/recalibration.py` has the method."""

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses.base import Result, Settings
from ddbias_llm.auditing.analyses.compared import COMBINED, Compared, judges_scores
from ddbias_llm.auditing.findings import Finding
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.core.recalibration import recalibrate

COLUMNS = ["error", "difference", "lower", "upper"]


def compare_judges(rows: ScoredRows, settings: Settings) -> Result:
    """A judge is chosen for rows yet to come, so these intervals allow for other questions under either `over`."""
    compared = Compared.of(rows, is_finite=False)
    scores = judges_scores(rows, compared.rows)
    names = list(scores)
    table = pd.DataFrame(np.nan, pd.Index([*names, COMBINED], name="judge"), COLUMNS)
    best = None
    if compared.sample.group_count > 1 and not rows.is_much_unknown:
        recalibrated = recalibrate(scores.to_numpy(), rows.as_shares(compared.labels), compared.sample)
        figures = np.column_stack([recalibrated.errors, *recalibrated.differences(settings.level)])
        table[COLUMNS] = np.ptp(rows.label_range) * figures
        best = recalibrated.best(settings.level)

    if len(names) == 1:
        return Result(attributes={"judges": table.iloc[:1], "best_judge": None, "judges_sentence": None})
    finding = _verdict(table, is_clear=best is not None, labels=len(compared.rows))
    attributes = {"judges": table, "best_judge": None if best is None else names[best], "judges_sentence": finding}
    return Result(attributes=attributes, remarks=[finding])


def _verdict(table: pd.DataFrame, is_clear: bool, labels: int) -> Finding:
    if table["lower"].isna().any():
        return Finding.of("judges unknown", labels=labels)
    ranked = table["error"].iloc[:-1].sort_values(kind="stable")
    leader, runner_up, *_ = ranked.items()
    combined = tuple(table.iloc[-1][["difference", "lower", "upper"]])
    return Finding.of("judges", leader=leader, runner_up=runner_up, is_clear=is_clear, combined=combined)
