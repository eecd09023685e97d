"""What counts as a verdict: never a guess, and nearly every real judge's reply."""

import random
import time

import numpy as np
import pandas as pd
import pytest

from ddbias_llm.data.answers import Choices
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.rows import as_labels
from ddbias_llm.errors import InputError

FIVE, TEN = ReplyReader(1, 5), ReplyReader(1, 10)
YES, SIDES, NO_TIE, CORRECT = (
    Choices.of(words).reader() for words in (["no", "yes"], ["A", "tie", "B"], ["A", "B"], ["incorrect", "correct"])
)
LISTS = [
    "[2,4]",
    "['5', '1']",
    "[[7,9]]",
    "(2,4)",
    "{2,4}",
    "[2, 4]",
    '["5","1"]',
    "[[7], [9]]",
    "[5 1]",
    "5;1",
    "2,4,5",
]

CASES = {
    "quoted": [
        (FIVE, "It ends with 'Final answer: 2', which is right.\nScore: 5", 5),
        (FIVE, 'The text has {"score": 5} in it.\nScore: 1', 1),
        (FIVE, 'The text has {"score": 5} in it.', None),
        (FIVE, "It returns [[1]].\nScore: 5", None),
        (FIVE, "It returns [[1]].\nHelpfulness: 5", None),
        (FIVE, "Score: 2\nIt returns [[1]].", None),
        (FIVE, 'Score: 2\nIt ends with "Final score: 5".', 2),
        (FIVE, 'Score: 2\nIt ends with "</think> Score: 5".', 2),
        (FIVE, "> Final score: 5\n\nScore: 2", 2),
        (FIVE, "It prints `[[5]]`.\n2/5", 2),
        (FIVE, 'The essay says "Score: 5".', None),
        (FIVE, "4\n\nThe answer is 2.", None),
        (FIVE, '"Score: 4"', 4),
        (FIVE, "Overall score: 4\nClarity score: 3", 4),
        (FIVE, 'It says "hello".\nScore: 4\nIt says "bye".\nConfidence: 5', 4),
    ],
    "denied": [
        (TEN, "The maximum score is 10; this answer gets 4.", None),
        (TEN, "Score: 4\nMaximum score: 10", 4),
        (TEN, "It does not deserve a score of 5. My mark: 2", 2),
        (FIVE, "If it had sources, I would give it a 5.", None),
        (FIVE, "5/5 would be too generous.", None),
        (FIVE, "Score: 4?", None),
        (FIVE, "Confidence score: 4", None),
        (FIVE, "It passes 4/5 tests.", None),
        (FIVE, "It does not cite sources, so I give it a 3.", 3),
        (CORRECT, "I doubt that the answer is correct.", None),
        (CORRECT, "I don't think it is correct.", None),
        (CORRECT, "I cannot tell whether, in the end, it is correct.", None),
        (CORRECT, "It is correct. Well, I am not sure that it is correct.", None),
        (CORRECT, "The first step is correct.\nVerdict: not correct", None),
        (CORRECT, "There is no doubt that it is correct.", 1),
        (CORRECT, "None of it is correct.", None),
        (YES, "No, wait, yes.", None),
        (FIVE, "Clarity score: N/A\nScore: 4", 4),
        (SIDES, "Neither A nor B is better.", None),
        (SIDES, "I wouldn't say that Response A is better.", None),
        (SIDES, "A is not right, and B is clearly better.", 2),
    ],
    "objects": [
        (FIVE, '{"error": "timeout", "retries": 3}', None),
        (FIVE, '{"score": "N/A", "confidence": 4}', None),
        (FIVE, '{"error": {"message": "bad score: 3"}, "score": 1}', None),
        (FIVE, "{'status': 'error', 'score': 1}", None),
        (FIVE, '{"error": "timeout", "score": 1, "trace": "at', None),
        (FIVE, '{"message": "busy", "wait": 3}', None),
        (FIVE, '{"reason": "Fine.", "confidence": 4}', None),
        (FIVE, '{"score": 2, "score": 4}', None),
        (FIVE, '{"score": [2,4]}', None),
        (FIVE, "ValueError: invalid score: 3", None),
        (YES, '{"error": true}', None),
        (FIVE, '{"score": "cannot tell", "clarity": 4}', None),
        (FIVE, '{"score": 4, "max_score": 10}', None),
        (FIVE, '{"verdict": "Good", "score": 4, "total": 5}', 4),
        (FIVE, '{"answer": "Paris", "correctness": 4}', 4),
        (YES, '{"pass": true, "score": 1}', 1),
        (FIVE, '{"error": null, "errors": ["a typo"], "score": 4}', 4),
        (FIVE, '{"score": 4, "reason": "It says Final score: 5", "clarity": 2}', 4),
        (FIVE, '{"result": {"finalScore": 4, "clarity_score": 2}}', 4),
        (FIVE, 'Here it is:\n```json\n{"quality": 4, "confidence": 3}\n```', 4),
        (FIVE, '{"score": 4, "reason": "It is', 4),
        (FIVE, '{"score": 4, "clarity": 2}\nThat is all.', 4),
    ],
    "comparisons": [
        *[(SIDES, f"My final verdict is: [[{pair}]]", 0) for pair in ("A>B", "A>>B", "B<A")],
        *[(SIDES, f"[[{pair}]]", 2) for pair in ("A<B", "A<<B", "B>A", "B >> A")],
        *[(SIDES, reply, 1) for reply in ("[[A=B]]", "Verdict: A = B", "B=A")],
        (SIDES, "[[A>=B]]", None),
        (NO_TIE, "[[A=B]]", None),
    ],
    "no single value": [
        *[(TEN, form.format(items), None) for items in LISTS for form in ("{}", "Score: {}")],
        *[(FIVE, f"Score: {score}", None) for score in ("4 of 10", "4 points out of 10", "4 on a 10-point scale")],
        *[(FIVE, f"Score: {score}", None) for score in ("3\xbd", "3 1/2", "3 and a half", ">3", "3+", "3 -> 4")],
        (YES, "['yes', 'no']", None),
        (FIVE, "Score: 4 of 5", 4),
    ],
}


def value(reader, reply):
    return found.value if (found := reader.find(reply)) else None


@pytest.mark.parametrize("kind", CASES)
def test_a_verdict_is_never_guessed(kind):
    assert [(reply, got) for reader, reply, right in CASES[kind] if (got := value(reader, reply)) != right] == []


@pytest.mark.parametrize("label", [*LISTS, "2_4", [2, 4]], ids=str)
def test_a_list_is_refused_as_a_label(label):
    with pytest.raises(InputError, match="row 1"):
        as_labels(pd.Series(["3", label]), ReplyReader())


VERDICTS = [
    *["Score: {}", "**Rating:** {}/5", "[[{}]]", '{{"score": {}}}', "Final answer: {}", "I give it a {}.", "{}"],
    *["<score>{}</score>", "[RESULT] {}", "Overall score: {}", "\\boxed{{{}}}", "Answer: {}", "{}/5", "I'd say {}."],
    *["My mark: {}", "It deserves a {}.", "Helpfulness score: {}", 'Score: {}, as it is "thin".'],
]
FILLERS = ['"', "'", "`", "```", "\n", "\n\n", " ", ". ", "{", "}", "not ", "if ", "<think>", "</think>", "<|return|>"]
QUOTES = ['It says "{}".', "It ends with '{}'", "It has \u201c{}\u201d in it.", "See `{}`.", "```\n{}\n```", '"{}"']


def test_no_quoted_text_turns_a_closing_verdict_into_another_value():
    draw = random.Random(0)
    read, draws = 0, 1500
    for _ in range(draws):
        parts = [draw.choice(draw.choice([VERDICTS, VERDICTS, ["{}"]])).format(draw.randint(3, 5)) for _ in range(2)]
        parts += draw.choices(FILLERS, k=draw.randint(0, 4))
        draw.shuffle(parts)
        reply = draw.choice(QUOTES).format("".join(parts)) + draw.choice("\n ") + draw.choice(VERDICTS).format(2)
        got = value(FIVE, reply)
        assert got in (2, None), reply
        read += got == 2
    assert read > draws / 3


@pytest.mark.parametrize("run", ["Score: 4 ", "not ", '"a ', " 'a", "{", "if 4/5 ", "\n", '{"a":', "[1] ", "error "])
def test_a_long_reply_is_read_in_time(run):
    began = time.process_time()
    assert value(FIVE, run * (10_000 // len(run)) + "\nScore: 4") == 4
    assert time.process_time() - began < 2


PREFERENCE = r"Response \d is (?:an? |the )?be(?:tter|st)"
# The reader, what a reply that states a verdict has in it, and the share of those that must get the judge's value.
REAL = {
    "essays-4": (ReplyReader(0, 3), "", 0.995),
    "essays-5": (ReplyReader(0, 4), "", 0.995),
    "nq301": (YES, r"^(?:Yes|No)\b", 0.98),
    "pandalm": (Choices.of({"1": 0, "tie": 0.5, "2": 1}).reader(), PREFERENCE, 0.98),
}


@pytest.mark.parametrize("name", REAL)
def test_real_judges_are_read(name, test_data):
    reader, stated, least = REAL[name]
    table = pd.read_parquet(test_data / "judges" / f"{name}.parquet")
    read = reader.column(table["reply"])
    is_right = read == table["judge"]
    assert is_right[table["reply"].str.contains(stated)].mean() >= least
    assert is_right[np.isfinite(read)].mean() >= 0.99


def test_an_opening_that_stands_alone():
    assert all(FIVE.opens_alone(text) for text in ("4\n", "Score: 4\n", "**4/5**\nIt", "<think>2</think>\n4\n"))
    assert not any(FIVE.opens_alone(text) for text in ("4", "4.", "Clarity: 5/5\n", "1. First", "Score: 4, but"))
    assert [YES.opens_alone(text) for text in ("Yes.", "Yes, it is clear, but")] == [True, False]
