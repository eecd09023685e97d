import numpy as np
import pytest

from ddbias_llm.stats.agreement import choose_cutoff, label_multiplier, measure_agreement, recalibrate
from ddbias_llm.stats.sampling import LabelledSample, Pool, Sampling

LABELS = 60
SAMPLING = Sampling.of([Pool(np.arange(6000), np.arange(LABELS))], np.zeros(6000, int))
SAMPLE = LabelledSample.of(np.arange(LABELS), SAMPLING, np.arange(6000))


def test_intervals_cover_with_five_percent_failures():
    rng = np.random.default_rng(0)
    truth = {"tpr": 0.9, "tnr": 0.7, "accuracy": 0.89, "offset": 0.95 * 0.9 + 0.05 * 0.3 - 0.95}
    covered = {name: [] for name in truth}
    for seed in range(250):
        labels = (rng.random(LABELS) > 0.05).astype(float)
        scores = (rng.random(LABELS) < np.where(labels, 0.9, 0.3)).astype(float)
        estimates = measure_agreement(scores, labels, SAMPLE, two_valued=True, level=0.9, seed=seed)
        assert np.isnan(estimates["tnr"].value) == labels.all()
        for name, true in truth.items():
            if not np.isnan(estimates[name].value):
                covered[name].append(estimates[name].lower <= true <= estimates[name].upper)
    assert all(0.86 <= np.mean(flags) <= 0.97 for flags in covered.values())


@pytest.mark.parametrize(("noises", "least", "most"), [([1, 1], 0, 0.1), ([1] * 5, 0, 0.1), ([0.3, 1.5], 0.9, 1)])
def test_a_judge_is_called_best_only_if_it_is(noises, least, most):
    rng, called = np.random.default_rng(0), []
    for _ in range(120):
        labels = rng.random(LABELS)
        scores = labels[:, None] + 0.25 * rng.normal(0, noises, (LABELS, len(noises)))
        called.append(recalibrate(scores * np.arange(1, len(noises) + 1), labels, SAMPLE).best(0.9) is not None)
    assert least <= np.mean(called) <= most


def test_combining_judges_whose_errors_are_unrelated_beats_the_best():
    rng = np.random.default_rng(0)
    labels = rng.random(LABELS)
    _, _, upper = recalibrate(labels[:, None] + rng.normal(0, 0.2, (LABELS, 6)), labels, SAMPLE).differences(0.9)
    assert upper[-1] < 0


@pytest.mark.parametrize("mistakes", [0, 6])
def test_judges_that_are_tied_on_every_label_may_still_differ_by_one_unseen_error(mistakes):
    labels = np.arange(LABELS) % 2.0
    scores = np.where(np.arange(LABELS) < mistakes, 1 - labels, labels)
    recalibrated = recalibrate(np.column_stack([scores, scores]), labels, SAMPLE)
    difference, lower, upper = recalibrated.differences(0.9)
    assert (lower[0], upper[0], difference[1]) == (0, 0, 0)
    assert (upper - lower)[1:] / 2 == pytest.approx(1.67 / LABELS, rel=0.05)
    assert recalibrated.best(0.9) is None


def test_a_cutoff_that_is_shown_to_reach_its_recall_seldom_misses_it():
    rng, true_recalls = np.random.default_rng(0), []
    for _ in range(200):
        labels = (np.arange(LABELS) < 40).astype(float)
        cutoff = choose_cutoff(rng.random(LABELS) + 0.5 * labels, labels, SAMPLE, "recall", 0.8, level=0.9)
        assert cutoff.reach == "shown"
        true_recalls.append(1.5 - cutoff.value)
    assert np.mean(np.less(true_recalls, 0.8)) <= 0.1 and np.mean(true_recalls) < 0.95


def test_a_label_is_worth_more_only_by_what_the_scores_show_within_systems():
    rng, systems = np.random.default_rng(0), np.arange(4000) % 2
    quality, noise = rng.normal(size=(2, 4000))
    assert label_multiplier(quality + noise, quality, systems, labelled_share=0) == pytest.approx(2, rel=0.08)
    assert label_multiplier(5 * systems + noise, 5 * systems + quality, systems, 0) == pytest.approx(1, rel=0.01)
