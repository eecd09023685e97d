import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import draw_labels
from ddbias_llm.labels.filled import Entry

ROOT = Path(__file__).parents[2]
LOGS = ROOT / "tests" / "fixtures" / "logs"
QUESTIONS = 90
PAIR = ("--baseline", "v1", "--candidate", "v2")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def answers(name, quality, seed, like=None, kept=()):
    """Each text ends in its true label. To the `kept` questions it gives the answers of the one that it is `like`."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(quality, 0.4, QUESTIONS).clip(1, 5).round(1)
    texts = pd.Series([f"Answer {seed}.{question} is worth {label}" for question, label in enumerate(truth)])
    if like is not None:
        texts[list(kept)] = like["text"][list(kept)]
    return pd.DataFrame({"context": [f"Question {n}?" for n in range(QUESTIONS)], "system": name, "text": texts})


def truth_of(rows):
    return rows["text"].str.split().str[-1].astype(float)


def week(path, *systems, seed=0):
    """Write a sheet with its own scores, order of rows and numbers of groups."""
    rng = np.random.default_rng(seed)
    rows = pd.concat(systems, ignore_index=True).sample(frac=1, random_state=seed)
    rows["group"] = pd.factorize(rows["context"])[0]
    rows["judge"] = (truth_of(rows) + rng.normal(0, 0.3, len(rows))).clip(1, 5).round(2)
    rows.to_csv(path, index=False)
    return rows


def labelled(path, sheet, k, **options):
    rows = draw_labels(sheet, k, system="system", **options)
    rows = rows.assign(label=truth_of(rows))
    rows.to_csv(path, index=False)
    return rows


def fill(path, offset=0):
    is_workbook = str(path).endswith(".xlsx")
    rows = (pd.read_excel if is_workbook else pd.read_csv)(path)
    rows["label"] = (truth_of(rows) + offset).clip(1, 5)
    (rows.to_excel if is_workbook else rows.to_csv)(path, index=False)
    return rows


@pytest.fixture
def compare(ddbias):
    def call(*arguments):
        status, out, err = ddbias("compare", *arguments, "--scale", 1, 5, "--json")
        assert status != 2, err
        return json.loads(out)

    return call


def has_estimate(result):
    return "The difference is" in result["sentence"]


@pytest.mark.parametrize(("quality", "status"), [(3.6, 0), (2.4, 1)])
def test_the_printed_commands_lead_from_no_labels_to_a_decision(ddbias, quality, status):
    old = answers("v1", 3, 1)
    sheet = week("my week.csv", old, answers("v2", quality, 2, old, range(30)))
    now, out, err = ddbias("compare", "my week.csv", *PAIR, "--margin", 0.2, "--scale", 1, 5)
    assert now == 3 and f"The judge alone suggests a {'fail' if status else 'pass'}" in out
    needed, rounds = int(re.search(r"About (\d+) more", out)[1]), []
    while now == 3 and len(rounds) < 6:
        if written := re.search(r"Wrote \d+ rows to (\S+)\.", err):
            rounds.append(fill(written[1]))
        now, out, err = ddbias(*shlex.split(err.splitlines()[-1])[1:])
    assert now == status and len(rounds[0]) == needed and " ".join(rounds[0]) == "id context text label notes draw"
    texts = pd.concat(rounds)["text"]
    assert texts.is_unique and (sheet["text"].value_counts()[texts] == 1).all()


def test_three_weeks(compare):
    v1 = answers("v1", 2.5, 1)
    v2 = answers("v2", 3, 2)
    v3 = answers("v3", 3.8, 3, v1, range(20))
    v4 = answers("v4", 2.5, 4, v3, range(40))
    week("1.csv", v1, v2)
    compare("1.csv", *PAIR, "--todo", "a.csv", "-k", 60)
    first = fill("a.csv")
    assert compare("1.csv", *PAIR, "--labels", "a.csv")["decision"] == "pass"

    # v1 is gone. Its labels count where v3 went back to its answers, but do not stand for the rest of v3's.
    week("2.csv", v2, v3, seed=2)
    second_week = ("2.csv", "--baseline", "v2", "--candidate", "v3", "--labels", "a.csv")
    result = compare(*second_week, "--todo", "b.csv", "-k", 20)
    of_v2, inherited = first["text"].isin(v2["text"]).sum(), first["text"].isin(v3["text"]).sum()
    assert inherited >= 3 and result["labelled"] == of_v2 + inherited and result["decision"] == "undecided"
    assert f"{60 - of_v2 - inherited} labels are of systems that are not in these files" in " ".join(result["notes"])
    second = fill("b.csv")
    assert second["text"].isin(v3["text"]).sum() == 10 and not second["text"].isin(first["text"]).any()
    assert compare(*second_week, "--labels", "b.csv")["decision"] == "pass"

    # v3 has a new name, and the first week's sheet is given too.
    week("3.csv", v3.assign(system="in use"), v4, seed=3)
    third_week = shlex.split("1.csv 3.csv --baseline 'in use' --candidate v4 --labels a.csv --labels b.csv")
    result = compare(*third_week, "--todo", "c.csv", "-k", 20)
    assert result["differing"] == 100 and result["labelled"] == second["text"].isin(v3["text"][40:]).sum() > 3
    fill("c.csv")
    assert compare(*third_week, "--labels", "c.csv")["decision"] == "fail"


@pytest.mark.parametrize(("broken", "decision"), [(1, "pass"), (60, "undecided")])
def test_a_first_pushs_labels_do_not_stand_for_what_a_second_push_changes(compare, broken, decision):
    main = answers("v1", 3.5, 1)
    first = answers("v2", 4.8, 2, main, range(20, QUESTIONS))
    week("judged.csv", main, first)
    compare("judged.csv", *PAIR, "--todo", "todo.csv", "-k", 40)
    fill("todo.csv")
    assert compare("judged.csv", *PAIR, "--labels", "todo.csv")["decision"] == "pass"
    week("judged.csv", main, answers("v2", 1, 3, first, range(QUESTIONS - broken)))
    assert compare("judged.csv", *PAIR, "--labels", "todo.csv")["decision"] == decision


def test_labels_of_last_weeks_hard_questions_do_not_stand_for_the_baselines_easy_ones(compare):
    easy = answers("v0", 4.5, 1)
    baseline = answers("v1", 2, 2, easy, range(30, QUESTIONS))
    week("1.csv", easy, baseline)
    compare("1.csv", "--baseline", "v0", "--candidate", "v1", "--todo", "old.csv", "-k", 60)
    fill("old.csv")
    week("2.csv", baseline, answers("v2", 3, 3)).assign(judge=3).to_csv("2.csv", index=False)
    compare("2.csv", *PAIR, "--labels", "old.csv", "--todo", "new.csv", "-k", 40)
    fill("new.csv")
    result = compare("2.csv", *PAIR, "--labels", "old.csv", "--labels", "new.csv")
    assert result["decision"] != "pass" and result["difference"] < -0.3


def test_a_lenient_rater_of_this_week_does_not_pass_a_worse_candidate(compare):
    baseline = answers("v1", 3.3, 1)
    week("1.csv", answers("v0", 3, 2), baseline)
    compare("1.csv", "--baseline", "v0", "--candidate", "v1", "--todo", "strict.csv", "-k", 2 * QUESTIONS)
    fill("strict.csv", offset=-0.5)
    week("2.csv", baseline, answers("v2", 2.9, 3))
    compare("2.csv", *PAIR, "--labels", "strict.csv", "--todo", "lenient.csv", "-k", 40)
    assert fill("lenient.csv", offset=0.5)["text"].isin(baseline["text"]).sum() == 20
    result = compare("2.csv", *PAIR, "--labels", "strict.csv", "--labels", "lenient.csv")
    assert result["decision"] == "fail" and result["difference"] == pytest.approx(-0.4, abs=0.15)


def test_labels_without_a_record_count_for_their_own_answers_in_a_decision(compare):
    sheet = week("1.csv", answers("v1", 3, 1), answers("v2", 4, 2))
    rows = labelled("labels.csv", sheet, 40)
    assert compare("1.csv", *PAIR, "--labels", "labels.csv")["decision"] == "pass"
    rows.drop(columns="draw").to_csv("labels.csv", index=False)
    result = compare("1.csv", *PAIR, "--labels", "labels.csv")
    assert (result["decision"], result["labelled"]) == ("undecided", 40)
    assert f"About {result['labels_needed']} more labels" in result["sentence"]


def test_an_answer_that_a_new_judge_rescored_is_one_row_whatever_the_files_order(compare):
    baseline = answers("v1", 3, 1)
    earlier = week("z.csv", answers("v0", 3, 2), baseline)
    earlier.assign(judge=np.random.default_rng(0).uniform(1, 5, len(earlier))).to_csv("z.csv", index=False)
    week("a.csv", baseline[:80], answers("v2", 3.5, 3, baseline, range(30))[:80], seed=2)
    alone, result = compare("a.csv", *PAIR), compare("z.csv", "a.csv", *PAIR, "--todo", "todo.csv", "-k", 100)
    assert result == compare("a.csv", "z.csv", *PAIR) and fill("todo.csv")["text"].is_unique
    assert (result["differing"], result["judge_difference"]) == (100, pytest.approx(alone["judge_difference"]))
    assert result["notes"] == [
        "80 answers are in several files with different scores. Each counts once, with its score in a.csv."
    ]


def test_a_raters_later_label_counts_after_new_scores_in_a_decision_and_an_audit(ddbias, compare):
    old, new, lines = answers("v1", 3, 1)[:10], answers("v2", 3, 2)[:10], []
    for day, label in [(2, 1), (1, 5)]:
        for row in draw_labels(week("1.csv", old, new, seed=day), 20).itertuples():
            labels = {"label": label if row.text.startswith("Answer 2") else 3}
            lines.append(Entry(row.id, "first", datetime(2026, 1, day, tzinfo=UTC), labels, draw=row.draw).as_json())
    Path("labels.jsonl").write_text("\n".join(lines))
    assert compare("1.csv", *PAIR, "--labels", "labels.jsonl")["difference"] == pytest.approx(-2)
    audited = json.loads(ddbias("audit", "1.csv", "--scale", 1, 5, "--labels", "labels.jsonl", "--json")[1])
    assert {row["system"]: round(row["mean"]) for row in audited["means"]} == {"v1": 3, "v2": 1}


def test_one_name_in_two_unicode_forms_is_one_system(compare):
    composed, decomposed = "caf\u00e9", "cafe\u0301"
    candidate = answers(composed, 3, 2)
    week("1.csv", answers("v1", 3, 1), candidate[:40], candidate[40:].assign(system=decomposed))
    result = compare("1.csv", "--baseline", "v1", "--candidate", decomposed)
    assert (result["differing"], result["notes"]) == (2 * QUESTIONS, [])


def test_renamed_systems_and_dropped_questions_keep_their_labels(compare):
    old, new = answers("a", 3, 1), answers("b", 4, 2)
    rows = labelled("labels.csv", week("1.csv", old, new), 40)
    week("2.csv", old[:70].assign(system="v1"), new[:70].assign(system="v2"), seed=2)
    result = compare("2.csv", *PAIR, "--labels", "labels.csv")
    assert result["decision"] == "pass" and result["labelled"] == rows["context"].isin(old["context"][:70]).sum() < 40


def test_a_name_whose_answers_have_changed_is_another_system(compare):
    """The candidate keeps its good answers and spoils the others, which last week's labels cannot show."""
    old, good = answers("v1", 3, 1), answers("v2", 4, 2)
    labelled("labels.csv", week("1.csv", old, good), 40)
    week("2.csv", old, answers("v2", 1.2, 3, good, range(45)))
    result = compare("2.csv", *PAIR, "--labels", "labels.csv")
    assert result["labelled"] > 23 and not has_estimate(result)

    # In the page's file the later labels are this week's, wherever a merge has put their lines.
    compare("2.csv", *PAIR, "--labels", "labels.csv", "--todo", "more.csv", "-k", 30)
    both = pd.concat([pd.read_csv("labels.csv"), fill("more.csv")])
    entries = [
        Entry(row.id, "first", datetime.fromtimestamp(turn, UTC), {"label": row.label}, draw=row.draw)
        for turn, row in enumerate(both.itertuples())
    ]
    Path("all.jsonl").write_text("".join(f"{entry.as_json()}\n" for entry in reversed(entries)))
    assert has_estimate(compare("2.csv", *PAIR, "--labels", "all.jsonl"))


def test_a_promoted_candidate_takes_its_labels_along(compare):
    promoted = answers("v2", 3, 2)
    labelled("labels.csv", week("1.csv", answers("v1", 3, 1), promoted), 40)
    week("2.csv", promoted.assign(system="v1"), answers("v2", 3, 3, promoted, range(20)))
    compare("2.csv", *PAIR, "--todo", "todo.csv", "-k", 20)
    of_candidate = fill("todo.csv").query("text.str.startswith('Answer 3.')")
    of_candidate.to_csv("todo.csv", index=False)
    assert not has_estimate(compare("2.csv", *PAIR, "--labels", "todo.csv"))
    assert has_estimate(compare("2.csv", *PAIR, "--labels", "labels.csv", "--labels", "todo.csv"))


def test_a_candidate_that_undoes_a_change_is_not_the_system_before_it(compare):
    """It has every answer that was labelled for v0, and bad ones to the questions on which v0 and v1 agreed."""
    before = answers("v0", 4, 1)
    baseline = answers("v1", 3, 2, before, range(30, QUESTIONS))
    week("1.csv", before, baseline)
    compare("1.csv", "--baseline", "v0", "--candidate", "v1", "--todo", "labels.csv", "-k", 20)
    fill("labels.csv")
    week("2.csv", baseline, answers("v2", 1.5, 3, before, range(30)))
    result = compare("2.csv", *PAIR, "--labels", "labels.csv")
    assert result["labelled"] == 20 and not has_estimate(result)


def test_equal_answers_without_a_context_are_not_merged(compare):
    def sheet(path, names, seed):
        rows = pd.DataFrame({"system": names * 20, "text": "Yes, worth 4"})
        rows.assign(judge=np.random.default_rng(seed).uniform(1, 5, 40)).to_csv(path, index=False)

    sheet("1.csv", ["v0", "v1"], 1)
    sheet("2.csv", ["v1", "v2"], 2)
    labelled("labels.csv", "1.csv", 10)
    assert compare("1.csv", "--baseline", "v0", "--candidate", "v1", "--labels", "labels.csv")["labelled"] == 10
    result = compare("2.csv", *PAIR, "--labels", "labels.csv")
    assert (result["differing"], result["labelled"]) == (40, 0)
    assert "5 of the 5 labels found no row" in result["notes"][-2] and "5 labels are of systems" in result["notes"][-1]


def test_two_systems_labels_of_one_answer_may_disagree(compare):
    old = answers("a", 3, 1)
    rows = labelled("labels.csv", week("1.csv", old[:5], old[:5].assign(system="b")), 10)
    rows.assign(label=np.linspace(1, 5, 10)).to_csv("labels.csv", index=False)
    week("2.csv", old.assign(system="v1"), answers("v2", 3, 2))
    assert compare("2.csv", *PAIR, "--labels", "labels.csv")["labelled"] == 5


def test_groups_line_up_across_sheets_that_have_their_own_labels(compare):
    old = answers("v1", 3, 1)
    for number, rows in enumerate([old, answers("v2", 4, 2, old, range(30))], 1):
        rows = week("sheet.csv", rows, seed=number).drop(columns="system")
        rows = rows.assign(label=truth_of(rows).where(rows.index % 3 == 0), who="first")
        rows.to_csv(f"v{number}.csv", index=False, **({"sep": ";", "decimal": ","} if number == 1 else {}))
    result = compare("v1.csv", "v2.csv", *PAIR, "--rater-column", "who")
    assert (result["decision"], result["differing"], result["labelled"]) == ("pass", 120, 40)
    # Without the names, each file's labels may be those of a stricter or a more lenient rater.
    assert compare("v1.csv", "v2.csv", *PAIR)["decision"] == "undecided"


def test_one_name_with_other_answers_in_two_files_is_two_systems(ddbias, compare):
    old = answers("v1", 3, 1)
    week("1.csv", old, answers("v2", 2, 2))
    week("2.csv", old, answers("v2", 4, 3), seed=2)
    status, _, err = ddbias("compare", "1.csv", "2.csv", *PAIR)
    assert status == 2 and "'v2 (1)'" in err and "'v2 (2)'" in err
    assert compare("1.csv", "2.csv", "--baseline", "v1", "--candidate", "v2 (2)")["judge_difference"] > 0.8
    week("0.csv", answers("v2", 5, 4))
    assert compare("1.csv", "0.csv", *PAIR)["judge_difference"] < -0.8


def test_pairs(compare):
    first, second = answers("v1", 3, 1), answers("v2", 3, 2)
    rows = first.assign(rival="v2", other=second["text"], judge=np.tile([4, 5, 5], QUESTIONS // 3))
    rows.to_csv("pairs.csv", index=False)
    flags = shlex.split("pairs.csv --text-column text --text-column other --system-column system --system-column rival")
    compare(*flags, *PAIR, "--todo", "todo.csv", "-k", 20)
    pd.read_csv("todo.csv").assign(label=[1, 2] * 10).to_csv("todo.csv", index=False)
    result = compare(*flags, *PAIR, "--labels", "todo.csv")
    assert (result["decision"], result["labelled"]) == ("fail", 20) and result["judge_difference"] > 0


@pytest.mark.parametrize(
    ("logs", "baseline", "candidate"),
    [
        (["inspect-terse.json", "inspect-wordy.eval"], "mock/terse", "mock/wordy"),
        (["promptfoo.jsonl"], "terse / plain", "mock:wordy / plain"),
        (["deepeval-terse.json", "deepeval-wordy.json"], "terse", "deepeval-wordy"),
    ],
)
def test_logs_need_no_further_flags(ddbias, logs, baseline, candidate):
    command = ["compare", *(LOGS / log for log in logs), "--baseline", baseline, "--candidate", candidate, "--json"]
    status, out, _ = ddbias(*command, "--todo", "todo.csv")
    assert status == 3 and json.loads(out)["margin"] == 0.05
    todo = pd.read_csv("todo.csv").assign(label=1)
    todo.to_csv("todo.csv", index=False)
    assert json.loads(ddbias(*command, "--labels", "todo.csv")[1])["labelled"] == len(todo) > 0
    status, _, err = ddbias(*command, "--metric", "nothing")
    assert status == 2 and "does not name one metric" in err


@pytest.fixture
def undecided():
    week("week.csv", answers("v1", 3, 1), answers("v2", 3, 2))
    return "compare", "week.csv", *PAIR


def test_undecided_may_count_as_either_but_a_decision_stays(ddbias, undecided):
    assert [ddbias(*undecided, "--undecided", word)[0] for word in ("pass", "fail", "maybe")] == [0, 1, 2]
    old = answers("v1", 3, 1)
    week("week.csv", old, old.assign(system="v2"))
    assert ddbias(*undecided, "--undecided", "fail", "--todo", "todo.csv")[0] == 0 and not Path("todo.csv").exists()


def test_a_crash_is_neither_a_pass_nor_a_fail(ddbias, undecided, monkeypatch):
    monkeypatch.setattr("ddbias_llm.auditing.scoring.Judge.evidence", lambda *_: 1 / 0)
    status, _, err = ddbias(*undecided, "--undecided", "pass")
    assert status == 2 and "ZeroDivisionError" in err


def test_mistakes_are_named_and_lose_no_labels(ddbias, undecided):
    ddbias(*undecided, "--todo", "todo.csv", "-k", 4)
    assert "no labels in todo.csv yet" in ddbias(*undecided, "--labels", "todo.csv")[1]
    rows = fill("todo.csv")
    rows.assign(id=["7", *rows["id"][1:]]).to_csv("broken.csv", index=False)
    pd.read_csv("week.csv").eval("judge = judge * 20").to_csv("percent.csv", index=False)
    filled = Path("todo.csv").read_bytes()
    for arguments, said in [
        ((*undecided, "--todo", "todo.csv"), "has been filled in"),
        ((*undecided, "--labels", "todo.csv", "--markdown", "todo.csv"), "is also an input"),
        ((*undecided, "--labels", "broken.csv"), "row 2: '7' is not an id"),
        ((*undecided, "--label-column", "ann"), "no column 'ann'"),
        ((*undecided, "week.csv"), "named twice"),
        ((*undecided, "--metric", "tone"), "name its --score-column"),
        (("compare", "percent.csv", *PAIR, "--margin", 5), "give their --scale"),
    ]:
        status, _, err = ddbias(*arguments)
        assert status == 2 and said in err and "Traceback" not in err, err
    assert Path("todo.csv").read_bytes() == filled


def test_names_stay_text_in_markdown(ddbias):
    name = "<img src=x> | [a](http://example.org) *b* @team #12\n# c"
    week("week.csv", answers("v1", 3, 1), answers(name, 3, 2))
    ddbias("compare", "week.csv", "--baseline", "v1", "--candidate", name, "--markdown", "summary.md")
    heading, sentence, _ = Path("summary.md").read_text().split("\n\n")
    shown = r"\<img src=x\> \| \[a\](http:&#8288;//example.org) \*b\* @&#8288;team \#&#8288;12 \# c"
    assert heading == f"### Undecided: {shown} against v1" and shown in sentence


def test_the_manuals_job_fails_until_its_rows_are_labelled():
    manual = (ROOT / "docs" / "deciding.md").read_text(encoding="utf-8")
    gate, show = map(textwrap.dedent, re.findall(r"run: \|\n((?: {10}.*\n)+)", manual))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "GITHUB_STEP_SUMMARY": "shown.md"}

    def run_job():
        done = subprocess.run(["bash", "-e", "-c", gate], env=environment, capture_output=True)
        subprocess.run(["bash", "-e", "-c", show], env=environment, check=True)
        return done.returncode

    week("judged.csv", answers("main", 3, 1), answers("proposed", 4.2, 2))
    assert run_job() == 3
    fill("todo.xlsx")
    Path("todo.xlsx").rename("labels/first round.xlsx")
    assert run_job() == 0
    assert re.findall("### (\\w+)", Path("shown.md").read_text()) == ["Undecided", "Pass"]
