import ast
import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import synthetic
from synthetic import presets
from synthetic.__main__ import app
from synthetic.training import LinearSchedule, NonlinearSchedule


@pytest.mark.slow
def test_every_experiment_writes_its_files_and_a_second_run_trains_nothing(tmp_path, monkeypatch):
    small = LinearSchedule(steps=60, batch=200, pool=400)
    changes = {"prompts": 30, "linear": small, "instruments": small, "nonlinear": NonlinearSchedule(20, 8, 8, 1)}
    cases = (("isotropic", 1.0), ("isotropic", 2.0))
    monkeypatch.setitem(presets.PRESETS, "quick", replace(presets.PRESETS["quick"], linear_cases=cases, **changes))

    def tables():
        app(["all", "--out", str(tmp_path), "--workers", "1"], standalone_mode=False)
        return {path.stem: path.read_text() for path in tmp_path.glob("*.csv")}

    first = tables()
    assert len(first) == 7
    for name in first:
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert json.loads((tmp_path / f"{name}.json").read_text())["seeds"] == [0]
    assert pd.read_csv(tmp_path / "lemma1.csv")["largest prediction gap"][0] < 1e-10

    for path in list(tmp_path.glob("cache/records/*"))[::2]:  # as if it had been stopped
        path.unlink()
    for trainer in ("train_linear", "train_nonlinear"):
        monkeypatch.setattr(f"synthetic.lab.{trainer}", lambda *_: pytest.fail("a model was trained again"))
    assert tables() == first


def test_it_takes_only_the_correction_and_the_errors_from_inside_the_package():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in Path(synthetic.__file__).parent.rglob("*.py")]
    modules = {node.module for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    taken = {module.split(".")[1] for module in modules if module.startswith("ddbias_llm.")}
    assert taken == {"correction", "errors", "learner"}
