"""An interval allows for errors that no label has shown yet."""

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import audit
from ddbias_llm.correction.intervals import unseen_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Labels that are all equal draw notes.


def sheet_of(truth, labels):
    """The judge agrees with every label."""
    rows = np.arange(len(truth))
    return pd.DataFrame({"system": rows % 2, "judge": 1.0 * truth, "label": np.where(rows < labels, truth, np.nan)})


def test_a_judge_that_agrees_with_twenty_labels_may_still_favour_a_system():
    sheet = sheet_of(np.random.default_rng(0).integers(2, size=200), labels=20)
    bias = audit(sheet, text=None, scale=(0, 1), system="system").biases.loc["system: 1"]
    # A judge that errs on 15% of one system's rows shows no error in its ten labels one time in five.
    assert bias["effect"] == pytest.approx(0) and not bias["found"]
    assert -0.3 < bias["lower"] < -0.15 and 0.15 < bias["upper"] < 0.3


@pytest.mark.parametrize("steps", [1, 4])
def test_a_slice_with_full_marks_in_all_its_rows_may_fail_on_other_questions(steps):
    truth = np.r_[np.full(50, steps), np.random.default_rng(0).integers(steps + 1, size=1000)]
    sheet = sheet_of(truth, labels=400).assign(topic=np.repeat(["easy", "other"], [50, 1000]))
    options = {"text": None, "scale": (0, steps), "system": "system", "by": "topic"}
    lower = audit(sheet, **options).slices.loc["easy", "lower"] / steps
    assert lower.to_numpy() == pytest.approx(0.05 ** (1 / 25), abs=0.04)  # the exact binomial bound
    assert (audit(sheet, **options, over="sheet").slices.loc["easy", "lower"] == steps).all()


@pytest.mark.parametrize(("label", "scale"), [(1, (0, 1)), (5, (1, 5)), (3, (1, 5)), (1, (1, 5))])
def test_labels_that_are_all_equal_leave_room_in_every_analysis(label, scale):
    sheet = sheet_of(np.full(200, label), labels=20)
    result = audit(sheet, text=None, scale=scale, system="system")
    for table in (result.means, result.differences, result.biases, result.regress("system")):
        assert (table["upper"] - table["lower"] > 0.02).all()
    assert (result.scorecard["error_upper"] > 0.02).all()
    assert not result.drift(sheet).drifted
    assert unseen_error(np.full(20, label), scale, two_valued=False) > 0
