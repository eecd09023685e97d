import json
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from ddbias_llm import InputError, audit, draw_labels
from ddbias_llm.auditing.analyses.biases import find_biases
from ddbias_llm.auditing.analyses.scorecard import score_judges
from ddbias_llm.auditing.scored import Settings
from tests.auditing.sheets import OPTIONS, SETTINGS, scored

PASS_OR_FAIL = {"scale": (0, 1), "text": None}


def verdicts(rows=300, labels=80, separation=2.5, leaning=0.0):
    """The judge gives a probability that a row passes, and 60% of the rows should."""
    rng = np.random.default_rng(0)
    truth = (rng.random(rows) < 0.6).astype(float)
    judge = 1 / (1 + np.exp(-rng.normal(separation * (truth - 0.5) + leaning)))
    return pd.DataFrame({"judge": judge, "truth": truth, "label": np.where(np.arange(rows) < labels, truth, np.nan)})


@pytest.fixture(scope="module")
def fully_labelled():
    sheet = verdicts(120, 120).rename(columns={"judge": "gpt"})
    sheet["percent"] = 100 * np.random.default_rng(1).random(120)
    return sheet, audit(sheet, **PASS_OR_FAIL, score=["gpt", "percent"], over="sheet")


def test_the_measures_are_scikit_learns_and_exact_for_the_sheet(fully_labelled):
    sheet, result = fully_labelled
    labels, scores, passes = sheet["label"], sheet["gpt"], sheet["gpt"] > 0.5
    expected = {
        "offset": scores.mean() - labels.mean(),
        "error": metrics.mean_absolute_error(labels, scores),
        "correlation": scores.corr(labels),
        "tpr": metrics.recall_score(labels, passes),
        "tnr": metrics.recall_score(labels, passes, pos_label=0),
        "accuracy": metrics.accuracy_score(labels, passes),
        "kappa": metrics.cohen_kappa_score(labels, passes),
    }
    assert list(result.scorecard.index) == ["gpt", "percent", "corrected"]
    for end in ("", "_lower", "_upper"):
        assert {name: result.scorecard.loc["gpt", name + end] for name in expected} == pytest.approx(expected)


def test_a_judge_on_another_scale_has_only_a_correlation_and_is_compared_after_recalibration(fully_labelled):
    sheet, result = fully_labelled
    measured = result.scorecard.loc["percent"].dropna()
    assert len(measured) == 3 and measured["correlation"] == pytest.approx(sheet["percent"].corr(sheet["label"]))
    assert list(result.judges.index) == ["gpt", "percent", "combined"] and result.judges.loc["percent", "lower"] > 0
    assert result.best_judge == "gpt" and result.judges_sentence.startswith("The best judge is gpt")
    assert "Combining the judges" in " ".join(str(result).split())


def test_continuous_scores_are_binned_and_all_is_plain_data(fully_labelled):
    sheet, result = fully_labelled
    assert result.confusion.loc["0.8 to 1", 1] == ((sheet["gpt"] >= 0.8) & (sheet["label"] == 1)).sum()
    assert result.confusion.shape == (5, 2) and result.confusion.to_numpy().sum() == 120
    record = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert (len(record["disagreements"]), len(result.disagreements)) == (10, 120)
    assert pickle.loads(pickle.dumps(result)).trust == record["trust"]


@pytest.mark.parametrize("aim", ["precision", "recall"])
def test_a_threshold_has_the_figures_that_it_states(fully_labelled, aim):
    sheet, result = fully_labelled
    found = result.threshold(**{aim: 0.9})
    precisions, recalls, _ = metrics.precision_recall_curve(sheet["label"], sheet["gpt"])
    passes = sheet["gpt"] >= found.value
    assert found.precision == pytest.approx(metrics.precision_score(sheet["label"], passes))
    assert found.recall == pytest.approx(metrics.recall_score(sheet["label"], passes))
    if aim == "precision":
        assert found.recall == pytest.approx(recalls[precisions >= 0.9].max())
    else:
        assert found.precision == pytest.approx(precisions[recalls >= 0.9].max())
    assert found.reached and "chosen on the same 120 labels" in found.sentence


@pytest.mark.parametrize("aims", [{}, {"precision": 0.9, "recall": 0.9}, {"precision": 90}, {"recall": "high"}])
def test_a_threshold_needs_one_aim(fully_labelled, aims):
    with pytest.raises(InputError, match=r"either precision or recall|at most 1"):
        fully_labelled[1].threshold(**aims)


def test_a_threshold_needs_two_valued_labels(result):
    with pytest.raises(InputError, match="two-valued"):
        result.threshold(precision=0.9)


def test_a_judge_that_passes_everything_is_lenient_and_worthless():
    sheet = verdicts(separation=0, leaning=3)
    sheet["judge"] = (1 + 4 * sheet["judge"]).round()
    result = audit(sheet, text=None, scale=(1, 5), label_range=(0, 1))
    assert result.biases.index[0] == "overall" and result.biases["found"].iloc[0]
    assert result.summary[1].startswith(result.trust) and result.trust.startswith("No, ")
    assert result.trust.split(". ")[1].startswith("The judge is far too lenient")
    assert "adds little or nothing to the labels" in result.trust and "No other bias" in result.summary[1]
    found = result.threshold(precision=0.95)
    assert not found.reached and "cannot reach a precision of 95%" in found.sentence
    labelled = sheet.dropna()
    assert found.precision == pytest.approx(labelled["label"][labelled["judge"] >= found.value].mean())


def test_the_judge_is_set_beside_the_raters():
    sheet = verdicts()
    sheet["second"] = sheet["label"].mask(sheet.index < 8, 1 - sheet["label"])
    with pytest.warns(UserWarning, match="contradict the label"):
        result = audit(sheet, **PASS_OR_FAIL, label=["label", "second"])
    with_one_rater = np.mean([(sheet["judge"] > 0.5)[:80] == sheet[name][:80] for name in ("label", "second")])
    assert f"single rater {with_one_rater:.0%} of the time, and two raters agree with each other 90%" in result.trust
    assert result.scorecard.loc["judge", "accuracy"] == pytest.approx(with_one_rater)
    assert "80 labels are worth about 1" in result.trust and result.judges_sentence is None


def test_disagreements_have_the_users_index_and_the_raters_notes(sheet):
    table = sheet[:90].assign(label=np.nan, notes="").set_axis([f"row {number}" for number in range(90)])
    table.loc["row 7", ["judge", "truth", "notes"]] = 5.0, 1.0, "From the sheet."
    blind = draw_labels(table, k=90, system="system")
    blind["label"] = blind["text"].map(table.set_index("text")["truth"])
    blind.loc[blind["text"] == table.loc["row 7", "text"], "notes"] = "Made up."
    with pytest.warns(UserWarning, match="contradict the label"):
        found = audit(table, **OPTIONS, labels=blind).disagreements
    assert list(found) == ["judge", "label", "error", "position", "system", "text", "notes"]
    assert found.index[0] == "row 7" and found["error"].abs().is_monotonic_decreasing
    assert list(found.iloc[0]) == [5, 1, 4, 7, *table.loc["row 7", ["system", "text"]], "From the sheet.\nMade up."]
    assert (found["notes"][1:] == "").all()


def unequal_systems(count):
    """The judge is right on the large system and 2 too high on the small one, which has as many labels."""
    systems = (np.arange(1000) >= 900).astype(int)
    truth = np.random.default_rng(0).uniform(2, 7, 1000)
    return scored(truth + 2 * systems, np.where(abs(np.arange(1000) - 899.5) < count, truth, np.nan), systems, "ab")


def test_a_label_stands_for_its_systems_rows():
    rows = unequal_systems(20)
    assert score_judges(rows, SETTINGS).first_judge["offset"].value == pytest.approx(0.2)
    assert find_biases(rows, SETTINGS).table.loc["overall", "effect"] == pytest.approx(0.2)


def test_what_one_label_cannot_show_is_empty():
    rows = scored(np.arange(9.0), np.r_[3, np.full(8, np.nan)], np.zeros(9, int), "a")
    card = score_judges(rows, SETTINGS).table.loc["judge"]
    assert card.dropna().to_dict() == pytest.approx({"offset": -3, "error": 3})
    assert not find_biases(rows, SETTINGS).is_leaning


def test_intervals_widen_for_groups_and_narrow_for_the_sheet():
    rng, questions = np.random.default_rng(0), np.arange(200) // 10
    truth = rng.uniform(2, 7, 200)
    arrays = truth + rng.normal(size=20)[questions], np.where(questions < 15, truth, np.nan), np.zeros(200, int), "a"

    def width(rows, settings=SETTINGS):
        offset = score_judges(rows, settings).first_judge["offset"]
        return offset.upper - offset.lower

    plain = width(scored(*arrays))
    assert width(scored(*arrays, questions=questions)) > 2.5 * plain
    assert width(scored(*arrays), Settings(0.9, 0, "sheet")) == pytest.approx(plain / 2, rel=0.05)


def test_a_length_effect_names_its_comparison(result):
    assert result.biases.loc["length", "sentence"].endswith("compared with short ones.")
