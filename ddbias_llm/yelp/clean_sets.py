"""Several clean sets for one task, so that a result does not rest on a lucky or an unlucky one."""

import warnings

import numpy as np
import pandas as pd

from ddbias_llm.selection.unbiased import select_unbiased
from ddbias_llm.yelp.aspects import SCORES
from ddbias_llm.yelp.task import LOCATION, SIZES, YelpTask

CANDIDATES = 3 * SIZES[-1]  # from which the selector chooses each further set


def selected_sets(task: YelpTask, count: int) -> list[pd.DataFrame]:
    """Return the task's own clean set, and further ones that the selector chooses from random unseen restaurants.

    Each is ranked, best first. No restaurant in them was trained on, but some are test restaurants.
    """
    size = SIZES[-1]
    candidates = min(CANDIDATES, (size + len(task.unseen)) // 2)  # fewer than all, or every set would be the same
    sets = [task.clean]
    for seed in range(1, count):
        pool = task.unseen.sample(candidates, random_state=np.random.default_rng(seed))
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The table shows how good the sets are.
            chosen = select_unbiased(pool[list(SCORES)], pool[LOCATION], size)
        sets.append(pool.iloc[chosen.indices])
    return sets


def random_sets(task: YelpTask, count: int) -> list[pd.DataFrame]:
    """Return random sets of unseen restaurants. The first has no test restaurant, so each of those is scored."""
    first = task.clean.sample(frac=1, random_state=np.random.default_rng(0))
    return [
        first,
        *(task.unseen.sample(SIZES[-1], random_state=np.random.default_rng(seed)) for seed in range(1, count)),
    ]
