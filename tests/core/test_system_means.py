import numpy as np
import pytest

from ddbias_llm.core import system_means as module
from ddbias_llm.core.system_means import system_means, win_rates


@pytest.fixture(autouse=True)
def few_draws(monkeypatch):
    monkeypatch.setattr(module, "DRAWS", 500)


def sheet(rng, shifts, labels=8, rows=100, question_noise=0.0):
    """Every system answers the same questions, and its first `labels` answers are labelled."""
    systems, questions = np.repeat(np.arange(len(shifts)), rows), np.tile(np.arange(rows), len(shifts))
    predictions = rng.uniform(0.35, 0.65, len(systems))
    noise = rng.normal(0, 0.1, len(systems)) + rng.normal(0, question_noise, rows)[questions]
    truth = (predictions + np.asarray(shifts)[systems] + noise).clip(0, 1)
    given = predictions, np.where(questions < labels, truth, np.nan), systems, questions
    return given, np.bincount(systems, truth) / rows


def coverage(make, draws=200):
    """Of each system, and the mean width."""
    held, widths = [], []
    for draw in range(draws):
        given, truth = make(np.random.default_rng(draw))
        lower, upper = np.quantile(system_means(*given, draw).draws, [0.05, 0.95], axis=0)
        held.append((lower <= truth) & (truth <= upper))
        widths.append(upper - lower)
    return np.mean(held, axis=0), np.mean(widths)


def test_like_systems_lend_each_other_their_labels():
    held, width = coverage(lambda rng: sheet(rng, [0.1] * 6, labels=4), draws=100)
    student = 2 * 2.353 * 0.92 * 0.1 / np.sqrt(4)  # on a system's own errors
    assert held.mean() > 0.87 and width < 0.8 * student


def test_an_unusual_system_is_not_pulled_in():
    assert coverage(lambda rng: sheet(rng, [0] * 5 + [-0.3]), draws=100)[0][-1] > 0.8


def test_labelling_the_same_questions_for_all_systems_is_allowed_for():
    assert coverage(lambda rng: sheet(rng, [0] * 4, labels=6, question_noise=0.12))[0].mean() > 0.86


def test_labels_that_are_all_yes_prove_no_certainty():
    labels = np.r_[np.ones(20), np.full(500, np.nan)]
    draws = system_means(np.full(520, 0.97), labels, np.zeros(520, int), np.arange(520), 0).draws
    assert 0.8 < np.quantile(draws, 0.05) < 0.93


def test_a_system_that_is_fully_labelled_is_known():
    given, truth = sheet(np.random.default_rng(0), [0, 0.1], labels=100)
    np.testing.assert_allclose(system_means(*given, 0).draws, np.tile(truth, (500, 1)))


def test_the_win_rates_of_two_systems_are_complements_and_cover():
    held = []
    for draw in range(250):
        rng = np.random.default_rng(draw)
        sides = np.array([[0, 1], [1, 0]])[rng.integers(0, 2, 300)]
        second_wins = 1.0 * (rng.random(300) < np.where(sides[:, 1] == 0, 0.7, 0.3))
        labels = np.where(np.arange(300) < 40, second_wins, np.nan)
        draws = win_rates(np.full(300, 0.5), labels, sides, np.arange(300), draw).draws
        np.testing.assert_allclose(draws.sum(1), 1)
        lower, upper = np.quantile(draws[:, 0], [0.05, 0.95])
        held.append(lower <= np.where(sides[:, 1] == 0, second_wins, 1 - second_wins).mean() <= upper)
    assert np.mean(held) > 0.86
