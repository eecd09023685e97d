from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import draw_labels
from ddbias_llm.data.replies import ReplyReader
from ddbias_llm.data.tables import read_table, write_table
from ddbias_llm.errors import InputError
from ddbias_llm.labels.arguments import as_filled_sheets
from ddbias_llm.labels.columns import SheetColumns
from ddbias_llm.labels.draw import Draw
from ddbias_llm.labels.join import LOST, Request, join_labels
from ddbias_llm.labels.record import Task

TEXTS = ["Yes", "Yes", "Yes", "=1+1", "-so-so", "two\r\nlines", "4.0", "café\x01"]
SHEET = pd.DataFrame(
    {
        "question": [f"q{row // 8}" for row in range(24)],
        "text": TEXTS * 3,
        "system": list("ABCDEFGH") * 3,
        "judge": np.arange(24) / 7,
        "passed": [True, False] * 12,
    }
)
DRAWN = np.array([9, 2, 3, 12, 21, 6, 23, 0, 17])


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(frame, name, **options):
    write_table(frame, Path(name), **options)
    return Path(name)


def filled(sheet=SHEET, drawn=DRAWN, systems=("system",), context="question"):
    """Each label is its row's position."""
    table = read_table(saved(sheet, "drawn.csv"), ["text"])
    columns = SheetColumns.of(["text"], systems, context=context)
    draw = Draw.of(table, columns, drawn, [np.arange(len(sheet))], [0.5], Task(["label"]), 0, 1)
    return draw.blind_sheet().assign(label=drawn)


def all_joined(*files, sheet=SHEET, name="sheet.csv", columns=()):
    table = read_table(saved(sheet, name), ["text"])
    paths = [file if isinstance(file, Path) else saved(file, f"{n}.csv") for n, file in enumerate(files)]
    return join_labels(table, as_filled_sheets(paths), Request(columns, None, ReplyReader(), 1))


def joined(*files, sheet=SHEET, **options):
    found = all_joined(*files, sheet=sheet, **options).found
    return found.assign(index=sheet.index[found["position"]]).pivot(index="index", columns="column", values="label")


def assert_home(labels, drawn=DRAWN):
    assert labels["label"].dropna().to_dict() == {row: row for row in drawn}


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "jsonl", "parquet"])
@pytest.mark.parametrize("systems", [[], ["system"]])
def test_labels_go_home_after_sorting_and_converting(suffix, systems):
    file = saved(filled(systems=systems).sort_values("text"), f"filled.{suffix}")
    assert_home(joined(file, sheet=SHEET.sample(frac=1, random_state=0), name=f"sheet.{suffix}"))


@pytest.mark.parametrize(
    "changed",
    [
        SHEET.assign(cost=1, tokens=range(24)),
        pd.concat([SHEET.assign(cost=range(24))["cost"], SHEET], axis=1),
        SHEET.iloc[:, ::-1].rename(columns=str.upper),
        pd.concat([SHEET, SHEET.assign(system="new").set_axis(range(24, 48))]),
    ],
)
def test_twins_are_told_apart_in_a_sheet_that_has_grown(changed):
    assert_home(joined(filled(systems=[]), sheet=changed.iloc[::-1]))


def test_after_new_scores_twins_need_their_system():
    rescored = SHEET.assign(judge=1).iloc[::-1]
    assert_home(joined(filled(), sheet=rescored))
    labels = joined(filled(systems=[]), sheet=rescored)["label"].astype(int)
    assert SHEET.text[labels.index].tolist() == SHEET.text[labels].tolist() and len(labels) == len(DRAWN)


def test_a_repeated_text_without_its_question_is_certain_only_in_an_unchanged_row():
    file = filled(context=None)
    assert all_joined(file).found["certain"].all()
    assert not all_joined(file, sheet=SHEET.assign(judge=1)).found["certain"].any()


def test_rows_that_are_equal_in_every_cell_keep_their_own_labels():
    sheet, drawn = SHEET.iloc[[0] * 6].reset_index(drop=True), np.array([4, 1])
    assert_home(joined(filled(sheet, drawn), sheet=sheet), drawn)


def test_part_of_the_rows_and_columns_is_enough():
    file = filled().iloc[2:].astype(object)
    file.loc[[2, 3], "label"] = [None, "N/A"]
    assert_home(joined(file[["label", "id"]]), DRAWN[4:])


def test_a_sheet_filled_in_under_an_earlier_release_joins():
    ids = ["id-fec2-4588bf74f4f3-0f6446ad4538-1", "id-fec2-9f168c04d9c8-cfbdb5476bca-0"]
    assert_home(joined(pd.DataFrame({"id": ids, "label": [9, 3]})), [9, 3])


@pytest.mark.parametrize("first", ["label", "first"])
@pytest.mark.parametrize("added", [DRAWN + 1, [None] * 8 + ["4"], "3,5"])
def test_an_added_column_that_could_hold_labels_must_be_chosen_or_left_out(first, added):
    file = filled().assign(label=None).assign(**{first: DRAWN}, second=added)
    with pytest.raises(InputError, match=r"'second'\] could hold labels.*--label-column"):
        joined(file)
    assert list(joined(file, columns=[first])) == [first]
    assert list(joined(file, columns=[first, "second"])) == [first, "second"]


def test_an_added_column_of_the_same_words_could_hold_labels():
    with pytest.raises(InputError, match=r"\['second'\] could hold labels too"):
        joined(filled().assign(label=["good", "bad", "bad"] * 3, second="Good", team="north"))


def test_added_columns_that_hold_no_labels_are_passed_over():
    file = filled().assign(why="seems short", team="north", unused=None).reset_index(names="")
    assert list(joined(file)) == ["label"]


@pytest.mark.parametrize("row", [3, 9], ids=["alone", "twin"])
def test_the_label_of_an_edited_text_finds_no_row(row):
    edited = SHEET.assign(text=SHEET.text.mask((SHEET.text[row] == SHEET.text) & (SHEET.index // 8 == row // 8), "new"))
    labels = all_joined(filled(), sheet=edited).labels
    assert labels.loc[labels["position"] == LOST, "label"].tolist() == [row]


@pytest.mark.parametrize(
    ("drawn", "now"), [("1,000", "1"), ("1", "1,000"), ("3.10", "3.1"), ("N/A", ""), ("TRUE", "true")]
)
def test_an_answer_that_only_looks_alike_gets_no_label(drawn, now):
    sheet = pd.DataFrame({"context": ["a", "b"], "text": [drawn, "same"]})
    file = draw_labels(sheet, 2).assign(label=1)
    changed = sheet.assign(text=[now, "same"])
    assert all_joined(file, sheet=changed).found["position"].tolist() == [1]

    # Without the record, only the text beside the id can tell.
    found = all_joined(file.drop(columns="draw"), sheet=changed).found
    assert found.loc[found["certain"], "position"].tolist() == [1]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.assign(text=file.text[::-1].values, question=file.question[::-1].values), "2: the text bel"),
        (lambda file: file.assign(draw=file.draw.to_numpy()[::-1]), "row 2: its cell 'draw' belongs to another row"),
        (lambda file: file.assign(id=file.id.mask(file.index == 1)), "row 3: '' is not an id"),
        (lambda file: file.assign(id=range(9)), "row 2: '0' is not an id"),
        (lambda file: file.drop(columns="id"), "no column 'id'"),
        (lambda file: file.assign(label=datetime(2026, 4, 5)), "row 2: label is the date"),
    ],
)
def test_a_spoiled_file_is_refused(spoil, message):
    with pytest.raises(InputError, match=message):
        joined(saved(spoil(filled()), "filled.xlsx"))
