"""Audits of scores and votes that have no texts."""

import json

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline, InputError, audit
from tests.auditing import sheets
from tests.auditing.votes import MATCH_OPTIONS, vote_table

SCORES = sheets.table(240).drop(columns=["text", "price"]).assign(judge=lambda table: table["judge"].round().clip(1, 5))
VOTES = vote_table([1100, 1000, 900], rows=300, labels=60)
CASES = {"scores": (SCORES, sheets.OPTIONS | {"text": None}), "votes": (VOTES, MATCH_OPTIONS)}


@pytest.fixture(scope="module", params=CASES)
def audited(request):
    table, options = CASES[request.param]
    return table, audit(table, **options)


def test_nothing_is_said_of_texts(audited):
    _, result = audited
    assert [term for term in result.biases.index if not term.startswith("system: ")] in (["overall"], ["position"])
    assert result.notes == []
    assert result.summary[0][:20] in str(result)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["labels"] == 60


def test_the_further_questions_are_answered(audited, tmp_path):
    table, result = audited
    assert table["label"].iloc[result.to_label(10)].isna().all()
    assert not result.drift(table.drop(columns="label")).drifted
    assert result.drift(table.drop(columns="label").assign(judge=table["judge"].max())).drifted
    result.save_report(tmp_path / "audit.html")
    assert "a0000000" not in (tmp_path / "audit.html").read_text()


def test_equal_scores_get_equal_corrections(audited):
    table, result = audited
    alike = result.rows.groupby([name for name in ("judge", "system") if name in table])["prediction"]
    assert (alike.max() - alike.min()).max() < 1e-9
    assert result.rows["prediction"].notna().all()


def test_a_saved_fit_ignores_the_texts_that_it_is_given(tmp_path):
    result = audit(SCORES.drop(columns="system"), text=None, scale=(1, 5))
    result.pipeline.save(tmp_path / "fit")
    texts = ["x", "A much longer answer, with 3 numbers and a list:\n- one\n- two!"]
    predictions = DDbiasPipeline.load(tmp_path / "fit").predict(texts, scores=[4, 4])
    np.testing.assert_allclose(predictions, result.rows.query("judge == 4")["prediction"].iloc[0], atol=1e-6)


def test_the_command_writes_the_corrected_sheet(ddbias, tmp_path):
    VOTES.to_csv(tmp_path / "votes.csv", index=False)
    systems = ["--system-column", "system_a", "--system-column", "system_b"]
    output = ["--output", str(tmp_path / "out.csv")]
    ddbias("audit", tmp_path / "votes.csv", "--no-text", "--scale", 0, 1, *systems, *output)
    assert pd.read_csv(tmp_path / "out.csv")["prediction"].between(0, 1).all()


def test_what_needs_texts_is_refused():
    with pytest.raises(InputError, match="needs texts"):
        audit(SCORES, text=None, scale=(1, 5), embedder=len)
    with pytest.raises(InputError, match="two or no systems"):
        audit(VOTES, text=None, scale=(0, 1), system=["system_a", "system_b", "truth"])
