import json
import pickle

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline, InputError, audit
from tests import judged, tiny

pytestmark = pytest.mark.filterwarnings("ignore")

QUALITY = {"wordy": 2.6, "plain": 3.0, "terse": 3.5}
OPTIONS = {"scale": (1, 5), "system": "system"}


def table(rows=450, seed=0, per_word=0.06):
    """The judge likes length, which the worst system has most of."""
    rng = np.random.default_rng(seed)
    system = rng.choice(list(QUALITY), rows)
    words = rng.integers(5, 20, rows) + 25 * (system == "wordy")
    truth = (pd.Series(system).map(QUALITY) + rng.normal(0, 0.5, rows)).clip(1, 5).round(2)
    return pd.DataFrame(
        {
            "text": [" ".join(rng.choice(judged.WORDS, count)) for count in words],
            "system": system,
            "price": (10 * truth + rng.normal(0, 8, rows)).round(1),
            "truth": truth,
            "judge": (truth + per_word * (words - 20) + rng.normal(0, 0.2, rows)).round(2),
            "label": truth.where(np.arange(rows) < 60),
        }
    )


@pytest.fixture(scope="module")
def sheet():
    return table()


@pytest.fixture(scope="module")
def result(sheet):
    return audit(sheet, **OPTIONS)


def test_the_ranking_is_the_labels_and_not_the_judges(sheet, result):
    means, truth = result.means, sheet.groupby("system")["truth"].mean()
    assert list(means.index) == ["terse", "plain", "wordy"] and means["judge"].idxmax() == "wordy"
    assert truth[means.index].between(means["lower"] - 0.05, means["upper"] + 0.05).all()
    assert (means["upper"] - means["lower"]).max() < 0.35
    assert list(means["best_rank"]) == list(means["worst_rank"]) == [1, 2, 3]
    assert (means["rows"].sum(), means["labelled"].sum()) == (450, 60)
    for a, b, difference, lower, upper in result.differences.to_numpy():
        assert (
            0 < lower < difference == pytest.approx(means.loc[a, "mean"] - means.loc[b, "mean"]) and difference < upper
        )
    assert "terse is ahead of every other" in result.summary[0] and "would pick wordy" in result.summary[0]
    assert (result.verdict, result.sentence) == (
        result.pipeline.evaluate().verdict,
        result.pipeline.evaluate().sentence,
    )


def test_length_is_named_and_the_system_that_has_it_is_not(sheet, result):
    length, wordy = result.biases.loc["length"], result.biases.loc["system: wordy"]
    assert length["found"] and length["sentence"].startswith("The judge overrates long answers by")
    assert length["effect"] == pytest.approx(0.06 * np.ptp(sheet["text"].str.count(" ").quantile([0.1, 0.9])), rel=0.2)
    assert wordy["effect"] == pytest.approx(0.06 * 25, abs=0.15)
    assert not result.biases.loc[["system: plain", "system: terse"], "found"].any()


def test_a_favoured_system_and_a_covariate_are_named():
    sheet = table(per_word=0).assign(topic=np.tile(["law", "food", "cars"], 150))
    sheet["judge"] += 0.7 * (sheet["system"] == "plain") - 0.6 * (sheet["topic"] == "law")
    biases = audit(sheet, **OPTIONS, covariates=["topic", "price"]).biases
    assert set(biases.index[biases["found"]]) == {"system: plain", "topic: law"}
    assert list(biases.loc[["system: plain", "topic: law"], "effect"]) == pytest.approx([0.7, -0.6], abs=0.17)
    assert "underrates rows whose topic is law" in biases.loc["topic: law", "sentence"] and "price" in biases.index


def test_a_fair_judge_is_seldom_accused():
    assert sum(audit(table(90, seed, per_word=0), scale=(1, 5)).biases["found"].any() for seed in range(15)) <= 2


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


def test_a_system_without_labels_gets_a_wide_interval_and_a_note(sheet):
    with pytest.warns(UserWarning, match="no labels for plain"):
        result = audit(sheet.assign(label=sheet["label"].where(sheet["system"] != "plain")), **OPTIONS)
    widths = result.means["upper"] - result.means["lower"]
    assert widths["plain"] > 3 * widths.drop("plain").max() and "no labels for plain" in result.notes[0]
    assert np.isnan(result.biases.loc["system: plain", "effect"])
    assert (sheet["system"][result.to_label(10)] == "plain").all()


def test_labels_that_were_picked_get_a_note(sheet, result):
    picked = audit(sheet.assign(label=sheet["truth"].where(sheet["judge"] > 3.8)), **OPTIONS)
    assert "not drawn at random" in picked.notes[0] and not result.notes


def test_rows_without_a_score_are_counted_and_empty_answers_count(sheet):
    odd = sheet.astype({"judge": object})
    odd.loc[[3, 100, 101], "judge"] = [None, "Sorry, no.", None]
    odd.loc[[5, 200], "text"] = ["", None]
    odd.loc[300, ["system", "judge"]] = ["mute", None]
    result = audit(odd, **OPTIONS)
    assert result.means["rows"].sum() == 446 and np.isnan(result.means.loc["mute", "mean"])
    assert [note[:22] for note in result.notes] == [
        "No row of mute has a s",
        "4 rows have no score t",
        "2 rows have an empty t",
    ]
    assert list(np.flatnonzero(result.rows["prediction"].isna())) == [3, 5, 100, 101, 200, 300]
    assert json.dumps(result.to_dict(), allow_nan=False) and "mute" in str(result)


def test_as_many_labels_as_are_asked_for_give_the_width(sheet, result):
    rows = result.to_label(result.labels_needed(width=0.12))
    assert len(set(rows)) == len(rows) > 20 and rows.min() >= 60
    means = audit(sheet.assign(label=sheet["truth"].where(sheet.index.isin([*range(60), *rows]))), **OPTIONS).means
    assert list(means["upper"] - means["lower"]) == pytest.approx([0.12] * 3, rel=0.3)
    assert result.labels_needed(width=2) == 0 and result.labels_needed(width=1e-9) == 390


def test_regress(sheet, result):
    fitted = result.regress(["price", "system"])
    assert list(fitted.index) == ["intercept", "price", "system: terse", "system: wordy"]
    design = np.c_[np.ones(450), sheet["price"], sheet["system"] == "terse", sheet["system"] == "wordy"]
    misses = (fitted["coefficient"] - np.linalg.lstsq(design, sheet["truth"])[0]) / (fitted["upper"] - fitted["lower"])
    assert misses.abs().max() < 0.8 and fitted.loc["price", "lower"] > 0
    with pytest.raises(InputError, match="'twice' is constant, or follows"):
        audit(sheet.assign(twice=2 * sheet["price"])[:90], **OPTIONS).regress(["price", "twice"])


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda new: new, "No drift"),
        (lambda new: new.assign(label=new["truth"]), "No drift"),
        (lambda new: new.assign(judge=new["judge"] + 0.5 * new["judge"].std()), "mean score rose"),
        (lambda new: new.assign(judge=new["judge"].sample(frac=1, random_state=0).to_numpy()), "favour length less"),
        (lambda new: new.assign(judge=20 * new["judge"]), "no score on the scale"),
        (lambda new: new.assign(text=new["text"] + " " + new["text"]), "texts are longer"),
        (lambda new: new.replace({"system": {"plain": "novel"}}), "has not seen novel"),
        (lambda new: new.assign(label=(new["truth"] - 0.5).clip(1, 5)), "labels lie below"),
    ],
)
def test_drift(result, change, said):
    drift = result.drift(change(table(300, seed=1).drop(columns="label")))
    assert said in drift.sentence and drift.drifted is (said != "No drift")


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


def test_pairs_give_win_rates_whichever_way_round():
    a, b = table(300), table(300, seed=1)
    wins = 1.0 * (b["truth"] > a["truth"])
    pairs = pd.concat([a.add_suffix("_a"), b.add_suffix("_b")], axis=1)
    pairs = pairs.assign(judge=1.0 * (b["judge"] > a["judge"]), label=wins.where(pairs.index < 100))
    result = audit(pairs, text=("text_a", "text_b"), system=("system_a", "system_b"), scale=(0, 1))
    truth = pd.concat([1 - wins, wins]).groupby(np.r_[a["system"], b["system"]]).mean()
    assert (truth - result.means["mean"]).abs().max() < 0.08 and result.means["judge"].idxmax() == "wordy"
    assert result.biases.loc["length", "effect"] > 0.5 and not result.biases.loc["position", "found"]
    turned = pairs.assign(judge=1 - pairs["judge"], label=1 - pairs["label"])
    other = audit(turned, text=("text_b", "text_a"), system=("system_b", "system_a"), scale=(0, 1))
    np.testing.assert_allclose(other.means["mean"], result.means["mean"], atol=0.01)


def test_a_model_may_be_the_judge(sheet):
    options = {"model": tiny.model(), "tokenizer": tiny.tokenizer(), "template": tiny.TEMPLATE, "scale": (1, 5)}
    result = audit(sheet[:80].drop(columns="judge"), **options, second_pass="solve")
    assert result.means.loc["all", "judge"] == pytest.approx(
        DDbiasPipeline(**options).predict(sheet["text"][:80]).mean()
    )


@pytest.mark.parametrize("labels", [1, 3])
def test_very_few_labels_give_a_wide_answer(sheet, labels):
    result = audit(sheet.assign(label=sheet["truth"][:labels]), **OPTIONS)
    assert (result.means["upper"] - result.means["lower"]).min() > 0.6 and not result.biases["found"].any()
    assert f"only {labels} label" in str(result) and result.verdict == "cannot tell"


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
