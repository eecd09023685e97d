"""Release 0.4 wrote this blind sheet, whose texts a spreadsheet would run or start with an apostrophe."""

from pathlib import Path

import pandas as pd
import pytest

from ddbias_llm.data.tables import read_table, write_table
from ddbias_llm.labels.ids import RowId, find_rows

FOLDER = Path(__file__).parents[1] / "fixtures" / "formulas-1"


@pytest.mark.parametrize("name", [None, "sheet.csv", "sheet.xlsx"])
def test_its_ids_find_their_rows_also_after_the_sheet_was_written_again(tmp_path, name):
    path = FOLDER / "sheet.csv"
    if name:
        write_table(pd.read_csv(path), path := tmp_path / name)
    ids = list(map(RowId.parse, read_table(FOLDER / "blind.csv", ["id"]).column("id")))
    found = find_rows(read_table(path, ["text"]), ids)
    assert sorted(found[row_id].position for row_id in ids) == list(range(12))
    assert all(row.certain for row in found.values())
