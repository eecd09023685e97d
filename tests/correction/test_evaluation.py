"""evaluate, suggest, estimate_mean and scores=, mostly with a toy embedder in place of a model."""

import json

import numpy as np
import pytest
from ppi_py import ppi_mean_ci
from sklearn.exceptions import NotFittedError

from ddbias_llm import DDbiasPipeline
from ddbias_llm.correction.clean_set import Reach
from ddbias_llm.learner import Output
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("low mass", "no examples", "copies", "suspect label", "far text")


def embed(texts):
    return np.array([text.split()[:3] for text in texts], dtype=float)


def judged(n, bias, seed=0):
    """Texts that spell their features, a judge's scores, and labels. The bias hangs on the second feature."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (n, 3))
    truth = 3 + 1.7 * x[:, 0]
    labels = np.clip(truth + rng.normal(0, 0.25, n), 1, 5)
    return [" ".join(map(str, row)) for row in x], truth + bias * x[:, 1], labels


def fitted(n, bias, seed=0, **options):
    texts, scores, labels = judged(n, bias, seed)
    return DDbiasPipeline(None, embedder=embed, scale=(1, 5), **options).fit(texts, labels, scores=scores)


def test_given_scores_are_the_first_pass_and_get_corrected():
    texts, scores, labels = judged(200, 1.5, seed=1)
    details = fitted(40, 1.5).predict_details(texts, scores=scores)
    np.testing.assert_allclose(details["first_pass"], scores)
    assert np.abs(details["prediction"] - labels).mean() < 0.25 < 0.7 < np.abs(scores - labels).mean()
    assert details["numeric_mass"].isna().all()


def test_scores_with_the_models_features_and_other_units(make_pipe):
    own = make_pipe().predict(tiny.TEXTS[:30])
    labels = (np.array(tiny.LABELS[:20]) - 1) * 25
    plain = make_pipe(label_range=(0, 100)).fit(tiny.TEXTS[:20], labels).predict(tiny.TEXTS[20:30])
    scored = make_pipe(label_range=(0, 100)).fit(tiny.TEXTS[:20], labels, scores=own[:20])
    np.testing.assert_allclose(scored.predict(tiny.TEXTS[20:30], scores=own[20:]), plain, atol=1e-3)


def test_scores_must_come_both_times_or_neither(make_pipe):
    for action, cause in [
        (lambda: fitted(20, 1).predict(["0 0 0"]), "needs them here too"),
        (lambda: make_pipe().predict(["a"], scores=[3]), "fitted with the clean examples' scores"),
        (lambda: fitted(20, 1, first_pass="context"), "does not apply"),
        (lambda: fitted(20, 1, second_pass="prompt"), "A model is needed"),
    ]:
        with pytest.raises(ValueError, match=cause):
            action()


@pytest.mark.parametrize(
    ("n", "bias", "verdict"),
    [(40, 1.5, "helps"), (60, 0, "does not help"), (10, 0, "cannot tell"), (5, 3, "cannot tell")],
)
def test_verdicts(n, bias, verdict):
    evaluation = fitted(n, bias).evaluate()
    assert evaluation.verdict == verdict
    assert ((evaluation.bias_p_value or 1) < 0.05) == (verdict == "helps")
    assert json.loads(json.dumps(evaluation.to_dict(), allow_nan=False))["sentence"] in " ".join(
        str(evaluation).split()
    )


def test_the_estimated_error_is_the_held_out_one():
    texts, scores, labels = judged(300, 1.5, seed=99)
    pipes = [fitted(15, 1.5, seed) for seed in range(60)]
    estimated = np.mean([np.abs(pipe.passes().fit.errors).mean() for pipe in pipes])
    assert estimated == pytest.approx(
        np.mean([np.abs(p.predict(texts, scores=scores) - labels).mean() for p in pipes]), rel=0.1
    )
    assert pipes[0].evaluate().errors.loc["DDbias", "error"] == pytest.approx(
        np.abs(pipes[0].passes().fit.errors).mean()
    )


def test_a_test_set_and_bias_by_group():
    texts, scores, labels = judged(200, 1.5, seed=1)
    side = np.where(embed(texts)[:, 1] > 0, "long", "short")
    pipe = fitted(40, 1.5)
    evaluation = pipe.evaluate(texts, labels, scores=scores, by=side)
    assert evaluation.errors.loc["DDbias", "error"] == pytest.approx(
        np.abs(pipe.predict(texts, scores=scores) - labels).mean()
    )
    before = {name: np.mean((scores.clip(1, 5) - labels)[side == name]) for name in ("long", "short")}
    assert evaluation.groups["before"].to_dict() == pytest.approx(before)
    assert before["long"] - before["short"] > 1
    assert evaluation.groups["after"].abs().max() < 0.15
    clean = judged(40, 1.5)
    with pytest.raises(ValueError, match="Every test text is a clean example"):
        pipe.evaluate(clean[0], clean[2], scores=clean[1])


def test_it_says_when_a_baseline_wins_a_label_is_suspect_or_labels_are_one_sided():
    texts, scores, labels = judged(60, 0)
    pipe = DDbiasPipeline(None, embedder=embed, scale=(1, 5))
    mostly_five = np.where(np.arange(60) % 3, 5, 1.5)  # not two-valued, so judged by the absolute error
    for second_pass in ("auto", "solve"):
        sentence = pipe.set_params(second_pass=second_pass).fit(texts, mostly_five, scores=scores).evaluate().sentence
        assert "A simple baseline, always the labels' median, is" in sentence and "mostly" not in sentence
    noisy = np.clip(labels + np.random.default_rng(1).normal(0, 0.6, 60), 1, 5)
    high = np.flatnonzero(noisy > 3.5)
    with pytest.warns(UserWarning, match="span only"):
        one_sided = pipe.fit(np.array(texts)[high], noisy[high], scores=scores[high]).evaluate()
    assert (one_sided.verdict, one_sided.bias_p_value) == ("cannot tell", None)
    labels[labels.argmax()], wrong = 1, labels.argmax()
    assert pipe.fit(texts, labels, scores=scores).evaluate().suspects == [wrong]


def test_by_follows_its_rows_among_duplicates():
    texts, scores, labels = (np.concatenate([part[:2], part]) for part in judged(20, 1))
    pipe = DDbiasPipeline(None, embedder=embed, scale=(1, 5)).fit(texts, labels, scores=scores)
    assert pipe.evaluate(by=["a"] * 5 + ["b"] * 17).groups["rows"].to_dict() == {"a": 5, "b": 17}


def test_far_queries_are_flagged():
    with pytest.warns(UserWarning, match="far from every clean example in row 1,"):
        details = fitted(40, 1).predict_details(["0 0 0", "9 9 9"], scores=[3, 3], flag_far=True)
    assert list(details["far"]) == [False, True]


def test_far_goes_by_what_a_text_is_about_and_is_rare_by_chance():
    rng = np.random.default_rng(0)
    clean, like = (rng.normal(size=(50, 40, 60)) for _ in range(2))

    def output(states):
        return Output(np.zeros((50, 40)), {"hidden: answer": states[..., :30], "hidden: text": states[..., 30:]})

    reach = Reach(output(clean), np.arange(40))
    assert reach.far(output(like)).mean() < 0.05
    assert reach.far(output(like + np.repeat([0, 2], 30))).mean() > 0.9


def test_suggestions_go_where_there_are_no_labels():
    pipe, (known, *_) = fitted(30, 1), judged(30, 1)
    elsewhere = [f"{4 + n / 100} 4 4" for n in range(20)]
    pool = [*known, "", *judged(40, 1, seed=5)[0], *elsewhere, *elsewhere]
    chosen = [pool[index] for index in pipe.suggest(pool, 10)]
    assert chosen[0] in elsewhere
    assert len(set(chosen) - {*known, ""}) == 10
    with pytest.raises(ValueError, match="more than the 60 new texts"):
        pipe.suggest(pool, 61)


def test_suggesting_needs_no_fit_but_the_rest_does(make_pipe):
    assert len(set(make_pipe().suggest(tiny.TEXTS, 5))) == 5
    with pytest.raises(NotFittedError):
        make_pipe().evaluate()


def test_the_mean_agrees_with_ppi_python():
    pipe, (texts, scores, _) = fitted(400, 1), judged(1000, 1, seed=1)
    fit = pipe.passes().fit
    oracle = ppi_mean_ci(
        fit.clean.labels[0], (fit.clean.labels - fit.errors)[0], pipe.predict(texts, scores=scores), 0.1
    )
    np.testing.assert_allclose(
        pipe.estimate_mean(texts, scores=scores)[1:], np.ravel(oracle), atol=0.01 * np.ptp(oracle)
    )
