import numpy as np
import pandas as pd
import pytest

from ddbias_llm import InputError
from ddbias_llm.paper.options import BuildOptions
from ddbias_llm.paper.yelp import simulation
from ddbias_llm.paper.yelp.build import build
from ddbias_llm.paper.yelp.run import REFERENCE, summarise
from ddbias_llm.paper.yelp.task import biased_sample, load_task, random_sets, selected_sets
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
        "--clean-sets",
        2,
        *flags,
    ]
    status, out, _ = ddbias(*command)
    assert status == 0
    assert "| method | test | balanced test | truth |" in out
    for method in ("fine-tuned model", "DMCEE-style", "SC-style", "DDbias 15", "DDbias 30", "DDbias 60", "affine"):
        assert f"| {method}" in out
    assert "nan" not in out and "over 2 sets" in out
    assert ("| DDbias 60, residual prompt" in out) != bool(flags)
    assert ("literal" in out) == bool(flags)
    monkeypatch.setattr(
        "ddbias_llm.scorers.local.model.LocalModel.run", lambda *_, **__: pytest.fail("the model ran again")
    )
    assert ddbias(*command)[1] == out


def test_the_recipe_trains_the_same_model_on_a_biased_sample(ddbias, built, model_folder, tmp_path):
    arguments = ["--model", model_folder, "--task", "ror", "--data", built, "--output", tmp_path, "--biased-sample"]
    finetune_llama.app(list(map(str, arguments)), standalone_mode=False)
    flags = "--task", "ror", "--biased-sample", "--clean-sets", 1, "--prompted-sets", 0, "--test-rows", 20
    tables = [ddbias("yelp", "run", built, *flags, "--model", model) for model in (tmp_path, model_folder)]
    assert tables[0][:2] == tables[1][:2]
    assert tables[0][0] == 0 and "18 restaurants to train on" in tables[0][2]
    assert (built / "results-ror-biased.csv").exists() and "residual prompt" not in tables[0][1]
    assert "at least 1" in ddbias("yelp", "run", built, *flags, "--literal")[2]
    assert "another task" in ddbias("yelp", "run", built, "--task", "rpi", "--model", tmp_path)[2]


def test_only_the_yelp_tasks_have_a_biased_sample(tmp_path):
    with pytest.raises(InputError, match="rpi and --task ror only"):
        finetune_llama.app(["--task", "diner", "--output", str(tmp_path), "--biased-sample"], standalone_mode=False)


def test_a_biased_sample_changes_the_training_rows_alone(built):
    whole, biased = load_task("ror", built), load_task("ror", built, biased=True)
    assert biased.unseen.equals(whole.unseen)
    assert biased.train.equals(whole.train.loc[biased.train.index]) and len(biased.train) == len(whole.train) / 2


def test_a_biased_sample_goes_with_the_label_and_the_location():
    restaurants = pd.DataFrame(np.random.default_rng(1).normal(size=(4000, 2)), columns=["label", "latitude"])
    # Keeping the upper half of a normal factor moves each part by sqrt(2 / pi) times its correlation with the factor.
    expected = np.sqrt(2 / np.pi) * np.array([1, 0.5]) / np.sqrt(1.5)
    np.testing.assert_allclose(biased_sample(restaurants).mean(), expected, atol=0.05)


@pytest.mark.parametrize("draw", [selected_sets, random_sets])
def test_clean_sets_differ_and_hold_no_training_row(built, draw):
    task = load_task("ror", built)
    sets = [frozenset(clean.index) for clean in draw(task, 3)]
    assert len(set(sets)) == 3 and {len(clean) for clean in sets} == {60}
    assert sets[0] == set(task.clean.index) and not any(clean & set(task.train.index) for clean in sets)


def test_a_restaurant_is_scored_only_by_the_clean_sets_that_lack_it():
    labels = pd.Series(0.0, list("abc"))
    predictions = {
        REFERENCE: pd.DataFrame({0: [2, 4, 6]}, labels.index),
        "ours": pd.DataFrame({0: [1, 2, 3], 1: [2, 4, np.nan]}, labels.index),
    }
    ours = summarise(predictions, {"test": labels}).set_index("method").loc["ours"]
    assert ours["error"] == pytest.approx((1.5 + 3 + 3) / 3)
    assert (ours["ratio"], ours["spread"], ours["sets"]) == pytest.approx((2.5 / 4, np.std([0.5, 1], ddof=1), 2))
