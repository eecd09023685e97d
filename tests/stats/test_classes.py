"""The mathematics of an audit of classes, on arrays."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logit
from sklearn import metrics

from ddbias_llm.stats.agreement import measure_classes
from ddbias_llm.stats.regression import powered_logistic
from ddbias_llm.stats.sampling import LabelledSample, Pool, Sampling
from ddbias_llm.stats.shares import NO_CLASS, ClassifiedRows, share_differences


def sampling_of(is_labelled, systems=None):
    return Sampling.of([Pool.assumed(is_labelled)], np.zeros(len(is_labelled), int) if systems is None else systems)


def two_systems(truth, is_labelled, rng, questions=None):
    """Return the rows of two systems of equal size, whose judge is right in about three rows of four."""
    answers = np.where(rng.random(len(truth)) < 0.6, truth, 0)
    probabilities = np.array([[0.6, 0.25, 0.15], [0.05, 0.9, 0.05], [0.05, 0.05, 0.9]])[answers]
    systems = np.repeat([0, 1], len(truth) // 2)
    questions = np.arange(len(truth)) if questions is None else questions
    labels = np.where(is_labelled, truth, NO_CLASS)
    return ClassifiedRows(probabilities, labels, questions, sampling_of(is_labelled, systems)), np.split(
        np.arange(len(truth)), 2
    )


@pytest.mark.parametrize("is_finite", [False, True])
def test_differences_cover(is_finite):
    rng, shares, covered = np.random.default_rng(0), np.array([[0.5, 0.3, 0.2], [0.3, 0.3, 0.4]]), []
    for _ in range(250):
        truth = np.concatenate([rng.choice(3, 100, p=own) for own in shares])
        rows, parts = two_systems(truth, np.arange(200) % 100 < 40, rng)
        _, lower, upper = share_differences([rows.shares_in(part, 0.9, is_finite) for part in parts], 0.9)[:, 0]
        real = np.subtract(*([np.bincount(truth[part]) / 100 for part in parts] if is_finite else shares))
        covered.append((lower <= real) & (real <= upper))
    assert 0.86 < np.mean(covered) < 0.95


def test_systems_that_agree_on_the_same_questions_differ_less():
    rng = np.random.default_rng(1)
    truth, widths = np.tile(rng.choice(3, 200), 2), []
    truth[:10] = 0
    for questions in (None, np.tile(np.arange(200), 2)):
        rows, parts = two_systems(truth, np.ones(400, bool), rng, questions)
        _, lower, upper = share_differences([rows.shares_in(part, 0.9, False) for part in parts], 0.9)
        widths.append(upper - lower)
    assert (widths[1] < widths[0] / 2).all()


def test_a_system_without_labels_may_have_any_shares():
    rng = np.random.default_rng(2)
    rows, parts = two_systems(rng.choice(3, 200), np.arange(200) < 50, rng)
    share, lower, upper = rows.shares_in(parts[1], 0.9, False).with_ends
    assert share.sum() == pytest.approx(1) and upper - lower == pytest.approx(np.ones(3))


def test_labels_picked_by_the_answer_are_found_and_random_ones_are_not():
    rng, rows = np.random.default_rng(3), np.arange(1000)
    answers = rng.choice(4, 1000, p=[0.7, 0.1, 0.1, 0.1])
    picked = np.isin(rows, [np.flatnonzero(answers == answer)[:15] for answer in range(4)])
    assert sampling_of(picked).banded_by_answer(answers, rows).strata.max() == 3
    many = rng.choice(77, 1000)
    found = [sampling_of(rng.random(1000) < 0.06).banded_by_answer(many, rows).is_banded.any() for _ in range(20)]
    assert not any(found)


def test_the_scorecard_is_scikit_learns():
    rng = np.random.default_rng(4)
    labels = rng.choice(3, 80)
    answers = np.where(rng.random(80) < 0.6, labels, rng.choice(2, 80))
    sample = LabelledSample.of(np.arange(80), sampling_of(np.arange(500) < 80), np.arange(500))
    by_class, overall = measure_classes(answers, labels, sample, np.zeros(4, int), 0.9, seed=0)
    found = [[estimate.value for estimate in measures.values()] for measures in by_class]
    assert np.transpose(found[:3]) == pytest.approx(
        np.array(metrics.precision_recall_fscore_support(labels, answers)[:3])
    )
    assert np.isnan(found[3]).all()
    assert overall["kappa"].value == pytest.approx(metrics.cohen_kappa_score(labels, answers))
    right = (answers == labels).sum()
    assert overall["accuracy"][1:] == pytest.approx(stats.beta(right + 0.5, 80.5 - right).ppf([0.05, 0.95]), abs=0.015)


def logistic(design, predictions, labels, groups=None):
    groups, count = np.arange(len(design)) if groups is None else groups, len(labels)
    return powered_logistic(design, predictions, np.arange(count), labels, groups, np.full(count, len(design) / count))


def test_a_table_of_two_by_two_gets_haldanes_log_odds():
    design = np.column_stack([np.ones(40), np.repeat([0, 1], 20)])
    labels = 1.0 * (np.arange(40) < 8)  # The second group has no case, so plain log odds would be infinite.
    found = logistic(design, np.full(40, 0.2), labels)
    assert found.coefficient.cumsum() == pytest.approx(logit(np.array([8.5, 0.5]) / 21), abs=1e-5)
    assert np.isfinite(found.standard_error).all()


def test_logistic_intervals_cover_though_the_judge_is_biased_and_gain_from_it():
    rng, slopes, covered, errors = np.random.default_rng(5), np.array([-1, 1, 0]), [], []
    for _ in range(150):
        design = np.column_stack([np.ones(500), rng.normal(size=500), rng.random(500) < 0.5])
        truth = 1.0 * (rng.random(500) < expit(design @ slopes))
        predictions = 0.1 + 0.8 * np.where(rng.random(500) < 0.15 * design[:, 2], 1, truth)
        found, alone = (logistic(design, given, truth[:80]) for given in (predictions, np.full(500, 0.5)))
        covered.append(np.abs(found.coefficient - slopes) < stats.t.ppf(0.95, found.freedom) * found.standard_error)
        errors.append(np.abs([found.coefficient - slopes, alone.coefficient - slopes]).mean(1))
    assert 0.86 < np.mean(covered) < 0.96
    assert np.divide(*np.mean(errors, axis=0)) < 0.8


def test_a_category_without_labels_has_no_bounds():
    rng = np.random.default_rng(6)
    design = np.column_stack([np.ones(200), np.arange(200) >= 150])
    truth = 1.0 * (rng.random(200) < 0.4)
    assert np.isinf(logistic(design, 0.2 + 0.6 * truth, truth[:50]).standard_error).tolist() == [False, True]
