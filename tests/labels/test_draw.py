"""`draw_labels`, and `labels=` of `audit`."""

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import InputError, audit, draw_labels
from tests.auditing.sheets import OPTIONS, table

SHEET = table(150).drop(columns="label")


def filled(blind, sheet=SHEET):
    return blind.assign(label=blind["text"].map(sheet.set_index("text")["truth"]))


@pytest.mark.parametrize("index", [range(150), ["x"] * 150], ids=["plain", "repeated"])
def test_two_rounds_in_memory_are_even_and_find_their_rows(index):
    sheet = SHEET.set_axis(index)
    first = filled(draw_labels(sheet, 20, system="system"))
    second = filled(draw_labels(sheet, 10, system="system", labels=first))
    assert list(first) == ["id", "text", "label", "notes", "draw"] and not set(first["id"]) & set(second["id"])
    result = audit(sheet, labels=[first, second.iloc[::-1]], **OPTIONS)
    assert list(result.means["labelled"]) == [10, 10, 10]
    labelled = result.rows.dropna(subset="label")
    assert (labelled["label"] == labelled["truth"]).all()


def test_the_function_and_the_command_draw_the_same_sheet_and_take_each_others(ddbias, tmp_path):
    SHEET.to_csv(path := tmp_path / "sheet.csv", index=False)
    ddbias("label", path, "-k", 24, "--system-column", "system", "--seed", 3, "--output", tmp_path / "todo.csv")
    drawn = draw_labels(SHEET, 24, system="system", seed=3)
    assert list(drawn["id"]) == list(pd.read_csv(tmp_path / "todo.csv")["id"])
    filled(drawn).to_excel(tmp_path / "filled.xlsx", index=False)
    from_files = audit(path, labels=[tmp_path / "filled.xlsx", str(tmp_path / "filled.xlsx")], **OPTIONS)
    pd.testing.assert_frame_equal(from_files.means, audit(SHEET, labels=filled(drawn), **OPTIONS).means)
    assert from_files.agreement is None


def test_raters_may_be_chosen_among_a_filled_sheets_columns():
    both = filled(draw_labels(SHEET, 20)).rename(columns={"label": "first"})
    result = audit(SHEET, labels=both.assign(second=both["first"], minutes=1), label=["first", "second"], **OPTIONS)
    assert (result.agreement.rows, result.agreement.difference) == (20, 0)


def test_both_ways_of_drawing_can_reach_every_row_that_counts():
    sheet = table(60).assign(label=lambda rows: rows["label"][:30])
    sheet.loc[40:44, "text"] = ""
    with pytest.warns(UserWarning, match="5 rows have an empty text"):
        result = audit(sheet, **OPTIONS)
    assert sorted(result.to_label(30)) == list(range(30, 60))
    assert sorted(draw_labels(sheet, 30, system="system")["text"]) == sorted(sheet["text"][30:])


def test_rows_drawn_with_the_default_seed_do_not_look_picked():
    sheet = table(600).drop(columns="label").assign(judge=lambda rows: np.where(rows["truth"] > 2, 4, 2))
    assert audit(sheet, labels=filled(draw_labels(sheet, 60, system="system"), sheet), **OPTIONS).notes == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: draw_labels(SHEET, 0), "k=0"),
        (lambda: draw_labels(SHEET, seed=-1), "seed=-1"),
        (lambda: draw_labels(SHEET, text="answer"), "'answer'"),
        (lambda: draw_labels(SHEET, system=["system", "price"]), "twice for pairs"),
        (lambda: audit(SHEET, labels=[4, 5], **OPTIONS), "label names a column"),
        (lambda: audit(SHEET, labels=draw_labels(SHEET, 5), **OPTIONS), "holds no labels"),
        (lambda: audit(SHEET, labels=SHEET, **OPTIONS), "'id'"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
