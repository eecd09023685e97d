"""How scores and votes without texts go through a pipeline, which needs a text for every row.

Each row gets a placeholder from which the method reads nothing. All placeholders have one length and one style, and
they are shorter than the runs of characters by which a text's content is measured.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from string import ascii_lowercase

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Output
from ddbias_llm.data.rows import Rows
from ddbias_llm.features.settings import SIZES, LightSettings
from ddbias_llm.models.scorers import Scorer
from ddbias_llm.steps.methods import Method
from ddbias_llm.steps.steps import Measure, Steps

METHOD_WITHOUT_TEXTS = Method(light=LightSettings(grams=(max(SIZES),), bits=min(SIZES)))
DIGITS = 7  # of the number in a placeholder


def placeholders(fields: Sequence[str], index: pd.Index, numbered: bool) -> pd.DataFrame:
    """Return a placeholder for each row and field. Labelled rows must be `numbered`, or they would count as copies."""
    numbers = pd.Series([f"{row + 1:0{DIGITS}}" for row in range(len(index))] if numbered else "0" * DIGITS, index)
    return pd.DataFrame({field: letter + numbers for letter, field in zip(ascii_lowercase, fields, strict=False)})


def details_without_texts(steps: Steps, rows: Rows, level: float | None, measure: Measure) -> pd.DataFrame:
    """Return what `Steps.details` would. Rows that are alike in every column are corrected once, which saves much."""
    context = None if rows.context is None else pd.Series(rows.context)
    given = [table.reset_index(drop=True) for table in (rows.scores, rows.covariates, context) if table is not None]
    columns = pd.concat(given, axis=1, ignore_index=True)
    kinds = columns.groupby(list(columns), dropna=False, sort=False).ngroup().to_numpy()
    first_of_each = np.unique(kinds, return_index=True)[1]

    # The scorer still sees every row, so that its warnings count and name them all.
    scorer = _AlreadyScored(steps.model, steps.scorer.score(rows))
    distinct = replace(rows.take(first_of_each), names=first_of_each.tolist())
    details = replace(steps, scorer=scorer).details(distinct, level, explain=False, once=set(), measure=measure)
    return details.iloc[kinds].reset_index(drop=True)


@dataclass
class _AlreadyScored(Scorer):
    """Looks up the first pass of rows whose names are their positions in the sheet."""

    first: Output

    def score(self, rows: Rows) -> Output:
        return self.first.take(np.array(rows.names))
