"""Labels that mislead a simple correction: rare, repeated, skewed, unevenly noisy, or very many."""

import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest
import sklearn
from sklearn.base import BaseEstimator, clone
from sklearn.metrics import mean_absolute_error, r2_score
from sklearn.model_selection import GroupKFold, KFold, cross_val_score

from ddbias_llm import DDbiasPipeline
from ddbias_llm.correction.intervals import powered_mean
from tests import judged
from tests.allowed_warnings import allowing
from tests.judged import pipeline, rmse

pytestmark = allowing("copies", "suspect label", "far text")

NEW = 300
COVERAGE_DRAWS = 150  # A true coverage of 82% then stays under 86% nine times in ten.
TEXTS = judged.texts(np.random.default_rng(0), 5000)


class Trial(NamedTuple):
    """A fit, and rows that it has not seen."""

    pipe: DDbiasPipeline
    texts: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def predict(self):
        return self.pipe.predict(self.texts, scores=self.scores)

    def covers_the_mean(self):
        estimate = self.pipe.estimate_mean(self.texts, scores=self.scores)
        return estimate.lower <= self.labels.mean() <= estimate.upper


def trials(draw, clean, count, scale=(1, 5), groups=None):
    """`draw` gives the scores and the labels of some texts, which it may change."""
    for seed in range(count):
        rng = np.random.default_rng(seed)
        texts = rng.choice(TEXTS, clean + NEW, replace=False)
        scores, labels = draw(rng, texts)
        pipe = pipeline(scale=scale).fit(texts[:clean], labels[:clean], scores=scores[:clean], groups=groups)
        yield Trial(pipe, texts[clean:], scores[clean:], labels[clean:])


def test_rare_yeses_get_probabilities_that_tell_them_apart():
    def draw(rng, texts):
        labels = 1.0 * (np.arange(len(texts)) % 12 == 0)
        return np.where(labels, rng.uniform(0.5, 1, len(texts)), rng.uniform(0, 0.6, len(texts))), labels

    values, labels = np.hstack([[one.predict(), one.labels] for one in trials(draw, 60, 5, (0, 1))])
    assert values.mean() == pytest.approx(0.08, abs=0.035)
    assert values[labels == 1].mean() > 0.5 and values[labels == 0].mean() < 0.07


def test_one_true_low_label_among_high_ones_teaches_the_fit():
    def draw(rng, texts):
        labels = np.r_[1.0, rng.choice([3, 4, 5], 59, p=[0.05, 0.4, 0.55]), rng.integers(1, 6, NEW)]
        return 3 + 0.25 * (labels - 1) + rng.normal(0, 0.08, len(texts)), labels  # a judge that uses only 3 to 4

    for one in trials(draw, 60, 5):
        assert not one.pipe.passes().fit.corrector.suspect[0, 0]
        assert np.abs(one.predict() - one.labels).mean() < 0.6 * np.abs(one.scores - one.labels).mean()


def test_the_first_sentence_says_when_a_baseline_is_far_ahead():
    rng = np.random.default_rng(0)
    labels, scores = np.where(np.arange(240) % 5, 5, 1.5), rng.uniform(1, 3, 240)
    pipe = pipeline().fit(TEXTS[:40], labels[:40], scores=scores[:40])
    evaluation = pipe.evaluate(TEXTS[40:240], labels[40:], scores=scores[40:])
    assert evaluation.verdict == "helps"
    assert evaluation.sentence.startswith("A simple baseline, always the labels' median, is clearly better")


def mean_coverage(draw, clean, truth, step=0):
    """Of the estimator behind `estimate_mean`, on arrays, where many draws cost little."""
    held = []
    for seed in range(1000):
        scores, labels = draw(np.random.default_rng(seed), range(clean + NEW))
        estimate = powered_mean(scores[clean:], scores[:clean], labels[:clean], np.arange(clean), 0.9, step)
        held.append(estimate.lower <= truth <= estimate.upper)
    return np.mean(held)


def test_the_mean_allows_for_errors_that_no_label_has_shown():
    def draw(rng, texts):
        labels = 1.0 * (rng.random(len(texts)) < 0.5)
        return np.where(rng.random(len(texts)) < 0.97, labels, 1 - labels), labels

    assert mean_coverage(draw, 30, truth=0.5, step=1) >= 0.87
    labels = np.arange(330) % 2
    flawless = pipeline(scale=(0, 1)).fit(TEXTS[:30], labels[:30], scores=labels[:30])
    estimate = flawless.estimate_mean(TEXTS[30:330], scores=labels[30:])
    assert estimate.lower < 0.42 and estimate.upper > 0.58


def test_a_stock_answer_keeps_its_weight_in_the_mean():
    def draw(rng, texts):
        scores, stock = rng.uniform(1, 5, len(texts)), rng.random(len(texts)) < 0.4
        labels = np.where(stock, rng.choice([1, 1, 2], len(texts)), scores + rng.normal(0, 0.5, len(texts)))
        texts[stock] = "I cannot help"
        return np.where(stock, 3.5, scores), labels.clip(1, 5)

    done = list(trials(draw, 60, COVERAGE_DRAWS))
    assert np.mean([one.covers_the_mean() for one in done]) >= 0.86
    stock = [one.pipe.predict(["I cannot help"], scores=[3.5]) for one in done]
    assert np.mean(stock) == pytest.approx(4 / 3, abs=0.2)


def test_the_mean_of_labels_with_a_long_tail_is_covered():
    def draw(rng, texts):
        scores = np.exp(rng.normal(4, 0.5, len(texts)))
        return scores, (scores * np.exp(rng.normal(0, 1, len(texts)))).clip(0, 5000)

    truth = np.exp(4 + (0.5**2 + 1) / 2)
    assert mean_coverage(draw, 60, truth) >= 0.86
    estimates = [one.pipe.estimate_mean(one.texts, scores=one.scores) for one in trials(draw, 60, 10, (0, 5000))]
    mean, lower, upper = np.mean(estimates, axis=0)
    assert lower < truth < upper and upper - mean > 1.5 * (mean - lower)


@pytest.mark.parametrize("column", ["scores", "context", "covariates"])
def test_one_text_with_other_scores_contexts_or_systems_is_other_examples(column, recwarn):
    side, texts = np.arange(30) % 2, np.repeat(TEXTS[:15], 2)
    differing = {
        "scores": 2.5 + side,
        "context": np.where(side, "Why?", "How?"),
        "covariates": np.where(side, "a", "b"),
    }
    given = {"scores": np.full(30, 3), column: differing[column]}
    pipe = pipeline().fit(texts, 1.5 + 3 * side + np.random.default_rng(0).normal(0, 0.1, 30), **given)
    assert not [warning for warning in recwarn if "Duplicate" in str(warning.message)]
    assert pipe.passes().fit.clean.group_count == 30
    np.testing.assert_allclose(pipe.predict(texts, **given), 1.5 + 3 * side, atol=0.3)


def test_intervals_follow_uneven_noise():
    def draw(rng, texts):
        scores = rng.uniform(1, 10, len(texts))
        return scores, (scores + rng.normal(size=len(texts)) * np.where(scores < 4, 2, 0.3)).clip(1, 10)

    parts = []
    for one in trials(draw, 60, 15, (1, 10)):
        lower, upper = one.pipe.predict_details(one.texts, scores=one.scores)[["lower", "upper"]].to_numpy().T
        parts.append([one.scores, upper - lower, (lower <= one.labels) & (one.labels <= upper)])
    scores, widths, covered = np.hstack(parts)
    assert min(covered[scores < 4].mean(), covered[scores >= 4].mean()) >= 0.8
    assert widths[scores < 4].mean() > 2 * widths[scores >= 4].mean()


def fair_on_yes_or_no(rng, texts):
    scores = rng.random(len(texts))
    return scores, 1.0 * (rng.random(len(texts)) < scores)


def fair_on_four_groups(rng, texts):
    scores, groups = rng.uniform(1.5, 4.5, len(texts)), np.r_[np.arange(30) % 4, 4 + np.arange(NEW) // 3]
    return scores, (scores + rng.normal(0, 0.4, len(texts)) + rng.normal(0, 0.4, len(texts))[groups]).clip(1, 5)


@pytest.mark.parametrize(
    ("draw", "options"), [(fair_on_yes_or_no, {"scale": (0, 1)}), (fair_on_four_groups, {"groups": np.arange(30) % 4})]
)
def test_a_judge_without_bias_loses_little(draw, options):
    done = trials(draw, 30, 30, **options)
    costs = np.array([rmse(one.predict(), one.labels) / rmse(one.scores, one.labels) for one in done])
    assert costs.mean() <= 1.03
    assert np.mean(costs > 1.1) <= 0.1


def test_the_error_on_the_clean_set_is_that_of_fitting_again_without_each_row():
    """With two wrong labels, which are found on the whole set."""
    rng = np.random.default_rng(0)
    truth = rng.uniform(1.2, 4.8, 24)
    texts, scores, labels = TEXTS[:24], 0.6 * truth + 1.8, (truth + rng.normal(0, 0.2, 24)).clip(1, 5)
    labels[:2] = np.where(labels[:2] > 3, 1, 5)
    evaluation = pipeline().fit(texts, labels, scores=scores).evaluate()
    nested = [
        pipeline().fit(texts[rest], labels[rest], scores=scores[rest]).predict(texts[own], scores=scores[own])[0]
        for rest, own in KFold(24).split(texts)
    ]
    assert evaluation.suspects == [0, 1]
    assert evaluation.errors.loc["DDbias", "error"] == pytest.approx(np.abs(nested - labels).mean(), rel=0.15)


# scikit-learn's scoring

ROWS = judged.table(45)
GIVEN = judged.every_column(ROWS) | {"groups": np.arange(45) // 3}


def by_hand(metric):
    for rest, own in GroupKFold(3).split(ROWS, groups=GIVEN["groups"]):
        clean, new = ROWS.iloc[rest], ROWS.iloc[own]
        pipe = pipeline().fit(clean["text"], clean["label"], groups=GIVEN["groups"][rest], **judged.every_column(clean))
        yield metric(new["label"], pipe.predict(new["text"], **judged.every_column(new)))


def cross_validated(pipe, **options):
    options = {"params": GIVEN, "cv": GroupKFold(3), "error_score": "raise"} | options
    return cross_val_score(pipe, ROWS["text"], ROWS["label"], **options)


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


def test_score_takes_the_judges_scores():
    pipe, new = pipeline().fit(ROWS["text"], ROWS["label"], scores=ROWS["judge"]), judged.table(20, seed=1)
    expected = r2_score(new["label"], pipe.predict(new["text"], scores=new["judge"]))
    assert pipe.score(new["text"], new["label"], scores=new["judge"]) == expected


@pytest.mark.usefixtures("routing")
def test_cross_validation_passes_on_every_column_asked_or_unasked():
    expected = list(by_hand(r2_score))
    np.testing.assert_allclose(cross_validated(pipeline()), expected)
    asked = pipeline().set_fit_request(scores=True).set_score_request(scores=True)
    np.testing.assert_allclose(cross_validated(asked), expected)
    renamed = clone(pipeline().set_fit_request(scores="judges").set_score_request(scores="judges"))
    params = {"judges" if name == "scores" else name: value for name, value in GIVEN.items()}
    np.testing.assert_allclose(cross_validated(renamed, params=params), expected)


@pytest.mark.usefixtures("routing")
def test_a_named_scorer_gives_predict_no_scores_but_a_scorer_object_can():
    class NegatedError(BaseEstimator):
        def score(self, pipe, texts, labels, scores=None, context=None, covariates=None):
            return -mean_absolute_error(
                labels, pipe.predict(texts, scores=scores, context=context, covariates=covariates)
            )

        __call__ = score

    with pytest.raises(ValueError, match="needs them here too"):
        cross_validated(pipeline(), scoring="neg_mean_absolute_error")
    scorer = NegatedError().set_score_request(scores=True, context=True, covariates=True)
    np.testing.assert_allclose(-cross_validated(pipeline(), scoring=scorer), list(by_hand(mean_absolute_error)))


def test_five_thousand_labels_with_a_group_of_thousands_fit_in_bounded_memory():
    rng = np.random.default_rng(0)
    labels = rng.uniform(1.2, 4.8, 5000)
    scores = 2 + 0.5 * labels + rng.normal(0, 0.05, 5000)
    tracemalloc.start()
    try:
        pipe = pipeline().fit(TEXTS, labels, scores=scores, groups=np.arange(5000).clip(min=3000))
        details = pipe.predict_details(TEXTS[:50] + " too", scores=scores[:50])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 500e6
    assert rmse(details["prediction"], labels[:50]) < 0.15
    assert (details["upper"] - details["lower"]).max() < 0.6


@pytest.mark.parametrize("count", [200, 2000])  # on either side of the change of method
def test_labels_that_are_all_one_group_fit(count):
    scores = np.random.default_rng(0).uniform(1, 5, count)
    with pytest.warns(UserWarning, match="all one text or one group"):
        pipe = pipeline().fit(TEXTS[:count], 0.9 * scores + 0.4, scores=scores, groups=np.zeros(count))
    assert pipe.predict(["the soup was warm"], scores=[1.5]) == pytest.approx(1.75, abs=0.2)


def test_a_judge_whose_top_score_is_always_right_keeps_it():
    rng = np.random.default_rng(0)
    scores = rng.choice([2, 3, 4, 5], 60)
    labels = 1 + rng.binomial(12, (scores - 1) / 4) / 3
    pipe = pipeline().fit(TEXTS[:60], labels, scores=scores)
    assert pipe.weights_["none"] > 0.5
    assert pipe.predict(TEXTS[60:80], scores=[5] * 20).min() > 4.95
