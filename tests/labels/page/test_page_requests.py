"""`ddbias label --page`, through the requests that its script makes."""

import json
import shlex
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from starlette.testclient import TestClient

from ddbias_llm import audit, audit_criteria
from ddbias_llm.auditing.comparison import Contest
from ddbias_llm.labels.filled import Entry, read_entries
from ddbias_llm.labels.page import desk
from ddbias_llm.web import TOKEN_VARIABLE, Listener

SCALE = ["--scale", 1, 5]
DECISION = [*SCALE, "--baseline", "old-system", "--candidate", "new-system", "--margin", 0.2]


class Rater:
    def __init__(self, client, name="rater 1", tab=""):
        self.client, self.name, self.tab, self.row = client, name, tab, None
        self.task = client.get("/api/task").json()["version"]
        self.post("next")

    def send(self, path, **body):
        replaces = body.get("id") and self.row and self.row["given"] and self.row["given"]["version"]
        about = {"rater": self.name, "tab": self.tab, "task": self.task, "replaces": replaces}
        return self.client.post(f"/api/{path}", json=about | body)

    def post(self, path, **body):
        response = self.send(path, **body)
        assert response.status_code == 200, response.text
        assert not any(secret in response.text for secret in ("-system", "judge", ".0625", '"pass"', '"fail"'))
        self.screen = response.json()
        self.row = self.screen.get("row")

    def label(self, label=None, **body):
        """By default, give the label that the text ends in."""
        label = int(self.row["texts"][0][-1]) if label is None else label
        self.post("answer", id=self.row["id"], **{"labels": {"label": label}} | body)


@pytest.fixture(autouse=True)
def sheet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    rng = np.random.default_rng(0)
    truth = rng.integers(1, 4, 200) + np.tile([2, 0], 100)
    rows = {
        "context": [f"Question {number // 2}" for number in range(200)],
        "text": [f"Answer {number} is worth {value}" for number, value in enumerate(truth)],
        "other": "Another answer",
        "system": ["old-system", "new-system"] * 100,
        "judge": (truth + rng.integers(-1, 2, 200)).clip(1, 4) + 0.0625,
    }
    pd.DataFrame(rows).to_csv("sheet.csv", index=False)


@pytest.fixture
def serve(ddbias, monkeypatch):
    """Run the command, and give a client of its application in place of a server."""

    def start(*flags, command=("label", "sheet.csv", "--page", "--output", "labels.jsonl", "--port", 0)):
        served = []
        monkeypatch.setattr(Listener, "run", lambda _, *arguments: served.extend(arguments))
        status, _, errors = ddbias(*command, *flags)
        assert not status, errors
        client = TestClient(served[0], base_url="http://localhost")
        client.announcement = served[1]
        return client

    return start


def entries(tmp_path):
    return read_entries(tmp_path / "labels.jsonl")


@pytest.mark.parametrize("overlap", [0, 3])
def test_only_the_overlap_goes_to_two_raters(serve, tmp_path, overlap):
    client = serve("-k", 12, "--overlap", overlap, *SCALE)
    raters = [Rater(client, f"rater {number}") for number in (1, 2, 3)]
    while at_work := [rater for rater in raters if rater.row]:
        for rater in at_work:
            rater.label()
    counts = pd.Series([entry.id for entry in entries(tmp_path)]).value_counts()
    assert sorted(counts) == [1] * (12 - overlap) + [2] * overlap


def test_a_row_is_held_through_a_restart_and_freed_once_its_rater_is_gone(serve, monkeypatch):
    first = Rater(serve("-k", 1, *SCALE))
    held = first.row
    first.client = client = serve("-k", 1, *SCALE)
    assert first.send("next", id=held["id"]).json()["row"] == held
    assert Rater(client, "rater 2").row is None
    monkeypatch.setattr(desk, "HOLD_SECONDS", 0)
    assert Rater(client, "rater 2").row == held


def test_the_file_keeps_the_draws_record_and_its_scale(serve, ddbias, tmp_path):
    rater = Rater(serve("-k", 20, *SCALE))
    while rater.row:
        rater.label()
    lengths = [len(line) for line in (tmp_path / "labels.jsonl").read_text().splitlines()]
    assert min(lengths[:3]) > 1000 and max(lengths[3:]) < 250
    assert ddbias("compare", "sheet.csv", "--labels", "labels.jsonl", *DECISION)[0] == 1
    status, _, errors = ddbias(
        "label", "sheet.csv", "--page", "--output", "labels.jsonl", "--port", 0, "--scale", 0, 10
    )
    assert status == 2 and "were asked for a number from 1 to 5" in errors


def test_a_new_rater_also_gets_the_baseline_that_another_has_labelled_whole(serve, prompt_looks):
    sheet = pd.read_csv("sheet.csv")[:20]
    sheet[sheet["system"] == "old-system"].to_csv("sheet.csv", index=False)
    first = Rater(serve("-k", 10, *SCALE))
    while first.row:
        first.label()
    sheet.to_csv("sheet.csv", index=False)
    second, numbers = Rater(serve(*DECISION), "rater 2"), []
    for _ in range(8):
        numbers.append(int(second.row["texts"][0].split()[1]))
        second.label()
    assert sum(number % 2 for number in numbers) == 4


@pytest.mark.parametrize(
    ("first", "label", "second"),
    [
        ("--scale 0 1", 1, "--choices no,yes"),
        ("--choices no,yes", "yes", "--scale 0 1"),
        ("--scale 1 5", 2, "--classes billing,bug"),
        ("--classes billing,bug", "bug", "--classes billing,other"),
    ],
)
def test_one_file_does_not_mix_two_kinds_of_label(serve, ddbias, first, label, second):
    Rater(serve(*first.split())).label(label)
    status, _, errors = ddbias("label", "sheet.csv", "--page", "--output", "labels.jsonl", "--port", 0, *second.split())
    assert status == 2 and "does not offer" in errors


def test_two_windows_under_one_name_get_different_rows_and_replace_nothing_unseen(serve, tmp_path):
    client = serve("-k", 2, *SCALE)
    one, other = Rater(client, tab="one"), Rater(client, tab="other")
    assert one.row != other.row
    one.label(1)
    assert one.row == other.row
    one.label(2)
    assert other.send("answer", id=other.row["id"], labels={"label": 5}).status_code == 409
    other.label(2)
    assert len((tmp_path / "labels.jsonl").read_text().splitlines()) == 2


def test_the_progress_counts_the_rows_that_await_a_second_rater(serve):
    client = serve("-k", 4, "--overlap", 2, *SCALE)
    counts = []
    for name in ("rater 1", "rater 2"):
        rater = Rater(client, name)
        while rater.row:
            counts.append([rater.screen["progress"][f"second_opinions_{which}"] for which in ("done", "left")])
            rater.label()
    assert counts == [[0, 2]] * 5 + [[1, 1]]


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ("model_a,model_b,tie", "--choices model_a=0,model_b=1,tie=0.5"),
        ("model_a=0,model_b=1,tie=2", "'tie' would stand for"),
        ("B,A", "'B' would stand for 'the first text wins'"),
        ("gagne_a,gagne_b,nul", "gagne_a=0,gagne_b=1,nul=0.5"),
        ("links,rechts,gleich", "cannot tell"),
        ("model_a=0,model_b=1,tie=0.5", None),
        ("links=0,rechts=1,gleich=0.5", None),
        ("win,draw,loss", None),
        ("response_1,unsure,response_2", None),
    ],
)
def test_a_pairs_choices_are_refused_if_a_button_could_save_another_word(ddbias, monkeypatch, choices, message):
    monkeypatch.setattr(Listener, "run", lambda *_: None)
    flags = ["--text-column", "text", "--text-column", "other", "--choices", choices, "--port", 0]
    status, _, errors = ddbias("label", "sheet.csv", "--page", "--output", "labels.jsonl", *flags)
    assert (status == 2 and message in errors) if message else not status


def test_a_correction_wins_over_a_label_from_a_faster_clock(serve, tmp_path):
    Rater(serve(*SCALE)).label(1)
    path, [first] = tmp_path / "labels.jsonl", entries(tmp_path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"time": str(first.time + timedelta(days=1))}))
    rater = Rater(serve(*SCALE), "RATER 1")
    rater.post("earlier", id=rater.screen["before"])
    rater.label(5)
    assert [entry.labels for entry in entries(tmp_path)] == [{"label": 5}]


@pytest.mark.parametrize(
    ("flags", "for_first", "for_second"),
    [(["--scale", 0, 1], 0, 1), (["--choices", "left,tie,right"], "left", "right")],
)
def test_pairs_come_in_either_order_and_their_labels_are_turned_back(serve, tmp_path, flags, for_first, for_second):
    client = serve("-k", 20, "--text-column", "text", "--text-column", "other", *flags)
    buttons = {button["caption"]: button["label"] for button in client.get("/api/task").json()["buttons"]}
    assert buttons["A is better"] == for_first and len(buttons) == 3
    rater = Rater(client)
    while row := rater.row:
        chosen = buttons["A is better" if row["texts"][0] == "Another answer" else "B is better"]
        rater.label(chosen)
        rater.post("earlier", id=row["id"])
        assert (rater.row["texts"], rater.row["given"]["labels"]) == (row["texts"], {"label": chosen})
        rater.post("next")
    assert [entry.labels["label"] for entry in entries(tmp_path)] == [for_second] * 20
    assert {entry.swapped for entry in entries(tmp_path)} == {False, True}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_audit_has_the_raters_by_name_and_their_notes(serve):
    client = serve("-k", 16, "--system-column", "system", *SCALE)
    for rater in [Rater(client), Rater(client, "rater 2")] * 8:
        rater.label(note=f"Seen by {rater.name}.")
    result = audit("sheet.csv", labels="labels.jsonl", scale=(1, 5), system="system")
    assert result.raters["labels"].to_dict() == {"rater 1": 8, "rater 2": 8}
    worst = result.disagreements
    assert (worst["label"] == worst["text"].str[-1].astype(int)).all()
    assert set(worst["notes"]) == {"Seen by rater 1.", "Seen by rater 2."}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_notes_and_skips_reach_every_output_and_say_which_pairs_were_swapped(serve, tmp_path):
    rater = Rater(serve("-k", 16, "--text-column", "text", "--text-column", "other", "--scale", 0, 1))
    for number in range(16):
        words = f"{'AB'[rater.row['texts'].index('Another answer')]} is the other"
        rater.label(number % 2, **{"note": words} if number % 4 else {"labels": {}, "skip": words})
    table = pd.read_csv("sheet.csv").assign(judge=lambda rows: rows["judge"] / 5)
    result = audit(table, text=["text", "other"], labels="labels.jsonl", scale=(0, 1))
    notes = result.rater_notes["notes"]
    assert len(notes) == 16 and notes.str.startswith("Skipped").sum() == 4
    assert list(notes.str.contains("A is the second text")) == list(notes.str.endswith("A is the other"))
    assert set(notes) == set(result.rows["rater_notes"].dropna()) - {""}
    assert [row["notes"] for row in result.to_dict()["rater_notes"]] == list(notes)
    result.save_report("audit.html")
    assert all(note in (tmp_path / "audit.html").read_text(encoding="utf-8") for note in notes)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_criterion_gets_its_own_labels(serve, ddbias):
    rater = Rater(serve("-k", 8, "--criterion", "tone=judge:a", "--criterion", "wit=judge:b", *SCALE))
    for number in range(8):
        rater.label(labels={"tone": 1 + number % 2, "wit": 4 + number % 2})
    result = audit_criteria(
        "sheet.csv", {"tone": ("judge", "a"), "wit": ("judge", "b")}, labels="labels.jsonl", scale=(1, 5)
    )
    assert [set(result[name].disagreements["label"]) for name in result] == [{1, 2}, {4, 5}]
    assert "same criteria" in ddbias("label", "sheet.csv", "--page", "--output", "labels.jsonl", "--port", 0)[2]


@pytest.fixture
def prompt_looks(monkeypatch):
    """Have each look end before the next row is handed out."""
    update = desk.UntilSettled.update
    monkeypatch.setattr(desk.UntilSettled, "update", lambda plan, labelled: (update(plan, labelled), plan.finish()))


def test_a_large_sheet_is_compared_in_a_process_of_its_own(serve, monkeypatch, prompt_looks):
    monkeypatch.setattr(desk, "MAX_ROWS_IN_A_THREAD", 10)
    rater = Rater(serve(*DECISION))
    monkeypatch.delattr(Contest, "compare")
    while rater.row:
        rater.label()
    assert rater.screen["progress"]["stage"] == "settled"


def test_a_decision_looks_after_every_ten_labels_and_compare_agrees(serve, ddbias, monkeypatch, tmp_path, prompt_looks):
    looks, compare = [], Contest.compare

    def look(contest, *filled_sheets):
        looks.append(sum(filled.filled("label").sum() for filled in filled_sheets if filled.has("label")))
        return compare(contest, *filled_sheets)

    monkeypatch.setattr(Contest, "compare", look)
    client = serve(*DECISION)
    rater = Rater(client)
    rater.label(labels={}, skip="Text is broken")
    while rater.row:
        rater.label()
    count = len(entries(tmp_path)) - 1
    assert rater.screen["progress"]["stage"] == "settled"
    assert count < 60 and sorted(set(looks)) == list(range(0, count + 1, 10))

    status, out, _ = ddbias(*shlex.split(client.announcement.splitlines()[-1])[1:])
    assert status == 1 and "skipped 1 of" in out
    assert "enough to decide" in serve(*DECISION).announcement


@pytest.mark.parametrize(
    ("decided_at", "count", "is_settled"),
    [({10, 12}, 12, True), ({10}, 10, True), ({10}, 12, False), ({12}, 12, False)],
)
def test_labels_between_looks_can_undo_a_decision_and_cannot_make_one(decided_at, count, is_settled):
    def compare(labelled):
        decision = "pass" if len(labelled) in decided_at else "undecided"
        return SimpleNamespace(decision=decision, labels_needed=0)

    labelled = [Entry(str(number), "rater 1", datetime.now(UTC), {"label": 3}) for number in range(count)]
    assert desk.look(compare, labelled)[1] == is_settled


@pytest.mark.parametrize(
    "body",
    [*({"labels": labels} for labels in ({"label": 6}, {"label": True}, {})), {"rater": " "}, {"id": ""}, {"task": ""}],
)
def test_a_wrong_answer_is_not_saved(serve, tmp_path, body):
    rater = Rater(serve(*SCALE))
    answer = {"id": rater.row["id"], "labels": {"label": 3}}
    assert rater.send("answer", **answer | body).is_client_error
    assert not (tmp_path / "labels.jsonl").exists()


def test_a_label_that_cannot_be_written_does_not_count(serve, tmp_path):
    rater = Rater(serve(*SCALE))
    row = rater.row
    (tmp_path / "labels.jsonl").mkdir()
    response = rater.send("answer", id=row["id"], labels={"label": 3})
    assert "cannot be written" in response.json()["detail"]
    assert Rater(rater.client).row == row


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--overlap 3", "add --page"),
        ("--page --output labels.csv", "JSON Lines"),
        ("--page --output other.jsonl", "not a file of the labelling page"),
        ("--page --output new.jsonl --candidate a", "needs both"),
        ("--page --output new.jsonl --baseline a --candidate b -k 5", "leave out -k"),
        ("--page --output new.jsonl --baseline a --candidate b", "none of the sheet's systems"),
        ("--page --output new.jsonl --text-column text --text-column other --choices a=0,b=1,c=3", "an opposite"),
    ],
)
def test_a_mistake_is_explained(ddbias, tmp_path, monkeypatch, flags, message):
    monkeypatch.setattr(Listener, "run", lambda *_: None)
    (tmp_path / "other.jsonl").write_text('{"id": "a", "label": 3}\n')
    status, _, errors = ddbias("label", "sheet.csv", *flags.split(), *["--port", 0] * ("--page" in flags))
    assert status == 2 and message in errors


def test_the_demo_serves_the_bundled_rows(serve, tmp_path):
    client = serve(command=["demo", "label"])
    assert "help the customer" in client.get("/api/task").json()["rubric"]
    assert "default-src 'none'" in client.get("/").headers["content-security-policy"]
    Rater(client).label(3)
    assert len(read_entries(tmp_path / "ddbias-labels.jsonl")) == 1
