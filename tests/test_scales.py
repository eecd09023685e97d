"""Labels that use a part of their scale, and judges whose scores are on another."""

import re

import numpy as np
import pandas as pd
import pytest

from benchmarks.verdicts import evaluate_without_baselines
from ddbias_llm import DDbiasPipeline, InputError, audit
from tests import judged
from tests.allowed_warnings import allowing
from tests.judged import pipeline

TEXTS = judged.texts(np.random.default_rng(0), 400)


# Narrow labels


def narrow_fit(low, high):
    """The judge is 0.3 too kind."""
    rng = np.random.default_rng(0)
    labels = rng.uniform(low, high, 200)
    scores = (labels + 0.3 + rng.normal(0, 0.1, 200)).clip(1, 5)
    return pipeline().fit(TEXTS[:60], labels[:60], scores=scores[:60]), scores[60:]


@pytest.mark.parametrize("span", [(3, 4.5), (3.8, 4.6), (2, 3.4)])
def test_labels_as_narrow_as_the_queries_get_a_verdict_and_no_warning(span):
    pipe, scores = narrow_fit(*span)
    evaluation = pipe.evaluate()
    assert evaluation.verdict == "helps" and "holds for texts like the labelled ones" in evaluation.sentence
    assert pipe.predict(TEXTS[60:200], scores=scores).mean() == pytest.approx(np.mean(span), abs=0.1)
    assert pipe.estimate_mean(TEXTS[60:200], scores=scores).mean == pytest.approx(np.mean(span), abs=0.1)


def test_queries_beyond_narrow_labels_are_warned_of_and_keep_their_differences():
    pipe, _ = narrow_fit(3.8, 4.6)
    with pytest.warns(UserWarning, match="span only 3.8.* beyond every clean example"):
        low, higher = pipe.predict(TEXTS[[0, 0]], scores=[1.5, 2.5])
    assert higher - low == pytest.approx(1, abs=0.02)


def test_labels_picked_from_one_end_get_no_verdict():
    rng = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="span only 4 to 5"):
        pipe = pipeline().fit(TEXTS[:30], rng.choice([4, 4.5, 5], 30), scores=rng.uniform(2.5, 5, 30))
    assert pipe.evaluate().verdict == "cannot tell"


@allowing("narrow labels", "suspect label")
@pytest.mark.parametrize("end", [1, -1], ids=["top", "bottom"])
def test_picked_labels_seldom_make_a_fair_judge_look_biased(end):
    verdicts = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        scores = rng.uniform(1.3, 4.7, 400)
        labels = (scores + rng.normal(0, 0.5, 400)).clip(1, 5)
        picked = np.flatnonzero(end * labels > np.quantile(end * labels, 0.7))[:60]
        pipe = pipeline().fit(TEXTS[:60], labels[picked], scores=scores[picked])
        verdicts.append(evaluate_without_baselines(pipe).verdict)
    assert verdicts.count("helps") <= 1


def test_prices_at_the_bottom_of_a_wide_scale_still_teach_a_slope():
    rng = np.random.default_rng(0)
    prices = rng.lognormal(4, 0.6, 200)
    scores = 2 * prices * rng.lognormal(0, 0.1, 200)
    pipe = pipeline(scale=(0, 10_000)).fit(TEXTS[:60], prices[:60], scores=scores[:60])
    assert pipe.evaluate().verdict == "helps"
    assert np.median(np.abs(pipe.predict(TEXTS[60:200], scores=scores[60:]) / prices[60:] - 1)) < 0.1


# Further judges in place of the first


def two_judges(second):
    """Both are fair. The first has no score for the long texts, and `second` gives the other's units."""
    rng = np.random.default_rng(0)
    truth = rng.uniform(1.3, 4.7, len(TEXTS))
    first, other = truth + rng.normal(0, 0.1, (2, len(TEXTS)))
    table = pd.DataFrame({"text": TEXTS, "truth": truth, "judge": first.clip(1, 5), "second": second(other)})
    table["judge"] = table["judge"].mask(table["text"].str.len() > 90)
    return table.assign(label=table["truth"][:80])


UNITS = {
    "percent": lambda stars: 25 * (stars - 1),
    "share": lambda stars: (stars - 1) / 4,
    "to ten": lambda stars: 1 + 2.25 * (stars - 1),
    "a penalty": lambda stars: 6 - stars,
    "the same": lambda stars: stars,
}


@allowing("stand-in")
@pytest.mark.parametrize("units", UNITS)
def test_a_further_judge_stands_in_on_the_first_ones_scale_also_after_saving(units, tmp_path):
    table = two_judges(UNITS[units])
    clean, new = table[:80], table[80:][table["judge"][80:].isna()]
    pipeline().fit(clean["text"], clean["label"], scores=clean[["judge", "second"]]).save(tmp_path)
    details = DDbiasPipeline.load(tmp_path).predict_details(new["text"], scores=new[["judge", "second"]])
    assert judged.rmse(details["first_pass"], new["truth"]) < 0.15


@pytest.mark.parametrize("units", UNITS)
def test_a_judge_that_shares_no_rows_with_the_first_does_not_stand_in(units):
    table = two_judges(UNITS[units])[:40]
    scores = table[["judge"]].assign(second=table["second"].where(table["judge"].isna()))
    with pytest.warns(UserWarning, match=f"{table['judge'].isna().sum()} of 40 labelled rows are unread"):
        pipeline().fit(table["text"], table["label"], scores=scores)


@allowing("stand-in", "unread")
@pytest.mark.parametrize(("units", "code"), [("the same", 0), ("percent", 999)])
def test_a_further_judges_failed_call_does_not_stand_in(units, code):
    clean = two_judges(UNITS[units])[:80]
    pipe = pipeline().fit(clean["text"], clean["label"], scores=clean[["judge", "second"]])
    predictions = pipe.predict(TEXTS[:2], scores=[[None, code], [None, UNITS[units](3)]])
    assert np.isnan(predictions).tolist() == [True, False]


def test_an_audit_keeps_stand_ins_out_of_the_judges_mean_and_its_biases(tmp_path):
    table = two_judges(UNITS["the same"])
    stood_in = table["judge"].isna()
    table.loc[stood_in, "second"] += 0.8  # The second judge likes long texts.
    table["system"] = np.where(stood_in, "wordy", "plain")
    with pytest.warns(UserWarning, match="first judge"):
        result = audit(table, score=["judge", "second"], scale=(1, 5), system="system")
    assert not result.biases["found"].any()
    assert result.means.loc["plain", "judge"] == pytest.approx(table["judge"].mean())
    assert np.isnan(result.means.loc["wordy", "judge"])
    assert result.means.loc["wordy", "mean"] == pytest.approx(table.loc[stood_in, "truth"].mean(), abs=0.15)
    assert any(f"{stood_in.sum()} rows have no score from the first judge" in note for note in result.notes)
    result.save_report(tmp_path / "report.html")
    assert "no scores" in (tmp_path / "report.html").read_text(encoding="utf-8")


# Scores on another scale than the one named

ADVICE = r"Nearly all scores are off the scale of 1 to 5.*--scale.*--label-range"
LABELS = np.random.default_rng(0).uniform(1, 5, 60).round(1)


def test_scores_at_one_end_of_the_scale_are_named_before_the_verdict():
    with pytest.warns(UserWarning) as caught:
        pipe = pipeline().fit(TEXTS[:60], LABELS, scores=np.where(LABELS > 1.3, 1, 0.5))
    assert any(re.search(ADVICE, str(one.message)) for one in caught)
    assert pipe.evaluate().sentence.startswith("Nearly all scores are off the scale")


@pytest.mark.parametrize("scores", [(LABELS - 1) / 4, LABELS + 4, 20 * LABELS], ids=["0-1", "5-9", "20-100"])
def test_a_fit_on_scores_in_other_units_is_refused(scores):
    with pytest.raises(InputError, match=ADVICE):
        pipeline().fit(TEXTS[:60], LABELS, scores=scores)


def test_later_scores_on_another_scale_are_named_too():
    pipe = pipeline().fit(TEXTS[:60], LABELS, scores=LABELS)
    with pytest.warns(UserWarning, match=ADVICE):
        pipe.predict(TEXTS[:60], scores=LABELS / 5.1)


def test_the_right_flags_and_a_judge_that_mostly_passes_draw_no_warning():
    pipe = pipeline(scale=(0, 1), label_range=(1, 5)).fit(TEXTS[:60], LABELS, scores=(LABELS - 1) / 4)
    assert pipe.evaluate().verdict != "helps"
    assert pipe.predict(TEXTS[:60], scores=np.arange(60) > 0).mean() > 4.5


def test_the_audit_command_refuses_them_too(ddbias, tmp_path):
    sheet = pd.DataFrame({"text": TEXTS[:60], "judge": (LABELS - 1) / 4, "label": LABELS})
    sheet.to_csv(tmp_path / "sheet.csv", index=False)
    status, printed, said = ddbias("audit", tmp_path / "sheet.csv", "--scale", 1, 5, "--json")
    assert (status, printed) == (2, "") and said.count("--label-range") == 1
