"""The labelling page's file: what was released still opens, in any order and after any merge."""

import os
import random
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from ddbias_llm import draw_labels
from ddbias_llm.auditing.scoring import Judge
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.errors import InputError
from ddbias_llm.labels.arguments import as_filled_sheets, as_table
from ddbias_llm.labels.filled import append_entry, read_entries
from ddbias_llm.report.sentences import say

FOLDER = Path(__file__).parents[2] / "fixtures" / "labels-1"
SHEET, RELEASED = FOLDER / "sheet.csv", FOLDER / "labels.jsonl"
LINES = RELEASED.read_bytes().splitlines(keepends=True)
EXPECTED = {("rater 1", 0): 4, ("rater 1", 1): 1, ("rater 1", 5): 2.5, ("rater 2", 1): 3, ("rater 2", 2): 5}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "labels.jsonl"


def read(path):
    judge = Judge(None, scale=(1, 5))
    columns = judge.columns("text", None, None, None, None, None, [])
    return Sheet.of(as_table(SHEET, []), columns, judge.label_reader, as_filled_sheets(path)).ratings


def joined(path):
    return read(path).table.unstack().dropna().to_dict()


def notes(path):
    return " ".join(say(note, None) for note in read(path).notes)


def test_format_1_gives_each_raters_last_label_and_counts_the_skips():
    assert joined(RELEASED) == EXPECTED
    assert "skipped 2 of the 7 rows shown (1 'Text is broken', 1 'Cannot judge it')" in notes(RELEASED)
    assert sorted(draw_labels(SHEET, 4, labels=RELEASED)["text"]) == [f"Answer {n}." for n in (3, 4, 6, 7)]


@pytest.mark.parametrize(
    "content",
    [
        b"".join(reversed(LINES)),
        b"".join(random.Random(0).sample(LINES * 2, 2 * len(LINES))),
        b"\xef\xbb\xbf" + b"".join(LINES).replace(b"\n", b"\r\n\r\n"),
        b"".join([b"<<<<<<< HEAD\n", *LINES[5:], b"||||||| base\n=======\n", *LINES[:5], b">>>>>>> other\n"]),
        b"".join(LINES).rstrip() + b"\0" * 9,
    ],
    ids=["reversed", "shuffled and doubled", "Windows", "conflict", "zeros"],
)
def test_the_order_and_the_form_of_the_lines_do_not_matter(path, content):
    path.write_bytes(content)
    assert joined(path) == EXPECTED


def test_git_merges_two_branches_with_the_documented_attribute(path):
    def git(*words):
        identity = ["-c", "user.name=rater", "-c", "user.email=rater@example.invalid"]
        subprocess.run(["git", *identity, *words], cwd=path.parent, check=True, capture_output=True)

    def commit(lines):
        path.write_bytes(b"".join(lines))
        git("add", path.name, ".gitattributes")
        git("commit", "-m", "Label")

    path.with_name(".gitattributes").write_text("labels.jsonl merge=union\n")
    git("init", "-b", "earlier")
    commit(LINES[1:2])
    git("branch", "later")
    commit(LINES[1:2] + LINES[:1] + LINES[2:5])
    git("switch", "later")
    commit(LINES[1:2] + LINES[5:])
    git("merge", "earlier", "--no-edit")
    assert joined(path) == EXPECTED


def test_a_line_that_is_cut_anywhere_loses_only_itself(path):
    extra = replace(read_entries(RELEASED)[0], rater="rater 3")
    for length in range(1, len(LINES[1]) - 1):
        path.write_bytes(LINES[0] + LINES[1][:length])
        append_entry(path, extra)
        with pytest.warns(UserWarning, match="line 2 was cut short"):
            assert sorted(entry.line for entry in read_entries(path)) == [1, 3]


def test_a_line_is_written_before_it_is_synced(path, monkeypatch):
    path.write_bytes(LINES[0])
    synced = []
    monkeypatch.setattr(os, "fsync", lambda _: synced.append(path.read_bytes()))
    append_entry(path, read_entries(RELEASED)[0])
    assert synced == [LINES[0] + LINES[1]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"format": 1', b'"format": 2', "line 1 has format 2.*Upgrade"),
        (b'"rater"', b'"name"', 'line 1 needs a "rater"'),
        (b'"label": 2', b'"label": NaN', 'line 1 needs "labels"'),
        (b'"label": 2', b'"label" 2', "line 1 is not a JSON object"),
        (b'"}\n', b'"},\n', "line 1 is not a JSON object"),
        (b'"time": "', b'"time": "on ', 'line 1 needs a "time"'),
    ],
)
def test_a_wrong_line_is_named(path, old, new, message):
    path.write_bytes(b"".join(LINES).replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        joined(path)


def test_a_blind_sheet_in_json_lines_is_still_a_blind_sheet(path):
    draw_labels(SHEET, 3).assign(label=4).to_json(path, orient="records", lines=True)
    assert list(joined(path).values()) == [4, 4, 4]


@pytest.mark.parametrize("content", [LINES[5], b"", b"\n"], ids=["skips", "empty", "blank"])
def test_a_file_without_labels_is_no_error(path, content):
    path.write_bytes(content)
    assert joined(path) == {} and "no labels in" in notes(path)
