"""The examples of the README give what it says, with the real models that it names."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ddbias_llm import DDbiasPipeline

ROOT = Path(__file__).parents[2]
SECTIONS = {
    section.partition("\n")[0]: section
    for section in re.split(r"^#+ ", (ROOT / "README.md").read_text(encoding="utf-8"), flags=re.MULTILINE)
}


def examples(heading, language):
    return re.findall(rf"^```{language}\n(.*?)^```", SECTIONS[heading], re.MULTILINE | re.DOTALL)


def run_python(heading, names=None):
    names = names or {}
    for example in examples(heading, "python"):
        exec(example, names)
    return names


def run_shell(heading):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for example in examples(heading, "sh"):
        done = subprocess.run(["bash", "-e", "-c", example], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A folder like a fresh clone, whose `./run` uses the environment of the tests."""
    for folder in ("ddbias_llm", "recipes", "synthetic"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    (tmp_path / "run").write_text('#!/bin/sh\nexec "$@"\n')
    (tmp_path / "run").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_every_example_is_tested_here_or_is_a_command_of_ci():
    with_examples = {heading for heading, section in SECTIONS.items() if "```" in section}
    assert with_examples == {"ddbias-llm", "Correct classes", "Fine-tune a model", "Check the theory", "Audit a judge"}


def test_the_opening_example_has_five_lines_and_ranks_its_reviews():
    opening, with_chats = examples("ddbias-llm", "python")
    assert len([line for line in opening.splitlines() if line]) == 5
    names = {}
    for example in (opening, with_chats):
        exec(example, names)
        good, bad = names["stars"]
        assert 5 >= good > bad >= 1


def test_the_classes_are_corrected(clone):
    names = run_python("Correct classes")
    before, after = names["details"][["first_pass", "prediction"]].eq(names["new"]["label"], axis="index").mean()
    assert after > before + 0.1


def test_the_recipe_leaves_a_model_that_a_pipeline_opens(clone):
    run_shell("Fine-tune a model")
    with pytest.warns(UserWarning, match="No clean examples"):
        assert np.isfinite(DDbiasPipeline("runs/tuned").predict(["Fine."])).all()


def test_the_theory_leaves_its_figure(clone):
    run_shell("Check the theory")
    assert (clone / "runs/synthetic/quick/lemma1.png").exists()


def test_the_audit_ranks_the_systems_and_corrects_the_scores(clone):
    run_shell("Audit a judge")
    assert (clone / "todo.xlsx").exists() and (clone / "audit.html").exists()
    result = run_python("Audit a judge")["result"]
    assert len(result.means) == 4 and result.biases.loc["length", "found"]
    assert result.rows["prediction"].between(1, 5).all()
