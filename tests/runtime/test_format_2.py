"""What release 0.2 saved opens, and predicts as it did then. The fixtures are never regenerated."""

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
