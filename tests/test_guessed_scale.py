"""Where no scale is stated, the ends of the guessed one are no bounds."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("no scale", "off scale", "far text", "low mass", "suspect label", "narrow labels", "few examples")

TEXTS, NEW = tiny.TEXTS[:16], tiny.TEXTS[16:19]


def fitted(labels, **options):
    """A fit on a judge that is nearly right."""
    scores = np.add(labels, np.resize([0.1, -0.1, 0, 0, 0], len(labels)))
    return DDbiasPipeline(None, **options).fit(TEXTS[: len(labels)], labels, scores=scores)


@pytest.mark.parametrize("labels", [[3, 4, 5, 4] * 4, [4, 5] * 8], ids=["three values", "two values"])
@pytest.mark.parametrize("scores", [[1, 2, 9], ["Score: 1", "2/10", "[[9]]"]], ids=["numbers", "replies"])
def test_scores_beyond_the_labels_are_neither_clipped_nor_dropped(labels, scores, tmp_path):
    (pipe := fitted(labels)).save(tmp_path / "fit")
    DDbiasPipeline.load(tmp_path / "fit").save(tmp_path / "again")
    details = pipe.predict_details(NEW, scores=scores)
    np.testing.assert_allclose(details["prediction"], [1, 2, 9], atol=0.5)
    assert (details["lower"] < details["prediction"]).all() and (details["prediction"] < details["upper"]).all()
    pd.testing.assert_frame_equal(DDbiasPipeline.load(tmp_path / "again").predict_details(NEW, scores=scores), details)


def test_so_are_a_test_sets_labels_and_a_mean(tmp_path):
    fitted([3, 4, 5, 4] * 4).save(tmp_path)
    pipe = DDbiasPipeline.load(tmp_path)
    errors = pipe.evaluate(NEW, [1, 2, "Score: 1"], scores=[1, 2, 1]).errors["error"]
    assert errors["first pass"] == 0 and errors["DDbias"] < 0.5
    assert pipe.estimate_mean(tiny.TEXTS[16:64], scores=[1] * 48).mean < 2


def test_a_stated_scale_and_verdicts_still_bound_the_results():
    assert fitted([3, 4, 5, 4] * 4, scale=(3, 5)).predict_details(NEW, scores=[3, 3, 3])["lower"].min() == 3
    verdicts = DDbiasPipeline(None).fit(TEXTS, [0, 1] * 8, scores=[0.2, 0.9, 0.6, 0.5] * 4)
    details = verdicts.predict_details(NEW, scores=[0, 0.5, 1])
    assert details["lower"].min() >= 0 and details["upper"].max() <= 1


def test_labels_of_0_and_1_are_no_verdicts_where_the_scores_go_further():
    pipe = DDbiasPipeline(None).fit(TEXTS, [0, 1] * 8, scores=[0, 1] * 7 + [0, 1.2])
    assert pipe.predict(NEW[:1], scores=[4])[0] > 3


def test_a_model_may_write_numbers_that_no_label_has(make_pipe):
    assert make_pipe(scale=None, second_pass="solve").fit(TEXTS, [3, 4, 5, 4] * 4).scale_ == (1, 5)


def test_a_pairs_scale_keeps_the_labels_middle(make_pipe):
    pipe = make_pipe(scale=None, template="{a} or {b}: ", swap=("a", "b"), second_pass="solve")
    assert pipe.fit(list(zip(TEXTS, TEXTS[::-1], strict=True))[:8], [1, 2, 3, 2] * 2).scale_ == (1, 3)


def test_an_interval_that_too_few_labels_cannot_bound_is_written_to_any_file(ddbias, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"text": TEXTS[:4], "judge": [2, 3, 4, 4], "label": [2, 3, 4, 5]}).to_csv("rows.csv", index=False)
    command = ["predict", "--clean", "rows.csv", "--input", "rows.csv", "--score-column", "judge", "--output"]
    assert [ddbias(*command, f"out.{suffix}")[0] for suffix in ("csv", "jsonl", "xlsx")] == [0, 0, 0]
    assert (pd.read_csv("out.csv")["upper"] == np.inf).all() and len(pd.read_excel("out.xlsx")) == 4
    json.loads(Path("out.jsonl").read_text().splitlines()[0], parse_constant=pytest.fail)
