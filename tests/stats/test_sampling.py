import numpy as np
import pytest

from ddbias_llm.stats.sampling import Pool, Sampling

ROWS, SYSTEMS = 200, 6
CODES = np.repeat(np.arange(SYSTEMS), ROWS)


def flags(positions, count=ROWS * SYSTEMS):
    return np.isin(np.arange(count), positions)


def first_of_each(keys, count):
    """Mark each system's rows with the lowest keys."""
    return (keys.reshape(SYSTEMS, ROWS).argsort(1).argsort(1) < count).ravel()


def banded(is_labelled, scores, **options):
    return Sampling.of([Pool.assumed(is_labelled)], CODES).banded(scores, **options)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_a_label_stands_only_for_the_rows_of_its_pool():
    is_labelled = flags([0, 1, 2, 3, 25], 30)
    sampling = Sampling.of([Pool(np.arange(20), np.arange(4))], np.zeros(30, int))
    assert sampling.weights(is_labelled)[is_labelled].tolist() == [5, 5, 5, 5, 1]
    assert np.flatnonzero(sampling.is_unknown(is_labelled)).tolist() == [20, 21, 22, 23, 24, 26, 27, 28, 29]


def test_a_label_from_a_narrower_pool_counts_for_its_own_row():
    wide, narrow = Pool(np.arange(100), np.arange(10, 100, 10)), Pool(np.arange(5), np.array([1]))
    is_labelled = flags([1, *wide.drawn], 100)
    for pools in ([wide, narrow], [narrow, wide]):
        weights = Sampling.of(pools, np.zeros(100, int)).weights(is_labelled)
        assert weights[is_labelled].tolist() == [1] + [11] * 9


@pytest.mark.parametrize("is_two_valued", [False, True])
@pytest.mark.parametrize("by_question", [False, True])
def test_random_labels_are_seldom_banded(rng, is_two_valued, by_question):
    questions = np.tile(np.arange(ROWS), SYSTEMS)
    scores = rng.random(ROWS)[questions] + 0.1 * rng.random(len(CODES))
    scores = np.where(rng.random(len(CODES)) < 0.02, np.nan, scores > 0.2 if is_two_valued else scores)
    keys = (rng.random(ROWS)[questions] if by_question else rng.random(len(CODES)) for _ in range(60))
    found = [banded(first_of_each(key, 5), scores, chance=0.05, questions=questions).is_banded.any() for key in keys]
    assert sum(found) <= 6


@pytest.mark.parametrize("key", [lambda s: s, lambda s: -s, lambda s: -abs(s - 0.5)], ids=["low", "high", "ends"])
def test_picked_labels_stand_for_no_rows_beyond_their_scores(rng, key):
    scores = rng.random(len(CODES))
    is_labelled = first_of_each(key(scores), 6)
    assert banded(is_labelled, scores).is_unknown(is_labelled).mean() > 0.95


def test_one_system_that_was_picked_alone_is_banded_alone(rng):
    scores = rng.random(len(CODES))
    is_labelled = first_of_each(np.where(CODES == 2, scores, rng.random(len(CODES))), 5)
    assert np.array_equal(banded(is_labelled, scores).is_banded, CODES == 2)


def test_the_verdicts_of_a_judge_are_weighed_by_their_shares():
    scores = np.tile(np.arange(ROWS) >= 20, SYSTEMS).astype(float)
    is_labelled = np.tile(flags(np.arange(15, 25), ROWS), SYSTEMS)
    weights = banded(is_labelled, scores).weights(is_labelled)
    assert np.array_equal(weights[is_labelled], np.where(scores[is_labelled], 36, 4))


def test_weights_make_up_for_a_lean_that_is_too_mild_for_bands():
    scores = np.tile(np.arange(ROWS) >= 70, SYSTEMS).astype(float)
    is_labelled = np.tile(flags(np.arange(61, 81), ROWS), SYSTEMS)
    sampling = banded(is_labelled, scores).evened(scores)
    assert not sampling.is_banded.any()
    assert np.average(scores, weights=sampling.weights(is_labelled)) == pytest.approx(0.65, abs=0.025)


def test_rows_without_a_score_are_a_band(rng):
    scores = np.where(np.arange(len(CODES)) % 2, rng.random(len(CODES)), np.nan)
    is_labelled = first_of_each(np.isnan(scores) + rng.random(len(CODES)), 8)
    assert np.array_equal(banded(is_labelled, scores).is_unknown(is_labelled), np.isnan(scores))


def test_a_recorded_draw_is_never_banded(rng):
    scores = rng.random(len(CODES))
    pool = Pool(np.arange(len(CODES)), np.flatnonzero(first_of_each(scores, 10)))
    assert not Sampling.of([pool], CODES).banded(scores).is_banded.any()
