"""The time and memory of a fit on thousands of labels.

python -m benchmarks.many_labels
"""

import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd

from ddbias_llm import DDbiasPipeline
from ddbias_llm.data.tables.formats import as_markdown

WORDS, WIDTH, MOST, QUERIES = 100, 384, 5000, 1000
CASES = {
    "2,000 labels": (2000, 1),
    "5,000 labels": (5000, 1),
    "5,000 labels, in two groups": (5000, 2500),
}


def measure(count: int, group_size: int) -> list[str]:
    """Random texts of about 500 characters, and an embedder that costs nothing. The bias is linear in its vectors."""
    rng, total = np.random.default_rng(0), MOST + QUERIES
    texts = [" ".join(map(str, words)) for words in rng.integers(10_000, size=(total, WORDS))]
    vectors, scores = rng.normal(size=(total, WIDTH)) / np.arange(1, WIDTH + 1) ** 0.5, rng.uniform(1, 5, total)
    labels = np.clip(scores + vectors @ rng.normal(0, 0.2, WIDTH) + rng.normal(0, 0.5, total), 1, 5)
    vector_of = dict(zip(texts, vectors, strict=True))
    pipe = DDbiasPipeline(None, scale=(1, 5), embedder=lambda given: [vector_of[text] for text in given])
    warnings.simplefilter("ignore")
    start = time.perf_counter()
    pipe.fit(texts[:count], labels[:count], scores=scores[:count], groups=np.arange(count) // group_size)
    seconds = time.perf_counter() - start
    errors = pipe.predict(texts[MOST:], scores=scores[MOST:]) - labels[MOST:]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return [f"{seconds:.1f} s", f"{peak:.2f} GB", f"{np.sqrt(np.mean(errors**2)):.3f}"]


def main() -> None:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = {name: pool.submit(measure, *case).result() for name, case in CASES.items()}
    print(as_markdown(pd.DataFrame(rows, ["fit", "peak memory", "RMSE"]).T.rename_axis("case")))


if __name__ == "__main__":
    main()
