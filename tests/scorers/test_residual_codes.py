"""How a prompt's residuals become digits, and its answer a residual."""

from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline
from ddbias_llm.data.rows import as_inputs
from ddbias_llm.learner import Output
from ddbias_llm.scorers.language_model import ResidualLearner
from ddbias_llm.scorers.local.loading import load_model
from tests import tiny
from tests.allowed_warnings import allowing

SKEWED = np.array([[-1.0, -1, -1, 0, 8]])


def answer(model_folder, residuals, choose):
    """Return the residual that is decoded if the model answers with what `choose` makes of the shares that it sees."""
    learner = ResidualLearner(load_model(model_folder), ["text"])
    learner.reader = lambda inputs, shares, queries: Output(np.array([[choose(shares[0])]]))
    rows = as_inputs([(text,) for text in tiny.TEXTS[:6]])
    return learner(rows[:, :5], residuals, rows[:, 5:]).values.item()


@pytest.mark.parametrize("share", [0.5, np.nan])
def test_the_middle_digit_or_no_answer_gives_the_mean(model_folder, share):
    assert answer(model_folder, SKEWED, lambda _: share) == pytest.approx(1)


@pytest.mark.parametrize("residuals", [SKEWED, -SKEWED, np.full((1, 5), 2.0)])
def test_a_model_that_copies_an_example_gives_its_residual(model_folder, residuals):
    def copy_last(shares):
        assert 0 <= shares.min() <= shares.max() <= 1
        return shares[-1]

    assert answer(model_folder, residuals, copy_last) == pytest.approx(residuals[0, -1])


@allowing("low mass", "far text", "long text")
def test_a_stored_fit_keeps_its_centred_codes_and_its_scaling():
    with chdir(Path(__file__).parents[1] / "fixtures/format-4"):
        expected = pd.read_csv("centred-prompt.csv")
        details = DDbiasPipeline.load("centred-prompt").predict_details(expected.pop("text"), 0.8, explain=True)
    pd.testing.assert_frame_equal(details, expected, rtol=0, atol=1e-4, check_dtype=False)
