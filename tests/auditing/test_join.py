from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm.auditing.arguments import as_filled_sheets
from ddbias_llm.auditing.labelling.blind_sheet import blind_sheet
from ddbias_llm.auditing.labelling.join import join_labels
from ddbias_llm.errors import InputError
from ddbias_llm.io.tables import read_table, write_table

pytestmark = pytest.mark.filterwarnings("ignore:A spreadsheet may run")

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


def filled(sheet=SHEET, drawn=DRAWN, systems=("system",)):
    """Each label is its row's position."""
    table = read_table(saved(sheet, "drawn.csv"), ["text"])
    return blind_sheet(table, drawn, ["question", "text"], systems).assign(label=drawn)


def joined(*files, sheet=SHEET, name="sheet.csv", columns=()):
    table = read_table(saved(sheet, name), ["text"])
    paths = [file if isinstance(file, Path) else saved(file, f"{n}.csv") for n, file in enumerate(files)]
    all_given = join_labels(table, as_filled_sheets(paths), columns)
    labels = {given.column: given.labels.set_axis(sheet.index[given.positions]) for given in all_given}
    return pd.DataFrame(labels, sheet.index)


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
    with pytest.warns(UserWarning, match="4 labels of 0.csv .* may not be the one drawn"):
        labels = joined(filled(systems=[]), sheet=rescored)["label"].dropna()
    assert SHEET.text[labels.index].tolist() == SHEET.text[labels].tolist() and len(labels) == len(DRAWN)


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


def test_added_columns_are_raters_unless_they_are_free_text():
    file = filled().assign(Second=DRAWN + 1, third=[None] * 8 + ["4/5"], why="seems 2 short", notes=3, unused=None)
    with pytest.warns(UserWarning, match=r"\['label', 'Second', 'third'\] of 0.csv as raters.*\['why'\]"):
        labels = joined(file.reset_index(names=""), columns=["human"])
    assert labels.loc[17].to_dict() == {"label": 17, "Second": 18, "third": "4/5"}
    assert labels.count().tolist() == [9, 9, 1]
    assert list(joined(file, columns=["Second"])) == ["Second"]


@pytest.mark.parametrize("first", ["label", "first"])
def test_raters_may_write_words(first):
    file = filled().assign(label=None, team="north").assign(**{first: ["good", "bad", "bad"] * 3})
    with pytest.warns(UserWarning, match=r"passed over \['team'\]"):
        labels = joined(file.assign(second=["Good"] * 8 + ["fair"]))
    assert labels.loc[17].to_dict() == {first: "bad", "second": "fair"}


def test_a_row_may_come_twice_with_one_label():
    file = filled()
    assert_home(joined(pd.concat([file, file])))
    with pytest.raises(InputError, match="rows 2 and 11: one row has two labels, '9' and '1'"):
        joined(pd.concat([file, file.assign(label=1)]))


@pytest.mark.parametrize("row", [3, 9], ids=["alone", "twin"])
def test_an_edited_text_is_refused_if_it_has_a_label(row):
    file, edited = filled(), SHEET.assign(text=SHEET.text.mask(SHEET.index == row, "edited"))
    with pytest.raises(InputError, match=r"no row of sheet\.csv has the id"):
        joined(file, sheet=edited)
    assert_home(joined(file.assign(label=file.label.mask(file.label == row)), sheet=edited), DRAWN[row != DRAWN])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.assign(id=file.id.to_numpy()[::-1]), "row 2: the text belongs to another row's id"),
        (lambda file: file.assign(id=file.id.mask(file.index == 1)), "row 3: '' is not an id"),
        (lambda file: file.assign(id=range(9)), "row 2: '0' is not an id"),
        (lambda file: file.drop(columns="id"), "no column 'id'"),
        (lambda file: file.assign(label=None), "holds no labels"),
        (lambda file: file.assign(label=datetime(2026, 4, 5)), "row 2: label is the date"),
    ],
)
def test_a_spoiled_file_is_refused(spoil, message):
    with pytest.raises(InputError, match=message):
        joined(saved(spoil(filled()), "filled.xlsx"))
