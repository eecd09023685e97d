"""What the first release saved opens, and predicts as it did then. The fixtures are never regenerated."""

import threading

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline, InputError, ServedModel
from tests.allowed_warnings import allowing
from tests.format_1 import FOLDER, count_letters, host
from tests.scorers.served.host import Host

pytestmark = allowing("low mass", "few examples", "narrow labels", "far text", "long text")

ON_ARRAYS = ["scores", "proxy", "median", "narrow", "many"]
ON_NETWORKS = ["embedder", "scores-and-model", "confounded", "context"]  # whose rounding differs between CPUs


def check(name, tolerance, **sources):
    expected = pd.read_csv(FOLDER / f"{name}.csv")
    texts, scores = expected.pop("text"), expected.pop("score") if "score" in expected else None
    pipe = DDbiasPipeline.load(FOLDER / name, **sources)
    details = pipe.predict_details(texts, 0.8, scores=scores, flag_far=True)
    pd.testing.assert_frame_equal(details, expected, rtol=0, atol=tolerance, check_dtype=False)
    return pipe


@pytest.mark.parametrize("name", ON_ARRAYS + ON_NETWORKS)
@pytest.mark.filterwarnings("ignore:.* holds the clean texts")
def test_a_fit_predicts_as_it_did_also_when_saved_again(name, monkeypatch, tmp_path):
    monkeypatch.chdir(FOLDER)  # the fits name their model and encoder by a relative path
    sources, tolerance = ({"embedder": count_letters}, 1e-6) if name in ON_ARRAYS else ({}, 1e-4)
    pipe = check(name, tolerance, **sources)
    pipe.save(tmp_path)
    again = DDbiasPipeline.load(tmp_path, **sources)
    scores = [2.0] if "score" in pd.read_csv(FOLDER / f"{name}.csv") else None
    pd.testing.assert_frame_equal(*(one.predict_details(["Fine soup."], scores=scores) for one in (again, pipe)))
    assert again.evaluate().to_dict() == pipe.evaluate().to_dict()


def test_a_fit_that_fell_back_on_the_median_still_says_so():
    assert (
        "is mostly the clean median"
        in DDbiasPipeline.load(FOLDER / "median", embedder=count_letters).evaluate().sentence
    )


def test_a_served_fit():
    with host() as url:
        check("served", 1e-6, model=ServedModel(url))


def test_a_served_fit_whose_server_runs_another_model_is_refused():
    with Host() as other, pytest.raises(InputError, match="fitted with another model"):
        threading.Thread(target=other.serve_forever, args=[0.005], daemon=True).start()
        other.writes = lambda _: "5"
        try:
            DDbiasPipeline.load(FOLDER / "served", model=ServedModel(other.url))
        finally:
            other.shutdown()


@pytest.mark.parametrize("name", ["solve", "prompt"])
def test_format_1_opens_and_predicts_as_when_it_was_written(name):
    expected = pd.read_csv(FOLDER / f"{name}.csv", index_col="text")
    details = DDbiasPipeline.load(FOLDER / name, model=FOLDER / "model").predict_details(list(expected.index))
    np.testing.assert_allclose(details, expected, atol=1e-3)
