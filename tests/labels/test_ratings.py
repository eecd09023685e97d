"""Who the raters are, and which of their labels count."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import InputError, draw_labels
from ddbias_llm.auditing.scoring import Judge
from ddbias_llm.data.tables import write_table
from ddbias_llm.labels import ratings as ratings_module
from ddbias_llm.labels.arguments import as_filled_sheets, as_table
from ddbias_llm.labels.ratings import read_ratings

JUDGE = Judge(None, scale=(1, 5))
COLUMNS = JUDGE.columns("text", None, None, None, None, None, [])
TRUTH = np.random.default_rng(0).integers(1, 6, 40)
SHEET = pd.DataFrame({"text": [f"answer {row:02}" for row in range(40)], "judge": 3})
BLIND = draw_labels(SHEET, 40).sort_values("text", ignore_index=True).assign(label=TRUTH)


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(frame, name):
    Path(name).parent.mkdir(exist_ok=True)
    write_table(frame, Path(name))
    return name


def ratings(*files, sheet=SHEET, label=(), rater=None):
    columns = replace(COLUMNS, chosen_raters=label, rater=rater)
    table = as_table(sheet, columns.needed(has_filled_sheets=bool(files)))
    return read_ratings(table, columns, JUDGE.label_reader, as_filled_sheets(files), np.zeros(len(sheet), int)).table


def labels_by_rater(*files, **arguments):
    return {name: labels.dropna().to_dict() for name, labels in ratings(*files, **arguments).items()}


def test_a_column_of_names_splits_the_sheets_labels():
    sheet = SHEET[:6].assign(label=[1, 2, 3, 4, 5, None], who=["Ann", 7, " ann", None, "", "idle"]).set_axis([0] * 6)
    assert labels_by_rater(sheet=sheet, rater="who") == {"Ann": {0: 1, 2: 3}, "7": {1: 2}, "(no name)": {3: 4, 4: 5}}


def test_one_name_may_be_spelled_in_several_ways():
    sheet = SHEET[:3].assign(label=3, who=["Zo\u00eb K", "Zoe\u0308  K.", "\uff3ao\u00eb k"])
    assert ratings(sheet=sheet, rater="who").count().to_dict() == {"Zo\u00eb K": 3}


def test_a_filled_sheet_may_have_an_id_once_for_each_named_rater():
    long = pd.concat([BLIND[:2].assign(label=1, who="ann"), BLIND[1:3].assign(label=2, who="bob")])
    expected = {"ann": {0: 1, 1: 1, 5: 3}, "bob": {1: 2, 2: 2}}
    assert labels_by_rater(long, BLIND[5:6].assign(label=3, who="Ann"), rater="who") == expected
    assert len(draw_labels(SHEET, 37, labels=long, rater="who").merge(long, on="id")) == 0
    with pytest.raises(InputError, match="two labels from ann"):
        ratings(long.assign(who="ann"), rater="who")
    with pytest.raises(InputError, match="--rater-column"):
        ratings(long.drop(columns="who"))


def test_a_named_raters_later_round_replaces_only_their_own_labels():
    sheet = SHEET.assign(label=pd.Series([5]), who="bob")
    first = BLIND[:2].assign(label=1, who="ann")
    second = draw_labels(SHEET, 39, labels=BLIND[39:]).query("text == 'answer 01'").assign(label=2, who="ann")
    for files in [(first, second), (second, first)]:
        assert labels_by_rater(*files, sheet=sheet, rater="who") == {"bob": {0: 5}, "ann": {0: 1, 1: 2}}
    with pytest.raises(InputError, match=r"two labels from ann.*nothing says which is the later"):
        ratings(first, first.assign(label=3), rater="who")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rater": "whom"}, "no columns named 'whom'"),
        ({"rater": "label"}, "both the labels and the raters' names"),
        ({"rater": ["who"]}, "the name of one column"),
        ({"rater": "who", "label": ["label", "second"]}, "there are several"),
    ],
)
def test_a_wrong_column_of_names_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        ratings(sheet=SHEET.assign(label=TRUTH, second=TRUTH, who="ann"), **arguments)


def test_a_column_of_names_must_be_in_the_sheet_or_in_a_filled_one():
    with pytest.raises(InputError, match="no column 'whom'"):
        ratings(BLIND, rater="whom")


def test_the_raters_are_limited_in_number_and_by_memory(monkeypatch):
    sheet = pd.DataFrame({"text": "an answer", "judge": 3, "label": 3, "who": range(1001)})
    assert ratings(sheet=sheet[:1000], rater="who").shape == (1000, 1000)
    with pytest.raises(InputError, match="1,001 different raters; the limit is 1,000"):
        ratings(sheet=sheet, rater="who")
    monkeypatch.setattr(ratings_module, "MAX_CELLS", 1000)
    with pytest.raises(InputError, match="50 different raters; the limit is 20 for a sheet of 50 rows"):
        ratings(sheet=sheet[:50], rater="who")


@pytest.mark.parametrize("names", [["ann.xlsx", "bob.csv"], ["ann/todo.csv", "bob/todo.csv"]])
def test_copies_are_raters_under_their_files_names(names):
    files = saved(BLIND[:9], names[0]), saved(BLIND[2:9], names[1])
    assert ratings(*files, sheet=SHEET.assign(label=None)).count().to_dict() == {names[0]: 9, names[1]: 7}


def test_each_file_without_names_is_a_rater():
    assert ratings(BLIND[:9], BLIND[9:]).count().to_dict() == {"labels[0]": 9, "labels[1]": 31}


@pytest.mark.parametrize(("column", "others"), [("label", {}), ("human", {"first_pass": 3, "prediction": 3})])
def test_a_files_labels_replace_their_copies_in_the_sheet(column, others):
    sheet = SHEET.assign(**{column: TRUTH}, **others)
    assert ratings(BLIND[:9], sheet=sheet, label=[column]).count(axis=1).max() == 1
    changed = saved(BLIND[:9].assign(label=[1.5, *TRUTH[1:9]]), "todo.xlsx")
    with pytest.warns(UserWarning, match=rf"labels of todo\.xlsx replace other ones in the column '{column}'.*row 0\."):
        assert ratings(changed, sheet=sheet, label=[column]).mean(axis=1).tolist() == [1.5, *TRUTH[1:]]


def test_another_raters_column_in_the_sheet_is_not_replaced():
    assert ratings(BLIND[:9], sheet=SHEET.assign(human=2), label=["human"]).count().tolist() == [40, 9]


def test_a_mistyped_rater_is_refused_and_one_without_labels_is_named():
    both = BLIND.assign(label=None, ann=TRUTH, bob=TRUTH)
    with pytest.raises(InputError, match=r"no column 'bobb'.*'ann', 'bob'"):
        ratings(both, label=["ann", "bobb"])
    with pytest.warns(UserWarning, match="'bob' holds no labels yet"):
        assert list(ratings(both.assign(bob=None), label=["ann", "bob"])) == ["ann"]
    with pytest.warns(UserWarning, match="No file has a column 'human'"):
        assert list(ratings(BLIND, label=["human"])) == ["label"]


@pytest.mark.parametrize("label", ["?", "3-4", 7])
def test_a_wrong_label_is_named_by_its_own_file_and_row(label):
    file = saved(BLIND[24:27].assign(label=[label, 3, 4]), "todo.xlsx")
    with pytest.raises(InputError, match=r"^todo\.xlsx, row 2: label is "):
        ratings(file)


def test_a_row_may_come_twice_with_one_label():
    assert ratings(pd.concat([BLIND, BLIND]))["label"].tolist() == TRUTH.tolist()
    with pytest.raises(InputError, match="rows 0 and 40: one row has two labels, '5' and '1'"):
        ratings(pd.concat([BLIND, BLIND[:1].assign(label=1)]))


@pytest.mark.parametrize("word", ["n/a", "NA", "null"])
@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl"])
def test_a_choice_that_looks_empty_is_a_label(word, suffix):
    reader = Judge(None, choices={word: 0, "no": 0, "yes": 1}).label_reader
    sheet = as_table(saved(SHEET.assign(label=[None] * 39 + [word]), f"sheet.{suffix}"), [])
    filled = as_filled_sheets(saved(BLIND[:3].assign(label=[word, word.upper(), "yes"]), f"filled.{suffix}"))
    found = read_ratings(sheet, COLUMNS, reader, filled, np.zeros(40, int)).table
    assert found.mean(axis=1).dropna().to_dict() == {0: 0, 1: 0, 2: 1, 39: 0}


@pytest.mark.parametrize(
    ("asked", "read", "is_refused"),
    [
        ({"scale": (1, 5)}, {"scale": (0, 10)}, True),
        ({"scale": (1, 5)}, {"scale": (0, 100), "label_range": (1, 5)}, False),
        ({"choices": ["1", "2"]}, {"choices": ["2", "1"]}, True),
        ({"choices": ["1", "2", "3"]}, {"choices": ["1", "2"]}, True),
        ({"choices": ["1", "2"]}, {"choices": {"1": 0, "2": 5, "3": 6}}, False),
    ],
)
def test_labels_are_read_only_for_the_task_that_the_raters_had(asked, read, is_refused):
    filled = as_filled_sheets(draw_labels(SHEET, 2, **asked).assign(label="2"))
    with pytest.raises(InputError, match="were asked for") if is_refused else nullcontext():
        found = read_ratings(as_table(SHEET, []), COLUMNS, Judge(None, **read).label_reader, filled, np.zeros(40, int))
        assert found.table["label"].count() == 2


def test_two_scales_are_refused_where_the_command_has_none():
    filled = [draw_labels(SHEET, 2, scale=scale).assign(label=2) for scale in [(1, 5), (0, 10)]]
    with pytest.raises(InputError, match=r"different things.*1 to 5.*0 to 10"):
        draw_labels(SHEET, 2, labels=filled)
