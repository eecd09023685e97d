import numpy as np
import pytest

from ddbias_llm.errors import InputError
from ddbias_llm.labels.draw import queue_evenly

SYSTEMS = np.repeat([0, 1, 2], 20)
NONE, ALL = np.zeros(60, bool), np.ones(60, bool)


def draw_to_label(systems, labelled, eligible, k, seed):
    return queue_evenly(systems, labelled, seed, eligible).draw(k)


def test_the_systems_with_the_fewest_labels_come_first():
    labelled = np.arange(60) < 6
    drawn = draw_to_label(SYSTEMS, labelled, ALL, 15, 0)
    assert np.bincount(SYSTEMS[drawn]).tolist() == [1, 7, 7]
    assert len(set(drawn)) == 15 and not labelled[drawn].any()


def test_a_system_that_runs_out_leaves_its_share_to_the_others():
    eligible = np.arange(60) >= 18
    drawn = draw_to_label(SYSTEMS, NONE, eligible, 12, 0)
    assert np.bincount(SYSTEMS[drawn]).tolist() == [2, 5, 5] and eligible[drawn].all()


def test_rows_ties_and_order_are_random_whatever_a_systems_size():
    systems, labelled = np.repeat([0, 1], [4, 16]), np.arange(20) == 0
    draws = np.array([draw_to_label(systems, labelled, np.ones(20, bool), 2, seed) for seed in range(1200)])
    shares = np.bincount(draws.ravel()) / len(draws)  # one row of system 1, and then a tie
    assert shares[1:4] == pytest.approx(0.5 / 3, abs=0.035) and shares[4:] == pytest.approx(1.5 / 16, abs=0.03)
    assert systems[draws].mean(axis=0) == pytest.approx(0.75, abs=0.04)


def test_too_few_rows_give_a_warning():
    with pytest.warns(UserWarning, match="Only 3 rows are left"):
        assert sorted(draw_to_label(SYSTEMS, np.arange(60) >= 3, ALL, 10, 0)) == [0, 1, 2]
    with pytest.warns(UserWarning, match="Only 0 rows"):
        assert not len(draw_to_label(SYSTEMS, ALL, ALL, 1, 0))
    with pytest.raises(InputError, match="k=0"):
        draw_to_label(SYSTEMS, NONE, ALL, 0, 0)
