"""`sample_weight`, for labels that were drawn with known, unequal chances."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_validate

from ddbias_llm import DDbiasPipeline, InputError
from ddbias_llm.correction.baselines import Seen, affine
from ddbias_llm.correction.intervals import Intervals

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def population(bias=0.0, count=3000):
    rng = np.random.default_rng(0)
    scores = rng.uniform(30, 70, count)
    texts = [" ".join(map(str, words)) for words in rng.integers(1000, size=(count, 3))]
    return pd.DataFrame({"text": texts, "score": scores, "label": rng.normal(scores + bias, 5)})


def drawn(rows, size=80, seed=0):
    """Rows whose label exceeds the usual one for their score are six times as likely to be labelled."""
    residuals = rows["label"] - rows["score"]
    chances = np.where(residuals > residuals.mean(), 6, 1)
    return rows.assign(weight=1 / chances).sample(size, weights=chances, random_state=seed)


def fit(rows, weights=None):
    pipe = DDbiasPipeline(None, scale=(0, 100))
    return pipe.fit(rows["text"], rows["label"], scores=rows["score"], sample_weight=weights)


def details(pipe, rows):
    return pipe.predict_details(rows["text"], scores=rows["score"])


@pytest.mark.parametrize(("bias", "size"), [(0, 80), (-6, 80), (-6, 250)])
def test_weights_undo_a_draw_that_follows_the_labels(bias, size):
    rows = population(bias)
    clean, new = drawn(rows, size), rows[:500]
    plain, weighted = fit(clean), fit(clean, clean["weight"])
    before, after = ((details(pipe, new)["prediction"] - new["label"]).mean() for pipe in (plain, weighted))
    assert before > 2 and abs(after) < before / 2
    wrong, right = (pipe.estimate_mean(new["text"], scores=new["score"]) for pipe in (plain, weighted))
    assert right.lower < rows["label"].mean() < right.upper and wrong.lower > rows["label"].mean()


def test_a_bias_that_only_the_draw_made_is_not_believed():
    clean = drawn(population())
    plain, weighted = fit(clean), fit(clean, clean["weight"])
    assert plain.weights_["none"] < 0.01 and weighted.weights_["none"] > 0.3
    assert plain.evaluate().verdict == "helps" != weighted.evaluate().verdict


def test_intervals_go_by_the_weighted_errors():
    errors, axes = np.r_[np.ones(95), np.full(5, 10.0)], np.zeros((1, 100))
    weights = np.where(errors > 1, 5.0, 1.0)
    plain, weighted = (Intervals(errors, np.arange(100)[None], 1.0, own) for own in (None, weights / weights.mean()))
    assert plain.half_widths(axes, 0.9) == pytest.approx(1) and weighted.half_widths(axes, 0.9) == pytest.approx(10)


def test_evaluation_is_weighted_and_saved(tmp_path):
    rows = population(-6)
    clean, test = drawn(rows[:1500], 30), drawn(rows[1500:], 30)
    pipe = fit(clean, clean["weight"])
    pipe.save(tmp_path / "fit")
    loaded = DDbiasPipeline.load(tmp_path / "fit")
    pd.testing.assert_frame_equal(details(loaded, test), details(pipe, test))

    on_test = loaded.evaluate(test["text"], test["label"], scores=test["score"], sample_weight=test["weight"])
    for judged, evaluation in [(clean, loaded.evaluate(by=["all"] * 30)), (test, on_test)]:
        error = np.average((judged["score"] - judged["label"]).abs(), weights=judged["weight"])
        assert evaluation.errors.loc["first pass", "error"] == pytest.approx(error)
    bias = np.average(clean["score"] - clean["label"], weights=clean["weight"])
    assert loaded.evaluate(by=["all"] * 30).groups.loc["all", "before"] == pytest.approx(bias)
    on_test.save_report(tmp_path / "report.html")
    assert f"{error:.1f}" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_line_among_the_baselines_is_the_weighted_one():
    clean = drawn(population(), 30)
    scores, labels, weights = (clean[name].to_numpy() for name in ("score", "label", "weight"))
    seen = Seen(scores, scores[:, None], scores, weights)
    expected = LinearRegression().fit(scores[:, None], labels, weights).predict(scores[:, None])
    assert affine(seen, labels, seen) == pytest.approx(expected)


def test_equal_weights_change_nothing_and_a_weight_of_zero_leaves_its_row_out():
    rows = population(4, 40)
    expected = details(fit(rows[:30]), rows)
    for clean, weights in [(rows[:30], [7.3] * 30), (rows, [2] * 30 + [0] * 10)]:
        pd.testing.assert_frame_equal(details(fit(clean, weights), rows), expected, check_exact=True)


def test_scikit_learn_routes_the_weights():
    clean = drawn(population(), 30)
    pipe, columns = DDbiasPipeline(None, scale=(0, 100)), {"scores": clean["score"], "sample_weight": clean["weight"]}
    with sklearn.config_context(enable_metadata_routing=True):
        result = cross_validate(pipe, clean["text"], clean["label"], params=columns, cv=2)
    test, train = clean[:15], clean[15:]
    by_hand = fit(train, train["weight"]).score(test["text"], test["label"], test["weight"], scores=test["score"])
    assert result["test_score"][0] == pytest.approx(by_hand)


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ([1, -1, 1], "row 1 is -1"),
        ([1, 1, np.nan], "row 2"),
        ([np.inf, 1, 1], "row 0"),
        ([0, 0, 0], "Every sample_weight is zero"),
        ([1, 1], "3 texts but 2"),
    ],
)
def test_unusable_weights_are_refused(weights, words):
    with pytest.raises(InputError, match=words):
        fit(population(count=3), weights)
