"""Decisions week after week: a folder of labels, the history, and one reader for every command."""

import hashlib
import json
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

from ddbias_llm.auditing.history import read_history
from tests.cli.test_compare import LOGS, PAIR, ROOT, answers, fill, labelled, week

STORED = ROOT / "tests" / "fixtures" / "history-1" / "decisions.jsonl"
SCALE = ("--scale", 1, 5)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("labels").mkdir()


def test_the_three_weeks_of_the_manual(ddbias):
    section = (ROOT / "docs" / "deciding.md").read_text(encoding="utf-8").partition("## Week after week")[2]
    settings, script = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:2]
    Path("ddbias.toml").write_text(settings)
    systems = [answers(f"v{number}", quality, number) for number, quality in enumerate([2, 3, 4, 2.5], 1)]
    for number in (1, 2, 3):
        week(f"week-{number}.csv", *systems[number - 1 : number + 1], seed=number)

    lines = [shlex.split(line, comments=True) for line in script.splitlines()]
    statuses, to_fill = [], re.findall(r"fill in (\S+)", script)
    for words in lines:
        status, out, err = ddbias(*words[1:])
        statuses.append(status)
        assert "Warning" not in err and "found no row" not in out
        if status == 3:
            assert shlex.split(err.splitlines()[-1]) == words and f"rows to {to_fill[0]}." in err
            fill(to_fill.pop(0))
    assert statuses == [3, 0, 3, 0, 3, 1]
    assert sum(word.startswith("-") for words in lines for word in words) <= 15

    history = [json.loads(line) for line in Path("decisions.jsonl").read_text().splitlines()]
    assert [one["decision"] for one in history[1::2]] == ["pass", "pass", "fail"] and len(history[-1]["labels"]) == 3
    assert history[-1]["sheets"][0]["sha256"] == hashlib.sha256(Path("week-3.csv").read_bytes()).hexdigest()
    assert history[-1]["flags"].items() >= {"--margin": 0.2, "--candidate": "v4", "--scale": [1, 5]}.items()
    charted = re.findall(r"\| (v\d) \| v\d \| (\w+) \| `(.*)`", Path("summary.md").read_text(encoding="utf-8"))
    assert [(name, decision, strip.index("●") > strip.index("│")) for name, decision, strip in charted] == [
        ("v2", "pass", True),
        ("v3", "pass", True),
        ("v4", "fail", False),
    ]
    assert re.findall(r'<tr class="(\w+)"', Path("decision.html").read_text("utf-8")) == ["pass", "pass", "fail"]

    # The audit of the last week takes all those labels, and those of v1 and v2 are no alarm.
    status, out, err = ddbias("audit", "week-3.csv", "--json")
    assert status == 0 and "found no row" not in out + err and json.loads(out)["labels"] == history[-1]["labelled"]


def test_a_printed_command_keeps_its_file_and_a_default_that_overrode_it(ddbias):
    week("1.csv", answers("v1", 3, 1), answers("v2", 3, 2))
    Path("my.toml").write_text("scale = [1, 5]\nlevel = 0.8\nlabels = 'labels'")
    err = ddbias("compare", "1.csv", *PAIR, "--config", "my.toml", "--level", 0.9, "--todo", "a.csv")[2]
    flags = "--labels labels --labels a.csv --todo a-2.csv --level 0.9 --config my.toml"
    assert err.splitlines()[-1].strip() == f"ddbias compare 1.csv {' '.join(PAIR)} {flags}"


def test_a_stored_history_opens_after_a_merge_and_a_crash(ddbias):
    stored = read_history(STORED)
    assert [(one.candidate, one.decision) for one in stored[1::2]] == [("v2", "pass"), ("v3", "pass"), ("v4", "fail")]
    assert [one.model_dump(exclude={"time"}) for one in stored] == [
        {name: value for name, value in json.loads(line).items() if name != "time"}
        for line in STORED.read_text(encoding="utf-8").splitlines()
    ]
    first, *others = STORED.read_text(encoding="utf-8").splitlines()
    merged = "\r\n".join(["<<<<<<< HEAD", *others, "=======", first, ">>>>>>> other", first[:50]])
    Path("d.jsonl").write_bytes(merged.encode())
    name = "<b>@all|`"
    week("1.csv", answers("v1", 3, 1), answers(name, 3, 2))
    outputs = "--history", "d.jsonl", "--markdown", "-", "--report", "r.html"
    status, out, err = ddbias("compare", "1.csv", "--baseline", "v1", "--candidate", name, *SCALE, *outputs)
    assert status == 3 and "line 10 is damaged" in err and Path("d.jsonl").read_bytes().startswith(merged.encode())
    assert len(re.findall("`[·─┊│●]+`", out)) >= 4 and "<b>@" not in out + Path("r.html").read_text("utf-8")
    with pytest.warns(UserWarning, match="damaged"):
        assert len(read_history(Path("d.jsonl"))) == len(stored) + 1


def test_no_output_harms_the_labels(ddbias):
    labelled("labels/a.csv", week("1.csv", answers("v1", 3, 1), answers("v2", 3, 2)), 10)
    shutil.copy(ROOT / "tests" / "fixtures" / "logs" / "promptfoo.jsonl", "other.jsonl")
    Path("later.jsonl").write_text('{"history_format": 2}\n')
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    compare = "compare", "1.csv", *PAIR, *SCALE, "--labels", "labels"
    for arguments, said in [
        ((*compare, "--markdown", "labels/a.csv"), "is also an input"),
        ((*compare, "--todo", "labels/a.csv"), "has been filled in"),
        ((*compare, "--history", "labels/d.jsonl"), "among the files of --labels"),
        ((*compare, "--history", "other.jsonl"), "is no decision"),
        ((*compare, "--history", "later.jsonl"), "Upgrade"),
        ((*compare, "--history", "d.jsonl", "--report", "d.jsonl"), "name the same file"),
        (("audit", "1.csv", "--labels", "labels", "--output", "labels/a.csv"), "is also an input"),
        (("label", "1.csv", "--labels", "labels", "--output", "labels/a.csv"), "has been filled in"),
    ]:
        status, _, err = ddbias(*arguments)
        assert status == 2 and said in err, err
    assert before == {path: path.read_bytes() for path in Path().rglob("*.*")}


def test_a_folder_gives_its_tables_and_passes_over_the_rest(ddbias):
    sheet = week("1.csv", answers("v1", 3, 1), answers("v2", 3, 2))
    Path("labels/week 1").mkdir()
    labelled("labels/week 1/a.csv", sheet, 10)
    labelled("labels/b.CSV", sheet, 6, labels="labels")
    for name in ("README.md", ".gitkeep", "~$b.xlsx", "._b.csv"):
        Path("labels", name).write_text("Not labels.")
    Path("labels/labels.jsonl").touch()
    compare = "compare", "1.csv", *PAIR, *SCALE, "--labels", "labels", "--labels", "labels/b.CSV", "--json"
    assert json.loads(ddbias(*compare)[1])["labelled"] == 16
    Path("labels/c.xlsx").write_text("Damaged.")
    assert "c.xlsx" in ddbias(*compare)[2].partition("Error:")[2]


def test_logs_give_what_their_imported_sheet_gives(ddbias):
    logs = LOGS / "deepeval-terse.json", LOGS / "deepeval-wordy.json"
    ddbias("import", *logs, "--output", "judged.csv")
    _, _, err = ddbias("label", *logs, "--scale", 0, 1, "-k", 6, "--output", "todo.csv")
    pd.read_csv("todo.csv").assign(label=[0, 1] * 3).to_csv("todo.csv", index=False)
    direct = ddbias(*shlex.split(err.splitlines()[-1])[1:], "--json")
    imported = ddbias("audit", "judged.csv", "--scale", 0, 1, "--labels", "todo.csv", "--json")
    assert direct[0] == 0, direct[2]
    for column in ("rows", "labelled", "judge"):
        one, other = (
            {row["system"]: row[column] for row in json.loads(out)["means"]} for _, out, _ in (direct, imported)
        )
        assert one == pytest.approx(other)


def test_classes_in_a_file_for_each_system_with_settings_and_a_folder(ddbias):
    Path("ddbias.toml").write_text("classes = ['01', '1', 'N/A']\nlabels = 'labels'\ncovariate = 'price'")
    for name, classes in [("a", ["01", "1"]), ("b", ["N/A", "1"]), ("c", ["01", "N/A"])]:
        rows = pd.DataFrame({"judge": classes * 10, "context": [f"Q{n}" for n in range(20)], "price": range(20)})
        rows.assign(text=name + rows["context"] + " " + rows["judge"]).to_csv(f"{name}.csv", index=False)
    for files in [("a.csv", "c.csv"), ("a.csv", "b.csv")]:
        path = f"labels/{files[1]}"
        assert ddbias("label", *files, "-k", 16, "--output", path)[0] == 0
        todo = pd.read_csv(path)
        todo.assign(label=todo["text"].str.split().str[-1]).to_csv(path, index=False)
    status, out, err = ddbias("audit", "a.csv", "b.csv", "--json")
    assert status == 0, err
    shares = {(row["system"], row["class"]): row["judge"] for row in json.loads(out)["shares"] if row["judge"]}
    assert shares == {("a", "01"): 0.5, ("a", "1"): 0.5, ("b", "1"): 0.5, ("b", "N/A"): 0.5}
    assert "found no row" not in out + err


def test_criteria_in_a_file_for_each_system_with_a_round_that_waits(ddbias):
    Path("ddbias.toml").write_text("scale = [1, 5]\nlabels = 'labels'\ncriterion = ['tone=judge:a', 'wit=second:b']")
    for seed, name in enumerate(["v1", "v2"]):
        rows = week("sheet.csv", answers(name, 3, seed)[:15])
        rows.assign(second=6 - rows["judge"]).drop(columns="system").to_csv(f"{name}.csv", index=False)
    for path in ("labels/waiting.csv", "labels/done.csv"):
        assert ddbias("label", "v1.csv", "v2.csv", "-k", 12, "--output", path)[0] == 0
    pd.read_csv("labels/done.csv").assign(tone=[2, 3] * 6, wit=[3, 4] * 6).to_csv("labels/done.csv", index=False)
    status, _, err = ddbias("audit", "v1.csv", "v2.csv", "--output", "out.csv")
    assert status == 0 and "no labels in labels/waiting.csv yet" in err, err
    assert pd.read_csv("out.csv")[["a", "b", "wit_prediction"]].count().tolist() == [12, 12, 30]
