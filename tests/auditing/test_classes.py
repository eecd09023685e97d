"""An audit of classes, from Python and from the command line."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasClassifier, InputError, audit, audit_criteria, draw_labels
from ddbias_llm.report.latex import PaperTable
from tests.allowed_warnings import allowing
from tests.browser import HOSTILE, spilling

CLASSES = ["other", "bug", "billing_issue"]
FLAG = ["--classes", ",".join(CLASSES)]
FIXTURES = Path(__file__).parents[1] / "fixtures" / "classes-1"
OF_NUMBERS = re.compile(r"\b(mean|lenient|harsh|generous|offset)", re.IGNORECASE)

pytestmark = allowing("far text")


def make_sheet(classes=CLASSES, rows=400):
    """The second system has more of the second class, which the judge often takes for the first."""
    rng = np.random.default_rng(0)
    systems = np.arange(rows) % 2
    truth = np.where(rng.random(rows) < 0.1 + 0.5 * systems, 1, rng.choice([0, 2], rows))
    answers = np.where((truth == 1) & (rng.random(rows) < 0.5), 0, truth)
    names = np.array(classes, dtype=object)
    columns = {"system": np.array(["old", "new"])[systems], "region": rng.choice(["north", "south"], rows)}
    sheet = pd.DataFrame(
        {"text": [f"Ticket {number:03}" for number in rng.permutation(rows)], "judge": names[answers], **columns}
    )
    return sheet.assign(truth=names[truth], label=np.where(np.arange(rows) < 120, names[truth], None))


SHEET = make_sheet()
UNLABELLED = SHEET.drop(columns="label")


def filled(todo):
    return todo.assign(label=todo["text"].map(SHEET.set_index("text")["truth"]))


@pytest.fixture(scope="module")
def result():
    return audit(SHEET, classes=CLASSES, by="region")


def test_the_shares_are_corrected_and_add_up(result):
    shares, truth = result.shares, SHEET.groupby("system")["truth"].value_counts(normalize=True)
    assert shares.index.names == ["system", "class"]
    assert shares["share"].groupby("system").sum().tolist() == pytest.approx([1, 1])
    bugs = shares.loc["new", "bug"]
    assert bugs["judge"] < bugs["lower"] < truth["new", "bug"] < bugs["upper"]
    assert result.slices["labelled"].groupby(["system", "class"]).sum().equals(shares["labelled"].sort_index())
    assert result.confusion.loc["other", "bug"] == len(SHEET.query("judge == 'other' and label == 'bug'"))
    assert result.scorecard.loc["bug", "precision"] == 1


def test_only_real_differences_are_named(result):
    differences = result.differences.set_index(["between", "class"]).sort_index()
    (bugs,) = differences.loc[[("systems", "bug")]].itertuples()
    assert (bugs.a, bugs.b) == ("old", "new") and bugs.lower < -0.5 < bugs.upper < 0
    assert set(differences.loc["slices", "within"]) == {"old", "new"}
    assert re.match(r"The systems differ: bug is \d+ points .* more common in new than in old", result.summary[0])
    assert "do not show" in result.summary[1]
    assert "other too often, and bug too seldom" in result.summary[2]


def test_no_output_treats_classes_as_numbers(result, tmp_path):
    result.save_report(tmp_path / "page.html")
    page, as_json = (tmp_path / "page.html").read_text(), json.dumps(result.to_dict(), allow_nan=False)
    for text in (str(result), result.to_markdown(), page, as_json):
        assert "billing" in text and not OF_NUMBERS.search(text)


def test_the_order_of_the_classes_changes_nothing(result):
    assert str(audit(SHEET, classes=CLASSES[::-1], by="region")) == str(result)


def test_regression_finds_the_system_and_refuses_what_it_cannot_do(result):
    table = result.regress(["system", "region"], of="Bug")
    assert table.loc["system: old", "lower"] < np.log(0.1 / 0.9 / 1.5) < table.loc["system: old", "upper"]
    assert table.loc["system: old", "p_value"] < 0.001 < 0.1 < table.loc["region: south", "p_value"]
    assert -0.7 < result.regress("system", of="bug", link="identity").loc["system: old", "coefficient"] < -0.3
    for arguments, words in [({}, "Name the class"), ({"of": "bugs"}, "nearest is 'bug'")]:
        with pytest.raises(InputError, match=words):
            result.regress("system", **arguments)


def test_two_valued_labels_of_an_ordinary_audit_get_log_odds():
    sheet = SHEET.assign(judge=1.0 * (SHEET["judge"] == "bug"), label=SHEET["label"].dropna().eq("bug") * 1.0)
    slope = audit(sheet, scale=(0, 1)).regress("system", link="logit").loc["system: old"]
    assert slope["lower"] < np.log(0.1 / 0.9 / 1.5) < slope["upper"] < 0 < slope["standard_error"]
    with pytest.raises(InputError, match="two-valued"):
        audit(sheet.assign(label=sheet["label"] / 2), scale=(0, 1)).regress("system", link="logit")


def test_latex_is_escaped_and_rounded_whatever_the_options(result):
    with pd.option_context("styler.format.precision", 9, "styler.latex.environment", "longtable"):
        latex = result.shares.loc["new"].to_latex()
    assert re.search(r"billing\\_issue & 0\.\d{3} \[0\.\d{3}, 0\.\d{3}\] & 0\.\d{3} & \d+ \\\\", latex)
    table = pd.DataFrame({"coefficient": [-3e-5], "lower": [-np.inf], "upper": [np.inf]}, ["[50%] a&b"])
    assert r"{[}50\%] a\&b & $-$0.000030 [$-\infty$, $\infty$]" in PaperTable(table.rename_axis("term")).to_latex()
    assert r"billing\_issue" in result.confusion.to_latex(position="h")


def test_a_sheet_without_systems_or_texts_and_with_codes(ddbias, tmp_path):
    make_sheet(["01", "1.10", "1.1"])[["judge", "label"]].to_csv(tmp_path / "sheet.csv", index=False)
    status, printed, _ = ddbias("audit", tmp_path / "sheet.csv", "--no-text", "--classes", "01,1.10,1.1")
    assert not status and "system" not in printed and re.search(r"^1\.10 +3\d% \(", printed, re.MULTILINE)


def test_whole_numbers_and_probabilities_are_classes_too():
    sheet = make_sheet([10, 2, 3])
    result = audit(sheet, classes=[10, 2, 3], system="")
    assert result.shares.loc["all"].index.tolist() == [2, 3, 10] and result.scorecard.loc[3, "recall"] == 1
    probabilities = 0.1 + 0.7 * pd.get_dummies(SHEET["judge"])
    result = audit(SHEET.join(probabilities), classes=CLASSES, score=CLASSES)
    assert result.confusion.loc["other", "bug"] == len(SHEET.query("judge == 'other' and label == 'bug'"))


def test_unreadable_probabilities_are_reported_once():
    probabilities = (0.1 + 0.7 * pd.get_dummies(SHEET["judge"])).copy()
    probabilities.loc[SHEET["label"].first_valid_index()] = 70
    with pytest.warns(UserWarning) as given:
        audit(SHEET.join(probabilities), classes=CLASSES, score=CLASSES)
    assert sum("probabilities cannot be read" in str(one.message) for one in given) == 1


def test_unread_answers_and_unseen_classes_are_noted_and_counted():
    sheet = SHEET.assign(judge=SHEET["judge"].mask(SHEET["truth"] == "billing_issue", "Sorry."))
    with pytest.warns(UserWarning):
        result = audit(sheet, classes=[*CLASSES, "praise"], system="")
    shares, unread = result.shares.loc["all"], (sheet["judge"] == "Sorry.").mean()
    assert shares.loc["billing_issue", "lower"] < unread < shares.loc["billing_issue", "upper"]
    assert shares.loc["praise", "lower"] == 0 < shares.loc["praise", "upper"] < 0.05
    assert "no labels of praise" in result.notes[0] and "no answer" in result.notes[1]
    with pytest.raises(InputError, match="None of the 120 labels"):
        result.regress("region", of="praise")


def test_labels_picked_by_length_or_answer_stand_for_their_like():
    long_first = SHEET.assign(text=SHEET["text"] + np.where(SHEET["label"].notna(), " and more", ""))
    with pytest.warns(UserWarning, match="not drawn at random"):
        assert (audit(long_first, classes=CLASSES).shares.eval("upper - lower") > 0.6).all()
    picked = SHEET.groupby("judge").head(30).index.union(SHEET.query("judge == 'bug'").index)
    with pytest.warns(UserWarning, match="not drawn at random"):
        result = audit(UNLABELLED.assign(label=SHEET["truth"][picked]), classes=CLASSES, system="")
    assert result.judges["accuracy"].iloc[0] == pytest.approx((SHEET["judge"] == SHEET["truth"]).mean(), abs=0.06)


def test_raters_vote_and_are_never_averaged():
    first, last = (SHEET["label"].mask(SHEET["label"].notna(), name) for name in ("billing_issue", "other"))
    with pytest.warns(UserWarning, match="no labels of bug"):
        result = audit(SHEET.assign(a=first, b=last), classes=CLASSES, label=["a", "b"])
    assert "agree 0% of the time" in result.summary[-1] and "120 ties" in result.summary[-1]
    result = audit(SHEET.assign(a=first, b=SHEET["label"]), classes=CLASSES, label=["a", "b", "label"])
    assert result.confusion.sum().to_dict() == SHEET["label"].value_counts().to_dict()


def test_a_blind_sheet_goes_round_and_remembers_its_classes(ddbias, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    UNLABELLED.to_csv("sheet.csv", index=False)
    advice = ddbias("label", "sheet.csv", *FLAG, "--output", "todo.csv")[2]
    todo = filled(pd.read_csv("todo.csv"))
    todo.assign(label=todo["label"].str.upper()).to_csv("todo.csv", index=False)
    command = shlex.split(advice.splitlines()[-1])[1:]
    assert json.loads(ddbias(*command, "--json", "--output", "rows.csv", "--save", "fit")[1])["labels"] == 60
    rows = pd.read_csv("rows.csv").dropna(subset="label")
    assert len(rows) == 60 and (rows["label"] == rows["truth"]).all()
    assert DDbiasClassifier.load("fit").classes_.tolist() == sorted(CLASSES)
    assert "--classes billing_issue,bug,other" in ddbias("audit", "sheet.csv", "--labels", "todo.csv")[2]


def test_a_label_that_is_no_class_is_refused_with_its_row():
    todo = filled(draw_labels(UNLABELLED, 20, classes=CLASSES))
    todo.loc[3, "label"] = "bugs"
    with pytest.raises(InputError, match=r"labels\[0\].*'bugs' in row 3.*nearest is 'bug'"):
        audit(UNLABELLED, labels=todo, classes=CLASSES)


@pytest.mark.parametrize("name", ["filled.xlsx", "labels.jsonl"])
def test_stored_labels_of_classes_find_their_rows(name):
    rows = audit(FIXTURES / "sheet.csv", labels=FIXTURES / name, classes=CLASSES).rows.dropna(subset="label")
    assert len(rows) == 20 and (rows["label"] == rows["truth"]).all()
    with pytest.raises(InputError, match="asked for classes"):
        audit(FIXTURES / "sheet.csv", labels=FIXTURES / name, scale=(0, 2))


@pytest.mark.parametrize(
    ("sheet", "command"),
    [
        (SHEET, ["audit"]),
        (SHEET, ["label", "--output", "todo.csv"]),
        (UNLABELLED, ["label", "--page", "--port", 0, "--output", "labels.jsonl"]),
        (SHEET, ["compare", "--baseline", "old", "--candidate", "new"]),
        (SHEET, ["compare", "--baseline", "old", "--candidate", "new", *FLAG]),
    ],
)
def test_words_without_an_order_lead_to_classes(ddbias, tmp_path, monkeypatch, sheet, command):
    monkeypatch.chdir(tmp_path)
    sheet.to_csv("sheet.csv", index=False)
    errors = ddbias(*command, "sheet.csv")[2]
    assert "--classes" in errors and "choices" not in errors


@pytest.mark.filterwarnings("ignore:The choices count")
def test_the_order_of_three_choices_is_stated(tmp_path):
    result, order = audit(SHEET, choices=CLASSES), "other < bug < billing_issue"
    result.save_report(tmp_path / "page.html")
    assert order in " ".join(str(result).split()) and order in result.to_dict()["order"]
    assert order in str(result.compare("old", "new")) and "other &lt; bug" in (tmp_path / "page.html").read_text()


def test_classes_take_no_scale_pairs_or_criteria():
    for arguments, words in [({"scale": (1, 5)}, "no order"), ({"text": ("text", "region")}, "one text")]:
        with pytest.raises(InputError, match=words):
            audit(SHEET, classes=CLASSES, **arguments)
    with pytest.raises(InputError, match="one question"):
        audit_criteria(SHEET, {"topic": ("judge", "label")}, classes=CLASSES)


@pytest.mark.filterwarnings("ignore:There are no labels of")
@pytest.mark.parametrize("further", [0, pytest.param(20, marks=pytest.mark.slow)])
def test_the_page_keeps_names_as_text_and_fits_a_phone(page, tmp_path, further):
    names = [HOSTILE[:90], "bug", "w" * 90]
    result = audit(make_sheet(names), classes=[*names, *(f"topic {number}" for number in range(further))], by="region")
    result.save_report(tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    assert spilling(page) == [] and not page.locator("script, img").count()
    assert page.locator("table.confusion").count() == (not further)
