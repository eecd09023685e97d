import io
import re
import sys

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("low mass")


@pytest.fixture
def command(tmp_path, model_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.DEMO[:20].to_csv("clean.csv", index=False)
    (tmp_path / "new.csv").write_text('id,text\n001806,"Good,\nreally"\n002,NA\n003,\n')
    return ["predict", "--model", model_folder, "--clean", "clean.csv", "--input", "new.csv", "--scale", 1, 5]


def test_columns_are_kept_and_appended(ddbias, command, make_pipe):
    status, out, err = ddbias(*command, "--template", r"Review: {text}\nStars: ")
    assert status == 0
    assert "Warning: The text is empty in row 4" in err
    table = pd.read_csv(io.StringIO(out), dtype=str, keep_default_na=False)
    assert table.iloc[:, :2].to_numpy().tolist() == [["001806", "Good,\nreally"], ["002", "NA"], ["003", ""]]
    assert set(table.iloc[2, 2:]) == {""}
    expected = make_pipe().fit(tiny.TEXTS[:20], tiny.LABELS[:20]).predict_details(["Good,\nreally", "NA"])
    np.testing.assert_allclose(table.iloc[:2, 2:].astype(float), expected, atol=1e-5)


def test_template_file_and_output_file(ddbias, command, tmp_path):
    (tmp_path / "template.txt").write_bytes(b"\xef\xbb\xbfReview: {text}\r\nStars: \r\n")
    assert ddbias(*command, "--template-file", "template.txt", "--output", "out.csv")[:2] == (0, "")
    assert (tmp_path / "out.csv").read_text() == ddbias(*command, "--template", tiny.TEMPLATE)[1]


def test_every_constructor_option_has_its_flag(ddbias):
    flags = set(re.findall(r"--[\w-]+", ddbias("predict", "--help")[1]))
    options = set(DDbiasPipeline("model").get_params()) - {"reply_log"}  # The command keeps that beside its output.
    assert {"--" + name.replace("_", "-") for name in options} <= flags


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (["--output", "./new.csv"], "also an input"),
        (["--output", "absent/out.csv"], "does not exist"),
        (["--input", "absent.csv"], "absent.csv: No such file"),
        (["--label-column", "stars"], "no column 'stars'"),
        (["--label-column", "split"], "label in row 2 is 'clean'"),
        (["--scale", 2, 5], r"row \d+ is 1(.5)?, outside"),
        (["--neighbours", "some"], "neighbours='some'"),
        (["--level", 90], "level=90"),
        (["--model", "./absent"], "Cannot load"),
        (["--template", "{a} {b}:"], "no column 'a'"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(ddbias, command, extra, cause):
    place = command.index(extra[0]) if extra[0] in command else len(command)
    status, out, err = ddbias(*command[:place], *extra, *command[place + len(extra) :])
    assert (status, out) == (2, "")
    assert re.fullmatch(f"Error: .*{cause}.*\n", err)


def test_demo(ddbias, model_folder, tmp_path, monkeypatch):
    """CI also runs it with its real model, from the wheel."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys.modules["ddbias_llm.cli.demo"], "MODEL", str(model_folder))
    status, out, _ = ddbias("demo")
    before, after = (float(re.search(rf"{when}:.* (\d\.\d\d)\n", out)[1]) for when in ("before", "after"))
    assert status == 0
    assert "model-written" in out
    assert before != after
    assert re.search("Verdict: [a-z ]+", out)[0] in (tmp_path / "ddbias-demo.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_real_reviews(ddbias, test_data):
    files = ["--clean", test_data / "reviews/clean.csv", "--input", test_data / "reviews/new.csv"]
    wording = ["--template", r"Restaurant review: {text}\nOn a scale of 1 to 5 stars, the reviewer gave it "]
    _, out, _ = ddbias("predict", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", *files, "--scale", 1, 5, *wording)
    table = pd.read_csv(io.StringIO(out))
    assert (table["prediction"] - table["label"]).abs().mean() <= 0.54
