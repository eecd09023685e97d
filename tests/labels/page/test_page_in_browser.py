"""The labelling page in Chromium, on a server in a process of its own."""

import os
import re
import subprocess
import sys
from urllib.parse import urlsplit

import pandas as pd
import pytest
from playwright.sync_api import expect

from ddbias_llm.labels.filled import read_entries
from ddbias_llm.web import TOKEN_VARIABLE
from tests.browser import HOSTILE, SPILLING

PHONE = {"viewport": {"width": 340, "height": 700}, "is_mobile": True, "has_touch": True}
PATIENCE = 30_000  # milliseconds, on a busy machine


@pytest.fixture
def serve(tmp_path):
    """Start the command, and give its process and its link."""
    texts = [f"Row {number}\n{HOSTILE}" for number in range(6)]
    pd.DataFrame({"context": HOSTILE, "text": texts, "other": "<b>No.</b>"}).to_csv(tmp_path / "sheet.csv", index=False)
    (tmp_path / "rubric.txt").write_text(HOSTILE)
    expect.set_options(timeout=PATIENCE)
    processes = []

    def start(flags, port=0):
        command = [sys.executable, "-m", "ddbias_llm", "label", tmp_path / "sheet.csv", "--page", "-k", "6"]
        command += ["--output", tmp_path / "labels.jsonl", "--rubric", tmp_path / "rubric.txt", "--port", str(port)]
        environment = os.environ | {TOKEN_VARIABLE: "a+token"}
        processes.append(subprocess.Popen([*command, *flags.split()], stdout=subprocess.PIPE, env=environment))
        return processes[-1], re.search(r"http\S+", processes[-1].stdout.readline().decode())[0]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def enter(tab, link, name):
    tab.goto(link)
    tab.get_by_label("Your name").fill(name)
    tab.keyboard.press("Enter")
    expect(tab.locator("#row")).to_be_visible()


def press(tab, keys, status):
    for key in keys:
        tab.keyboard.press(key)
    expect(tab.locator("#status")).to_have_text(status)


def saved(tmp_path, rater):
    return [entry for entry in read_entries(tmp_path / "labels.jsonl") if entry.rater == rater]


def test_two_raters_lose_nothing_to_a_reload_or_a_kill(serve, chromium, page, tmp_path):
    flags = "--scale 1 5 --overlap 1"
    server, link = serve(flags)
    enter(page, link, "rater 1")
    assert page.inner_text("#texts .text").endswith(f"\n{HOSTILE}")
    assert page.inner_text("#context-text") == page.inner_text("#rubric-text") == HOSTILE
    assert page.title() == "Label rows" and not page.locator("main img, main script").count()
    press(page, "4", "Saved: 4")
    press(page, ["ArrowLeft"], "Your row 1: 4")
    press(page, "2", "Saved: 2")

    page.keyboard.type("n<i>3 slips</i>\n")
    text = page.inner_text("#texts")
    page.reload()
    expect(page.locator("#note")).to_have_value("<i>3 slips</i>")

    with chromium.new_page(**PHONE) as phone:
        enter(phone, link, "rater 2")
        assert phone.evaluate(SPILLING, True) == []
        phone.get_by_role("button", name="1", exact=True).tap()
        expect(phone.locator("#status")).to_have_text("Saved: 1")

        server.kill()
        server.wait()
        page.keyboard.press("5")
        expect(page.locator("#problem")).to_contain_text("Not saved")
        assert page.inner_text("#texts") == text
        serve(flags, urlsplit(link).port)
        press(page, "5", "Saved: 5")
        phone.get_by_role("button", name="3", exact=True).tap()
        expect(phone.locator("#status")).to_have_text("Saved: 3")
        phone.get_by_role("button", name="Skip").tap()
        phone.get_by_label("Another reason").fill("Too long")
        press(phone, ["Enter"], "Saved: skipped (Too long)")
        press(page, "s2", "Saved: skipped (Text is broken)")
        press(phone, "4", "Saved: 4")
        expect(page.locator("#progress")).to_have_text("6 of 6 rows · 2 skipped")
        expect(page.locator("#end")).to_contain_text("you can stop")

    first, second = saved(tmp_path, "rater 1"), saved(tmp_path, "rater 2")
    assert [entry.skip or entry.labels["label"] for entry in first + second] == [
        2,
        5,
        "Text is broken",
        1,
        3,
        "Too long",
        4,
    ]
    assert first[1].note == "<i>3 slips</i>"
    assert {entry.id for entry in first} & {entry.id for entry in second} == {first[0].id}


def test_pairs_stand_side_by_side_and_each_criterion_takes_a_key(serve, page, tmp_path):
    _, link = serve("--text-column text --text-column other --choices a,tie,b --criterion x=s:x1 --criterion y=s:y1")
    enter(page, link, "rater 1")
    left, right = (pane.bounding_box() for pane in page.locator("#texts section").all())
    assert left["y"] == right["y"] and left["x"] < right["x"]
    for done in range(1, 7):
        page.keyboard.type("12" if page.locator("#texts .text").first.inner_text() == "<b>No.</b>" else "32")
        expect(page.locator("#progress")).to_have_text(f"{done} of 6 rows")
    assert [entry.labels for entry in saved(tmp_path, "rater 1")] == [{"x": "b", "y": "tie"}] * 6


def test_a_number_on_a_long_scale_is_typed(serve, page, tmp_path):
    enter(page, serve("--scale 0 100")[1], "rater 1")
    press(page, ["7", "3", "Enter"], "Saved: 73")
    press(page, ["5", "Enter"], "Saved: 5")
    assert [entry.labels["label"] for entry in saved(tmp_path, "rater 1")] == [73, 5]


def test_one_of_many_classes_is_found_by_typing(serve, chromium, page, tmp_path):
    names = ["card_not_working", "card", "<b>sbnr", *(f"topic {number}" for number in range(74))]
    _, link = serve("--classes " + ",".join(names).replace(" ", "_"))
    enter(page, link, "rater 1")
    press(page, ["Enter", *"zzz", "Enter", "Escape", *"Card", "Enter"], "Saved: card")
    press(page, [*"work car", "Enter"], "Saved: card_not_working")
    press(page, [*"sbnr", "Enter"], "Saved: <b>sbnr")
    press(page, ["ArrowLeft"], "Your row 3: <b>sbnr")
    press(page, [*"topic 7", "ArrowDown", "Enter"], "Saved: topic_17")
    press(page, ["Escape", "s", "1"], "Saved: skipped (Cannot judge it)")
    with chromium.new_page(**PHONE) as phone:
        enter(phone, link, "rater 2")
        assert phone.evaluate(SPILLING, True) == []
        phone.get_by_role("button", name="topic_73").tap()
        expect(phone.locator("#status")).to_have_text("Saved: topic_73")
    labels = [entry.labels.get("label") for entry in saved(tmp_path, "rater 1")]
    assert labels == ["card", "card_not_working", "topic_17", None]
