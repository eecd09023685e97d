import io
import json

import pandas as pd
import pytest

from tests import tiny


@pytest.fixture
def fitting(tmp_path, model_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = tiny.DEMO.assign(judge=tiny.DEMO["label"] - 0.9, side=["a", "b"] * 36)
    table[:30].to_csv("clean.csv", index=False)
    table[30:50].to_parquet("new.parquet")
    return ["--model", model_folder, "--clean", "clean.csv", "--scale", 1, 5, "--score-column", "judge"]


def test_fit_then_use_the_folder(ddbias, fitting):
    assert ddbias("fit", *fitting, "--save", "fit")[:2] == (0, "")
    saved = ["--fitted", "fit", "--score-column", "judge"]
    for command in (
        ["predict", "--flag-far", "--input"],
        ["suggest", "-k", 3, "--input"],
        ["evaluate", "--by", "side", "--test"],
    ):
        direct, loaded = (ddbias(*command, "new.parquet", *source)[:2] for source in (fitting, saved))
        assert direct == loaded
        assert direct[0] == 0
    table = pd.read_csv(io.StringIO(ddbias("predict", *saved, "--input", "new.parquet")[1]))
    assert (table["prediction"] - table["label"]).abs().max() < 0.05


def test_evaluate_as_json_with_a_report(ddbias, fitting, tmp_path):
    result = json.loads(ddbias("evaluate", *fitting, "--by", "side", "--json", "--report", "page.html")[1])
    labels = tiny.DEMO["label"][:30:2]
    clipped_error = ((labels - 0.9).clip(lower=1) - labels).mean()
    assert (result["verdict"], result["labels"]) == ("helps", 30)
    assert result["groups"]["a"]["before"] == pytest.approx(clipped_error)
    assert "Verdict: helps" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["predict", "--input", "clean.csv"], "Give --model"),
        (["predict", "--input", "clean.csv", "--fitted", "."], "not a saved pipeline"),
        (["predict", "--input", "clean.csv", "--fitted", ".", "--scale", 1, 5], "are the saved ones"),
        (["evaluate", "--model", "m"], "--clean"),
        (["evaluate", "--model", "m", "--clean", "clean.csv", "--report", "clean.csv"], "also an input"),
        (["fit", "--model", "m", "--clean", "clean.csv", "--save", "."], "holds other files"),
        (["suggest", "--model", "m", "--clean", "-", "--input", "-"], "only one"),
    ],
)
def test_mistakes(ddbias, fitting, arguments, cause):
    status, _, err = ddbias(*arguments)
    assert (status, cause in err) == (2, True)
