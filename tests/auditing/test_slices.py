import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import InputError, audit
from ddbias_llm.auditing.analyses.ranking import rank_slices
from ddbias_llm.auditing.scored import Settings
from ddbias_llm.stats import gibbs
from tests.auditing.leaderboards import Board
from tests.auditing.sheets import OPTIONS, table

SLICES = 5


def sliced(board, labels, over="questions"):
    rows = board.rows(board.draw(labels))
    rows = replace(rows, sheet=replace(rows.sheet, slices=pd.Categorical(board.questions % SLICES)))
    return rank_slices(rows, Settings(0.9, 0, over))


@pytest.fixture
def short_chains(monkeypatch):
    monkeypatch.setattr(gibbs, "STEPS", 60)


@pytest.mark.usefixtures("short_chains")
def test_slices_that_do_not_differ_are_covered_and_show_no_reversal():
    results = [sliced(Board.of(seed, [5, 5, 5], 150, judge_adds=[0.5, 0, -0.5]), 25) for seed in range(25)]
    cells = pd.concat(result.slices for result in results)
    assert ((cells["lower"] <= 5) & (cells["upper"] >= 5)).mean() >= 0.87
    assert sum(len(result.reversals) > 0 for result in results) <= 2


@pytest.mark.usefixtures("short_chains")
def test_slices_lend_each_other_their_labels():
    board = Board.of(0, [5, 5], 300, judge_adds=[1.5, 0], judge_noise=0.7)
    labelled = [row for row in board.draw(40) if board.questions[row] % SLICES]
    board.draw = lambda _: labelled
    bare = sliced(board, None, "sheet").slices.loc[0]
    assert (bare["labelled"] == 0).all() and abs(bare["judge"][0] - bare["judge"][1]) > 1.1
    assert abs(bare["mean"][0] - bare["mean"][1]) < 0.5


def test_a_reversal_is_found_and_printed(ddbias, tmp_path):
    sheet = table().assign(lang=["en", "en", "en", "de", None] * 90)
    sheet.loc[(sheet["lang"] == "de") & (sheet["system"] == "terse"), ["truth", "judge", "label"]] -= 1.3
    sheet[["judge", "label"]] = sheet[["judge", "label"]].clip(1, 5)
    result = audit(sheet, by="lang", **OPTIONS)
    assert result.slices.index.names == ["slice", "system"] and list(result.slices) == list(result.means)
    assert list(result.slices.index.unique("slice")) == ["en", "de", "(no slice)"]
    assert result.slices["rows"].sum() == 450 and result.slices.loc["de"].index[0] == "plain"
    assert result.reversals[["slice", "a", "b"]].iloc[0].tolist() == ["de", "plain", "terse"]
    assert set(result.reversals["slice"]) == {"de"} and "In de, plain is ahead of terse by" in str(result)

    sheet.to_csv(tmp_path / "sheet.csv", index=False)
    flags = "--system-column", "system", "--scale", 1, 5, "--by", "lang", "--json"
    record = json.loads(ddbias("audit", tmp_path / "sheet.csv", *flags)[1])
    assert len(record["slices"]) == 9 and record["reversals"][0]["sentence"] == result.reversals["sentence"][0]


def test_matches_are_rated_within_each_slice():
    rng = np.random.default_rng(0)
    votes = pd.DataFrame({"a": "x", "b": "y", "topic": [1, 1, 1, 2] * 150})
    wins = 1.0 * (rng.random(600) < np.where(votes["topic"] == 1, 0.8, 0.2))
    votes = votes.assign(
        judge=np.where(rng.random(600) < 0.85, wins, 1 - wins), label=np.where(votes.index < 150, wins, np.nan)
    )
    result = audit(votes, text=None, system=("a", "b"), scale=(0, 1), by="topic")
    assert list(result.slices.index) == [(1, "y"), (1, "x"), (2, "x"), (2, "y")]
    assert result.reversals[["slice", "a"]].to_numpy().tolist() == [[2, "x"]]


@pytest.mark.parametrize(("by", "message"), [("text", "limits are 200 slices"), ("system", "not that of the systems")])
def test_a_column_that_holds_no_slices_is_refused(sheet, by, message):
    with pytest.raises(InputError, match=message):
        audit(sheet, by=by, **OPTIONS)
