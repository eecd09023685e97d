"""Who the raters are, and which of their labels count."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import InputError, draw_labels
from ddbias_llm.auditing import ratings as ratings_module
from ddbias_llm.auditing.arguments import as_filled_sheets, as_table
from ddbias_llm.auditing.ratings import read_ratings
from ddbias_llm.auditing.scoring import Judge
from ddbias_llm.io.tables import write_table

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
    return read_ratings(table, columns, JUDGE.label_reader, as_filled_sheets(files))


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


def test_a_named_raters_later_file_replaces_only_their_own_labels():
    sheet = SHEET.assign(label=pd.Series([5]), who="bob")
    first, second = BLIND[:2].assign(label=1, who="ann"), BLIND[1:2].assign(label=2, who="ann")
    with pytest.warns(UserWarning, match=r"labels of labels\[1\] replace .* of labels\[0\], row 1"):
        assert labels_by_rater(first, second, sheet=sheet, rater="who") == {"bob": {0: 5}, "ann": {0: 1, 1: 2}}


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
    with pytest.raises(InputError, match="50 raters, and the limit for a sheet of 50 rows is 20"):
        ratings(sheet=sheet[:50], rater="who")


@pytest.mark.parametrize("names", [["ann.xlsx", "bob.csv"], ["ann/todo.csv", "bob/todo.csv"]])
def test_copies_are_raters_under_their_files_names(names):
    files = saved(BLIND[:9], names[0]), saved(BLIND[2:9], names[1])
    assert ratings(*files, sheet=SHEET.assign(label=None)).count().to_dict() == {names[0]: 9, names[1]: 7}


def test_files_that_label_different_rows_are_one_raters_rounds():
    assert ratings(BLIND[:9], BLIND[9:])["label"].tolist() == TRUTH.tolist()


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


NOISE = np.random.default_rng(1)
SECOND = (TRUTH + NOISE.integers(-1, 2, 40)).clip(1, 5)


@pytest.mark.parametrize("first", ["label", "ann"])
@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("annotator", 1),
        ("annotator", [1, 2] * 20),
        ("lead_time", NOISE.uniform(1, 5, 40)),
        ("Confidence (1-5)", SECOND),
        ("done", 1),
        ("erledigt", 1),
        ("dauer", 20 * TRUTH + NOISE.uniform(1, 9, 40)),
        ("sicherheit", TRUTH / 5.5),
        ("stapel", [1, 2, 3, 4] * 10),
    ],
)
def test_a_column_that_is_unlike_a_raters_is_passed_over_and_named(first, header, values):
    file = BLIND.assign(label=None).assign(**{header: values, first: TRUTH, "bob": SECOND})
    with pytest.warns(UserWarning, match=re.escape(f"passed over ['{header}']")):
        assert list(ratings(file)) == [first, "bob"]


@pytest.mark.parametrize(
    "values",
    [6 - TRUTH, (TRUTH - 2).clip(1), (TRUTH + SECOND) / 2, pd.Series([5, 5, 5]), TRUTH * 0.9 + 0.33],
    ids=["reversed", "strict", "halves", "few", "fine"],
)
def test_an_unusual_rater_is_kept(values):
    with pytest.warns(UserWarning, match="as raters. To choose"):
        assert list(ratings(BLIND.assign(annotator_2=values))) == ["label", "annotator_2"]


def test_a_column_that_would_be_passed_over_can_be_chosen():
    assert list(ratings(BLIND.assign(done=1), label=["label", "done"])) == ["label", "done"]
