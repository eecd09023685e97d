import html
import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from ddbias_llm import InputError, audit, audit_criteria, draw_labels
from ddbias_llm.labels.criteria import as_criteria, flag_values, parse_criteria, warn_of_mixed_criteria
from tests.allowed_warnings import allowing
from tests.auditing.sheets import OPTIONS

pytestmark = allowing("far text")

LABELLED = 30
QUALITY = {"tone": {"a": 2.2, "b": 3.0, "c": 3.8}, "depth": {"a": 3.8, "b": 3.0, "c": 2.2}}
# The score of `tone` has the criterion's own name, which is also the header of its labels in a blind sheet.
CRITERIA = {"tone": ("tone", "label_tone"), "depth": ("judge_depth", "label_depth")}
FLAGS = ["--scale", 1, 5, "--system-column", "system"]
FLAGS += ["--criterion", "tone=tone:label_tone", "--criterion", "depth=judge_depth:label_depth"]


def fully_labelled(rows=150):
    """The criteria rank the systems in opposite orders, and the judge is half a point too generous on both."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"text": [f"answer {row:03}" for row in range(rows)], "system": np.resize(list("abc"), rows)})
    for name, (score, label) in CRITERIA.items():
        table[label] = (table["system"].map(QUALITY[name]) + rng.normal(0, 0.5, rows)).clip(1, 5).round(1)
        table[score] = (table[label] + 0.5 + rng.normal(0, 0.3, rows)).clip(1, 5).round(1)
    return table


TRUTH = fully_labelled()
UNLABELLED = TRUTH.drop(columns=["label_tone", "label_depth"])


def partly_labelled(count=LABELLED):
    return UNLABELLED.join(TRUTH[["label_tone", "label_depth"]].head(count))


def filled_in(todo, names=CRITERIA):
    truth = TRUTH.set_index("text").loc[todo["text"]]
    return todo.assign(**{name: truth[f"label_{name}"].to_numpy() for name in names})


@pytest.fixture(scope="module")
def joint():
    return audit_criteria(partly_labelled(), CRITERIA, **OPTIONS)


def test_each_criterion_has_its_own_means(joint):
    assert isinstance(joint, Mapping) and list(joint) == ["tone", "depth"]
    assert joint.means.index.names == ["criterion", "system"]
    for name in CRITERIA:
        truth = TRUTH.groupby("system")[f"label_{name}"].mean().sort_values(ascending=False)
        assert joint.means.loc[name, "mean"].to_dict() == pytest.approx(truth.to_dict(), abs=0.15)
        assert list(joint[name].means.index) == list(truth.index)


def test_the_printed_grid_and_the_json_hold_the_means(joint):
    header, *lines = str(joint).split("\n\n")[0].splitlines()[1:]
    assert header.split() == ["tone", "depth"]
    for line in lines:
        system, *figures = re.findall(r"^\w|\d\.\d\d", line)
        expected = joint.means.xs(system, level="system")[["mean", "lower", "upper"]].to_numpy().ravel()
        assert list(map(float, figures)) == pytest.approx(expected, abs=0.006)
    record = json.loads(json.dumps(joint.to_dict(), allow_nan=False))
    assert len(lines) == 3 and record["criteria"]["depth"] == joint["depth"].to_dict()
    assert [row["criterion"] for row in record["means"]] == ["tone"] * 3 + ["depth"] * 3


def test_another_criterions_scores_narrow_the_means_without_being_a_judge():
    rng = np.random.default_rng(1)
    sheet = partly_labelled().assign(judge_depth=TRUTH["label_tone"], tone=rng.uniform(1, 5, len(TRUTH)))
    sheet["label_depth"] = sheet["label_tone"]
    together = audit_criteria(sheet, CRITERIA, **OPTIONS, over="sheet")["tone"]
    alone = audit(sheet, score="tone", label="label_tone", **OPTIONS, over="sheet")
    widths = [(one.means["upper"] - one.means["lower"]).mean() for one in (together, alone)]
    assert widths[0] < 0.8 * widths[1]
    pd.testing.assert_frame_equal(together.rows, alone.rows)
    assert "depth" not in json.dumps(together.to_dict())


def test_warnings_come_once_and_no_other_criterion_stands_in():
    sheet = partly_labelled(12)
    sheet.loc[100, "judge_depth"] = np.nan
    with pytest.warns(UserWarning) as caught:
        result = audit_criteria(sheet, CRITERIA, **OPTIONS)
    for messages in ([str(warning.message) for warning in caught], result.notes):
        assert [message[:24] for message in messages if "only 12 labels" in message] == ["There are only 12 labels"]
        assert [message[:10] for message in messages if "no score that" in message] == ["For depth:"]
    assert result.rows.loc[100, ["tone_prediction", "depth_prediction"]].isna().tolist() == [False, True]


def test_a_criterion_may_have_several_judges_and_raters_and_slices():
    sheet = partly_labelled().assign(other=TRUTH["label_tone"], half=np.arange(len(TRUTH)) % 2)
    sheet["bob"] = (sheet["label_tone"] + 0.2).clip(1, 5)
    criteria = {"tone": (["tone", "other"], ["label_tone", "bob"])}
    result = audit_criteria(sheet, criteria, **OPTIONS, by="half")
    assert list(result["tone"].raters.index) == ["label_tone", "bob"] and len(result["tone"].slices) == 6
    assert list(result["tone"].scorecard.index) == ["tone", "other", "corrected"]


def test_each_person_may_fill_in_one_criterion():
    todo = draw_labels(UNLABELLED, LABELLED, system="system", criteria=CRITERIA)
    assert list(todo) == ["id", "text", "tone", "depth", "notes", "draw"]
    rounds = [filled_in(todo, ["depth"]), filled_in(todo, ["tone"])]
    rows = audit_criteria(UNLABELLED, CRITERIA, **OPTIONS, labels=rounds).rows
    labels = ["label_tone", "label_depth"]
    pd.testing.assert_frame_equal(rows[labels].dropna(), TRUTH.loc[TRUTH["text"].isin(todo["text"]), labels])

    def left(filled):
        return len(
            draw_labels(UNLABELLED, len(TRUTH) - LABELLED, criteria=CRITERIA, labels=filled).merge(
                todo, "inner", "text"
            )
        )

    assert left(rounds) == 0 < left(rounds[:1])


def test_from_the_draw_to_the_next_round(ddbias, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    UNLABELLED.to_csv("sheet.csv", index=False)
    draw = ["label", "sheet.csv", "-k", 30, "--output", "todo.xlsx", *FLAGS]
    assert ddbias(*draw)[0] == 0
    status, _, advice = ddbias(*draw)  # An untouched sheet may be replaced.
    [drop_down] = openpyxl.load_workbook("todo.xlsx").active.data_validations.dataValidation
    assert status == 0 and str(drop_down.sqref) == "C2:C31 D2:D31" and drop_down.formula1 == '"1,2,3,4,5"'

    todo = pd.read_excel("todo.xlsx")
    filled_in(todo, ["depth"]).to_excel("todo.xlsx", index=False)
    assert "has been filled in" in ddbias(*draw)[2]
    filled_in(todo).to_excel("todo.xlsx", index=False)
    arguments = shlex.split(advice.splitlines()[-1])[1:]
    status, printed, _ = ddbias(*arguments, "--json", "--report", "report.html", "--output", "out.csv")
    assert status == 0 and [row["system"] for row in json.loads(printed)["means"]] == list("cbaabc")
    assert pd.read_csv("out.csv")[["label_depth", "tone_prediction"]].count().tolist() == [30, len(TRUTH)]

    command = re.search(r"<pre[^>]*>(.*?)</pre>", Path("report.html").read_text(encoding="utf-8"), re.S)[1]
    assert ddbias(*shlex.split(html.unescape(re.sub(r"<[^>]*>", "", command)))[1:])[0] == 0
    later = pd.read_excel("todo-2.xlsx")
    assert list(later) == list(todo) and len(later) and not set(later["text"]) & set(todo["text"])


def test_a_released_blind_sheet_still_finds_its_rows_and_criteria():
    folder = Path(__file__).parents[1] / "fixtures" / "criteria-1"
    rows = audit_criteria(folder / "sheet.csv", CRITERIA, **OPTIONS, labels=folder / "filled.xlsx").rows.set_index(
        "text"
    )
    filled = pd.read_excel(folder / "filled.xlsx", index_col="text")
    assert (
        rows.loc[filled.index, ["label_tone", "label_depth"]].values.tolist() == filled[list(CRITERIA)].values.tolist()
    )


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("audit", ["--score-column", "tone"], "leave out --score-column"),
        ("audit", ["--save", "fit"], "--save takes one fit"),
        ("audit", ["--new", "later.csv"], "--new takes one fit"),
        ("audit", ["--criterion", "wit=judge_wit"], "takes NAME=SCORE:LABEL"),
        ("label", ["--label-column", "ann"], "leave out label"),
    ],
)
def test_flags_that_cannot_go_with_criteria(ddbias, tmp_path, command, flags, message):
    partly_labelled().assign(ann=None).to_csv(tmp_path / "sheet.csv", index=False)
    status, _, error = ddbias(command, tmp_path / "sheet.csv", *FLAGS, *flags)
    assert status and message in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"criteria": {}}, "criteria takes names with their columns"),
        ({"criteria": {"tone": "tone"}}, "'tone' takes two columns"),
        ({"criteria": {"tone": ("tone", [])}}, "'tone' takes two columns"),
        ({"criteria": {"notes": CRITERIA["tone"]}}, "cannot be called 'notes'"),
        ({"criteria": CRITERIA | {"wit": ("tone", "label_tone")}}, "two have 'label_tone'"),
        ({"criteria": CRITERIA | {"wit": ("label_tone", "label_wit")}}, "a label and a score too"),
        ({"criteria": CRITERIA | {"wit": ("judge_wit", "label_wit")}}, "no columns named 'judge_wit'"),
        ({"criteria": CRITERIA, "score": "tone"}, "takes no score"),
        ({"criteria": CRITERIA, "labels": draw_labels(TRUTH, 5).assign(label=3)}, "no labels in any of the columns"),
        (
            {"criteria": CRITERIA, "labels": draw_labels(UNLABELLED, 5, criteria=CRITERIA).assign(tone=9)},
            "For the criterion 'tone': .* is 9, outside the range",
        ),
    ],
)
def test_mistakes_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        audit_criteria(partly_labelled(), **arguments, **OPTIONS)


def test_the_flag_can_name_any_columns():
    criteria = as_criteria({"a=b": (["judge: x", "y"], "label=1"), "c": ("s", ["ann", "bob", "cy"])})
    assert parse_criteria(flag_values(criteria)) == criteria


def test_a_plain_audit_warns_of_criteria_as_raters():
    with pytest.warns(UserWarning) as caught:
        audit(partly_labelled(), score="judge_depth", label=["label_tone", "label_depth"], **OPTIONS)
    assert re.search(r"\['label_tone', 'label_depth'\] look like criteria.*--criterion", str(caught[0].message))


def test_a_plain_audit_asks_about_a_criterion_that_was_added_to_a_blind_sheet():
    filled = draw_labels(UNLABELLED, 20).assign(label=3, Fluency=4)
    with pytest.raises(InputError, match=r"\['Fluency'\] could hold labels too.*--criterion"):
        audit(UNLABELLED, score="tone", labels=filled, **OPTIONS)


@pytest.mark.parametrize(
    "headers",
    [["coherence", "fluency"], ["rater_1_empathy", "rater_1_surprise"], ["humanWit", "humanPlot"], ["label", "tone"]],
)
def test_headers_of_criteria(headers):
    with pytest.warns(UserWarning, match="--criterion"):
        warn_of_mixed_criteria(headers, ["judge_wit", "plot score", *headers])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "headers",
    [
        ["rater_1_empathy", "rater_2_empathy", "rater_3_empathy"],
        ["label", "bob_empathy"],
        ["label_1", "label_2"],
        ["label_a", "label_b"],
        ["ann", "bob", "Tony"],
        ["score_ann", "score_bob"],
        ["empathy"],
    ],
)
def test_headers_of_raters(headers):
    warn_of_mixed_criteria(headers, ["judge_1", "judge_2", "judge_a", "judge_b", "judge_empathy", *headers])
