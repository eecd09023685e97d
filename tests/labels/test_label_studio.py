import json
from pathlib import Path

import pandas as pd
import pytest

from ddbias_llm import InputError
from ddbias_llm.auditing.scoring import Judge
from ddbias_llm.auditing.sheet import Sheet
from ddbias_llm.labels.arguments import as_filled_sheets, as_table

FOLDER = Path(__file__).parents[1] / "fixtures" / "label-studio"
SHEET = FOLDER.parent / "audit-1" / "sheet.csv"


def ratings(export, rater=None):
    judge = Judge(None, scale=(1, 5))
    columns = judge.columns("text", None, "system", None, None, None, [], rater)
    sheet = Sheet.of(as_table(SHEET, []), columns, judge.label_reader, as_filled_sheets(export))
    return sheet.ratings.table.drop(columns=["label", "(no name)"], errors="ignore")


@pytest.mark.parametrize("name", ["rating.json", "rating.csv", "choices.json", "choices.csv"])
def test_each_raters_labels_find_their_rows(name):
    found, truth = ratings(FOLDER / name), pd.read_csv(SHEET)["truth"].round()
    assert found.count().to_dict() == {"1": 8, "2": 3}
    assert (found.sub(truth, axis=0).stack().dropna() == 0).all()


def test_the_column_of_annotators_may_be_named():
    assert list(ratings(FOLDER / "rating.csv", rater="annotator")) == list(ratings(FOLDER / "rating.csv"))


def test_an_export_that_a_spreadsheet_saved_again_reads_the_same(tmp_path):
    export = pd.read_csv(FOLDER / "rating.csv", dtype=str)
    export.rename(columns=str.upper).to_csv(tmp_path / "again.csv", sep=";", index=False)
    pd.testing.assert_frame_equal(ratings(tmp_path / "again.csv"), ratings(FOLDER / "rating.csv"))


def test_skips_are_counted_and_notes_are_kept():
    (filled,) = as_filled_sheets(FOLDER / "rating.json")
    assert filled.filled("(skip)").sum() == 1
    assert set(filled.column("notes")) == {"", "odd"}


def test_a_raters_later_annotation_wins_and_two_choices_are_refused(tmp_path):
    tasks = json.loads((FOLDER / "choices.json").read_text("utf-8"))[3:4]
    (first,) = tasks[0]["annotations"]

    def export(*choices):
        result = first["result"][0] | {"value": {"choices": list(choices)}}
        later = first | {"updated_at": "2026-02-01T00:00:00Z", "result": [result]}
        (tmp_path / "export.json").write_text(json.dumps([tasks[0] | {"annotations": [later, first]}]))
        return tmp_path / "export.json"

    assert first["result"][0]["value"]["choices"] != ["5"] and ratings(export("5"))["1"].dropna().tolist() == [5]
    with pytest.raises(InputError, match=r"export\.json, row"):
        ratings(export("2", "4"))


def test_the_export_that_loses_the_ids_is_named():
    with pytest.raises(InputError, match="JSON-MIN"):
        ratings(FOLDER / "min.json")
