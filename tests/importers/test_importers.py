"""The logs in fixtures/logs are what promptfoo 0.121, Inspect 0.3.298 and DeepEval 4.3 wrote; see make/all.sh there."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from ddbias_llm import InputError
from ddbias_llm.importers import import_logs

LOGS = Path(__file__).parents[1] / "fixtures" / "logs"
FULL = 'It is "Paris",\nof café fame.'

pytestmark = pytest.mark.filterwarnings("ignore:.*rows have no score")


def rows(*names, metric=None):
    return import_logs([LOGS / name for name in names], metric).rows


def scores(table):
    return {text: None if pd.isna(score) else score for text, score in zip(table["text"], table["judge"], strict=True)}


@pytest.mark.parametrize("name", ["promptfoo.json", "promptfoo.jsonl"])
def test_promptfoo_has_a_system_for_each_provider_and_prompt_and_no_zero_for_a_failure(name):
    with pytest.warns(UserWarning, match="2 of 8 .* 1 where the run failed, 1 where the grading gave no number"):
        table = rows(name)
    assert scores(table) == {"Paris.": 0.6, FULL: 0.9, "5": 0, "": None, "It makes four.": 0.9, "Hard to say.": None}
    assert list(table["system"][:4]) == ["terse / plain", "terse / polite", "mock:wordy / plain", "mock:wordy / polite"]
    assert list(table.groupby("group")["context"].agg(set)) == [{"What is the capital of France?"}, {"What is 2 + 2?"}]
    assert table["judge_overall"].isna().equals(table["judge"].isna())


def test_promptfoo_averages_a_set_of_assertions_and_keeps_named_scores():
    (row,) = rows("promptfoo-nested.json").itertuples()
    assert (row.judge, row.judge_letters, row.judge_javascript) == (0.6, 6, 1)
    assert row.context == "language: French\nquestion: What is the capital of France?"


def test_inspect_in_both_formats():
    table = rows("inspect-terse.json", "inspect-wordy.eval")
    assert scores(table) == {"Paris.": 0.5, FULL: 1, "5": 0, "": None, "It makes four.": 1, "Hard to say.": None}
    assert table["system"].value_counts().to_dict() == {"mock/wordy": 6, "mock/terse": 3}
    assert set(table["group"]) == {"quiz/capital", "quiz/sum", "quiz/play"}
    assert table["context"][0] == "system: Be brief.\n\nuser: What is 2 + 2?"
    assert scores(rows("inspect-wordy.eval", metric="style.words"))["It makes four."] == 3


def test_deepeval_matches_test_cases_whatever_their_order():
    table = rows("deepeval-terse.json", "deepeval-wordy.json")
    assert list(table["judge"].fillna(-1)) == [0.6, 0, 0.6, -1, 0.9, 0.9]
    assert list(table["system"].unique()) == ["terse", "deepeval-wordy"]
    assert list(table["group"][:3]) == list(table["group"][:2:-1])
    assert list(rows("deepeval-terse.json", metric="exact")["judge"]) == [1, 0, 1]


@pytest.mark.parametrize("name", ["deepeval-chat.json", "deepeval-latest.json"])
def test_a_conversation_is_one_text(name):
    (row,) = rows(name).itertuples()
    assert row.text.endswith("user: What is 2 + 2?\n\nassistant: It makes four.") and row.judge == 0.9


def test_two_runs_of_one_system_stay_apart(tmp_path):
    runs = [shutil.copy(LOGS / "deepeval-terse.json", tmp_path / name) for name in ("may.json", "june.json")]
    assert list(rows(*runs)["system"].unique()) == ["terse (may)", "terse (june)"]
    with pytest.raises(InputError, match="named twice"):
        rows(runs[0], runs[0])


@pytest.mark.parametrize("name", ["promptfoo.json", "promptfoo.jsonl"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_that_windows_saved_again(tmp_path, name, encoding):
    (tmp_path / name).write_text((LOGS / name).read_text("utf-8"), encoding, newline="\r\n")
    assert rows(tmp_path / name).equals(rows(name))


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.json", b" \n", "is empty"),
        ("a.json", (LOGS / "promptfoo.json").read_bytes()[:900], "cut short"),
        ("a.eval", (LOGS / "inspect-wordy.eval").read_bytes()[:900], "cut short or damaged"),
        ("a.jsonl", b"{}\n\n{", "not JSON .*: line 3"),
        ("a.json", b"[1]", "no known kind"),
        ("a.json", '["é"]'.encode("cp1252"), "Save it as UTF-8"),
        ("a.jsonl", "{}".encode("utf-16-le"), "Save it as UTF-8"),
        ("a.json", json.dumps({"testCases": [{"name": "x"}]}).encode(), "DeepEval, but lacks the field 'input'"),
        ("a.json", json.dumps({"testCases": []}).encode(), "holds no results"),
        ("a.json", json.dumps({"testCases": [{"input": "x"}]}).encode(), "None of the 1 results has a score"),
    ],
    ids=range(10),
)
def test_a_bad_log_is_named_with_its_fault(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=said):
        rows(tmp_path / name)


def test_an_unknown_metric_lists_the_known():
    with pytest.raises(InputError, match=r"choose from .*'contains'"):
        rows("promptfoo.json", metric="kindness")
