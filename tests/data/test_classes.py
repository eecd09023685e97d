"""The names of classes, and the reading of labels and replies that name one."""

import json

import numpy as np
import pandas as pd
import pytest

from ddbias_llm.data.answers import Classes
from ddbias_llm.errors import InputError
from ddbias_llm.scorers.prompts import PromptSettings

TOPICS = Classes.of(["other", "billing", "bug", "card", "card_lost", "lost card?", "answer", "None", "C", "C++"])


def named(classes, replies, pattern=None):
    values = classes.reader(pattern).column(replies)
    return [None if np.isnan(value) else classes.names[int(value)] for value in values]


@pytest.mark.parametrize(
    "given", [["b", "a"], np.array([10, -1, 1]), [True, False], {2: "even", 1: None}, {"b": "", "a": "first"}]
)
def test_names_are_sorted_and_keep_their_type_through_json(given):
    classes = Classes.of(given)
    again = Classes.of(json.loads(json.dumps(classes.arguments(), sort_keys=True))["classes"])
    assert again == classes and classes.listed == tuple(given)
    assert repr(again.names) == repr(tuple(np.unique(list(given)).tolist()))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("a,b", "must be a list"),
        (["a"], "at least two"),
        (range(1001), "limit is 1,000"),
        (["card_lost", "Card lost"], "are the same"),
        (["a", 1], "differ in type"),
        ([0.5, 1], "whole number"),
        (["a", None], "whole number"),
        (["a", " "], "one line"),
        ({"a": 1, "b": 2}, "must be a text"),
    ],
)
def test_bad_classes_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        Classes.of(given)


def test_labels_are_strict():
    assert [TOPICS.names[at] for at in TOPICS.positions([" Card-Lost", "none"])] == ["card_lost", "None"]
    assert Classes.of([-1, 1, 5]).positions([5.0, "-1", "1.0"]).tolist() == [2, 0, 1]
    with pytest.raises(InputError, match="'biling' in row y is no class; the nearest is 'billing'"):
        TOPICS.positions(["bug", "biling"], ["x", "y"])
    with pytest.raises(InputError, match="row 1 is missing"):
        TOPICS.positions(["bug", None])


REPLIES = {
    "Billing.": "billing",
    "**Topic:** billing": "billing",
    "Department: Card Lost": "card_lost",
    "lost card": "lost card?",
    "Category: C++": "C++",
    "null": None,
    "None": "None",
    "Answer: bug": "bug",
    "Answer: I cannot tell": None,
    "bug\n\nThe user mentions billing, but the app crashes.": "bug",
    "Bug, because the billing page crashes.": "bug",
    "It is not billing. The topic is bug.": "bug",
    'This text belongs to the "billing" category.': "billing",
    "This is a billing issue.": "billing",
    "I would classify this as a bug.": "bug",
    "<think>Topic: billing? No.</think>bug": "bug",
    "<think>Topic: billing": None,
    '```json\n{"reason": "It is billing.", "topic": "bug", "score": 0.9}\n```': "bug",
    '{"topic": null}': None,
    '{"topic": ["bug", "billing"]}': None,
    "Topic: billing\nFinal answer: bug": "bug",
    "billing or bug": None,
    "Topic: billing, bug": None,
    "billing\nbug": None,
    "billing: 0.1\nbug: 0.9": None,
    "Topic: card fee": None,
    "This is not a bug.": None,
    "debugging": None,
    "Is there any other text?": None,
    "Rate limit exceeded": None,
    "1": None,
    "": None,
}


def test_replies_are_read_or_left_unread():
    assert dict(zip(REPLIES, named(TOPICS, list(REPLIES)), strict=True)) == REPLIES


def test_nothing_but_its_name_stands_for_a_class():
    assert named(Classes.of(["no", "yes"]), ["Yes!", "true", 1, True, None]) == ["yes", None, None, None, None]
    numbers = [10, 1.0, "Class: -1", "1.0", "1.5", ".1", "one", 0, True]
    assert named(Classes.of([-1, 1, 10]), numbers) == [10, 1, -1, 1, None, None, None, None, None]
    assert named(Classes.of([False, True]), pd.Series([True, None], dtype="boolean")) == [True, None]
    assert named(TOPICS, ["first=bug second=card"], r"second=(\w+)") == ["card"]


def test_settings_resolve_to_classes_and_take_no_scale():
    prompt = PromptSettings(instruction="Which topic?", classes=["b", "c", "a"]).resolve()
    assert prompt.scale.names == ("a", "b", "c") and prompt.bounds == (0, 2)
    assert "classes" not in PromptSettings(scale=(1, 5)).arguments()
    with pytest.raises(InputError, match="take no scale"):
        PromptSettings(classes=["a", "b"], scale=(1, 5)).resolve()


def test_a_list_of_three_choices_states_the_order_that_it_assumes():
    assert "poor < fair < good" in PromptSettings(choices=["poor", "fair", "good"]).order_remark
    for choices in (["no", "yes"], {"poor": 1, "fair": 2, "good": 4}, None):
        assert not PromptSettings(choices=choices).order_remark
