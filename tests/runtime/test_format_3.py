"""What method 3 saved opens, and predicts as it did then. The fixtures are never regenerated.

The same rows were also saved by method 2, in which a second judge on another scale stands in unconverted.
"""

from pathlib import Path

import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROWS = FIXTURES / "format-3"


@pytest.mark.parametrize("name", ["format-3/stand-ins", "format-3/yes-or-no", "format-3/fair", "format-2/stand-ins"])
def test_a_fit_predicts_and_explains_as_it_did_also_when_saved_again(name, tmp_path, retune):
    retune()
    new = pd.read_csv(ROWS / "new.csv")
    DDbiasPipeline.load(FIXTURES / name).save(tmp_path)
    for folder in (FIXTURES / name, tmp_path):
        with pytest.warns(UserWarning, match="first judge has no score"):
            details = DDbiasPipeline.load(folder).predict_details(
                new["text"], 0.8, scores=new[["judge", "second"]], flag_far=True, explain=True
            )
        pd.testing.assert_frame_equal(details, pd.read_csv(FIXTURES / f"{name}.csv"), rtol=0, atol=1e-6)
