"""Repeated runs of a judge on one answer."""

import json

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import audit, draw_labels
from ddbias_llm.labels.arguments import as_table
from ddbias_llm.labels.columns import SheetColumns
from ddbias_llm.labels.runs import Runs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

COLUMNS = SheetColumns.of(["text"], ["system"], context="context")


def once():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame([(f"Q{n}", name, f"{name} on {n}") for n in range(20) for name in "ab"])
    return rows.set_axis(["context", "system", "text"], axis=1).assign(judge=rng.integers(2, 5, 40).astype(float))


def rerun(rows):
    """Judge the first ten answers four times more: as before, lower, higher, and without success."""
    again = [rows[:10].assign(judge=scores) for scores in (rows["judge"][:10], -1)]
    apart = np.array([1, 0.5, *[0] * 8])
    again += [rows[:10].assign(judge=rows["judge"][:10] + sign * apart) for sign in (-1, 1)]
    return pd.concat([rows, *again], ignore_index=True)


def test_runs_count_as_one_answer_and_those_that_disagree_are_listed():
    rows = once().assign(label=lambda rows: rows["judge"].where(rows.index % 3 > 0) - 1)
    plain, repeated = audit(rows, scale=(1, 5)), audit(rerun(rows), scale=(1, 5))
    pd.testing.assert_frame_equal(plain.means, repeated.means)
    listed = repeated.disagreeing_runs
    assert listed["rows"].tolist() == [[0, 40, 60, 70], [1, 41, 61, 71]] and listed["spread"].tolist() == [2, 1]
    assert "rows 0, 40, 60, 70" in " ".join(repeated.notes) and plain.disagreeing_runs.empty
    assert json.loads(json.dumps(repeated.to_dict()))["disagreeing_runs"][0]["text"] == "a on 0"
    assert repeated.rows["prediction"][70:].tolist() == pytest.approx(plain.rows["prediction"][:10].tolist())


def test_positions_are_those_of_the_users_table_and_no_answer_is_drawn_twice():
    table = rerun(once()).sort_values("text", ignore_index=True)
    todo = draw_labels(table, 20).assign(label=[2, 3] * 10)
    result = audit(table, scale=(1, 5), labels=todo)
    for positions in (result.to_label(20), result.compare("a", "b").to_label(20)):
        assert sorted([*todo["text"], *table["text"][positions]]) == sorted(once()["text"])
    assert sorted([*todo["text"], *draw_labels(table, 20, labels=todo)["text"]]) == sorted(once()["text"])


def test_a_decision_does_not_take_further_runs_for_missing_answers(ddbias, tmp_path):
    rows, results = once(), []
    for table in (rows, pd.concat([rows, *[rows[:12:2]] * 2])):
        table.to_csv(tmp_path / "judged.csv", index=False)
        flags = "--baseline", "a", "--candidate", "b", "--scale", 1, 5, "--json"
        results.append(json.loads(ddbias("compare", tmp_path / "judged.csv", *flags)[1]))
    assert results[0] == results[1] | {"notes": []} and "12 rows repeat" in results[1]["notes"][0]


def test_classes_take_the_commonest_run():
    rows = once().assign(judge=["01", "1"] * 20, label=["01", "1", None, None] * 10)
    table = pd.concat([rows[:2].assign(judge="other"), rows, rows[:2]], ignore_index=True)
    plain, repeated = (audit(sheet, classes=["01", "1", "other"]) for sheet in (rows, table))
    pd.testing.assert_frame_equal(plain.shares, repeated.shares)
    assert repeated.disagreeing_runs["scores"].tolist() == [["other", "01", "01"], ["other", "1", "1"]]
    assert len(repeated.rows) == 44


@pytest.mark.parametrize(
    ("change", "repeats"),
    [
        (lambda rows: rows, 40),
        (lambda rows: rows.assign(text=rows["text"].mask(rows.index == 0, "Another sample.")), 20),
        (lambda rows: rows.assign(context=""), 0),
        (lambda rows: rows.assign(text="(an image)"), 0),
        (lambda rows: rows.assign(text=rows["context"]), 0),
    ],
)
def test_only_what_must_be_the_same_answer_is_merged(change, repeats):
    table = change(pd.concat([once(), once()], ignore_index=True))
    assert Runs.find(as_table(table, []), COLUMNS).repeats == repeats
