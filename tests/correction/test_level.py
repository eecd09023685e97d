"""The level that was asked for is that of the interval on the gain."""

import json
from pathlib import Path

import pytest
from scipy import stats

from tests import judged


def test_the_gains_interval_widens_with_the_level():
    rows = judged.table(40)
    pipe = judged.pipeline().fit(rows["text"], rows["label"], scores=rows["judge"])
    usual, strict = (pipe.evaluate(by=rows["system"], level=level) for level in (0.9, 0.95))
    widths = [(one.errors["upper"] - one.errors["lower"])["first pass"] for one in (usual, strict)]
    assert widths[1] / widths[0] == pytest.approx(stats.t.ppf(0.975, 39) / stats.t.ppf(0.95, 39))
    assert (strict.groups["after_margin"] > usual.groups["after_margin"]).all()
    assert (pipe.evaluate(level=0.1).verdict, strict.verdict) == ("helps", "cannot tell")


@pytest.mark.parametrize("command", [["evaluate", "--clean"], ["audit"]], ids=lambda command: command[0])
def test_the_commands_pass_it_on(ddbias, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    judged.table(40)[["text", "judge", "label"]].to_csv("rows.csv", index=False)
    options = ["--score-column", "judge", "--scale", 1, 5, "--level", 0.95, "--report", "report.html", "--json"]
    assert "95% interval" in json.loads(ddbias(*command, "rows.csv", *options)[1])["sentence"]
    page = Path("report.html").read_text()
    assert "Its range is a 95% interval" in page and "90% interval" not in page
