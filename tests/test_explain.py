import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

from ddbias_llm import DDbiasPipeline
from tests import judged, tiny
from tests.allowed_warnings import allowing
from tests.format_1 import FOLDER, count_letters
from tests.judged import every_column, pipeline

pytestmark = allowing("low mass", "suspect label", "far text", "empty text")

CLEAN, NEW = judged.table(40), judged.table(60, seed=1)


def checked(pipe, texts, **given):
    """The terms, which must add up to the prediction once that is clipped."""
    terms, details = pipe.explain(texts, **given), pipe.predict_details(texts, **given)
    np.testing.assert_allclose(
        (details["first_pass"] + terms.sum(axis=1)).clip(*pipe.label_range_), details["prediction"], atol=1e-9
    )
    assert terms.abs().max(axis=None) > 0
    return terms


def test_every_column_has_its_term():
    pipe = pipeline().fit(CLEAN["text"], CLEAN["label"], groups=CLEAN["question"], **every_column(CLEAN))
    terms = checked(pipe, NEW["text"], **every_column(NEW))
    own = {"shift", "slope", "curve", "length", "style", "content"}
    assert set(terms) == own | {"jury", "judges", "fit", "context", "system", "price"}
    details = pipe.predict_details(NEW["text"], explain=True, **every_column(NEW))
    pd.testing.assert_frame_equal(details.iloc[:, 6:], terms.add_prefix("correction_"))


def test_the_sum_is_not_clipped():
    pipe = pipeline().fit(CLEAN["text"], CLEAN["label"], scores=CLEAN["label"] - 0.3)
    assert checked(pipe, ["the soup was good"], scores=[4.9]).sum(axis=None) == pytest.approx(0.3, abs=0.02)
    assert pipe.predict(["the soup was good"], scores=[4.9]) == 5


@pytest.mark.parametrize(
    ("options", "given", "term"),
    [
        ({}, {}, "hidden"),
        ({}, {"proxy": [0, 1] * 8}, "hidden"),
        ({"second_pass": "prompt", "neighbours": 3}, {}, "prompt"),
    ],
    ids=["model", "proxy", "residual prompt"],
)
def test_with_a_model(make_pipe, options, given, term):
    terms = checked(make_pipe(**options).fit(tiny.TEXTS[:16], tiny.LABELS[:16], **given), tiny.TEXTS[40:44])
    assert terms[term].abs().max() > 0
    assert "proxy" not in terms


def test_with_yes_or_no_labels():
    pipe = pipeline(scale=(0, 1)).fit(CLEAN["text"], 1 * (CLEAN["label"] > 3.5), scores=CLEAN["second"] / 6)
    scores = np.r_[0, 1, NEW["second"][2:] / 6]
    assert (scores + checked(pipe, NEW["text"], scores=scores).sum(axis=1)).between(0, 1).all()


@pytest.mark.parametrize(("name", "term"), [("scores", "embedding"), ("median", "slope")])
def test_with_a_fit_of_format_1(name, term):
    rows, pipe = pd.read_csv(FOLDER / f"{name}.csv"), DDbiasPipeline.load(FOLDER / name, embedder=count_letters)
    assert checked(pipe, rows["text"], scores=rows["score"])[term].abs().max() > 0


def test_a_taste_for_length_lands_in_its_column():
    rng = np.random.default_rng(0)
    # Many words and sentences, or the style's measures would be the length in disguise.
    words = [f"w{number}" + "." * (number % 7 == 0) for number in range(3000)]
    texts, labels = (
        [" ".join(rng.choice(words, count)) for count in rng.integers(5, 80, 160)],
        rng.uniform(1.3, 4.7, 160),
    )
    bias = 0.7 * np.log([len(text) / 150 for text in texts])
    scores = labels + bias + rng.normal(0, 0.1, 160)
    terms = checked(pipeline().fit(texts[:60], labels[:60], scores=scores[:60]), texts[60:], scores=scores[60:])
    assert terms.std().idxmax() == "length"
    assert -1.2 < np.polyfit(bias[60:], terms["length"], 1)[0] < -0.6


def test_a_taste_for_a_system_lands_in_its_column():
    pipe = pipeline().fit(CLEAN["text"], CLEAN["label"], scores=CLEAN["judge"], covariates=CLEAN["system"])
    terms = checked(pipe, NEW["text"], scores=NEW["judge"], covariates=NEW["system"])
    effects = terms["system"].groupby(NEW["system"]).mean()
    assert (effects["east"] - effects).to_dict() == pytest.approx(judged.SYSTEMS, abs=0.2)
    assert terms.drop(columns="system").std().max() < 0.2 * terms["system"].std()


def test_rows_keep_their_index_and_an_empty_text_has_no_terms():
    with pytest.raises(NotFittedError):
        pipeline().explain(["good"], scores=[3])
    pipe = pipeline().fit(CLEAN["text"], CLEAN["label"], scores=CLEAN["judge"])
    terms = pipe.explain(pd.Series(["good", ""], ["b", "a"]), scores=[3, None])
    assert terms.isna().mean(axis=1).to_dict() == {"b": 0, "a": 1}
    assert list(pipe.explain([], scores=[])) == list(terms)
