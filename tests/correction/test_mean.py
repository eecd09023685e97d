"""The interval of `estimate_mean`, on labels that are far from normal."""

import numpy as np
import pytest

from ddbias_llm.correction.intervals import powered_mean, unseen_error
from tests import judged
from tests.allowed_warnings import allowing

pytestmark = allowing("copies", "suspect label", "far text", "narrow labels")

TEXTS = judged.texts(np.random.default_rng(0), 250)


def test_a_frequent_refusal_with_labels_far_above_the_rest_is_covered():
    covered = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        is_refusal = rng.random(len(TEXTS)) < 0.3
        labels = rng.normal(np.where(is_refusal, 4.6, 1.8), 0.3).clip(1, 5)
        scores = np.where(is_refusal, 2, rng.normal(labels, 0.4).clip(1, 5))
        texts = np.where(is_refusal, "I cannot help with that.", TEXTS)
        pipe = judged.pipeline(scale=(1, 5)).fit(texts[:50], labels[:50], scores=scores[:50])
        estimate = pipe.estimate_mean(texts[50:], scores=scores[50:])
        covered.append(estimate.lower <= labels[50:].mean() <= estimate.upper)
    assert np.mean(covered) >= 0.87


def test_fifteen_labels_that_are_mostly_full_marks_cover_the_mean():
    rng = np.random.default_rng(0)
    values, shares = np.array([5, 4.67, 1.5]), np.array([0.8, 0.11, 0.09])
    covered = []
    for labels in rng.choice(values, (300, 15), p=shares):
        scores = rng.normal(4, 0.5, 200)
        step = unseen_error(labels, (1, 5), two_valued=False)
        estimate = powered_mean(scores[15:], scores[:15], labels, np.arange(15), 0.9, step)
        covered.append(estimate.lower <= values @ shares <= estimate.upper)
    assert np.mean(covered) >= 0.87


@pytest.mark.parametrize(("labels", "size"), [([2, 4.5, 5, 5], 0.5), ([1, 1, 1, 1.25], 0.25), ([5, 5, 5, 5], 2)])
def test_only_a_crowded_top_widens_the_unseen_errors(labels, size):
    assert unseen_error(np.array(labels), (1, 5), two_valued=False) == size
