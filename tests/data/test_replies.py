"""The one reader of replies, scores and labels."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddbias_llm.data.answers import Choices
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.errors import InputError

FIVE, TEN, UNIT, HUNDRED = ReplyReader(1, 5), ReplyReader(1, 10), ReplyReader(0, 1), ReplyReader(0, 100)
YES, SIDES, GRADES, CORRECT = (
    Choices.of(words).reader()
    for words in (["no", "yes"], ["A", "tie", "B"], ["poor", "good", "very good"], ["incorrect", "correct"])
)

READ = {
    FIVE: {
        4: [
            *["4", " 4\n", "4.", "4.0", "**4**", '"4"', "(4)", "\uff14", "Four", "4/5", "4 / 5", "4 out of 5 stars"],
            *["Score: 4", "score=4", "**Score:** 4", "**Score**: 4/5", "Rating: [[4]]", "Rating (1-5): 4", "[4]"],
            *["Score - 4", "## Score\n4", "Score:\n\n**4**", "<score>4</score>", "\\boxed{4}", "4 stars", "4 - Good"],
            *["The rating is 4", "On a scale of 1 to 5, I give 4", "I would rate this a 4 out of 5."],
            *["I'd give it a 4.", "I would rate the response as 4 because it makes 2 errors.", "It's a solid 4."],
            *["I would say 4.", "My rating would be 4.", "This essay gets a score of 4.", "4\n\nIt has 2 errors."],
            "Feedback: It misses 2 of the 3 points. [RESULT] 4",
            "1. The food is good.\n2. The wait was long.\nRating: 4",
            '{"score": 4}',
            '```json\n{"reason": "Not a 5: it has 2 errors.", "score": "4"}\n```',
            '{"score": 4, "confidence": 0.9}',
            '{"reasoning": "A score: 2 would be harsh", "rating": 4}',
            "Clarity: 3/5\nAccuracy: 5/5\nOverall: 4/5",
            "Clarity score: 3\nAccuracy score: 5\nFinal score: 4",
            "Clarity score: 3\nAccuracy score: 5\nTotal score: 4",
            "Score: 4\nConfidence: 5",
            "Score: 4 (1 = worst, 5 = best)",
            "Score: 4, 2 claims lack a source.",
            "Score (out of 5): 4 (1-5)",
            "Score: 4. To repeat, the score is 4.",
            "Score: 4\nTo earn a score of 5, it needs sources.",
            "<think>Score: 2? No.</think>\n\n4",
            "Score: 2? No.</think>4",
            "<|START_THINKING|>2<|END_THINKING|><|START_RESPONSE|>4<|END_RESPONSE|>",
            "<|channel|>analysis<|message|>2<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>",
        ],
        4.5: ["4.5", "Score: 4.5/5", "4,5"],
        None: [
            *["", "Great food", "I cannot help with that.", "N/A", "0", "6", "-1", "45", "8/10", "4/10", "Score: 10"],
            *["3 or 4", "3-4", "Score: 3 to 4", "Score: 3\nScore: 4", "[[2]] [[3]]", "Score: 1e3", "Score: 4th"],
            *["Rate it on a scale of 1 to 5.", "Score: 1-5", "It has 3 errors.", "3 errors were found.", "Score: 4%"],
            *["1. The food is good.\n2. The wait was long.", "One of the best.", "<think>Score: 4", "2024-03-04"],
            *["Score: 4 out of 10", "Score: 4 (out of 10)", "Score (out of 10): 4", "Rating (1-10): 4", "3:45"],
            *["Score: 4 on a scale of 1 to 10", "The score is between 3 and 4.", '{"score": null, "tries": 2}'],
            *["Error 429: try again in 3 seconds", "I can't rate this. A score of 1 would be unfair.", "Score: 3, 4"],
            *["Score: 3, or maybe 4", "Score: 3 or maybe 4", "Score: 2 + 2", "1) It is clear.\n2) It is short."],
            *["1: poor, 5: excellent", "Clarity: 3\nAccuracy: 5", "3\n4", "The number of errors is 3."],
        ],
    },
    TEN: {10: ["10", "10/10", "Rating: [[10]]", "ten"], 7.9: ["7.9"], None: ["4/5", "11", "Score: 100"]},
    UNIT: {0.85: ["0.85", ".85", "Score: 0.85", "85%"], 1: ["PASS", "TRUE", "Yes."], 0: ["fail", "False"], None: ["2"]},
    HUNDRED: {85: ["85%", "Score: 85/100"], None: ["150", "8/10"]},
    ReplyReader(-5, 5): {-2: ["\u22122", "Score: -2"], 2: ["+2"]},
    ReplyReader(0, 5000): {1200: ["$1,200", "Answer: 1,200"]},
    YES: {
        1: [
            *["yes", "YES", "Yes.", "**Yes**", "Yes, it is polite.", "Answer: yes", "PASS", "true", "Yes it is."],
            *['{"correct": true}', "There is no error.\n\nVerdict: Yes", "The answer is yes.", "Yes, no errors."],
            *["Yes\n\nThere is no error.", "No errors were found, so yes."],
        ],
        0: ["No", "No, it is not.", "no - it is rude", "FAIL", "<think>Yes?</think>No"],
        None: ["yes or no", "Yes/No", "Yes and no.", "Not sure", "No idea.", "Nobody knows", "Yesterday", "Yes\nNo"],
    },
    SIDES: {
        0: ["A", "a", "[[A]]", "(A)", "Assistant A is better.", "Winner: A", "I prefer A.", "A is better than B."],
        2: ["B.", "Response B", "A is long, but B is better.", "The better answer is B.", "A has errors.\n[[B]]"],
        1: ["Tie", "It is a tie.", "Verdict: a tie"],
        None: ["A or B", "A good question.", "C", "The answer is a mess.", "[[A]] [[B]]", "Neither A nor B."],
    },
    GRADES: {2: ["Very Good", "Grade: very good.", "very  good"], 1: ["good"], None: ["not good", "It is not good."]},
    CORRECT: {0: ["INCORRECT", "The answer is incorrect."], 1: ["It is correct."], None: ["Partially correct."]},
}


def value(reader, reply, cut=False):
    return found.value if (found := reader.find(reply, cut)) else None


@pytest.mark.parametrize("reader", READ, ids=str)
def test_replies_as_judges_write_them(reader):
    expected = {reply: answer for answer, replies in READ[reader].items() for reply in replies}
    assert {reply: got for reply, answer in expected.items() if (got := value(reader, reply)) != answer} == {}
    np.testing.assert_array_equal(reader.column(list(expected)), np.array(list(expected.values()), dtype=float))


def test_cells_of_any_type():
    cells = [4, 2.5, np.int64(3), "Score: 5", {"score": 1}, None, pd.NA, math.inf, [4]]
    np.testing.assert_array_equal(FIVE.column(cells), [4, 2.5, 3, 5, 1, *[math.nan] * 4])
    assert value(SIDES, "1") is None  # a model that writes it means the first, and not the value
    assert YES.column([True, np.False_, "1", 0]).tolist() == [1, 0, 1, 0]


def test_a_reply_that_was_cut_at_its_number_has_no_answer():
    assert [value(TEN, reply, cut=True) for reply in ("Score: 1", "Score: 7.", "1. It is", "Score: 7\nIt")] == [
        *[None] * 3,
        7,
    ]


def test_a_pattern_replaces_the_usual_forms():
    reader = ReplyReader(1, 5, pattern=r"Q=(\S+)")
    replies = ["Score: 2, Q=4", "Q=four", "Score: 2", "Q=9", "Q=2 Q=3", "<think>Q=1</think>Q=2", "4"]
    np.testing.assert_array_equal(reader.column(replies), [4, 4, math.nan, math.nan, math.nan, 2, 4])
    assert value(Choices.of(["no", "yes"]).reader(r"\w+$"), "No doubt YES") == 1


@pytest.mark.parametrize("pattern", ["(", 4, b"4"])
def test_what_is_no_pattern(pattern):
    with pytest.raises(InputError, match="score_pattern"):
        ReplyReader(pattern=pattern)


SENTENCES = [
    "The essay makes 3 points.",
    "It was written in 2019, and costs $4.",
    "1. The opening is clear.",
    "2. One claim has no source.",
    "The scale runs from 1 to 5.",
    "A higher score needs more evidence.",
    "Überzeugend, 很好 🙂",
    "",
]
FORMS = ["Score: {}", "**Rating:** {}/5", "[[{}]]", '{{"score": {}}}', "Final answer: {}", "I give it a {}."]
prose = st.lists(st.tuples(st.sampled_from(SENTENCES), st.sampled_from([" ", "\n", "\r\n\r\n"])).map("".join)).map(
    "".join
)
forms, answers = st.sampled_from(FORMS), st.sampled_from([1, 2, 3, 3.5, 4, 5])


@given(st.text(), forms, answers, prose, forms, answers, prose)
def test_a_stated_answer_survives_prose_and_thinking(thought, draft, guess, before, form, answer, after):
    reply = f"<think>{thought}{draft.format(guess)}</think>{before}{form.format(answer)}\n{after}"
    found = FIVE.find(reply)
    assert (found.value, reply[found.start : found.end]) == (answer, str(answer))


@given(prose, forms, answers)
def test_prose_and_unfinished_thinking_have_no_answer(text, form, answer):
    assert value(FIVE, f"Well. {text}") is None
    assert value(FIVE, f"<think>{text}{form.format(answer)}") is None


@given(forms, st.lists(answers, min_size=2, max_size=2, unique=True), prose)
def test_two_different_answers_are_none(form, pair, between):
    assert value(FIVE, f"{form.format(pair[0])}\n{between}{form.format(pair[1])}") is None


@given(prose, forms, st.integers(6, 10**25) | st.integers(-99, 0) | st.just(5.5))
def test_an_answer_off_the_scale_is_none(before, form, answer):
    assert value(FIVE, before + form.format(answer)) is None


@given(st.lists(st.text(max_size=4) | st.sampled_from(["Score: ", "4", "/", "\n", "yes", "[[", "İ", "٤", "."])))
def test_any_text_gives_nothing_or_an_answer_on_the_scale(parts):
    for reader in (FIVE, YES):
        assert (found := value(reader, "".join(parts))) is None or reader.low <= found <= reader.high


def test_long_runs_do_not_hang():
    runs = [" ", "\n", "9", "*", "score: ", '"a":', "1,", "<think", "(", "is "]
    assert value(FIVE, "".join(f"x{run * (20_000 // len(run))}x" for run in runs) + "\nScore: 4") == 4
