"""Which rows to label next."""

from collections.abc import Iterable, Sequence

import numpy as np

from ddbias_llm.core.geometry import Geometry
from ddbias_llm.core.learner import Indices, Output
from ddbias_llm.data.rows import Row, is_blank, text_key
from ddbias_llm.errors import InputError, check_count

MAX_CANDIDATES = 2000  # enough to stand for any pool, and each costs a first pass
MAX_SUGGESTIONS = 500
WIDTH = 4.0  # of the RBF kernel, in mean squared distances
NOISE = 0.1  # a label's variance, where the kernel's is about one


def candidates(pool: Sequence[Row], labelled: Iterable[Row], k: int, seed: int) -> Indices:
    """The positions from which `k` are to be chosen: one for each text that has no label yet."""
    check_count("k", k)
    known = set(map(text_key, labelled))
    first_of = {text_key(row): index for index, row in reversed(list(enumerate(pool))) if not is_blank(row)}
    found = np.array(sorted(index for key, index in first_of.items() if key not in known), dtype=int)
    if k > min(len(found), MAX_SUGGESTIONS):
        raise InputError(f"k={k} is more than the {len(found):,} new texts, or the limit of {MAX_SUGGESTIONS}.")
    if len(found) > MAX_CANDIDATES:
        return np.sort(np.random.default_rng(seed).choice(found, MAX_CANDIDATES, replace=False))
    return found


def most_informative(rows: Output, labelled: int, k: int) -> Indices:
    """Greedily, the `k` rows whose labels would most lower a Gaussian process's variance over all unlabelled rows.

    `rows` is a batch of one that starts with the `labelled` ones. Indices count from the first row after those.
    """
    covariance = WIDTH * np.exp(-Geometry(rows).distances(rows).mean(0)[0] / WIDTH)
    chosen: list[int] = []
    for step in range(labelled + k):
        best = step
        if step >= labelled:
            pool = covariance[labelled:, labelled:]
            gain = np.einsum("ij,ij->j", pool, pool) / (pool.diagonal() + NOISE)
            gain[chosen] = -1
            chosen.append(int(gain.argmax()))
            best = labelled + chosen[-1]
        covariance -= np.outer(covariance[best], covariance[best] / (covariance[best, best] + NOISE))
    return np.array(chosen)
