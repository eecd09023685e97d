"""A bias with a known truth: training rows that were sampled by a hidden factor, with their real texts and labels.

Think of a list from which unappealing restaurants have dropped out. A restaurant's hidden appeal is

    appeal = label + 0.5 * latitude + 0.5 * noise,

with each term in standard deviations, and the half with the most appeal stays. A model that learns from that half
overrates restaurants, and most of all those with poor reviews. This is selection bias in the sense of Heckman (1979),
"Sample selection bias as a specification error".
"""

import numpy as np
import pandas as pd
from sklearn.preprocessing import scale

LOCATION_WEIGHT = 0.5
NOISE_WEIGHT = 0.5
KEPT_SHARE = 0.5


def biased_sample(restaurants: pd.DataFrame) -> pd.DataFrame:
    """Return the restaurants with the most hidden appeal, in their order. The same table gives the same sample."""
    noise = np.random.default_rng(0).normal(size=len(restaurants))
    label, latitude = scale(restaurants[["label", "latitude"]]).T
    appeal = label + LOCATION_WEIGHT * latitude + NOISE_WEIGHT * noise
    return restaurants[appeal > np.quantile(appeal, 1 - KEPT_SHARE)]
