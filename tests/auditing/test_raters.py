import json
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import audit
from ddbias_llm.auditing.analyses.biases import find_biases
from ddbias_llm.auditing.analyses.raters import compare_raters
from ddbias_llm.report.sentences import say
from ddbias_llm.report.wording import Wording
from ddbias_llm.stats.raters import assess_raters
from tests.auditing.sheets import OPTIONS, SETTINGS, scored, table

SYSTEMS = np.arange(200) % 2
COLUMNS = ["labels", "offset", "offset_lower", "offset_upper", "shared", "difference", "correlation", "suspect"]


def rated(ratings, scores):
    """Scored rows of two systems on a scale of 1 to 5."""
    rows = scored(scores, pd.DataFrame(ratings).mean(axis=1).to_numpy(), SYSTEMS, names=("a", "b"))
    _, offsets = assess_raters(ratings, scores, rows.systems, rows.strata, (1, 5))
    sheet = replace(
        rows.sheet, ratings=ratings, rater_names=["x", "y"], labels=offsets.labels, rater_loadings=offsets.loadings
    )
    return replace(rows, sheet=sheet, label_range=(1, 5))


def lenient_and_strict(seed, shared=8, favour=0.0):
    """Two equal systems with 30 labels each: the first's from a lenient rater, and the second's from a strict one."""
    rng = np.random.default_rng(seed)
    truth, positions = rng.normal(3, 0.7, 200), np.arange(200)[:, None]
    ratings = (truth[:, None] + [0.5, -0.5] + rng.normal(0, 0.4, (200, 2))).round().clip(1, 5)
    is_given = (positions < 60) & (SYSTEMS[:, None] == [0, 1]) | (positions < shared)
    return rated(np.where(is_given, ratings, np.nan), truth + favour * (SYSTEMS == 0) + rng.normal(0, 0.5, 200))


def is_blamed(rows):
    return find_biases(rows, SETTINGS).table["found"].any()


def notes_on(rows):
    return [say(note, Wording(2)) for note in compare_raters(rows, SETTINGS).notes]


@pytest.mark.parametrize("shared", [8, 0])
def test_the_judge_is_not_blamed_for_a_lenient_and_a_strict_rater(shared):
    assert np.mean([is_blamed(lenient_and_strict(seed, shared)) for seed in range(50)]) <= 0.1


def test_a_real_bias_is_still_found_beside_the_raters_offsets():
    assert np.mean([is_blamed(lenient_and_strict(seed, favour=1.4)) for seed in range(30)]) >= 0.85


def test_a_note_says_when_raters_cannot_be_told_from_systems():
    (note,) = notes_on(lenient_and_strict(0, shared=0))
    assert "for a and b a lenient or strict rater cannot be told" in note and "Have each rater" in note
    assert not notes_on(lenient_and_strict(0, shared=12))


def test_two_raters_who_contradict_each_other_are_both_mentioned():
    rng = np.random.default_rng(0)
    truth = rng.uniform(1, 5, 200)
    (note,) = notes_on(rated(np.column_stack([truth, 6 - truth]), scores=np.full(200, 3.0)))
    assert note.startswith("The raters x and y contradict each other")


def test_a_single_rater_has_one_row(result):
    assert list(result.raters) == COLUMNS and result.raters.index.name == "rater"
    assert result.raters.loc[:, ["labels", "offset", "shared", "suspect"]].values.tolist() == [[60, 0, 0, False]]


def test_a_rater_with_the_scale_reversed_is_named_and_the_means_hold():
    sheet, rng = table(rows=150), np.random.default_rng(1)
    for name, offset in {"first": 0.3, "second": -0.3, "third": 0}.items():
        sheet[name] = (sheet["label"] + offset + rng.normal(0, 0.2, len(sheet))).clip(1, 5)
    sheet["third"] = 6 - sheet["third"]
    with pytest.warns(UserWarning, match="60 labels of the rater third run against .* scale were reversed"):
        result = audit(sheet, **OPTIONS, label=["first", "second", "third"])

    raters = pickle.loads(pickle.dumps(result)).raters
    assert list(raters["suspect"]) == [False, False, True] and list(raters["shared"]) == [60, 60, 60]
    assert raters.loc["first", "offset_lower"] < 0.3 < raters.loc["first", "offset_upper"] < 0.4
    assert raters.loc["first", "correlation"] > 0.7 and raters.loc["third", "correlation"] < -0.7
    assert raters.loc["first", "difference"] == pytest.approx((sheet["first"] - sheet["second"]).abs().mean())
    records = json.loads(json.dumps(result.to_dict(), allow_nan=False))["raters"]
    assert records[2]["rater"] == "third" and records[2]["suspect"] is True and records[2]["offset"] is None

    true_means = sheet.groupby("system")["truth"].mean()[result.means.index]
    assert true_means.between(result.means["lower"], result.means["upper"]).all()


def test_a_lenient_rater_does_not_put_one_of_two_equal_systems_ahead():
    rng, words = np.random.default_rng(0), table(rows=100)["text"]
    truth = np.tile(rng.normal(3, 0.5, 50), 2)
    sheet = pd.DataFrame({"text": words, "system": np.repeat(["a", "b"], 50), "judge": truth + rng.normal(0, 0.3, 100)})
    lenient, strict = (truth + rng.normal([[0.5], [-0.5]], 0.3, (2, 100))).clip(1, 5)
    sheet["lenient"] = pd.Series(lenient).iloc[np.r_[:30, 50:54]]
    sheet["strict"] = pd.Series(strict).iloc[np.r_[:4, 50:80]]
    result = audit(sheet, **OPTIONS, label=["lenient", "strict"])
    difference = result.differences.iloc[0]
    assert difference["lower"] < 0 < difference["upper"] and abs(difference["difference"]) < 0.3
    assert list(result.raters["offset"]) == pytest.approx([0.5, -0.5], abs=0.15)
