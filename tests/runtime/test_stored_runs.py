"""Unfinished runs that earlier releases left keep their rows. The fixtures are never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasClassifier, DDbiasPipeline
from ddbias_llm.prediction import COLUMNS
from ddbias_llm.runtime import jobs

FIXTURES = Path(__file__).parents[1] / "fixtures"
JUDGES = ["--score-column", "judge", "--score-column", "second", "--scale", "1", "5"]
ROWS = ["--clean", FIXTURES / "format-3/clean.csv", "--input", FIXTURES / "format-3/new.csv", *JUDGES]
FORMAT_1 = [
    *("--clean", FIXTURES / "format-1/run/clean.csv", "--input", FIXTURES / "format-1/run/input.csv"),
    *("--embedder", FIXTURES / "format-1/encoder", "--score-column", "judge", "--scale", 1, 5),
]
EXPLAINED = [
    *("--clean", FIXTURES / "format-2/clean.csv", "--input", FIXTURES / "format-2/new.csv", *JUDGES),
    *["--context-column", "question", "--covariate", "system", "--covariate", "price", "--explain"],
]
JOURNAL = Path("out.csv.partial")


@pytest.fixture
def predict(ddbias, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: ddbias("predict", *arguments, "--output", "out.csv")


def check_output(expected, tolerance):
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), pd.read_csv(expected), atol=tolerance, check_dtype=False)


def test_a_run_with_a_saved_fit_is_finished_by_that_fit(predict):
    folder = FIXTURES / "format-1"
    pd.read_csv(folder / "solve.csv")[["text"]].to_csv("in.csv", index=False)
    shutil.copy(folder / "solve.csv.partial", JOURNAL)
    command = "--fitted", folder / "solve", "--model", folder / "model", "--input", "in.csv", "--resume"
    assert "Cannot resume: the fit" in predict(*command, "--level", 0.5)[2]
    assert "Resuming after 2 of 4 rows" in predict(*command)[2]
    check_output(folder / "solve.csv", 1e-3)


def test_a_run_that_stored_its_fit_is_finished_by_that_fit(predict, monkeypatch):
    monkeypatch.delattr(DDbiasPipeline, "fit")
    shutil.copy(FIXTURES / "format-4/output.csv.partial", JOURNAL)
    assert "Resuming after 4 of 8 rows" in predict(*ROWS, "--explain")[2]
    check_output(FIXTURES / "format-4/run.csv", 1e-6)


def test_a_run_of_classes_is_finished_by_its_stored_fit(predict, monkeypatch):
    folder = FIXTURES / "format-5"
    monkeypatch.delattr(DDbiasClassifier, "fit")
    shutil.copy(folder / "output.csv.partial", JOURNAL)
    rows = "--clean", folder / "clean.csv", "--input", folder / "rows.csv"
    assert (
        "Resuming after 4 of 8 rows" in predict(*rows, "--classes", "bug,billing,other", "--score-column", "judge")[2]
    )
    check_output(folder / "run.csv", 1e-6)


def test_a_run_whose_fit_comes_out_the_same_goes_on(predict):
    shutil.copy(FIXTURES / "format-3/output.csv.partial", JOURNAL)
    pd.read_csv(ROWS[1]).eval("label = 6 - label").to_csv("other.csv", index=False)
    assert "Cannot resume: the fit" in predict("--clean", "other.csv", *ROWS[2:])[2]
    assert "Resuming after 4 of 8 rows" in predict(*ROWS)[2]
    check_output(FIXTURES / "format-3/run.csv", 1e-5)


@pytest.mark.parametrize(
    ("journal", "command", "earlier_output", "kept"),
    [
        ("format-1/run/output.csv.partial", FORMAT_1, "format-1/run/expected.csv", 2),
        ("format-2/output.csv.partial", EXPLAINED, "format-2/run.csv", 4),
        ("format-2/stand-ins-output.csv.partial", ROWS, "format-2/stand-ins-run.csv", 4),
    ],
)
def test_rows_of_a_fit_that_cannot_be_made_again_are_kept_and_marked(predict, journal, command, earlier_output, kept):
    assert predict(*command)[0] == 0
    anew = pd.read_csv("out.csv")
    shutil.copy(FIXTURES / journal, JOURNAL)
    status, _, errors = predict(*command)
    assert status == 2 and "add --resume" in errors and JOURNAL.read_bytes() == (FIXTURES / journal).read_bytes()

    status, _, errors = predict(*command, "--resume")
    assert status == 0 and f"The first {kept} rows were kept from an earlier run" in errors
    output = pd.read_csv("out.csv")
    assert list(output.pop("earlier_fit")) == [True] * kept + [False] * (len(anew) - kept)
    np.testing.assert_allclose(output[COLUMNS][:kept], pd.read_csv(FIXTURES / earlier_output)[COLUMNS][:kept], 0, 1e-4)
    assert output.filter(like="correction_")[:kept].isna().all(axis=None)
    pd.testing.assert_frame_equal(output[kept:], anew[kept:], atol=1e-5)


def test_the_marks_outlast_another_stop(predict, killed, monkeypatch):
    monkeypatch.setattr(jobs, "CHUNK_ROWS", 2)
    shutil.copy(FIXTURES / "format-2/stand-ins-output.csv.partial", JOURNAL)
    killed("predict", *ROWS, "--output", "out.csv", "--resume", parts=1)
    assert json.loads(JOURNAL.read_text().splitlines()[0])["stored_fit"]
    assert "Resuming after 6 of 8 rows" in predict(*ROWS)[2]
    assert list(pd.read_csv("out.csv")["earlier_fit"]) == [True] * 4 + [False] * 4
