import numpy as np
import pytest

from ddbias_llm.stats.raters import assess_raters

ROWS = 60
SYSTEMS = np.arange(ROWS) % 3


def panel(seed, offsets=(0, 0, 0), per_row=None, rows=ROWS):
    """Return ratings from 1 to 5, a judge's scores, and the true labels."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(3, 0.9, rows)
    ratings = truth[:, None] + offsets + rng.normal(0, 0.5, (rows, len(offsets)))
    ratings[rng.random(ratings.shape).argsort(1) >= (per_row or len(offsets))] = np.nan
    return ratings, truth + rng.normal(0, 0.7, rows), truth


def assess(ratings, scores, systems=SYSTEMS, label_range=(1, 5)):
    return assess_raters(ratings, scores, systems[:, None], systems, label_range)


def faults(checks):
    return {rater: suspicion.fault for rater, suspicion in checks.suspects.items()}


@pytest.mark.parametrize("offsets", [(0.5,), (0.5, -0.2, 0.1)])
def test_labels_are_unchanged_where_every_rater_rates_every_labelled_row(offsets):
    ratings, scores, _ = panel(0, offsets)
    ratings[40:] = np.nan
    _, found = assess(ratings, scores)
    np.testing.assert_array_equal(found.labels, ratings.mean(1))
    assert found.loadings.shape == (ROWS, 0)
    assert found.means == pytest.approx(offsets - np.mean(offsets), abs=0.15)


def test_the_loadings_cover_what_is_left_of_the_offsets():
    """A lenient rater labels the even rows and a strict one the odd rows, with 8 in common."""
    systems, rows = np.arange(ROWS) % 2, np.arange(ROWS)[:, None]
    lead = np.where(systems == 0, 2, -2) / ROWS
    covered, left = [], []
    for seed in range(300):
        ratings, scores, truth = panel(seed, (0.5, -0.5))
        ratings[(systems[:, None] != [0, 1]) & (rows >= 8)] = np.nan
        _, found = assess(ratings, scores, systems)
        errors = found.labels - truth
        left.append(lead @ errors)
        covered.append(abs(left[-1]) < 1.645 * np.sqrt(np.sum((lead @ found.loadings) ** 2) + 0.5**2 * lead @ lead))
    assert abs(np.mean(left)) < 0.08 and 0.86 <= np.mean(covered) <= 0.96


def test_raters_who_share_no_rows_can_be_told_from_systems_only_if_they_cross_them():
    ratings, scores, _ = panel(0, (0.6, -0.6), rows=200)
    raters = np.arange(200) % 2
    ratings[raters[:, None] != [0, 1]] = np.nan
    _, crossed = assess(ratings, scores, np.arange(200) // 100)
    _, following = assess(ratings, scores, raters)
    np.testing.assert_allclose(crossed.labels, np.nansum(ratings, axis=1))
    assert crossed.means == pytest.approx([0.6, -0.6], abs=0.15) and crossed.system_doubts.max() < 0.05
    assert following.means == pytest.approx([0, 0], abs=1e-6) and following.system_doubts.min() > 1


def test_hundreds_of_raters_get_few_factors_and_labels_nearer_the_truth():
    offsets = np.random.default_rng(1).normal(0, 0.5, 200)
    ratings, scores, truth = panel(0, offsets - offsets.mean(), per_row=2, rows=1200)
    ratings[1000:] = np.nan
    checks, found = assess(ratings, scores, np.arange(1200) % 3)
    assert not checks.suspects and 0 < found.loadings.shape[1] <= 11 and not found.loadings[1000:].any()
    plain = np.nanmean(ratings[:1000], axis=1)
    assert np.std(found.labels[:1000] - truth[:1000]) < 0.85 * np.std(plain - truth[:1000])
    assert 0.84 <= np.mean(np.abs(found.means - offsets + offsets.mean()) < 1.645 * found.deviations) <= 0.96


def test_a_tie_breaker_moves_no_label_and_is_no_suspect():
    ratings, scores, _ = panel(0, (0.2, -0.2, 0.6), rows=300)
    ratings = (ratings > 3).astype(float)
    ratings[ratings[:, 0] == ratings[:, 1], 2] = np.nan
    checks, found = assess(ratings, scores, np.arange(300) % 3, (0, 1))
    assert list(checks.breaks_ties) == [False, False, True] and not checks.suspects
    np.testing.assert_array_equal(found.labels, np.nanmean(ratings, axis=1))


def test_an_occasional_rater_does_not_move_the_other_labels():
    ratings, scores, _ = panel(0, (0, 1))
    ratings[2:, 1] = np.nan
    _, found = assess(ratings, scores)
    np.testing.assert_array_equal(found.labels[2:], ratings[2:, 0])
    assert found.loadings[:2].any() and not found.loadings[2:].any()
    assert found.means[0] == 0 and abs(found.means[1] - 1) < 2 * found.deviations[1] < 1.5


@pytest.mark.parametrize("per_row", [3, 2, 1])
@pytest.mark.parametrize("fault", ["reversed", "random", "constant"])
def test_a_suspect_is_named_and_left_out(fault, per_row):
    ratings, scores, _ = panel(0, per_row=per_row, rows=180)
    spoilt = {"reversed": 6 - ratings[:, 1], "random": np.random.default_rng(1).integers(1, 6, 180), "constant": 4}
    ratings[:, 1] = np.where(np.isnan(ratings[:, 1]), np.nan, spoilt[fault])
    checks, found = assess(ratings, scores, np.arange(180) % 3)
    assert faults(checks) == {1: fault} and checks.contradiction is None
    _, without = assess(ratings[:, [0, 2]], scores, np.arange(180) % 3)
    np.testing.assert_allclose(found.labels, without.labels)


@pytest.mark.parametrize("raters, per_row, pass_mark", [(3, 3, None), (3, 1, None), (3, 2, 1.8), (12, 2, 3)])
def test_honest_raters_are_seldom_named(raters, per_row, pass_mark):
    named = []
    for seed in range(60):
        ratings, scores, _ = panel(seed, np.linspace(-0.4, 0.4, raters), per_row)
        if pass_mark:
            ratings = np.heaviside(ratings - pass_mark, 0)
        checks, _ = assess(ratings, scores, label_range=(0, 1) if pass_mark else (1, 5))
        named.append(bool(checks.suspects or checks.contradiction))
    assert np.mean(named) <= 0.05


@pytest.mark.parametrize("labels_each", [10, 30])
def test_small_files_are_seldom_named_where_failures_are_rare(labels_each):
    named, rows = 0, np.arange(120)
    for seed in range(40):
        rng = np.random.default_rng(seed)
        passes = rng.random(120) > 0.08
        ratings = np.where(rows[:, None] // labels_each == np.arange(120 // labels_each), passes[:, None], np.nan)
        scores = 1.0 * (passes != (rng.random(120) < 0.02))
        named += bool(assess(ratings, scores, rows % 2, (0, 1))[0].suspects)
    assert named <= 2


def test_the_judge_settles_a_contradiction_only_if_it_is_clear():
    ratings, scores, _ = panel(0, (0, 0))
    ratings[:, 0] = 6 - ratings[:, 0]
    settled, _ = assess(ratings, scores)
    assert faults(settled) == {0: "reversed"} and settled.contradiction is None
    unsettled, _ = assess(ratings, np.random.default_rng(1).permutation(scores))
    assert not unsettled.suspects and unsettled.contradiction == (0, 1)


def test_a_judge_that_is_blind_on_one_system_does_not_accuse_its_rater():
    ratings, scores, _ = panel(0, rows=300)
    systems = np.arange(300) % 3
    ratings[systems[:, None] != [0, 1, 2]] = np.nan
    scores[systems == 0] = np.random.default_rng(1).normal(5, 0.3, 100)
    assert not assess(ratings, scores, systems)[0].suspects
