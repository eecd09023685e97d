"""Fine-tuning a model to answer in words, or with a class."""

import json
from pathlib import Path

import pandas as pd
import pytest
from accelerate.state import AcceleratorState
from typer.testing import CliRunner

from ddbias_llm import DDbiasClassifier, DDbiasPipeline
from ddbias_llm.errors import InputError
from ddbias_llm.scorers.prompts import RECORD, PromptSettings
from recipes import finetune_llama
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("low mass", "no examples")

TEXTS = ["Awful.", "The best."]


@pytest.fixture
def recipe(tmp_path):
    def run(model, labels, *options):
        pd.DataFrame({"text": TEXTS, "label": labels}).to_csv(tmp_path / "train.csv")
        files = "--model", model, "--train", tmp_path / "train.csv", "--output", tmp_path / "out"
        arguments = map(str, [*files, "--template", tiny.TEMPLATE, "--batch-size", 2, *options])
        assert CliRunner().invoke(finetune_llama.app, list(arguments), catch_exceptions=False).exit_code == 0
        return json.loads((tmp_path / "out" / RECORD).read_text())

    yield run
    AcceleratorState._reset_state(reset_partial_state=True)


def test_the_folder_alone_gives_the_trained_choices(recipe, tmp_path):
    base = tiny.save(tmp_path / "base", hidden_size=128)  # a frozen head must allow sure answers
    options = "--choices", "bad=-1,very good=1", "--epochs", 30, "--learning-rate", 0.005
    record = recipe(base, ["BAD", "Grade: very good"], *options)
    assert (record["format"], record["choices"]) == (2, {"bad": -1, "very good": 1})
    assert DDbiasPipeline(tmp_path / "out").predict(TEXTS) == pytest.approx([-1, 1], abs=0.3)
    assert DDbiasPipeline(tmp_path / "out", scale=(2, 5)).predict(TEXTS).min() >= 2


def test_without_choices_the_record_is_one_that_earlier_releases_read(recipe, model_folder):
    record = recipe(model_folder, ["1/5", "Score: 5"], "--scale", 1, 5)
    prompt = {"template": tiny.TEMPLATE, "instruction": None, "scale": [1, 5], "step": 1, "label_range": None}
    assert record == {"format": 1, **prompt}


def test_the_folder_alone_gives_the_trained_classes(recipe, tmp_path):
    base = tiny.save(tmp_path / "base", hidden_size=128)
    options = "--classes", "food and wine,NA,food", "--epochs", 30, "--learning-rate", 0.005
    record = recipe(base, ["NA", "Food_and_wine"], *options)
    assert (record["format"], record["classes"]) == (4, ["food and wine", "NA", "food"])
    assert DDbiasClassifier(tmp_path / "out").predict(TEXTS).tolist() == ["NA", "food and wine"]
    with pytest.raises(InputError, match="DDbiasClassifier"):
        DDbiasPipeline(tmp_path / "out").predict(TEXTS)


def test_a_training_label_that_is_no_class_is_refused(recipe, model_folder):
    with pytest.raises(InputError, match=r"'bgu' in row 3 is no class; the nearest is 'bug'"):
        recipe(model_folder, ["billing", "bgu"], "--classes", "billing,bug")


def test_format_4_of_the_record_opens():
    settings = PromptSettings().over(PromptSettings.recorded(Path(__file__).parents[1] / "fixtures" / "prompt-4"))
    assert settings == PromptSettings("Ticket: {text}\nTopic:", classes=["other", "billing", "bug"])
