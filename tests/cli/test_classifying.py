"""fit, predict, evaluate and serve with --classes."""

import io
import json

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasClassifier
from ddbias_llm.data.tables import read_table
from ddbias_llm.runtime.predictor import Predictor, Request
from tests.allowed_warnings import allowing
from tests.classified import tickets

pytestmark = allowing("far text")

CLASSES = ["bug", "billing", "NA"]
ROWS = tickets(100, hints=0.8).replace("other", "NA")
CLEAN, NEW = ROWS[:60], ROWS[60:].drop(columns="label")
JUDGE = ["--score-column", "judge"]
FITTING = ["--clean", "clean.csv", "--classes", ",".join(CLASSES), *JUDGE]


@pytest.fixture
def classifier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CLEAN.to_csv("clean.csv", index=False)
    NEW.to_csv("new.csv", index=False)
    return DDbiasClassifier(None, CLASSES).fit(CLEAN["text"], CLEAN["label"], scores=CLEAN["judge"])


def test_predict_gives_what_the_library_does_also_from_a_saved_fit(ddbias, classifier):
    status, out, _ = ddbias("predict", "--input", "new.csv", *FITTING)
    table = pd.read_csv(io.StringIO(out), keep_default_na=False)
    details = classifier.predict_details(NEW["text"], scores=NEW["judge"])
    assert status == 0 and table["prediction"].tolist() == details["prediction"].tolist()
    assert table["candidates"].map(json.loads).tolist() == details["candidates"].tolist()
    expected = classifier.predict_proba(NEW["text"], scores=NEW["judge"])
    np.testing.assert_allclose(table.filter(like="probability_"), expected)

    assert ddbias("fit", "--save", "fit", *FITTING)[0] == 0
    assert ddbias("predict", "--input", "new.csv", "--fitted", "fit", *JUDGE)[1] == out


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx"])
def test_a_stopped_run_resumes_in_any_format(ddbias, killed, classifier, monkeypatch, tmp_path, suffix):
    monkeypatch.setattr("ddbias_llm.runtime.jobs.CHUNK_ROWS", 8)
    NEW.assign(judge=NEW["judge"].mask(NEW.index < 68, "spam")).to_csv("new.csv", index=False)
    command = ["predict", "--input", "new.csv", *FITTING, "--output", f"out.{suffix}"]
    killed(*command)
    status, _, error = ddbias(*command)
    assert status == 0 and "Resuming after 24" in error and "8 of 40 rows are unread" in error
    expected = classifier.predict(NEW["text"][8:], scores=NEW["judge"][8:])
    assert read_table(tmp_path / f"out.{suffix}", []).column("prediction").tolist() == [""] * 8 + list(expected)


def test_evaluate_prints_and_writes_its_page(ddbias, classifier, tmp_path):
    status, out, _ = ddbias("evaluate", *FITTING, "--json", "--report", "page.html")
    assert (status, json.loads(out)) == (0, classifier.evaluate().to_dict())
    assert "Which classes are confused" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_flags_for_numbers_are_refused(ddbias, classifier):
    status, _, error = ddbias("fit", "--save", "fit", *FITTING, "--proxy", "judge")
    assert status == 2 and "--proxy applies to numbers" in error


def test_a_server_names_classes(classifier):
    predictor = Predictor(classifier)
    rows = [{"text": "invoice", "scores": "billing"}, {"text": "invoice", "scores": "spam"}]
    ((good, bad),) = predictor([Request(rows, level=0.9, explain=False)])
    assert (
        good["prediction"] == good["candidates"][0] == "billing" and good["probability"] == good["probability_billing"]
    )
    assert bad["prediction"] is None and bad["probability"] is None and "spam" in bad["warnings"][0]
    for result in (good, bad):
        predictor.result.model_validate_json(json.dumps(result, allow_nan=False))
