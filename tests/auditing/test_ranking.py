import numpy as np
import pandas as pd
import pytest

from ddbias_llm import audit
from ddbias_llm.auditing.analyses.ranking import rank_systems
from ddbias_llm.stats import gibbs
from tests.allowed_warnings import allowing
from tests.auditing.sheets import OPTIONS, SETTINGS, scored, table

pytestmark = allowing("few examples", "one group", "narrow labels", "few labels")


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


def test_a_system_without_labels_gets_a_wide_interval_and_a_note(sheet):
    with pytest.warns(UserWarning, match="no labels for plain"):
        result = audit(sheet.assign(label=sheet["label"].where(sheet["system"] != "plain")), **OPTIONS)
    widths = result.means["upper"] - result.means["lower"]
    assert widths["plain"] > 3 * widths.drop("plain").max() and "no labels for plain" in result.notes[0]
    assert np.isnan(result.biases.loc["system: plain", "effect"])
    assert (sheet["system"][result.to_label(10)] == "plain").all()


def test_the_labels_that_are_asked_for_are_new_ones(result):
    rows = result.to_label(result.labels_needed(width=0.17))
    assert len(set(rows)) == len(rows) > 5 and rows.min() >= 60
    assert result.labels_needed(width=2) == 0
    with pytest.warns(UserWarning, match="more questions than the sheet has"):
        assert result.labels_needed(width=0.05) == 390


def test_pairs_give_win_rates_whichever_way_round():
    a, b = table(300), table(300, seed=1)
    wins = 1.0 * (b["truth"] > a["truth"])
    pairs = pd.concat([a.add_suffix("_a"), b.add_suffix("_b")], axis=1)
    pairs = pairs.assign(judge=1.0 * (b["judge"] > a["judge"]), label=wins.where(pairs.index < 100))
    pairs = pairs[pairs["system_a"] != pairs["system_b"]]
    a, b, wins = a.loc[pairs.index], b.loc[pairs.index], wins[pairs.index]
    result = audit(pairs, text=("text_a", "text_b"), system=("system_a", "system_b"), scale=(0, 1))
    truth = pd.concat([1 - wins, wins]).groupby(np.r_[a["system"], b["system"]]).mean()
    assert (truth - result.means["mean"]).abs().max() < 0.08 and result.means["judge"].idxmax() == "wordy"
    assert result.biases.loc["length", "effect"] > 0.5 and not result.biases.loc["position", "found"]
    turned = pairs.assign(judge=1 - pairs["judge"], label=1 - pairs["label"])
    other = audit(turned, text=("text_b", "text_a"), system=("system_b", "system_a"), scale=(0, 1))
    np.testing.assert_allclose(other.means["mean"], result.means["mean"], atol=0.01)


@pytest.mark.parametrize("labels", [1, 3])
def test_very_few_labels_give_a_wide_answer(sheet, labels):
    result = audit(sheet.assign(label=sheet["truth"][:labels]), **OPTIONS)
    assert (result.means["upper"] - result.means["lower"]).min() > 0.6 and not result.biases["found"].any()
    assert f"only {labels} label" in str(result) and result.verdict == "cannot tell"


def ranked(seed, truths=(4, 5, 6), judge_adds=(0, 0, 0)):
    """Ten labels for each system. Returns the ranking, and each system's mean over all its rows."""
    rng, systems = np.random.default_rng(seed), np.arange(300) % 3
    scores = np.take(truths, systems) + rng.normal(0, 0.8, 300)
    labels = (scores + rng.normal(0, 0.8, 300)).clip(0, 10)
    rows = scored(scores + np.take(judge_adds, systems), np.where(np.arange(300) < 30, labels, np.nan), systems)
    return rank_systems(rows, SETTINGS), pd.Series(np.bincount(systems, labels) / 100, list("abc"))


def test_the_intervals_of_means_and_of_differences_cover(monkeypatch):
    monkeypatch.setattr(gibbs, "STEPS", 60)
    means_held, differences_held = [], []
    for seed in range(150):
        ranking, truth = ranked(seed, judge_adds=(0.7, 0, -0.5))
        means, differences = ranking.means, ranking.differences
        means_held += list(truth[means.index].between(means["lower"], means["upper"]))
        gaps = truth[differences["a"]].to_numpy() - truth[differences["b"]].to_numpy()
        differences_held += list((differences["lower"] <= gaps) & (gaps <= differences["upper"]))
    assert 0.86 <= np.mean(means_held) <= 0.97 and 0.86 <= np.mean(differences_held) <= 0.97


def test_the_headline_names_the_rivals_and_the_judges_favourite():
    ranking, _ = ranked(0, truths=(2, 6, 6), judge_adds=(5, 0, 0))
    facts = ranking.headline.facts
    assert ranking.headline.code == "leader" and facts["judges_favourites"] == ["a"]
    assert {facts["system"], *facts["rivals"]} == {"b", "c"}
    assert ranking.means.loc["a", ["best_rank", "worst_rank"]].tolist() == [3, 3]
