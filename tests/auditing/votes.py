"""Generated votes between systems whose ratings are known."""

import numpy as np
import pandas as pd
from scipy.special import expit

MATCH_OPTIONS = {"text": None, "scale": (0, 1), "system": ("system_a", "system_b")}


def vote_table(ratings, rows, labels, seed=0, favours=0, agreement=0.7, pairs=None):
    """The judge copies the true vote with the probability `agreement`, and else votes by ratings plus `favours`."""
    rng = np.random.default_rng(seed)
    ratings = np.array(ratings, float)
    pairs = np.argwhere(~np.eye(len(ratings), dtype=bool)) if pairs is None else np.array(pairs)
    first, second = rng.choice(pairs, rows).T

    def votes(points):
        return 1.0 * (rng.random(rows) < expit((points[second] - points[first]) * np.log(10) / 400))

    truth = votes(ratings)
    return pd.DataFrame(
        {
            "system_a": [f"s{code}" for code in first],
            "system_b": [f"s{code}" for code in second],
            "truth": truth,
            "judge": np.where(rng.random(rows) < agreement, truth, votes(ratings + favours)),
            "label": np.where(np.arange(rows) < labels, truth, np.nan),
        }
    )
