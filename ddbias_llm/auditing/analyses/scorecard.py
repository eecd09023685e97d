"""How well each judge and the corrected scores agree with the labels. `core/agreement.py` has the estimators."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses.base import Result, Settings
from ddbias_llm.auditing.analyses.compared import CORRECTED, Compared, judges_scores, shares_the_scale
from ddbias_llm.auditing.analyses.confusion import count_confusion
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.core.agreement import Estimate, measure_agreement
from ddbias_llm.core.learner import Array

IN_LABEL_UNITS = ("offset", "error")
ON_ANY_SCALE = ("correlation",)


@dataclass(frozen=True, kw_only=True)
class Scorecard(Result):
    compared: Compared
    first_judge: Mapping[str, Estimate]  # by measure


def score_judges(rows: ScoredRows, settings: Settings) -> Scorecard:
    compared = Compared.of(rows, is_finite=not settings.allows_for_other_questions)
    scores = judges_scores(rows, slice(None)).assign(**{CORRECTED: rows.corrected})
    estimates = [
        _measure(column.to_numpy(), is_on_scale, compared, rows, settings)
        for (_, column), is_on_scale in zip(scores.items(), [*shares_the_scale(rows), True], strict=True)
    ]
    table = pd.DataFrame(map(_as_record, estimates), pd.Index(scores.columns, name="judge"))
    return Scorecard(
        attributes={"scorecard": table, "confusion": count_confusion(rows, compared)},
        compared=compared,
        first_judge=estimates[0],
    )


def _measure(
    scores: Array, is_on_scale: bool, compared: Compared, rows: ScoredRows, settings: Settings
) -> dict[str, Estimate]:
    shares, labels = rows.as_shares(scores), rows.as_shares(compared.labels)
    estimates = measure_agreement(
        shares[compared.rows],
        labels,
        compared.sample,
        compared.two_valued,
        settings.level,
        settings.seed,
        shares[rows.unknown],
    )
    for name in IN_LABEL_UNITS:
        estimates[name] = Estimate(*np.multiply(estimates[name], np.ptp(rows.label_range)).tolist())
    return {name: found if is_on_scale or name in ON_ANY_SCALE else Estimate() for name, found in estimates.items()}


def _as_record(estimates: Mapping[str, Estimate]) -> dict[str, float]:
    record: dict[str, float] = {}
    for name, (value, lower, upper) in estimates.items():
        record |= {name: value, f"{name}_lower": lower, f"{name}_upper": upper}
    return record
