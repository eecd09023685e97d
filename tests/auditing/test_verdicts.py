"""Cases in which a ranking could be wrong with confidence."""

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import InputError, audit
from ddbias_llm.auditing.analyses.ranking import rank_systems
from ddbias_llm.auditing.scored import Settings
from ddbias_llm.stats import gibbs
from tests.allowed_warnings import allowing
from tests.auditing.leaderboards import Board, covered, winner
from tests.auditing.sheets import OPTIONS, table

pytestmark = allowing("few examples", "one group", "narrow labels", "few labels", "copies")


@pytest.fixture(autouse=True)
def _short_chains(monkeypatch):
    monkeypatch.setattr(gibbs, "STEPS", 50)
    monkeypatch.setattr(gibbs, "WARM_UP", 10)


@pytest.mark.parametrize(("systems", "labels"), [(2, 25), (2, 30), (12, 30)])
def test_equal_systems_seldom_get_a_winner(systems, labels):
    winners = [winner(Board.of(seed, [5] * systems, questions=30).rank(labels)) for seed in range(70)]
    assert sum(name is not None for name in winners) <= 7


def test_a_better_system_is_ahead():
    assert sum(winner(Board.of(seed, [5, 6, 5]).rank(20)) == 1 for seed in range(10)) >= 8


def test_the_sheets_own_means_are_known_once_every_row_is_labelled():
    sheet = table(90)
    sheet["label"] = sheet["truth"]
    result = audit(sheet, over="sheet", **OPTIONS)
    for end in ("lower", "mean", "upper"):
        assert result.means[end].to_dict() == pytest.approx(sheet.groupby("system")["truth"].mean().to_dict())
    assert "terse is ahead of every other system on these rows" in result.summary[0]
    means = audit(sheet, **OPTIONS).means
    assert (means["upper"] - means["lower"]).between(0.2, 0.45).all()
    with pytest.raises(InputError, match="'questions' or 'sheet'"):
        audit(sheet, over="rows", **OPTIONS)


def test_differences_are_paired_by_question():
    ranking = Board.of(0, [5, 5], difficulty=2.5).rank(100)
    difference = ranking.differences.iloc[0]
    assert difference["upper"] - difference["lower"] < 0.7 * (ranking.means["upper"] - ranking.means["lower"]).min()


def test_intervals_over_questions_hold_for_the_population():
    means = np.array([4.5, 5, 5.5])
    held = [covered(Board.of(seed, means, 40, judge_adds=[0.3, 0, -0.3]).rank(25), means) for seed in range(100)]
    assert 0.86 <= np.mean(held) <= 0.96


def test_a_few_labels_do_not_spoil_a_good_judges_ranking():
    ours, shifted_by_labels = [], []
    for seed in range(15):
        board = Board.of(seed, np.linspace(4.7, 5.3, 8), 300)
        labelled = board.draw(10)
        means = rank_systems(board.rows(labelled), Settings(0.9, 0)).means["mean"]
        ours.append((means - board.sheet_means).std())
        shifted_by_labels.append(
            pd.Series(board.truth - board.scores)[labelled].groupby(board.systems[labelled]).mean().std()
        )
    assert np.mean(ours) < 0.45 * np.mean(shifted_by_labels)


def test_a_system_that_games_a_good_judge_is_not_pulled_in():
    boards = [Board.of(seed, [5] * 5 + [4], judge_adds=[0] * 5 + [2], judge_noise=0.7) for seed in range(40)]
    rankings = [board.rank(10, "sheet") for board in boards]
    assert (
        np.mean([covered(ranking, board.sheet_means)[-1] for ranking, board in zip(rankings, boards, strict=True)])
        >= 0.75
    )
    assert not any(winner(ranking) == 5 for ranking in rankings)


def test_a_system_without_labels_is_never_named_the_leader():
    for seed in range(5):
        ranking = Board.of(seed, [5, 6, 4], judge_adds=[0, 0, 4]).rank([15, 15, 0])
        assert (ranking.headline.facts["system"], ranking.headline.facts["unlabelled_above"]) == (1, [2])


def test_unscored_bad_answers_count():
    held, winners = [], []
    for seed in range(40):
        board = Board.of(seed, [6, 6.5])
        is_bad = (board.systems == 1) & (board.rng.random(200) < 0.3)
        board.truth[is_bad] = board.scores[is_bad] = 1
        board.scores[is_bad & (board.rng.random(200) < 0.85)] = np.nan
        ranking = board.rank(20, "sheet")
        held.append(covered(ranking, board.sheet_means))
        winners.append(winner(ranking))
    assert np.mean(held) >= 0.85 and 1 not in winners


def test_unscored_rows_are_named_drawn_and_keep_their_labels():
    sheet = table(150)
    is_unscored = (sheet["system"] == "plain") & (sheet.index % 2 == 0)
    with pytest.warns(UserWarning) as caught:
        result = audit(sheet.assign(judge=sheet["judge"].mask(is_unscored)), **OPTIONS)
    assert any("above all among those of plain" in str(warning.message) for warning in caught)
    assert (result.means["rows"].sum(), result.means["labelled"].sum()) == (150, 60)
    assert is_unscored[result.to_label(45)].any()


@pytest.mark.parametrize("judge_sees_difficulty", [True, False])
def test_a_system_that_skips_the_hard_questions_is_compared_on_all(judge_sees_difficulty):
    rankings = []
    for seed in range(20):
        board = Board.of(seed, [5, 5])
        ease = board.rng.normal(0, 1, 100)[board.questions]
        board.truth = (board.truth + ease).clip(0, 10)
        board.scores = (board.scores + judge_sees_difficulty * ease).clip(0, 10)
        rankings.append(board.only((board.systems == 0) | (ease > np.quantile(ease, 0.4))).rank(25))
    assert sum(winner(ranking) is not None for ranking in rankings) <= 2
    assert abs(np.mean([ranking.means["mean"][1] - ranking.means["mean"][0] for ranking in rankings])) < 0.25
    (note,) = rankings[0].notes
    assert note.facts == {"systems": [1], "answered": pytest.approx(0.6), "is_adjusted": True}


@pytest.mark.parametrize("over", ["questions", "sheet"])
@pytest.mark.parametrize("labels", [40, 20])
def test_an_exact_copy_shares_the_labels(over, labels):
    original = table(40).assign(system="original", question=range(40))
    original["label"] = original["truth"][:labels]
    sheet = pd.concat([original, original.assign(system="copy", label=np.nan)])
    result = audit(sheet, group="question", over=over, **OPTIONS)
    assert result.differences[["difference", "lower", "upper"]].abs().max(axis=None) < 1e-6
    assert "cannot yet tell" in result.summary[0]


def test_the_same_words_in_a_group_of_many_questions_share_nothing():
    sheet = table(60).assign(text=["Yes", "No", "Perhaps"] * 20, customer=np.arange(60) // 20)
    sheet["label"] = sheet["truth"][:30]
    assert len(audit(sheet, group="customer", **OPTIONS).to_label(30)) == 30


def test_rare_failures_are_allowed_for():
    held = []
    for seed in range(100):
        board = Board.of(seed, [9, 9, 9], judge_noise=0.5)
        board.truth = np.where(board.rng.random(300) < 0.06, 0, 10.0)
        held.append(covered(board.rank(10, "sheet"), board.sheet_means))
    assert np.mean(held) >= 0.87


@pytest.mark.parametrize("over", ["questions", "sheet"])
def test_as_many_labels_as_are_asked_for_mostly_reach_the_width(over):
    widths = []
    for seed in range(25):
        board, settings = Board.of(seed, [4, 5, 6], 400, judge_adds=[0.5, 0, 0]), Settings(0.9, 0, over)
        labelled = board.draw(10)
        queue = rank_systems(board.rows(labelled), settings).standings.queue
        means = rank_systems(board.rows([*labelled, *queue.rows[: queue.count_above(0.45)]]), settings).means
        widths.append((means["upper"] - means["lower"]).max())
    assert np.mean(np.array(widths) <= 0.45) >= 0.72 and np.median(widths) > 0.35


def test_a_text_that_only_stands_in_for_the_answers_shares_nothing(sheet):
    sheet = sheet.assign(text="x", question=sheet.groupby("system").cumcount())
    result = audit(sheet.query("question < 100"), group="question", **OPTIONS)
    assert "terse is ahead" in result.summary[0]


def test_systems_may_be_named_true_and_false(sheet):
    result = audit(sheet.assign(system=sheet["system"] == "terse"), **OPTIONS)
    assert result.summary[0].startswith("True is ahead") and result.differences["a"].tolist() == [True]
