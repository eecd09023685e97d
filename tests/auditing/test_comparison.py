import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import InputError, audit
from ddbias_llm.auditing.analyses.decision import Evidence
from ddbias_llm.auditing.comparison import Comparison
from ddbias_llm.auditing.scored import Settings
from ddbias_llm.stats.contrast import Contrast
from ddbias_llm.stats.decision import Boundary, Trial
from ddbias_llm.stats.raters import assess_raters
from ddbias_llm.stats.sampling import Pool
from tests.auditing.leaderboards import Board
from tests.auditing.sheets import OPTIONS

MARGIN = 0.5


def compared(board, labelled, over="questions"):
    """The baseline is system 0, and the candidate system 1."""
    return Comparison(Evidence.of(board.rows(labelled)), Settings(0.9, 0, over), 0, 1, MARGIN)


class Files:
    """Files of labels for a board, each with its draw's pools and its rater's offset."""

    def __init__(self, board):
        self.board, self.pools, self.ratings = board, [], np.zeros((len(board.truth), 0))

    def add(self, members, drawn, offset=0, origin="record", skipped=()):
        self.pools.append(Pool(np.asarray(members), np.asarray(drawn), origin, np.asarray(skipped, int)))
        given = np.where(np.isin(np.arange(len(self.ratings)), drawn), self.board.truth + offset, np.nan)
        self.ratings = np.column_stack([self.ratings, given])
        return self

    def draw(self, k, offset=0, over="questions"):
        comparison = self.compared(over)
        return self.add(np.concatenate(comparison.pools), comparison.to_label(k), offset)

    def compared(self, over="questions", has_questions=True):
        evidence = Evidence.of(self.board.rows([]))
        _, found = assess_raters(self.ratings, self.board.scores, evidence.systems, self.board.systems, (0, 10))
        rows = replace(evidence.rows, labels=found.labels / 10, rater_loadings=found.loadings / 10)
        evidence = replace(evidence, rows=rows, pools=self.pools, has_questions=has_questions)
        return Comparison(evidence, Settings(0.9, 0, over), 0, 1, MARGIN)


def run(board):
    """Label ten rows at a time until there is a decision. Returns it, and the number of labels."""
    rows, queue = Evidence.of(board.rows([])).rows, compared(board, []).queue.rows
    everything = np.arange(len(board.truth))
    for count in range(10, len(queue) + 1, 10):
        labels = np.where(np.isin(everything, queue[:count]), board.truth / 10, np.nan)
        contrast = Contrast.of_answers(replace(rows, labels=labels), [Pool(everything, queue[:count])], 0, 1)
        if (decision := Trial(contrast, MARGIN / 10, 0.05, over_questions=True).decision) != "undecided":
            break
    return decision, count


def copying(board, is_copy):
    """Let the candidate give the baseline's answers to some questions."""
    is_copy = (board.systems == 1) & is_copy
    for values in (board.answers, board.truth, board.scores):
        values[is_copy] = values[board.questions[is_copy]]
    return board


def only(board, kept):
    """Keep some rows, with the answers that they share."""
    return replace(board.only(kept), answers=pd.factorize(board.answers[kept])[0])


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
    assert 0 < comparison.labels_needed <= 30 and board.systems[comparison.to_label(20)].sum() == 10


def test_only_answers_that_differ_need_labels():
    board = Board.of(0, [5, 5], 200)
    copying(board, board.questions >= 8)
    comparison = compared(board, [])
    assert comparison.differing == 16 and set(board.questions[comparison.to_label(16)]) == set(range(8))
    settled = compared(board, comparison.to_label(16), "sheet")
    assert (settled.lower, settled.upper) == pytest.approx([np.diff(board.sheet_means)[0]] * 2)
    assert settled.decision == "pass" and "on these rows" in settled.sentence

    board.answers[200:] = board.answers[:200]
    assert compared(board, []).sentence == "Pass: 1 gives the same answers as 0."


@pytest.mark.parametrize(("newly_changed", "decision"), [(2, "pass"), (150, "undecided")])
def test_labels_stand_only_for_the_answers_that_they_were_drawn_from(newly_changed, decision):
    board = Board.of(0, [5, 7], 200)
    copying(board, board.questions >= 40 + newly_changed)
    first_push = np.flatnonzero(board.questions < 40)
    comparison = Files(board).add(first_push, first_push[::2]).compared()
    assert comparison.decision == decision
    assert any("among 300 of the differing" in note for note in comparison.notes) == (decision == "undecided")


def test_many_even_labels_of_a_first_push_do_not_make_a_few_of_the_second_look_certain():
    board = Board.of(0, [7.5, 7.5], 400)
    board.truth[:] = board.scores[:] = 7.5
    first_push = np.flatnonzero(board.questions < 100)
    assert Files(board).add(first_push, first_push).draw(10).compared().decision == "undecided"


def test_a_file_without_a_record_counts_for_its_own_answers_only():
    board = Board.of(0, [5, 8])
    everything, drawn = np.arange(200), board.draw(15)
    assert Files(board).add(everything, drawn).compared().decision == "pass"
    earlier = Files(board).add(everything, drawn, origin="file")
    comparison = earlier.compared()
    assert (comparison.decision, comparison.labelled, comparison.labels_needed) == ("undecided", 30, 10)
    assert not np.isin(comparison.queue.rows, drawn).any() and earlier.draw(10).compared().decision == "pass"
    assert Files(board).add(everything, everything, origin="file").compared().decision == "pass"


def test_labels_in_a_third_systems_rows_do_not_stand_for_the_candidates_other_answers():
    board = Board.of(0, [5, 8, 8])
    board.answers[200:] = np.r_[100:130, 200:270]
    comparison = compared(board, np.r_[board.draw([20, 0, 0]), 200:230])
    assert (comparison.decision, comparison.labelled) == ("undecided", 50)


@pytest.mark.parametrize("sign", [1, -1])
def test_labels_that_were_picked_by_the_score_bring_no_false_pass(sign):
    board = Board.of(0, [6, 6])
    order = np.argsort(sign * board.scores.reshape(2, -1), axis=1)
    board.truth[100 + order[1, 50:]] -= 3
    comparison = compared(board, np.r_[order[0, :30], 100 + order[1, :30]])
    assert comparison.lower < np.diff(board.sheet_means)[0] and "picked by the judge's score" in comparison.notes[0]


def test_a_skipped_row_stands_for_its_share_of_the_unlabelled_ones():
    board = Board.of(0, [6, 7.5], 400)
    everything, drawn = np.arange(800), board.draw(40)
    few, many = (Files(board).add(everything, drawn[:-n], skipped=drawn[-n:]).compared() for n in (1, 12))
    assert (few.decision, many.decision) == ("pass", "undecided") and "skipped 12" in many.notes[0]
    assert many.lower < 0.7 * 7.5 - 6 and many.difference > 1


@pytest.mark.parametrize("loser", [0, 1])
@pytest.mark.parametrize(("lost", "decision"), [(2, "pass"), (20, "undecided"), (199, "undecided")])
def test_missing_answers_block_a_pass_as_far_as_they_could_matter(loser, lost, decision):
    board = copying(Board.of(0, [5, 5], 200), True)
    comparison = compared(only(board, (board.systems != loser) | (board.questions >= lost)), [])
    assert comparison.decision == decision and f"{loser} lacks {lost} of the answers" in comparison.sentence
    assert "gives the same answers" not in comparison.sentence
    assert ("Add the missing answers" in comparison.sentence) == (decision == "undecided")


def test_the_interval_holds_whatever_the_lost_answers_were():
    board = Board.of(0, [5, 5], difficulty=2)
    is_lost = (board.systems == 1) & (board.questions < 10)
    comparison = compared(board.only(~is_lost), np.arange(190), "sheet")
    extremes = [np.where(is_lost, label, board.truth).reshape(2, -1).mean(1) @ [-1, 1] for label in (0, 10)]
    assert [comparison.lower, comparison.upper] == pytest.approx(extremes)


def test_a_much_better_candidate_passes_in_spite_of_missing_answers():
    board = Board.of(0, [4, 8])
    board = board.only(np.arange(200) < 190)
    assert Files(board).draw(30).compared().decision == "pass"


def test_fewer_repeats_are_no_loss_unless_only_some_questions_have_them():
    board = Board.of(0, [5, 5.3], 300)
    repeat, board.questions = np.divmod(board.questions, 100)
    is_baseline = board.systems == 0
    once = compared(board.only(is_baseline | (repeat == 0)), np.arange(400))
    assert once.decision == "pass" and "lacks" not in once.sentence
    uneven = compared(board.only(is_baseline | (repeat == 0) | (board.questions < 50)), np.arange(500))
    assert uneven.decision == "undecided" and "1 lacks 100 of the answers" in uneven.sentence


def test_unpaired_systems_may_differ_in_size_only_if_their_questions_are_named():
    board = Board.of(0, [5, 6.5]).only(np.arange(200) < 140)
    board.questions = np.arange(140)
    files = Files(board).add(np.arange(140), board.draw(30))
    named, unnamed = files.compared(), files.compared(has_questions=False)
    assert named.decision == "pass" and "unpaired" in named.notes[0]
    assert unnamed.decision == "undecided" and "1 has 60 fewer rows than 0" in unnamed.sentence


@pytest.mark.parametrize("over", ["questions", "sheet"])
def test_a_lenient_rater_of_the_candidate_does_not_pass_it_and_labelling_again_settles_it(over):
    board = Board.of(0, [5.5, 4.5])
    files = Files(board).add(np.arange(100), np.arange(100), -1).add(np.arange(100, 200), np.arange(100, 200), +1)
    comparison = files.compared(over)
    assert comparison.decision == "undecided" and comparison.lower < -1 and "drawn again" in comparison.notes[0]
    assert comparison.labels_needed > 0 and files.draw(20, over=over).compared(over).decision == "fail"


def test_a_draw_covers_both_systems_whatever_was_labelled_before():
    board = Board.of(0, [5, 5])
    comparison = Files(board).add(np.arange(100), np.arange(96)).compared()
    rows = comparison.queue.rows
    assert np.abs(np.cumsum(2 * board.systems[rows] - 1)).max() == 1 and len(set(rows)) == 200
    assert set(rows[board.systems[rows] == 0][:4]) == {96, 97, 98, 99}
    assert [list(pool) for pool in comparison.pools] == [list(range(100)), list(range(100, 200))]
    assert not len(compared(board, np.arange(200)).queue.rows)


def test_many_small_files_take_hardly_more_labels_than_one():
    board = Board.of(0, [5, 5], 200)
    files = Files(board)
    for offset in np.linspace(-1, 1, 12):
        files.draw(10, offset)
    one = Files(board).add(np.arange(400), np.concatenate([pool.drawn for pool in files.pools])).compared()
    many = files.compared()
    assert many.labelled == 120 and many.upper - many.lower < 1.15 * (one.upper - one.lower)


def test_an_audit_compares_its_systems(result, sheet):
    assert "plain has 28 fewer rows than terse" in result.compare("plain", "terse").sentence
    result = audit(sheet.assign(question=[f"Question {row}" for row in sheet.index]), context="question", **OPTIONS)
    better, worse = result.compare("plain", "terse"), result.compare(baseline="plain", candidate="wordy", margin=0.1)
    assert (better.decision, better.margin, worse.decision) == ("pass", 0.2, "fail")
    assert worse.lower < worse.difference < worse.upper < 0 < worse.judge_difference and worse.labels_needed == 0
    assert json.loads(json.dumps(better.to_dict(), allow_nan=False))["sentence"] == str(better).split("\n")[0]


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
