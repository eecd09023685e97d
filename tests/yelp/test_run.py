import numpy as np
import pandas as pd
import pytest

from ddbias_llm.yelp import simulation
from ddbias_llm.yelp.build import build
from ddbias_llm.yelp.options import BuildOptions
from ddbias_llm.yelp.task import load_task
from recipes import finetune_llama
from tests import tiny


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yelp")
    ambience = np.where(tiny.DEMO["text"].str.contains("room|view|loud|nois"), "Positive", "unknown")
    simulation.simulate_dump(tiny.DEMO.assign(ambiance_aspect=ambience, noise_aspect=""), folder / "dump", 120, 20)
    build(folder / "dump", folder, BuildOptions(scorer="lexicon", workers=1))
    return folder


@pytest.mark.parametrize(("task", "effect", "rounding"), [("ror", 0.6, 0.4), ("rpi", 15, 1)])
def test_location_confounds_by_the_stated_amount(built, task, effect, rounding):
    table = pd.read_parquet(built / task).merge(pd.read_csv(built / "dump/truth.csv"))
    hidden = table["city"].map({city[0]: city[-1] for city in simulation.CITIES})
    assert np.median(np.abs(table["label"] - table[task] - effect * hidden)) < rounding / 2 + 0.01
    assert np.corrcoef(hidden, table["ambience_pos"] + table["ambience_neg"])[0, 1] > 0.4


def test_the_parts_are_disjoint(built):
    task = load_task("ror", built)
    assert [len(part) for part in (task.train, task.clean, task.test, task.balanced)] == [36, 60, 24, 6]
    assert len({*task.train.index, *task.clean.index, *task.test.index}) == 120
    assert set(task.balanced.index) <= set(task.test.index)


@pytest.mark.parametrize(("task", "flags"), [("rpi", []), pytest.param("ror", ["--literal"], marks=pytest.mark.slow)])
def test_a_run_gives_the_table_and_resumes_without_the_model(ddbias, built, model_folder, monkeypatch, task, flags):
    command = [
        "yelp",
        "run",
        built,
        "--task",
        task,
        "--model",
        model_folder,
        "--truth",
        built / "dump/truth.csv",
        *flags,
    ]
    status, out, _ = ddbias(*command)
    assert status == 0
    assert "| method | test | balanced test | truth |" in out
    for method in ("fine-tuned model", "DMCEE-style", "SC-style", "DDbias 15", "DDbias 30", "DDbias 60", "affine"):
        assert f"| {method}" in out
    assert "nan" not in out
    assert ("literal" in out) == bool(flags)
    monkeypatch.setattr(
        "ddbias_llm.models.local.model.LocalModel.run", lambda *_, **__: pytest.fail("the model ran again")
    )
    assert ddbias(*command)[1] == out


def test_the_recipe_trains_the_same_model(ddbias, built, model_folder, tmp_path):
    arguments = ["--model", model_folder, "--task", "ror", "--data", built, "--output", tmp_path]
    finetune_llama.app(list(map(str, arguments)), standalone_mode=False)
    tables = [ddbias("yelp", "run", built, "--task", "ror", "--model", model) for model in (tmp_path, model_folder)]
    assert tables[0][:2] == tables[1][:2]
    assert tables[0][0] == 0
    assert "another task" in ddbias("yelp", "run", built, "--task", "rpi", "--model", tmp_path)[2]
