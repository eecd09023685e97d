"""The time and memory of predicting a million rows of `banking` from given answers, which are simulated.

python -m benchmarks.classes.million DATA
"""

import resource
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from ddbias_llm import DDbiasClassifier

ROWS, LABELS, ACCURACY = 1_000_000, 231, 0.7

if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    rng = np.random.default_rng(0)
    table = pd.read_parquet(Path(sys.argv[1], "classes", "banking.parquet")).sample(ROWS, replace=True, random_state=0)
    texts = table["text"] + " " + pd.Series(range(ROWS), table.index).astype(str)
    answers = table["label"].where(rng.random(ROWS) < ACCURACY, rng.permutation(table["label"].to_numpy()))
    classifier = DDbiasClassifier(None, table["label"].unique().tolist())
    classifier.fit(texts[:LABELS], table["label"][:LABELS], scores=answers[:LABELS])

    started = time.process_time()
    probabilities = classifier.predict_proba(texts, scores=answers)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"{probabilities.shape}: {time.process_time() - started:.0f} s of one core, and a peak of {peak / 1e9:.2f} GB."
    )
