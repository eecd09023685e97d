import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import InputError, audit
from ddbias_llm.auditing.analyses.base import Settings
from ddbias_llm.auditing.analyses.comparison import Evidence
from ddbias_llm.auditing.comparison import Comparison
from ddbias_llm.core.comparison.boundary import Boundary
from tests.auditing.leaderboards import Board

MARGIN = 0.5


def compared(board, labelled, over="questions"):
    """The baseline is system 0, and the candidate system 1."""
    return Comparison(Evidence.of(board.rows(labelled)), Settings(0.9, 0, over), 0, 1, MARGIN)


def run(board):
    """Label ten rows at a time until there is a decision. Returns it, and the number of labels."""
    trial = compared(board, [])._result.trial
    truth, labels = board.truth[trial.contrast.positions], trial.contrast.labels.copy()
    for count in range(10, len(trial.queue) + 1, 10):
        labels[trial.queue[:count]] = truth[trial.queue[:count]]
        decision = replace(trial, contrast=replace(trial.contrast, labels=labels)).decision
        if decision != "undecided":
            break
    return decision, count


@pytest.mark.parametrize(("gap", "judge_adds", "wrong"), [(0, -1.5, "fail"), (-MARGIN, 2, "pass")])
def test_a_biased_judge_and_repeated_looks_bring_few_wrong_decisions(gap, judge_adds, wrong):
    decisions = [run(Board.of(seed, [5, 5 + gap], 25, [0, judge_adds]))[0] for seed in range(100)]
    assert decisions.count(wrong) <= 7


@pytest.mark.parametrize(("gap", "right"), [(2, "pass"), (-2, "fail")])
def test_a_clear_gap_takes_few_labels(gap, right):
    decisions, counts = zip(*(run(Board.of(seed, [5, 5 + gap])) for seed in range(10)), strict=True)
    assert set(decisions) == {right} and np.median(counts) <= 20


@pytest.mark.parametrize("expected", [10, 80, 300])
def test_the_boundary_holds_for_a_look_after_every_ten_labels(expected):
    counts = np.arange(1, 301)
    scores = np.random.default_rng(1).standard_normal((4000, 300)).cumsum(1) / np.sqrt(counts)
    boundary = Boundary.of(expected, 300, 0.05, is_finite=False)
    assert 0.03 < (scores > boundary.at(counts))[:, 9::10].any(1).mean() < 0.05


def test_without_labels_it_says_what_the_judge_suggests_and_what_to_label():
    board = Board.of(0, [5, 6, 4, 5.5])
    comparison = compared(board, board.draw([30, 0, 10, 10]))
    assert comparison.decision == "undecided" and comparison.difference == pytest.approx(comparison.judge_difference)
    assert "The judge alone suggests a pass" in comparison.sentence and "among 3 earlier systems" in comparison.sentence
    assert 0 < comparison.labels_needed <= 30 and set(board.systems[comparison.to_label(20)]) == {1}


def test_only_answers_that_differ_need_labels():
    board = Board.of(0, [5, 5], 200)
    is_copy = (board.systems == 1) & (board.questions >= 8)
    for values in (board.answers, board.truth, board.scores):
        values[is_copy] = values[board.questions[is_copy]]
    comparison = compared(board, [])
    assert comparison.differing == 16 and set(board.questions[comparison.to_label(16)]) == set(range(8))
    settled = compared(board, comparison.to_label(16), "sheet")
    assert (settled.lower, settled.upper) == pytest.approx([np.diff(board.sheet_means)[0]] * 2)
    assert settled.decision == "pass" and "on these rows" in settled.sentence

    board.answers[200:] = board.answers[:200]
    assert compared(board, []).sentence == "Pass: 1 gives the same answers as 0."


def test_questions_that_the_candidate_skipped_are_left_out():
    board = Board.of(0, [5, 5], difficulty=2)
    is_hard = board.truth[board.questions] + board.truth[100 + board.questions] < 9
    board = board.only((board.systems == 0) | ~is_hard)
    comparison = compared(board, np.arange(len(board.truth)))
    assert np.diff(board.sheet_means) > 0.8 > 0.4 > abs(comparison.difference)
    assert "answered by only one system" in comparison.notes[0]


def test_an_audit_compares_its_systems(result):
    better, worse = result.compare("plain", "terse"), result.compare(baseline="plain", candidate="wordy", margin=0.1)
    assert (better.decision, better.margin, worse.decision) == ("pass", 0.2, "fail")
    assert worse.lower < worse.difference < worse.upper < 0 < worse.judge_difference and worse.labels_needed == 0
    assert json.loads(json.dumps(better.to_dict(), allow_nan=False))["sentence"] == str(better)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("plain", "Terse"), "none of the sheet's"), (("plain", "plain"), "both"), (("plain", "terse", -1), "margin=-1")],
)
def test_mistakes_are_named(result, arguments, message):
    with pytest.raises(InputError, match=message):
        result.compare(*arguments)


def test_pairs_are_compared_by_their_matches_in_either_order():
    rng = np.random.default_rng(0)
    is_turned, new_wins = rng.random(400) < 0.5, rng.random(400) < 0.75
    second_wins = 1.0 * (new_wins != is_turned)
    votes = pd.DataFrame({"a": np.where(is_turned, "new", "old"), "b": np.where(is_turned, "old", "new")})
    votes["judge"] = np.where(rng.random(400) < 0.8, second_wins, 1 - second_wins)
    votes["label"] = np.where(votes.index < 80, second_wins, np.nan)
    result = audit(votes, text=None, system=("a", "b"), scale=(0, 1))
    comparison = result.compare("old", "new")
    assert comparison.decision == "pass" and comparison.lower < 0.5 < comparison.upper
    assert result.compare("new", "old").difference == pytest.approx(-comparison.difference)


def test_one_question_decides_nothing():
    board = Board.of(0, [5, 9])
    board = board.only((board.systems == 0) | (board.questions == 0))
    assert compared(board, np.arange(101)).decision == "undecided"
