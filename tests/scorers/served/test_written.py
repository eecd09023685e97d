"""reply="text" through a host: it needs no probabilities, and no reply is paid for twice."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline
from ddbias_llm.runtime import jobs as job
from tests.scorers.served.host import error, warned

CLEAN = pd.DataFrame({"text": [f"item {n}" for n in range(20)], "label": [n % 4 + 1 for n in range(20)]})
NEW = [f"item {n}" for n in range(16, 48)]
COMMAND = ["--reply", "text", "--scale", 1, 5, "--clean", "clean.csv", "--input", "in.csv", "--output", "out.csv"]


def number(text):
    return int(match[1]) if (match := re.search(r"item (\d+)", text)) else -1


@pytest.fixture
def judge(host):
    """It thinks, rates one too high, and will not rate two items."""
    host.writes = lambda text: f"<think>Score: 1?</think>It has 2 faults.\nScore: {number(text) % 4 + 2}"
    host.answers = lambda request: number(request.text) in (3, 21) and error(400, "No", code="content_filter")
    return host


def test_a_fit_asks_once_for_each_text_and_is_saved_and_loaded(judge, tmp_path):
    pipe, warnings = warned(judge.pipeline(None, reply="text", max_reply_tokens=99).fit, CLEAN["text"], CLEAN["label"])
    assert "1 of 20 labelled rows" in warnings
    pipe.save(tmp_path)
    loaded = warned(DDbiasPipeline.load, tmp_path)[0]
    assert len(judge.asked("item")) == 20
    for one in (pipe, loaded):
        details, _ = warned(one.predict_details, NEW[4:8])
        np.testing.assert_allclose(details["prediction"], [1, np.nan, 3, 4], atol=0.1)
    assert {(request.route, request.limit) for request in judge.asked("item")} == {("/v1/chat/completions", 99)}
    assert not any("logprobs" in request.body for request in judge.seen)


def test_a_reply_that_runs_out_of_tokens_is_unread(judge):
    values, warnings = warned(judge.pipeline(reply="text", max_reply_tokens=5).predict, NEW[:1])
    assert np.isnan(values[0]) and "max_reply_tokens" in warnings


@pytest.mark.parametrize("kind", ["probabilities", "text"])
def test_the_users_pattern_finds_the_answer(host, kind):
    host.writes = lambda text: "Having read all of it, Score: 2, but in the end => 4"
    assert warned(host.pipeline(reply=kind, score_pattern=r"=> (\d)").predict, NEW[:1])[0] == [4]


@pytest.fixture
def command(judge, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job, "PART_ROWS", 8)
    CLEAN.to_csv("clean.csv")
    pd.DataFrame({"text": NEW}).to_csv("in.csv")
    return ["predict", "--server", judge.url, *COMMAND]


def check_resumed(ddbias, command, judge, unanswered=()):
    assert ddbias(*command, "--resume")[0] == 0
    asked = Counter(number(request.text) for request in judge.asked("item"))
    assert asked == Counter([*range(48), *unanswered])
    expected = [np.nan if n == 21 else n % 4 + 1 for n in range(16, 48)]
    np.testing.assert_allclose(pd.read_csv("out.csv")["prediction"], expected, atol=0.1)
    assert sorted(path.name for path in Path().iterdir()) == ["clean.csv", "in.csv", "out.csv"]


def test_a_killed_run_asks_for_no_row_again(ddbias, killed, command, judge):
    killed(*command, parts=2)
    with Path("out.csv.replies").open("a") as log:
        log.write('\n["a line cut sh')
    check_resumed(ddbias, command, judge)


@pytest.mark.parametrize("row", [10, 37], ids=["among the clean rows", "within a part"])
def test_a_run_that_the_host_stopped_asks_for_no_finished_row_again(ddbias, command, judge, row):
    usual = judge.answers
    judge.answers = lambda request: error(402, "Out of credit") if number(request.text) == row else usual(request)
    status, _, errors = ddbias(*command)
    assert status == 2 and "Out of credit" in errors
    judge.answers = usual
    check_resumed(ddbias, command, judge, [row])
