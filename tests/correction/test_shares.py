import numpy as np
import pytest
from scipy import stats

from ddbias_llm.correction.shares import powered_shares

TRUTH = np.array([0.5, 0.3, 0.17, 0.03])


def draw(rng, rows, accuracy=0.7):
    """Return labels, and the probabilities of a judge whose errors all go to the second class."""
    labels = rng.choice(4, rows, p=TRUTH)
    return labels, 0.05 + 0.8 * np.eye(4)[np.where(rng.random(rows) < accuracy, labels, 1)]


def test_without_useful_probabilities_the_interval_is_wilsons():
    labels = np.repeat([0, 1, 2], [40, 17, 3])
    found = powered_shares(np.full((500, 4), 0.25), np.full((60, 4), 0.25), labels, np.arange(60), 0.9)
    wilson = [stats.binomtest(count, 60).proportion_ci(0.9, "wilson") for count in (40, 17, 3, 0)]
    assert np.column_stack(found[1:]) == pytest.approx(np.array(wilson), abs=1e-9)


def test_shares_add_up_and_cover_and_beat_the_labels_alone():
    rng = np.random.default_rng(0)
    covered, widths = [], []
    for _ in range(400):
        labels, held_out = draw(rng, 60)
        share, lower, upper = powered_shares(draw(rng, 1000)[1], held_out, labels, np.arange(60), 0.9)
        assert share.sum() == pytest.approx(1)
        assert ((lower >= 0) & (lower <= share) & (share <= upper)).all()
        covered.append((lower <= TRUTH) & (upper >= TRUTH))
        widths.append(upper[0] - lower[0])
    assert np.mean(covered, axis=0).min() > 0.86
    assert np.mean(widths) < 0.85 * 2 * 1.645 * np.sqrt(0.25 / 60)


def test_copies_in_one_group_add_nothing():
    rng = np.random.default_rng(1)
    (labels, held_out), population = draw(rng, 40), draw(rng, 100_000)[1]
    once = powered_shares(population, held_out, labels, np.arange(40), 0.9)
    copies = np.repeat(np.arange(40), 5)
    copied = powered_shares(population, held_out[copies], labels[copies], copies, 0.9)
    assert (copied.upper - copied.lower)[:2] == pytest.approx((once.upper - once.lower)[:2], rel=0.08)


def test_weights_undo_a_skewed_draw_and_one_group_says_nothing():
    labels, flat = np.repeat([0, 1], 20), np.full((40, 2), 0.5)
    weighted = powered_shares(flat, flat, labels, np.arange(40), 0.9, np.repeat([9.0, 1.0], 20))
    assert weighted.share == pytest.approx([0.9, 0.1])
    alone = powered_shares(flat, flat, labels, np.zeros(40, int), 0.9)
    assert (alone.upper - alone.lower == 1).all()
