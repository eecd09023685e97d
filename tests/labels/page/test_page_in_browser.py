"""The labelling page in a browser."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pandas as pd
import pytest
from playwright.sync_api import expect

from ddbias_llm.labels.filled import read_entries
from ddbias_llm.web import TOKEN_VARIABLE
from tests.browser import HOSTILE, PATIENCE, SPILLING, Rater

COMMAND = "label sheet.csv --page -k 6 --output labels.jsonl --rubric rubric.txt"
PHONE = {"viewport": {"width": 340, "height": 600}, "is_mobile": True, "has_touch": True}
TWO_CRITERIA = "--criterion x=s:x1 --criterion y=s:y1"
REPORT = 2000  # milliseconds between the page's reports


@pytest.fixture(autouse=True)
def sheet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = [f"Row {number}\n{HOSTILE}" for number in range(6)]
    pd.DataFrame({"context": HOSTILE, "text": texts, "other": "<b>No.</b>"}).to_csv("sheet.csv", index=False)
    Path("rubric.txt").write_text(HOSTILE)
    expect.set_options(timeout=PATIENCE)


@pytest.fixture
def serve(server):
    return lambda flags: server.start(*f"{COMMAND} {flags}".split())


@pytest.fixture
def spawn():
    """Start the command in a process, and give that and its link."""
    processes = []

    def start(flags, port=0):
        command = [sys.executable, "-m", "ddbias_llm", *f"{COMMAND} {flags} --port {port}".split()]
        environment = os.environ | {TOKEN_VARIABLE: "a+token"}
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, env=environment))
        return processes[-1], re.search(r"http\S+", processes[-1].stdout.readline().decode())[0]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def phone(browser):
    with browser.new_page(**PHONE) as tab:
        yield tab


def saved(rater="rater 1"):
    return [entry for entry in read_entries(Path("labels.jsonl")) if entry.rater == rater]


def answers(rater="rater 1"):
    return [entry.skip or [*entry.labels.values()] for entry in saved(rater)]


def test_two_raters_lose_nothing_to_a_reload_or_a_kill(spawn, page, phone):
    flags = "--scale 1 5 --overlap 1"
    process, link = spawn(flags)
    first = Rater(page, link)
    assert page.inner_text("#texts .text").endswith(f"\n{HOSTILE}")
    assert page.inner_text("#context-text") == page.inner_text("#rubric-text") == HOSTILE
    assert page.title() == "Label rows" and not page.locator("main img, main script").count()
    assert [first.press(key) for key in ("4", "ArrowLeft", "2")] == ["Saved: 4", "Your row 1: 4", "Saved: 2"]

    page.keyboard.type("n<i>3 slips</i>\n")
    text = first.reads("#texts")
    first.reload()
    assert page.input_value("#note") == "<i>3 slips</i>"

    second = Rater(phone, link, "rater 2")
    assert phone.evaluate(SPILLING, True) == []
    assert second.click("1") == "Saved: 1"

    process.kill()
    process.wait()
    first.press("5")
    assert "Not saved" in first.reads("#problem") and first.reads("#texts") == text
    assert not page.locator("[aria-pressed=true]").count()
    spawn(flags, urlsplit(link).port)
    assert first.press("5") == "Saved: 5"
    assert second.click("3") == "Saved: 3"
    second.click("Skip")
    phone.get_by_label("Another reason").fill("Too long")
    assert second.press("Enter") == "Saved: skipped (Too long)"
    assert first.press("s", "2", "Enter") == "Saved: skipped (Text is broken)"
    assert second.press("4") == "Saved: 4"
    first.pause(REPORT)
    expect(page.locator("#progress")).to_have_text("7 of 7 rows (1 for a second rater) · 2 skipped")
    expect(page.locator("#end")).to_contain_text("you can stop")

    assert answers() + answers("rater 2") == [[2], [5], "Text is broken", [1], [3], "Too long", [4]]
    assert saved()[1].note == "<i>3 slips</i>"
    assert {entry.id for entry in saved()} & {entry.id for entry in saved("rater 2")} == {saved()[0].id}


def test_pairs_stand_side_by_side_and_each_criterion_takes_a_key(serve, page):
    rater = Rater(page, serve(f"--text-column text --text-column other --choices a,tie,b {TWO_CRITERIA}"))
    left, right = (pane.bounding_box() for pane in page.locator("#texts section").all())
    assert left["y"] == right["y"] and left["x"] < right["x"]
    for done in range(1, 7):
        rater.press(*"12" if page.locator("#texts .text").first.inner_text() == "<b>No.</b>" else "32")
        assert rater.reads("#progress") == f"{done} of 6 rows"
    assert [entry.labels for entry in saved()] == [{"x": "b", "y": "tie"}] * 6


def test_a_change_to_an_earlier_row_is_saved_whichever_way_the_rater_leaves(serve, page):
    rater = Rater(page, serve(f"--scale 1 5 {TWO_CRITERIA}"))
    for keys in ("11", "22", "33"):
        rater.press(*keys)
    rater.press("ArrowLeft")
    assert rater.press("5") == "Your row 3: 5, 3" and answers()[-1] == [5, 3]
    rater.press("ArrowLeft")
    rater.press(*"n4 slips")
    rater.click("Back")
    rater.press(*"nTerse")
    rater.reload()
    assert rater.reads("#status") == "Your row 1: 1, 1"
    assert answers() == [[5, 3], [2, 2], [1, 1]] and [entry.note for entry in saved()] == ["", "4 slips", "Terse"]


def test_keys_that_were_meant_for_a_box_or_another_row_label_nothing(serve, page):
    rater = Rater(page, serve("--scale 1 5"))
    page.keyboard.press("4")
    rater.pause(90)
    assert rater.press("4").startswith("Too quick")
    rater.press(*"sabout 2 lines are missing", "Enter")
    rater.press(*"s2 lines are missing", "Enter")
    assert answers() == [[4], "about 2 lines are missing", "2 lines are missing"]


def test_a_number_on_a_long_scale_is_typed_and_keys_scroll_a_long_row(serve, page):
    pd.DataFrame({"text": [f"Row {number}" + "\nmore" * 200 for number in range(6)]}).to_csv("sheet.csv", index=False)
    rater = Rater(page, serve("--scale 0 1000"))
    heights = []
    for key in ("PageDown", "ArrowDown", "Space", "PageUp"):
        rater.press(key)
        heights.append(page.evaluate("document.getElementById('main').scrollTop"))
    assert 0 < heights[0] < heights[1] < heights[2] > heights[3]

    for keys in ([*"90"], ["5", "ArrowLeft", "7"], [*"7,5"]):
        rater.press(*keys, "Enter")
    for wrong in ("1,000", "2000", "5b", "1e2"):
        rater.press("Escape", *wrong, "Enter")
        assert f"“{wrong}” is not a number from 0 to 1000" in rater.reads("#problem")
    assert answers() == [[90], [75], [7.5]]


def test_tab_goes_from_one_criterions_box_to_the_next(serve, page):
    rater = Rater(page, serve(f"--scale 0 10 {TWO_CRITERIA}"))
    assert rater.press("7", "Tab", *"10", "Enter") == "Saved: 7, 10"


def test_an_open_page_takes_up_a_new_task_before_it_saves(serve, page):
    rater = Rater(page, serve("--scale 1 5"))
    Path("rubric.txt").write_text("Is it polite?")
    serve("--scale 1 5")
    page.keyboard.press("4")
    expect(page.locator("#problem")).to_contain_text("The task has changed")
    assert rater.reads("#rubric-text") == "Is it polite?" and not Path("labels.jsonl").exists()
    serve("--scale 0 3")
    page.clock.run_for(REPORT)
    expect(page.locator("#questions button")).to_have_text([*"0123"])


def test_a_second_window_under_one_name_shows_what_it_would_replace(serve, page, phone):
    link = serve("--scale 1 5")
    one = Rater(page, link, "?")
    assert one.reads("#problem") == "A name needs a letter or a digit."
    one.press(*"rater 1", "Enter")
    one.press("1")
    other = Rater(phone, link)
    one.press("ArrowLeft")
    other.press("ArrowLeft")
    one.press("2")
    assert other.press("3") == "Your row 1: 2" and "Answer again to replace it" in other.reads("#problem")
    assert other.press("3") == "Saved: 3" and answers() == [[3]]


def test_code_and_tables_keep_their_order_and_their_columns(serve, page):
    text = "هذا هو الحل:\ndef f(x):\n    return x\n\nProse.\n\n| a | b |\n| 1 | 2 |\n\nمثل g[y]:\n```\nz\n```"
    pd.DataFrame({"text": [text]}).to_csv("sheet.csv", index=False)
    rater = Rater(page, serve("--scale 1 5"))
    assert rater.reads("#texts .text") == text
    look = """words => {
        const walker = document.createTreeWalker(document.getElementById("texts"), NodeFilter.SHOW_TEXT);
        while (walker.nextNode() && !walker.currentNode.data.includes(words));
        const node = walker.currentNode, start = node.data.indexOf(words);
        const [first, last] = [start, start + words.length - 1].map(at => {
            const range = new Range();
            range.setStart(node, at);
            range.setEnd(node, at + 1);
            return range.getBoundingClientRect().x;
        });
        return [first <= last, getComputedStyle(node.parentElement).fontFamily.includes("monospace")];
    }"""
    assert [page.evaluate(look, code) for code in ("def f(x):", "| 1 | 2 |", "z")] == [[True, True]] * 3
    assert [page.evaluate(look, words) for words in ("Prose.", "g[y]:")] == [[True, False]] * 2


def test_six_criteria_leave_the_messages_and_the_buttons_on_a_phones_screen(serve, server, phone):
    rater = Rater(phone, serve("--scale 0 10 " + " ".join(f"--criterion c{n}=s:{n}" for n in range(6))))
    for box in phone.locator(".number").all():
        box.fill("4")
    assert rater.click("Save") == "Saved: 4, 4, 4, 4, 4, 4"
    rater.click("Back")
    server.stop()
    rater.click("10")
    assert rater.reads("#problem").startswith("Not saved")
    for part in ("#problem", "#back", "#forward", "#save"):
        expect(phone.locator(part)).to_be_in_viewport(ratio=1)


def test_one_of_many_classes_is_found_by_typing(serve, page, phone):
    names = ["card_not_working", "card", "<b>sbnr", *(f"topic_{number}" for number in range(74))]
    link = serve("--classes " + ",".join(names))
    rater = Rater(page, link)
    assert rater.press("Enter", *"zzz", "Enter", *["Backspace"] * 3, *"Card", "Enter") == "Saved: card"
    assert rater.press(*"work car", "Enter") == "Saved: card_not_working"
    assert rater.press(*"sbnr", "Enter") == "Saved: <b>sbnr"
    assert rater.press("ArrowLeft") == "Your row 3: <b>sbnr"
    assert rater.press(*"topic 7", "ArrowDown", "Enter") == "Saved: topic_17"
    assert rater.press(*"zzz", "Escape", "Escape", "s", "1", "Enter") == "Saved: skipped (Cannot judge it)"
    other = Rater(phone, link, "rater 2")
    assert phone.evaluate(SPILLING, True) == []
    assert other.click("topic_73") == "Saved: topic_73"
    assert answers() == [["card"], ["card_not_working"], ["topic_17"], "Cannot judge it"]
