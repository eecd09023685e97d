"""Which rows to label next."""

import numpy as np

from ddbias_llm.core.geometry import Geometry
from ddbias_llm.core.kernels import WIDTH
from ddbias_llm.core.learner import Indices, Output

NOISE = 0.1  # a label's variance, where the kernel's is about one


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
