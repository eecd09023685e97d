"""Which rows of a judged sheet people should label next."""

import numpy as np
import pandas as pd

from ddbias_llm.core.learner import Flags, Indices
from ddbias_llm.errors import check_count, warn


def draw_to_label(systems: Indices, labelled: Flags, eligible: Flags, k: int, seed: int) -> Indices:
    """The shuffled positions of `k` eligible rows without a label, each for the system that then has the fewest.

    The draw is random within a system, as an audit's intervals assume. `systems` are codes from 0.
    """
    check_count("k", k)
    rng = np.random.default_rng(seed)
    free = rng.permutation(np.flatnonzero(eligible & ~labelled))
    if len(free) < k:
        warn(f"Only {len(free):,} rows are left to label, of the {k:,} asked for.")
    counts = np.bincount(systems, weights=labelled)
    labels_before = counts[systems[free]] + pd.Series(free).groupby(systems[free]).cumcount().to_numpy()
    return rng.permutation(free[np.lexsort((rng.random(len(free)), labels_before))[:k]])
