"""A served model as the first pass for classes."""

import numpy as np
import pytest

from ddbias_llm import ServedModel
from ddbias_llm.data.rows import Rows
from ddbias_llm.scorers.backend import ReplyLog, ReplySettings
from ddbias_llm.scorers.language_model import MODELS
from ddbias_llm.scorers.prompts import PromptSettings
from ddbias_llm.scorers.served.server import Server

NAMES = ["bug", "card", "card_lost", "top up failed", "top up limits"]


def first_pass(host, api="chat", kind="probabilities", log=None, **wording):
    prompt = PromptSettings(classes=NAMES, **wording or {"instruction": "Which topic?"}).resolve()
    server = Server(ServedModel(host.url, api=api), kind)
    model = MODELS[kind](server, prompt, ReplySettings(kind, log=log or ReplyLog()), states=False)
    return model(Rows.of_texts([("Help!",)])).values[0]


@pytest.mark.parametrize(("before", "after"), [([], []), (["**"], ["**", "."]), (["Topic", ":", " "], ["\n"])])
def test_a_chat_shows_the_alternatives_along_its_own_answer(host, before, after):
    answer = [{"Card": 0.5, "bug": 0.3, "top": 0.2}, {"-": 0.8, "\n": 0.2}, "Lost"]
    host.writes = lambda _: [*before, *answer, *after]
    np.testing.assert_allclose(first_pass(host), [0.3, 0.1, 0.4, 0.1, 0.1])  # "top" may begin either of two.


def test_completions_follow_the_beginnings_that_were_not_written(host):
    def writes(prompt):
        if prompt.endswith(" top"):
            return [" up", {" failed": 0.75, " limits": 0.25}, "\n"]
        return [{" bug": 0.6, " top": 0.4}, "\n"]

    host.writes = writes
    np.testing.assert_allclose(first_pass(host, "completions"), [0.6, 0, 0, 0.3, 0.1])


@pytest.mark.parametrize("wording", [{"instruction": "Which topic?"}, {"template": "{text}\nTopic:"}])
def test_a_chat_is_told_the_classes_once(host, wording):
    host.writes = lambda _: "No idea."
    assert np.isnan(first_pass(host, **wording)).all()
    assert str(host.asked("Help!")[0].body["messages"]).count("top up limits") == 1


def test_a_logged_reply_is_not_asked_for_again(host):
    class Log(dict):
        recall, record = dict.get, dict.setdefault

    host.writes, log = lambda _: "<think>A bug?</think>The topic is card lost.", Log(begun=True)
    for _ in range(2):
        np.testing.assert_array_equal(first_pass(host, kind="text", log=log), [0, 0, 1, 0, 0])
    assert len(host.asked("Help!")) == 1
