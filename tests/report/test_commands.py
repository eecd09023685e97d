"""Every command that a report or a message prints is run word for word, for two rounds."""

import html
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import audit, draw_labels
from ddbias_llm.report.commands import next_round_command
from ddbias_llm.scorers.served.model import NamedByFit, ServedModel
from ddbias_llm.stats import gibbs
from tests.judged import texts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROWS, LABELS = 150, 18
PAIRS = "--system-column first --system-column second"
# For each kind of sheet: the words for its values from the lowest up, and the flags of its audit.
KINDS = {
    "answers": (None, "--scale 1 3 --score-column 'my judge' --group topic --by part --covariate price --level 0.8"),
    "choices": (["bad", "so so", "good"], "--choices 'bad=0,so so=1,good=3' --system-column '' --over sheet"),
    "pairs": (["a", "tie", "b"], f"--choices a,tie,b --text-column text --text-column other {PAIRS}"),
    "arena": (None, f"--scale 1 3 --no-text {PAIRS} --seed 3"),
    "criteria": (None, "--scale 1 3 --criterion tone=judge:label --criterion 'wit=my judge:wit' --group topic"),
    "classes": (["bug", "billing", "other"], "--classes bug,billing,other --by part"),
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gibbs, "STEPS", 30)
    monkeypatch.setattr(gibbs, "WARM_UP", 10)
    monkeypatch.setattr("ddbias_llm.correction.verdict.MAX_GROUPS_LEFT_OUT_SINGLY", 10)


def sheet(words=None, labels=LABELS):
    rng, names = np.random.default_rng(0), np.array(["old", "new one", "third"])
    truth, first = rng.integers(0, 3, ROWS), np.arange(ROWS) % 3
    judge, values = np.where(rng.random(ROWS) < 0.6, truth, rng.integers(0, 3, ROWS)), np.array(words or [1, 2, 3])
    table = pd.DataFrame({"text": texts(rng, ROWS), "other": texts(rng, ROWS), "judge": values[judge]})
    table = table.assign(system=names[first], first=names[first], second=names[(first + 1) % 3], price=rng.random(ROWS))
    table = table.assign(topic=np.arange(ROWS) // 3, part=np.arange(ROWS) % 2, label=pd.Series(values[truth][:labels]))
    return table.assign(**{"my judge": table["judge"], "wit": table["label"], "truth": values[truth]})


def truth_of(words=None):
    return sheet(words).set_index("text")["truth"]


def printed(output):
    return re.findall(r"^  (ddbias .*)$", output, re.MULTILINE)


def run(ddbias, command, statuses=(0,)):
    program, *words = shlex.split(command)
    status, out, err = ddbias(*words)
    assert program == "ddbias" and status in statuses, (command, err)
    return out + err


def in_the_report():
    """Return how many labels the report asks for, and its command. The next audit must write the report again."""
    page = html.unescape(re.sub(r"<[^>]*>", "", Path("page.html").read_text(encoding="utf-8")))
    Path("page.html").unlink()
    count, command = re.search(r"What to label next \D*(\d+).*?\n(ddbias [^\n]*)", page, re.DOTALL).groups()
    return int(count), command


def flags(command):
    return {tuple(shlex.split(part)) for part in re.findall(r"--[a-z].*?(?= --|$)", command)}


def fill(command, flag, truth):
    """Fill in the blind sheet that a command wrote with the `truth` of each text, and count its rows."""
    parts = shlex.split(command)
    path = parts[parts.index(flag) + 1]
    todo = pd.read_excel(path)
    if "where" in todo:  # A file's first row is its second line.
        labels = truth.iloc[todo["where"].str.extract(r"row (\d+)")[0].astype(int) - 2]
    else:
        labels = truth[todo["text"]]
    todo = todo.assign(**dict.fromkeys({"label", "tone", "wit"} & set(todo), labels.to_numpy()))
    todo.to_excel(path, index=False)
    return len(todo)


@pytest.mark.parametrize("kind", KINDS)
def test_a_report_leads_to_more_labels_and_back_to_the_same_audit(ddbias, kind):
    words, given = KINDS[kind]
    sheet(words).to_csv("my sheet.csv", index=False)
    first, labels = f"ddbias audit 'my sheet.csv' {given} --report page.html", LABELS
    run(ddbias, first)
    for _ in range(2):
        promised, command = in_the_report()
        (again,) = printed(run(ddbias, command))
        assert fill(command, "--output", truth_of(words)) == promised
        assert flags(first) <= flags(again)
        run(ddbias, again)
        labels += promised
        assert f"checked against {labels} trusted labels" in Path("page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "kind", ["answers", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("choices", "pairs"))]
)
def test_an_open_decision_leads_to_its_next_round(ddbias, kind):
    words, given = KINDS[kind]
    given = re.sub(r" --(by|covariate) \w+| --system-column ''", "", given)
    sheet(words, labels=0).drop(columns="wit").to_csv("sheet.csv", index=False)
    first = f"ddbias compare sheet.csv {given} --baseline old --candidate 'new one' --margin 0.01 --json"
    (command,) = printed(run(ddbias, first, [3]))
    labels = 0
    for _ in range(2):
        (later,) = printed(run(ddbias, f"{command} -k 6" if not labels else command, [3]))
        labels += fill(command, "--todo", truth_of(words))
        assert flags(first) <= flags(later)
        command = later
    assert f'"labelled": {labels},' in run(ddbias, command, [0, 1, 3])


@pytest.mark.slow
@pytest.mark.parametrize("highest", [1, 5])
def test_an_import_leads_to_labels_and_an_audit(ddbias, highest):
    truth = highest * (truth_of() - 1) / 2

    def result(row):
        grading = {"componentResults": [{"score": highest * (row.judge - 1) / 2, "assertion": {"type": "llm-rubric"}}]}
        about = {"provider": {"id": row.system}, "vars": {"question": f"Q{row.topic}"}, "testIdx": row.topic}
        about["promptIdx"] = row.Index % 3
        return {**about, "prompt": {"raw": f"Q{row.topic}"}, "response": {"output": row.text}, "gradingResult": grading}

    results = [result(row) for row in sheet().itertuples()]
    Path("log.json").write_text(json.dumps({"results": {"version": 3, "results": results}}), encoding="utf-8")
    label, first_audit = printed(run(ddbias, "ddbias import log.json --output sheet.csv"))
    (second_audit,) = printed(run(ddbias, label))
    fill(label, "--output", truth)
    assert all("The judge" in run(ddbias, command) for command in (first_audit, second_audit))

    run(ddbias, f"ddbias audit log.json --labels todo.xlsx --scale 0 {highest} --report page.html")
    _, command = in_the_report()
    (again,) = printed(run(ddbias, command))
    fill(command, "--output", truth)
    assert again.startswith("ddbias audit log.json") and "The judge" in run(ddbias, again)


def test_a_votes_label_finds_its_row_or_none():
    votes, systems = sheet(labels=0)[["first", "second", "judge", "price"]], ("first", "second")
    todo = draw_labels(votes, 20, text=None, system=systems).assign(label=np.resize([1, 2, 3], 20))
    places = todo["where"].str.extract(r"row (\d+)")[0].astype(int).to_numpy()
    edited = votes.assign(price=votes["price"].mask(votes.index == places[0], 7)).iloc[::-1]
    rows = audit(edited, text=None, system=systems, scale=(1, 3), labels=todo).rows
    assert rows["label"].dropna().to_dict() == dict(zip(places[1:], todo["label"][1:], strict=True))


def test_a_models_flags_reach_the_next_audit():
    result = audit(sheet(), scale=(1, 3))
    served = ServedModel("http://localhost:8080", model="qwen")
    arguments = result.pipeline.get_params() | {"model": served, "instruction": "It's good?\nSay."}
    command = next_round_command(result._sheet, arguments, result._settings, Path("-"), 5)
    further = shlex.split(shlex.split(str(command))[-1])
    assert further == ["--instruction", r"It's good?\nSay.", "--server", served.url, "--model", "qwen"]
    arguments["model"] = NamedByFit(served.url)
    assert served.url not in str(next_round_command(result._sheet, arguments, result._settings, Path("-"), 5))
