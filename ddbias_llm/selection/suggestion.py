"""Which rows to label next."""

import numpy as np

from ddbias_llm.core.geometry import Geometry
from ddbias_llm.core.learner import Indices, Output
from ddbias_llm.data.rows import Rows
from ddbias_llm.errors import InputError, check_count

MAX_CANDIDATES = 2000  # enough to stand for any pool, and each costs a first pass
MAX_SUGGESTIONS = 500
WIDTH = 4.0  # of the RBF kernel, in mean squared distances
NOISE = 0.1  # a label's variance, where the kernel's is about one


def candidates(pool: Rows, labelled: Indices, k: int, seed: int) -> Indices:
    """The positions from which `k` are to be chosen: one for each text that has no label yet.

    `labelled` has the digests of the texts that have one.
    """
    check_count("k", k)
    digests = pool.text_digests
    firsts = np.sort(np.unique(digests, return_index=True)[1])
    found = firsts[~np.isin(digests[firsts], labelled) & ~pool.blank[firsts]]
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
