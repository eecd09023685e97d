import json
import shlex
from pathlib import Path

from ddbias_llm.io.tables import read_table, write_table
from tests.auditing.test_importers import LOGS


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
