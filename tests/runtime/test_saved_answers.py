"""Fits with choices and with swap, as release 0.3 saved them. The fixtures are never regenerated."""

from pathlib import Path

import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline
from tests.allowed_warnings import allowing

pytestmark = allowing("low mass", "unread")

FOLDER = Path(__file__).parents[1] / "fixtures" / "answers"


@pytest.mark.parametrize(("name", "tolerance"), [("choices", 1e-4), ("swap", 1e-4), ("swap-scores", 1e-6)])
def test_a_fit_predicts_and_explains_as_it_did(name, tolerance, monkeypatch):
    monkeypatch.chdir(FOLDER)  # the fits name their model by a relative path
    new = pd.read_csv("new.csv")
    scores = new["reply"] if name == "swap-scores" else None
    details = DDbiasPipeline.load(name).predict_details(new, 0.5, scores=scores, flag_far=True, explain=True)
    pd.testing.assert_frame_equal(details, pd.read_csv(f"{name}.csv"), rtol=0, atol=tolerance)
