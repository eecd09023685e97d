import subprocess
import sys

import numpy as np
import pandas as pd

from ddbias_llm.cli.demo import JUDGED

WITHOUT_TORCH = """
import sys
from ddbias_llm.cli import app
app(["demo", "judge"], standalone_mode=False)
assert not {"torch", "transformers", "matplotlib"} & set(sys.modules)
"""


def test_the_demo_overturns_the_judge_without_a_model(tmp_path):
    out = subprocess.check_output([sys.executable, "-X", "utf8", "-c", WITHOUT_TORCH], cwd=tmp_path, encoding="utf-8")
    out = " ".join(out.split())
    assert "model-written" in out and "no benchmark" in out
    assert "the judge alone would pick Verbose" in out and "The judge overrates long answers" in out
    assert "Concise 4.56, inside its interval" in out
    assert [path.name for path in tmp_path.iterdir()] == ["ddbias-judge.html"]


def test_the_report_goes_where_it_is_asked_for(ddbias, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ddbias("demo", "judge", "--report", "ddbias-demo.html")[0] == 0
    assert "model-written" in (tmp_path / "ddbias-demo.html").read_text(encoding="utf-8")
    status, out, error = ddbias("demo", "judge", "--report", "absent/report.html")
    assert (status, out) == (2, "") and "does not exist" in error


def test_the_scores_and_the_draw_are_as_the_data_card_says():
    sheet = pd.read_csv(JUDGED)
    words, noise = sheet["text"].str.split().str.len(), np.random.default_rng(0).normal(0, 0.3, len(sheet))
    assert sheet["judge"].equals((1 + sheet["full_label"] / 2 + words / 30 + noise).clip(1, 5).round(1))
    drawn = sheet.groupby("system").sample(12, random_state=0)["full_label"]
    assert sheet["label"].dropna().to_dict() == drawn.to_dict()
