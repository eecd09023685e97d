"""Ratings from pairs, through the public audit."""

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import audit
from tests.allowed_warnings import allowing
from tests.auditing.votes import MATCH_OPTIONS, vote_table

pytestmark = allowing("suspect label")

RATINGS = [1150, 1050, 950, 850]


def test_the_labels_unseat_the_judges_favourite():
    table = vote_table(RATINGS, 4000, labels=300, favours=np.array([0, 0, 0, 900]), agreement=0.3)
    means = audit(table, **MATCH_OPTIONS).means
    assert means["judge"].idxmax() == "s3"
    assert list(means.index) == ["s0", "s1", "s2", "s3"]
    assert means["rating"].mean() == pytest.approx(1000)
    assert np.abs(means["rating"] - RATINGS).max() < 60
    assert (means["rating_lower"] < means["rating"]).all() and (means["rating"] < means["rating_upper"]).all()


def test_a_system_that_meets_only_weak_opponents_does_not_lead():
    pairs = [(1, 0)] + [(1, 2), (3, 1)] * 3 + [(0, 1)]
    table = vote_table([1250, 1130, 800, 800], 800, labels=150, pairs=pairs)
    share_won = pd.concat([1 - table["truth"], table["truth"]]).groupby(np.r_[table["system_a"], table["system_b"]])
    assert share_won.mean().idxmax() == "s1"
    assert audit(table, **MATCH_OPTIONS).means.index[0] == "s0"


@allowing("copies")
def test_gpt_4_leads_on_mt_bench(test_data):
    table = pd.read_parquet(test_data / "judges" / "pairs.parquet")
    columns = {"text": ("text_a", "text_b"), "system": ("system_a", "system_b"), "score": "judge_gpt_4o"}
    result = audit(table, **columns, group="group", choices={"model_a": 0, "tie": 0.5, "model_b": 1})
    assert result.means.index[0] == "gpt-4"
    assert result.summary[0].startswith("gpt-4")


def test_systems_that_no_chain_connects_are_rated_apart():
    table = vote_table([1100, 900, 1500, 1400], 600, labels=100, pairs=[(0, 1), (1, 0), (2, 3), (3, 2)])
    with pytest.warns(UserWarning, match="2 leagues that no chain of pairs connects"):
        result = audit(table, **MATCH_OPTIONS)
    for league in (["s0", "s1"], ["s2", "s3"]):
        assert result.means.loc[league, "rating"].mean() == pytest.approx(1000)
        assert result.means.loc[league, "mean"].sum() == pytest.approx(1)


@pytest.mark.filterwarnings("ignore:The systems form", "ignore:There are no labels for s4 and s5")
def test_each_league_has_its_own_leader(tmp_path):
    pairs = [(0, 1), (1, 0), (2, 3), (3, 2), (4, 5)]
    table = vote_table([1200, 800, 800, 1200, 1200, 800], 600, labels=120, pairs=pairs)
    result = audit(table.assign(label=table["label"].mask(table["system_a"] == "s4")), **MATCH_OPTIONS)
    headline = result.summary[0]
    assert "s0 is ahead in the league of s0 and s1" in headline and "s3 is ahead in the league of s3 and s2" in headline
    assert "The league of s4 and s5 has no labels" in headline and "every other" not in headline
    assert result.means.loc[["s0", "s1", "s3", "s2"], "worst_rank"].tolist() == [1, 2, 1, 2]
    leaders = {row["league"]: row["system"] for row in result.to_dict()["leaders"]}
    assert [leaders[league] for league in result.means.loc[["s1", "s2", "s5"], "league"]] == ["s0", "s3", None]
    result.save_report(tmp_path / "report.html")
    assert "3 leagues that never meet" in (tmp_path / "report.html").read_text()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_labels_on_the_lowest_votes_alone_leave_the_win_rates_open():
    table = vote_table(RATINGS, 1500, labels=0)
    table["judge"] = 0.5 * table["judge"] + np.random.default_rng(0).uniform(0, 0.5, 1500)
    means = audit(table.assign(label=table["truth"].where(table["judge"].rank() <= 100)), **MATCH_OPTIONS).means
    assert (means["upper"] - means["lower"] > 0.5).all()


def test_self_matches_do_not_count():
    table = vote_table(RATINGS, 400, labels=80)
    alone = pd.DataFrame({"system_a": ["s0"] * 30 + ["hermit"], "judge": 1.0}).eval("system_b = system_a")
    with pytest.warns(UserWarning) as caught:
        result = audit(pd.concat([table, alone], ignore_index=True), **MATCH_OPTIONS)
    assert any("31 pairs have the same system" in str(one.message) and "hermit" in str(one.message) for one in caught)
    assert np.isnan(result.means.loc["hermit", "rating"])
    assert "in the league of s0" in result.summary[0] and result.leaders is None
    pd.testing.assert_series_equal(
        result.means["rating"].dropna(), audit(table, **MATCH_OPTIONS).means["rating"], atol=2
    )
    with pytest.warns(UserWarning, match="same system on both sides"):
        assert (audit(table.assign(system_b=table["system_a"]), **MATCH_OPTIONS).means["mean"] == 0.5).all()


def test_head_to_head_shows_a_circle_that_ratings_cannot():
    table = vote_table([1000] * 3, 600, labels=0, pairs=[(0, 1), (1, 2), (2, 0)]).assign(judge=0.5)
    table["label"] = np.where(np.arange(600) < 240, np.arange(600) % 5 == 0, np.nan)  # The first wins four of five.
    turned = np.arange(600) % 2 == 0
    table.loc[turned, ["system_a", "system_b"]] = table.loc[turned, ["system_b", "system_a"]].to_numpy()
    table.loc[turned, "label"] = 1 - table["label"]
    pairs = audit(table, **MATCH_OPTIONS).head_to_head
    assert list(pairs) == ["a", "b", "votes", "win_rate", "lower", "upper"]
    assert pairs["votes"].sum() == 600
    truth = np.where((pairs["a"] + pairs["b"]).isin(["s0s1", "s1s2", "s2s0"]), 0.8, 0.2)
    assert ((pairs["lower"] < truth) & (truth < pairs["upper"])).all()
    assert (pairs["upper"] - pairs["lower"]).max() < 0.25


@allowing("unread", "no score")
def test_rows_without_a_vote_are_drawn_and_estimated_from_their_labels():
    table = vote_table([1000, 1000], 1000, labels=200)
    s1_loses = table["truth"] == (table["system_b"] == "s0")
    table["judge"] = table["judge"].mask(s1_loses & (np.arange(1000) % 4 > 0))
    with pytest.warns(UserWarning):
        result = audit(table, **MATCH_OPTIONS)
    s1 = result.means.loc["s1"]
    assert s1["judge"] > 0.65
    assert s1["lower"] < 1 - s1_loses.mean() < s1["upper"] < s1["lower"] + 0.15
    assert table["judge"].iloc[result.to_label(50)].isna().sum() > 5


def test_the_labels_that_are_asked_for_reach_the_width():
    table = vote_table(RATINGS, 3000, labels=60)
    result = audit(table, **MATCH_OPTIONS, over="sheet")
    drawn = result.to_label(result.labels_needed(0.08))
    table.loc[drawn, "label"] = table["truth"]
    means = audit(table, **MATCH_OPTIONS, over="sheet").means
    assert 0.05 < (means["upper"] - means["lower"]).max() <= 0.08
    assert result.labels_needed(0.9) == 0
