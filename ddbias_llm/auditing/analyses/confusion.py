"""The first judge's answers by the labels, counted over the labelled rows."""

from itertools import pairwise

import numpy as np
import pandas as pd

from ddbias_llm.auditing.analyses.compared import Compared
from ddbias_llm.auditing.scored import ScoredRows
from ddbias_llm.core.learner import Array

MAX_VALUES = 11  # that get a row or a column each, as on a scale of 0 to 10
BINS = 5
DECIMALS = 6  # to which two values must agree to be one


def count_confusion(rows: ScoredRows, compared: Compared) -> pd.DataFrame:
    """Return a row for each of the judge's answers and a column for each label, both rising.

    Where either has many values, they are put in bins of equal width, which are named as in "1 to 1.8".
    """
    scores = rows.scores[compared.rows]
    has_score = np.isfinite(scores)
    answers = _classes(scores[has_score], rows.scores[np.isfinite(rows.scores)], rows.label_range)
    possible_labels = np.r_[compared.labels, rows.label_range] if compared.two_valued else compared.labels
    labels = _classes(compared.labels[has_score], possible_labels, rows.label_range)
    counts = np.zeros((len(answers.categories), len(labels.categories)), int)
    np.add.at(counts, (answers.codes, labels.codes), 1)
    return pd.DataFrame(counts, answers.categories.rename("judge"), labels.categories.rename("label"))


def _classes(values: Array, possible: Array, label_range: tuple[float, float]) -> pd.Categorical:
    distinct = np.unique(possible.round(DECIMALS))
    if len(distinct) <= MAX_VALUES:
        names = distinct.astype(int) if (distinct % 1 == 0).all() else distinct
        return pd.Categorical.from_codes(np.searchsorted(distinct, values.round(DECIMALS)), pd.Index(names))
    edges = np.linspace(*label_range, BINS + 1).round(DECIMALS)
    bins = [f"{low:zg} to {high:zg}" for low, high in pairwise(edges)]
    return pd.Categorical.from_codes(np.digitize(values.round(DECIMALS), edges[1:-1]), pd.Index(bins))
