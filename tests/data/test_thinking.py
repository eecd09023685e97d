"""A reply's verdict is its final answer or nothing, and never a draft from its thinking."""

import pytest

from ddbias_llm.data.answers import Choices
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.thinking import Thinking
from tests.data.test_replies import value

FIVE = ReplyReader(1, 5)
DRAFT = "First look. Final score: 2\nRereading, the dates are right."
ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>"
MARKS = [
    ("<|channel>thought\n", "<channel|>"),
    ("<|channel>\n", "<channel|>"),
    ("\u25c1think\u25b7", "\u25c1/think\u25b7"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("[unused16]", "[unused17]"),
    ("[Start thinking]\n", "\n[End thinking]\n\n"),
    ("<reasoning>", "</reasoning>\n"),
    (ANALYSIS, f"{NEXT}final<|message|>"),
    (ANALYSIS, f"{NEXT}final <|constrain|>JSON<|message|>"),
    (ANALYSIS, f"{NEXT}final json<|message|>"),
    ("analysis", "assistantfinal"),
    ("analysis", "assistantfinal json"),
]


@pytest.mark.parametrize(("opener", "closer"), MARKS, ids=ascii)
def test_only_what_follows_the_thinking_is_read(opener, closer):
    assert [value(FIVE, opener + DRAFT + closer + answer) for answer in ("4", "Score: 4", '{"score": 4}')] == [4] * 3
    assert value(FIVE, opener + DRAFT) is None and value(FIVE, opener + DRAFT + closer) is None
    assert value(Choices.of(["no", "yes"]).reader(), f"{opener}Verdict: yes. Hm.{closer}No") == 0


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (f"{DRAFT}\n[BEGIN FINAL RESPONSE]\n4\n[END FINAL RESPONSE]", 4),
        (f"Here is my thought process: {DRAFT} Here is my response: 4", 4),
        (f"thought\n{DRAFT}4", None),
        ("Here is my thought process: it is sound.\nScore: 4", 4),
        ("analysis: it is sound.\nScore: 4", 4),
        ("Thought\nIt is sound.\nScore: 4", 4),
        ("<score>4</score><reasoning>It is sound.</reasoning>", 4),
        ('Score: 2\nIt ends with "assistantfinal Score: 5".', 2),
    ],
)
def test_marks_in_plain_words_are_told_from_prose(reply, expected):
    assert value(FIVE, reply) == expected


def test_a_templates_marks_leave_the_key_of_a_logged_reply_as_it_is():
    reader = FIVE.with_thinking(Thinking("<muse>", "</muse>"))
    assert value(reader, f"<muse>{DRAFT}</muse>4") == 4
    assert repr(reader) == "ReplyReader(low=1, high=5, words=(), pattern=None, numerals=True)"
