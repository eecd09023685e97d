"""What release 0.2 saved opens, and predicts as it did then. The fixtures are never regenerated."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline
from tests.format_1 import count_letters

FOLDER = Path(__file__).parents[1] / "fixtures" / "format-2"


@pytest.mark.parametrize(
    ("name", "tolerance"), [("columns", 1e-6), ("yes-or-no", 1e-6), ("model", 1e-4), ("states", 1e-4)]
)
def test_a_fit_predicts_and_explains_as_it_did(name, tolerance, monkeypatch):
    monkeypatch.chdir(FOLDER)  # the fits name their model by a relative path
    new = pd.read_csv("new.csv", dtype={"system": str})
    columns = {"scores": new[["judge", "second"]], "context": new["question"], "covariates": new[["system", "price"]]}
    pipe = DDbiasPipeline.load(name, embedder=count_letters if name == "yes-or-no" else None)
    details = pipe.predict_details(new["text"], 0.8, **columns, flag_far=True, explain=True)
    pd.testing.assert_frame_equal(details, pd.read_csv(f"{name}.csv"), rtol=0, atol=tolerance)


def test_an_unfinished_run_that_fitted_its_own_correction_resumes(ddbias, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "run"))
    files = "--clean", "clean.csv", "--input", "new.csv", "--output", "output.csv"
    scores = "--score-column", "judge", "--score-column", "second", "--scale", 1, 5
    others = "--context-column", "question", "--covariate", "system", "--covariate", "price"
    assert "Resuming after 4 of 8 rows" in ddbias("predict", *files, *scores, *others, "--explain", "--resume")[2]
    pd.testing.assert_frame_equal(pd.read_csv("output.csv"), pd.read_csv("run.csv"), atol=1e-5)
