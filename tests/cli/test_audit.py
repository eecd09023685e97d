import html
import io
import json
import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import audit, draw_labels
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


def test_the_reports_command_runs_as_printed_and_draws_no_labelled_row(ddbias, sheet):
    answers = "é " + sheet["text"]
    rows = sheet.assign(text=answers, label=sheet["label"][:15], who="ann", question="why?")
    rows = rows.rename(columns={"text": "the <answer>", "label": "human"})
    rows.to_csv("ann's sheet.csv", index=False, encoding="cp1252")
    flags = ["ann's sheet.csv", "--text-column", "the <answer>", "--context-column", "question", *FLAGS]
    flags += ["--label-column", "human", "--rater-column", "who", "--input-encoding", "cp1252"]
    assert ddbias("label", *flags, "-k", 30, "--output", "todo.xlsx")[0] == 0
    todo = pd.read_excel("todo.xlsx")
    todo["label"] = todo["the <answer>"].map(sheet["truth"].set_axis(answers))
    todo.to_excel("todo.xlsx", index=False)
    assert ddbias("audit", *flags, "--labels", "todo.xlsx", "--report", "report.html")[0] == 0

    printed = re.search(r"<pre>(.*?)</pre>", Path("report.html").read_text(encoding="utf-8"))[1]
    program, *arguments = shlex.split(html.unescape(re.sub(r"<[^>]*>", "", printed)))
    assert program == "ddbias" and ddbias(*arguments)[0] == 0
    drawn = pd.read_excel("todo-2.xlsx")
    assert list(drawn) == list(todo) and len(drawn) == int(arguments[arguments.index("-k") + 1])
    assert not set(drawn["the <answer>"]) & {*todo["the <answer>"], *answers[:15]}


def test_changed_labels_replace_those_that_an_audit_wrote(ddbias, sheet):
    sheet.drop(columns="label").to_csv("sheet.csv", index=False)
    todo = draw_labels("sheet.csv", 30)
    todo.assign(label=[2, 3] * 15).to_csv("todo.csv", index=False)
    assert ddbias("audit", "sheet.csv", *FLAGS, "--labels", "todo.csv", "--output", "out.csv")[0] == 0
    todo.assign(label=[4, 5] * 15).to_csv("todo.csv", index=False)
    status, _, said = ddbias("audit", "out.csv", *FLAGS, "--labels", "todo.csv", "--output", "again.csv")
    assert status == 0 and "The labels of todo.csv replace other ones" in said
    assert pd.read_csv("again.csv")["label"].value_counts().to_dict() == {4: 15, 5: 15}


DIES_WHILE_WRITING = """
import os, pathlib
from ddbias_llm.data.files import replacing
with replacing(pathlib.Path("out.csv")) as draft:
    draft.write_text("half")
    os._exit(1)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere only a draft's age tells that it is abandoned")
def test_a_killed_runs_draft_is_removed_and_a_running_ones_is_not(ddbias, sheet):
    subprocess.run([sys.executable, "-c", DIES_WHILE_WRITING], check=False)
    assert len(list(Path().glob(".*.out.csv"))) == 1
    finished = threading.Event()
    (writer := threading.Thread(target=finished.wait, daemon=True)).start()
    (in_use := Path(f".{writer.native_id}.out.csv")).write_text("half")
    assert ddbias("audit", "sheet.csv", *FLAGS, "--output", "out.csv")[0] == 0
    finished.set()
    assert list(Path().glob(".*.out.csv")) == [in_use]


def test_running_out_of_memory_is_one_message(ddbias, sheet, monkeypatch):
    def run_out(*_):
        raise MemoryError

    monkeypatch.setattr("ddbias_llm.auditing.result.audit_table", run_out)
    status, _, said = ddbias("audit", "sheet.csv", *FLAGS)
    assert status == 2 and said.startswith("Error: the memory ran out") and said.count("\n") == 1
