import io

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline
from ddbias_llm.errors import InputError
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("low mass", "suspect label")

VECTORS = np.random.default_rng(0).normal(size=(400, 40))
TRUTH = (3 + VECTORS @ np.full(40, 0.12)).clip(1, 5)
TEXTS = [str(row) for row in range(400)]
CLEAN, NEW, PLENTY = slice(15), slice(15, 100), slice(100, None)


def embed(texts):
    return VECTORS[[int(text) if text.isdigit() else 0 for text in texts]]


def fitted(confounded=None):
    pipe = DDbiasPipeline(None, embedder=embed, scale=(1, 5))
    return pipe.fit(TEXTS[CLEAN], TRUTH[CLEAN], scores=[3] * 15, confounded=confounded)


def predict(pipe, rows=NEW):
    return pipe.predict(TEXTS[rows], scores=[3] * len(TEXTS[rows]))


def test_biased_labels_in_other_units_lower_the_error_and_are_saved_as_one_direction(tmp_path):
    pipe = fitted((TEXTS[PLENTY], 20 * TRUTH[PLENTY] + 30))
    assert np.abs(predict(pipe) - TRUTH[NEW]).mean() < 0.5 * np.abs(predict(fitted()) - TRUTH[NEW]).mean()
    assert predict(pipe, slice(15, 16)) == pytest.approx(predict(pipe)[0])
    pipe.save(tmp_path)
    np.testing.assert_allclose(predict(DDbiasPipeline.load(tmp_path, embedder=embed)), predict(pipe))
    assert '"399"' not in (tmp_path / "pipeline.json").read_text()


def test_clean_texts_among_them_cannot_flatter_the_fit():
    apart = fitted((TEXTS[PLENTY], TRUTH[PLENTY]))
    mixed = fitted((TEXTS[CLEAN] + TEXTS[PLENTY], [*TRUTH[CLEAN], *TRUTH[PLENTY]]))
    pd.testing.assert_frame_equal(mixed.evaluate().errors, apart.evaluate().errors)


def test_many_are_sampled(monkeypatch):
    monkeypatch.setattr("ddbias_llm.data.examples.MAX_CONFOUNDED", 50)
    with pytest.warns(UserWarning, match="random 50 of the 300"):
        fitted((TEXTS[PLENTY], TRUTH[PLENTY]))


@pytest.mark.parametrize(
    ("confounded", "cause"),
    [
        (TEXTS, "must be a pair"),
        ((TEXTS[:25], TRUTH[:25]), "10 different texts besides the clean ones"),
        ((TEXTS[PLENTY], TRUTH), "300 texts but 400 confounded labels"),
        ((TEXTS[:2], [1, None]), "confounded label in row 1 is missing"),
    ],
)
def test_mistakes(confounded, cause):
    with pytest.raises(InputError, match=cause):
        fitted(confounded)


def test_the_flag(ddbias, make_pipe, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.DEMO[:12].to_csv("clean.csv")
    tiny.DEMO[12:].to_csv("all.csv")
    files = ["--clean", "clean.csv", "--confounded", "all.csv", "--input", "all.csv"]
    command = ["predict", "--model", model_folder, "--template", tiny.TEMPLATE, "--scale", 1, 5, *files]
    pipe = make_pipe(second_pass="solve").fit(tiny.TEXTS[:12], tiny.LABELS[:12], confounded=(tiny.TEXTS, tiny.LABELS))
    output = pd.read_csv(io.StringIO(ddbias(*command, "--second-pass", "solve")[1]))
    np.testing.assert_allclose(output["prediction"], pipe.predict(tiny.TEXTS[12:]), atol=1e-3)
    assert "do not apply with second_pass='prompt'" in ddbias(*command, "--second-pass", "prompt")[2]
