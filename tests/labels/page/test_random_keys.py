"""Random keys, going back, reloads and restarts of the server, after each of which the screen must match the file."""

import random
from pathlib import Path

import pandas as pd
import pytest

from ddbias_llm import draw_labels
from ddbias_llm.labels.filled import read_entries
from tests.browser import Rater

ROWS = 40
STEPS = 40
MORE_STEPS = 120  # in the slow tests
DOWN_EVERY = 20  # steps, at which the server is down
CRITERIA = "--criterion x=s:x1 --criterion y=s:y1"
# Each task's flags, and the runs of keys that answer a criterion.
TASKS = {
    "criteria": (f"--scale 1 5 {CRITERIA}", ["1", "2", "3", "4", "5", "33"]),
    "typed": (f"--scale 0 100 {CRITERIA}", ["90\n", "7,5\n", "5\t", "8\n\n", "3\n", "200\n", "4"]),
    "one number": ("--scale 0 10", ["7\n", "10\n", "5", "2\n\n"]),
    "pairs": ("--text-column text --text-column other --scale 0 1", ["1", "2", "3", "11"]),
    "classes": ("--classes " + ",".join(f"c{number}" for number in range(30)), ["/c1\n", "c2\n", "c17\n\n", "c"]),
}
MOVES = ["ArrowLeft", "ArrowLeft", "ArrowLeft", "ArrowRight"]
OTHER_KEYS = ["ArrowUp", "ArrowDown", "Escape", "Escape", "Enter", "Backspace", "PageDown", "r", "b", "n", "s"]
WRITING = ["nB has 2 slips\n", "n3 bugs", "s2 lines are missing\n", "s1\n"]

# For each criterion, the label that is shown, and whether it is shown as saved.
SCREEN = """() => {
    const labels = [...document.querySelectorAll(".question")].map(line => {
        const box = line.querySelector(".number");
        const pressed = line.querySelector("button:not([aria-pressed=false])");
        if (box) return [box.value || null, !box.matches(".unsaved")];
        return [pressed?.firstChild.textContent ?? null, pressed?.ariaPressed !== "mixed"];
    });
    const [row, note, status] = ["row", "note", "status"].map(id => document.getElementById(id));
    const texts = row.hidden ? [] : [...row.querySelectorAll("#texts .text")].map(text => text.textContent);
    return { texts, labels, note: [note.value.trim(), !note.matches(".unsaved")], status: status.textContent };
}"""


def on_disk(texts_by_id, is_pair):
    """Return each answered row's labels as the screen should show them, its note and the reason for a skip."""

    def shown(label, entry):
        if is_pair:
            return {0: "A is better", 0.5: "Tie", 1: "B is better"}[1 - label if entry.swapped else label]
        return str(label)

    entries = read_entries(Path("labels.jsonl")) if Path("labels.jsonl").exists() else []
    return {
        texts_by_id[entry.id]: ([shown(label, entry) for label in entry.labels.values()], entry.note, entry.skip)
        for entry in entries
    }


def row_of(screen):
    return next((text for text in screen["texts"] if text != "Another"), None)


def check_screen(screen, answers):
    """What is not marked as unsaved must be what the file has."""
    if not row_of(screen):
        return
    labels, note, _ = answers.get(row_of(screen), ([], "", ""))
    in_file = [*(labels or [None] * len(screen["labels"])), note]
    for (shown, is_saved), saved in zip([*screen["labels"], screen["note"]], in_file, strict=True):
        assert not is_saved or shown == saved
        assert is_saved or not screen["status"].startswith(("Saved", "Your row"))


@pytest.mark.parametrize(
    ("task", "seed"),
    [
        pytest.param(task, seed, marks=[] if task in ("criteria", "typed") and not seed else pytest.mark.slow)
        for task in TASKS
        for seed in range(2)
    ],
)
def test_the_screen_matches_the_file_and_keys_change_only_their_own_row(
    server, page, tmp_path, monkeypatch, task, seed
):
    monkeypatch.chdir(tmp_path)
    flags, answering = TASKS[task]
    is_pair = task == "pairs"
    pd.DataFrame({"text": [f"Row {n}" for n in range(ROWS)], "other": "Another"}).to_csv("sheet.csv", index=False)
    blind = draw_labels("sheet.csv", ROWS, text=["text", "other"] if is_pair else "text")
    texts_by_id = dict(zip(blind["id"], blind["text"], strict=True))
    command = ["label", "sheet.csv", "--page", "--output", "labels.jsonl", "-k", ROWS, *flags.split()]
    rater, rng = Rater(page, server.start(*command)), random.Random(seed)

    steps = {
        "answer": (11, lambda: page.keyboard.type(rng.choice(answering))),
        "move": (4, lambda: page.keyboard.press(rng.choice(MOVES))),
        "other key": (3, lambda: page.keyboard.press(rng.choice(OTHER_KEYS))),
        "write": (2, lambda: page.keyboard.type(rng.choice(WRITING))),
        "reload": (1, rater.reload),
        "restart": (0.5, lambda: server.start(*command)),
    }
    screen, answers = page.evaluate(SCREEN), {}
    for step in range(MORE_STEPS if seed else STEPS):
        [kind] = rng.choices(list(steps), [weight for weight, _ in steps.values()])
        is_down = kind not in ("reload", "restart") and step % DOWN_EVERY == DOWN_EVERY - 1
        if is_down:
            server.stop()
        steps[kind][1]()
        rater.pause()
        if is_down:
            server.start(*command)

        before, earlier = screen, answers
        screen, answers = page.evaluate(SCREEN), on_disk(texts_by_id, is_pair)
        check_screen(screen, answers)
        row = row_of(before)
        assert {text for text in answers if answers[text] != earlier.get(text)} <= {row}
        if kind == "move" and row in earlier and row != row_of(screen):
            labels, note, skip = answers[row]
            assert note == before["note"][0]
            assert skip or all(
                shown in (None, saved) for (shown, _), saved in zip(before["labels"], labels, strict=True)
            )

    # A new tab has no drafts, and must show the whole file.
    page.evaluate("sessionStorage.clear()")
    rater.reload()
    rater.press("Enter")
    answers, seen = on_disk(texts_by_id, is_pair), set()
    while page.is_enabled("#back"):
        rater.press("ArrowLeft")
        screen = page.evaluate(SCREEN)
        check_screen(screen, answers)
        assert screen["status"].startswith("Your row") and answers[row_of(screen)][2] in screen["status"]
        seen.add(row_of(screen))
    assert seen == set(answers) and len(seen) > 1
