"""All that an audit's report shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ddbias_llm.evaluation.audit.judged import Judged
from ddbias_llm.evaluation.audit.ranking import Ranking
from ddbias_llm.evaluation.audit.terms import Term


@dataclass(frozen=True)
class Findings:
    summary: dict[str, Any]  # as `Audit.to_dict` gives it
    judged: Judged
    ranking: Ranking
    terms: Sequence[Term]  # with a value for each judged row
    errors: pd.DataFrame  # of the correction and its baselines, as in an `Evaluation`
    agreement: str | None  # of the raters, as a sentence
    texts: pd.DataFrame  # of every row of the sheet, under its name there: a column for each field
    contexts: pd.Series | None
    label_range: tuple[float, float]
    places: int  # decimal ones, that suit the range
    drift: str | None  # of a later sheet, as a sentence
