"""Generated texts with a judge's scores and true labels, for pipelines without a model."""

import numpy as np
import pandas as pd

from ddbias_llm import DDbiasPipeline

WORDS = np.array(["the", "soup", "was", "cold", "warm", "good", "bad", "table", "waiter", "very", "not", "and", "but"])
SYSTEMS = {"north": 0.8, "south": -0.8, "east": 0.0}  # by how much the judge overrates each


def texts(rng, count):
    return np.array([" ".join(rng.choice(WORDS, rng.integers(5, 25))) for _ in range(count)], dtype=object)


def table(count, seed=0):
    """`judge` overrates by `system`; `second` and `third` are fair but noisy. Three rows share each `question`."""
    rng = np.random.default_rng(seed)
    label, system = rng.uniform(1.3, 4.7, count), rng.choice(list(SYSTEMS), count)
    return pd.DataFrame(
        {
            "text": texts(rng, count),
            "label": label,
            "judge": label + [SYSTEMS[name] for name in system] + rng.normal(0, 0.15, count),
            "second": label + rng.normal(0, 0.3, count),
            "third": label + rng.normal(0, 0.3, count),
            "question": texts(rng, count)[np.arange(count) // 3],
            "system": system,
            "price": rng.uniform(5, 50, count),
        }
    ).round(2)


def every_column(rows):
    return {
        "scores": rows[["judge", "second", "third"]],
        "context": rows["question"],
        "covariates": rows[["system", "price"]],
    }


def pipeline(**options):
    return DDbiasPipeline(None, **{"scale": (1, 5)} | options)


def rmse(values, labels):
    return np.sqrt(np.mean((np.asarray(values) - np.asarray(labels)) ** 2))
