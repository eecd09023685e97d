import json
import pickle

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline, InputError, audit, draw_labels
from tests import tiny
from tests.allowed_warnings import allowing
from tests.auditing.sheets import OPTIONS, table

pytestmark = allowing("low mass", "no examples", "far text", "empty text", "unread", "no score", "picked labels")


def test_the_rows_are_the_pipelines_and_the_table_is_untouched(sheet, result):
    details = result.pipeline.predict_details(sheet["text"], scores=sheet["judge"], covariates=sheet[["system"]])
    pd.testing.assert_frame_equal(result.rows, sheet.join(details))
    pd.testing.assert_frame_equal(sheet, table())
    assert "prediction_before" in audit(result.rows[:80], **OPTIONS).rows


def test_it_is_plain_data_and_can_be_pickled(result):
    record = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert record["means"][0]["system"] == "terse" and len(record["differences"]) == 3
    assert {"term", "effect", "lower", "upper", "found", "sentence"} == set(record["biases"][0])
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


def test_any_index_and_numbered_systems(sheet, result):
    numbered = sheet.assign(system=sheet["system"].map({"terse": 7, "plain": 8, "wordy": 9})).set_axis(["x"] * 450)
    other = audit(numbered, **OPTIONS)
    np.testing.assert_allclose(other.means.loc[[7, 8, 9], "mean"], result.means["mean"], atol=0.01)
    assert len(other.rows) == 450 and len(other.regress("price")) == 2 and not other.drift(numbered).drifted


def test_labels_that_were_picked_get_a_note(sheet, result):
    picked = audit(sheet.assign(label=sheet["truth"].where(sheet["judge"] > 3.8)), **OPTIONS)
    assert "not drawn at random" in picked.notes[0] and not result.notes


def test_rows_without_a_score_are_counted_and_empty_answers_count(sheet):
    odd = sheet.astype({"judge": object})
    odd.loc[[3, 100, 101], "judge"] = [None, "Sorry, no.", None]
    odd.loc[[5, 200], "text"] = ["", None]
    odd.loc[300, ["system", "judge"]] = ["mute", None]
    result = audit(odd, **OPTIONS)
    assert result.means["rows"].sum() == 450 and np.isnan(result.means.loc["mute", "mean"])
    assert [note[:22] for note in result.notes] == [
        "No row of mute has a s",
        "4 rows have no score t",
        "2 rows have an empty t",
    ]
    assert list(np.flatnonzero(result.rows["prediction"].isna())) == [3, 5, 100, 101, 200, 300]
    assert json.dumps(result.to_dict(), allow_nan=False) and "mute" in str(result)


def test_regress(sheet, result):
    fitted = result.regress(["price", "system"])
    assert list(fitted.index) == ["intercept", "price", "system: terse", "system: wordy"]
    design = np.c_[np.ones(450), sheet["price"], sheet["system"] == "terse", sheet["system"] == "wordy"]
    misses = (fitted["coefficient"] - np.linalg.lstsq(design, sheet["truth"])[0]) / (fitted["upper"] - fitted["lower"])
    assert misses.abs().max() < 0.8 and fitted.loc["price", "lower"] > 0
    with pytest.raises(InputError, match="'twice' is constant, or follows"):
        audit(sheet.assign(twice=2 * sheet["price"])[:90], **OPTIONS).regress(["price", "twice"])


def test_raters_are_averaged_and_their_agreement_is_the_floor(sheet):
    noise = np.random.default_rng(0).choice([-0.2, 0.2], 450) * sheet["label"].between(1.2, 4.8)
    raters = sheet.assign(one=sheet["label"] + noise, two=sheet["label"] - noise)[:120]
    result = audit(raters, label=["one", "two"], **OPTIONS)
    pd.testing.assert_frame_equal(result.means, audit(sheet[:120], **OPTIONS).means)
    assert (result.agreement.difference, result.agreement.floor) == pytest.approx((0.4, 0.2), abs=0.01)
    assert "floor" in str(result)


def test_words_as_scores_and_labels(sheet):
    passed = sheet["truth"] > 3
    words = sheet.assign(judge=np.where(sheet["judge"] > 3, "PASS", "FAIL"), label=passed.where(sheet.index < 90))
    means = audit(words, choices=["fail", "pass"], system="system").means
    assert (passed.groupby(sheet["system"]).mean() - means["mean"]).abs().max() < 0.2 and means.index[0] == "terse"


def test_a_model_may_be_the_judge(sheet):
    options = {"model": tiny.model(), "tokenizer": tiny.tokenizer(), "template": tiny.TEMPLATE, "scale": (1, 5)}
    result = audit(sheet[:80].drop(columns="judge"), **options, system="", second_pass="solve")
    assert result.means.loc["all", "judge"] == pytest.approx(
        DDbiasPipeline(**options).predict(sheet["text"][:80]).mean()
    )


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"label": "human"}, "no columns named 'human'"),
        ({}, {"label": "judge"}, "cannot be the label"),
        ({}, {"score": [4, 5]}, "name of a column"),
        ({}, {"system": ["system", "price"]}, "for pairs"),
        ({}, {"level": 90}, "between 0 and 1"),
        ({"system": range(450)}, {}, "the limit is 200"),
        ({"label": None}, {}, "has no labels"),
        ({"label": "fine"}, {}, "label in row 0 is 'fine'"),
        ({"label": 7}, {}, "outside the range"),
    ],
)
def test_mistakes(sheet, change, options, message):
    with pytest.raises(InputError, match=message):
        audit(sheet.assign(**change), **OPTIONS | options)


def test_the_usual_columns_are_used_without_being_named(sheet, result):
    pd.testing.assert_frame_equal(audit(sheet, scale=(1, 5)).means, result.means)
    assert list(audit(sheet, scale=(1, 5), system="").means.index) == ["all"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_rows_for_which_no_label_stands_may_have_any_label(sheet):
    drawn_from, added = sheet[:300].drop(columns="label"), sheet[300:].drop(columns="label").assign(system="plain")
    filled = draw_labels(drawn_from, 45)
    filled["label"] = filled["text"].map(sheet.set_index("text")["truth"])
    rows = audit(pd.concat([drawn_from, added]), labels=filled, scale=(1, 5)).rows
    widths = rows["upper"] - rows["lower"]
    assert (widths[300:] == 4).all() and widths[:300].max() < 3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_guessed_scale_is_no_bound_for_the_means(sheet):
    high = sheet.assign(label=sheet["label"].where(sheet["label"] >= 3), judge=sheet["truth"])
    assert audit(high).means.loc["wordy", "lower"] < 3
