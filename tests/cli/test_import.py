import json
import shlex
from io import StringIO
from pathlib import Path

import pandas as pd
import pytest

from ddbias_llm.data.tables import read_table, write_table
from tests.importers.test_importers import LOGS


def test_the_printed_commands_lead_from_a_log_to_an_audit(ddbias, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = json.loads((LOGS / "promptfoo.json").read_text("utf-8"))
    log["results"]["results"] = [
        result | {"testIdx": 2 * copy + result["testIdx"], "vars": {"question": f"{result['vars']['question']} {copy}"}}
        for copy in range(20)
        for result in log["results"]["results"]
    ]
    Path("log.json").write_text(json.dumps(log))
    status, _, err = ddbias("import", "log.json", "--output", "sheet.csv")
    assert status == 0 and "Rows: 160. Systems: 4. The column judge is 'correctness'." in err
    label, audit = (shlex.split(line)[1:] for line in err.splitlines()[-2:])
    assert ddbias(*label)[0] == 0
    todo = read_table(Path("todo.xlsx"), ["id"]).cells
    write_table(todo.assign(label=todo["text"].isin(["Paris."]) * 1), Path("todo.xlsx"))
    status, out, _ = ddbias(*audit, "--json")
    best_two = {system["system"] for system in json.loads(out)["means"][:2]}
    assert status == 0 and best_two == {"terse / plain", "terse / polite"}


def test_a_sheet_with_labels_is_not_replaced(ddbias, tmp_path):
    command = "import", LOGS / "deepeval-terse.json", "--output", (sheet := tmp_path / "sheet.xlsx")
    assert ddbias(*command)[0] == ddbias(*command)[0] == 0
    write_table(read_table(sheet, ["label"]).cells.assign(label=1), sheet)
    status, _, err = ddbias(*command)
    assert status == 2 and "may hold labels" in err and read_table(sheet, ["label"]).filled("label").all()


def test_a_sheet_with_columns_of_metadata_is_replaced_until_it_gains_a_column(ddbias, tmp_path):
    command = "import", LOGS / "deepeval-4-kinds.json", "--output", (sheet := tmp_path / "sheet.csv")
    assert "--by can take 'customer'" in ddbias(*command)[2] and ddbias(*command)[0] == 0
    write_table(read_table(sheet, ["label"]).cells.assign(ann=1), sheet)
    assert "may hold labels" in ddbias(*command)[2]


@pytest.mark.parametrize(
    ("logs", "field", "names", "decision"),
    [
        (["inspect-sums-v1.eval", "inspect-sums-v2.eval"], "metadata.prompt", ["v1", "v2"], (0, "pass")),
        (["promptfoo.json"], "provider.label", ["terse", "mock:wordy"], (3, "undecided")),
    ],
)
def test_import_and_compare_name_the_systems_by_a_field(ddbias, logs, field, names, decision):
    given = [*(LOGS / log for log in logs), "--system-from", field]
    assert list(pd.read_csv(StringIO(ddbias("import", *given)[1]))["system"].unique()) == names
    status, out, _ = ddbias("compare", *given, "--baseline", names[0], "--candidate", names[1], "--json")
    assert (status, json.loads(out)["decision"]) == decision


def test_compare_pairs_the_questions_of_systems_that_retrieved_different_documents(ddbias, tmp_path):
    log = json.loads((LOGS / "deepeval-4-kinds.json").read_text("utf-8"))
    run, case = log["testRunData"], log["testRunData"]["testCases"][0]
    for name, count in [("old", 8), ("new", 6)]:
        run["hyperparameters"]["prompt"] = name
        own = {"actualOutput": name, "retrievalContext": [name]}
        run["testCases"] = [case | own | {"input": f"Question {number}"} for number in range(count)]
        (tmp_path / f"{name}-run.json").write_text(json.dumps(log))
    flags = "--system-from", "hyperparameters.prompt", "--baseline", "old", "--candidate", "new", "--json"
    comparison = json.loads(ddbias("compare", *tmp_path.glob("*.json"), *flags)[1])
    assert comparison["differing"] == 12  # The two questions that only one system has are left out.
