"""The mean of a population, where the labels were picked from one end of the scale."""

import numpy as np
import pytest

from ddbias_llm import DDbiasPipeline
from tests.allowed_warnings import allowing

pytestmark = allowing("narrow labels", "far text", "suspect label")


@pytest.mark.parametrize("sign", [1, -1], ids=["top", "bottom"])
def test_the_interval_still_holds_the_mean(sign):
    rng = np.random.default_rng(0)
    labels = rng.uniform(1, 5, 400)
    scores = (labels + rng.normal(0, 1, 400)).clip(1, 5)
    texts = np.array([f"Answer {row}" for row in range(400)])
    picked = np.flatnonzero(sign * (labels - 3) > 1)[:40]
    pipe = DDbiasPipeline(None, scale=(1, 5)).fit(texts[picked], labels[picked], scores=scores[picked])
    estimate = pipe.estimate_mean(texts, scores=scores)
    assert sign * (estimate.mean - labels.mean()) > 0.3 and estimate.lower < labels.mean() < estimate.upper
    assert estimate.upper - estimate.lower < 4
