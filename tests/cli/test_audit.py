import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import audit
from tests.auditing.sheets import OPTIONS, table

FLAGS = ["--scale", 1, 5, "--system-column", "system"]


@pytest.fixture
def sheet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = table(150)
    rows.loc[70, "text"] = "=1+1"
    rows.to_csv("sheet.csv", index=False)
    return rows


def test_every_output(ddbias, sheet):
    sheet.assign(judge=sheet["judge"] - 1).drop(columns="label").to_parquet("new.parquet")
    outputs = ["--output", "out.csv", "--save", "fit", "--report", "report.html", "--new", "new.parquet"]
    status, printed, _ = ddbias("audit", "sheet.csv", *FLAGS, "--json", *outputs)
    record, expected = json.loads(printed), audit(sheet, **OPTIONS)
    assert status == 0 and record.pop("drift")["drifted"]
    assert record == expected.to_dict() == audit("sheet.csv", **OPTIONS).to_dict()
    assert "has drifted" in Path("report.html").read_text() and pd.read_csv("out.csv")["text"][70] == "'=1+1"
    again = ddbias("predict", "--fitted", "fit", "--input", "sheet.csv", "--score-column=judge", "--covariate=system")[
        1
    ]
    for source in ("out.csv", io.StringIO(again)):
        np.testing.assert_allclose(pd.read_csv(source)["prediction"], expected.rows["prediction"], atol=1e-5)


def test_from_no_labels_to_a_ranking(ddbias, sheet):
    sheet.drop(columns="label").to_csv("sheet.csv", index=False)
    status, _, message = ddbias("audit", "sheet.csv", *FLAGS)
    assert status == 2 and "`ddbias label`" in message
    assert ddbias("label", "sheet.csv", "-k", 45, "--output", "todo.xlsx", "--system-column", "system")[0] == 0
    todo = pd.read_excel("todo.xlsx").sort_values("text")
    todo.assign(label=todo["text"].map(sheet.set_index("text")["truth"])).to_csv("filled.csv", index=False)
    status, printed, _ = ddbias("audit", "sheet.csv", *FLAGS, "--labels", "filled.csv", "--output", "out.parquet")
    joined = sheet.assign(label=sheet["truth"].where(sheet["text"].isin(todo["text"])))
    assert status == 0 and printed == f"{audit(joined, **OPTIONS)}\n"
    np.testing.assert_allclose(pd.read_parquet("out.parquet")["label"], joined["label"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--output", "sheet.csv"], "also an input"),
        (["--output", "a.csv", "--report", "a.csv"], "same file"),
        (["--score-column", "gpt"], "no column 'gpt'"),
        (["--label-column", "human"], "'human'"),
        (["--new", "absent.csv"], "absent.csv"),
    ],
)
def test_mistakes(ddbias, sheet, flags, message):
    status, printed, said = ddbias("audit", "sheet.csv", *FLAGS, *flags)
    assert (status, printed) == (2, "") and message in said
