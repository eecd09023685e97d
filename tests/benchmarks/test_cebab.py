import json
import zipfile

import datasets
import numpy as np
import pandas as pd
import pytest

from benchmarks.cebab import __main__ as benchmark_cebab
from benchmarks.cebab import protocol
from ddbias_llm.errors import InputError
from ddbias_llm.paper import cebab
from tests import tiny


def records(split):
    return [
        {
            "description": f"{text} ({split})",
            "original_id": f"{split}{number}",
            "review_label_distribution": {str(int(label)): 4, "3": 1},
            "opentable_metadata": {"rating_overall": int(label)},
            **{f"{aspect}_aspect_majority": "" for aspect in ("food", "ambiance", "noise")},
            "service_aspect_majority": ["Positive", "unknown"][number % 2],
        }
        for number, (text, label) in enumerate(zip(tiny.TEXTS, tiny.LABELS, strict=True))
    ]


@pytest.fixture
def small_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "small.zip", "w") as archive:
        for split in ("train_inclusive", "train_observational", "dev", "test"):
            archive.writestr(f"CEBaB-v1.1/{split}.json", json.dumps(records(split)))
    return tmp_path / "small.zip"


def test_the_real_tasks(test_data):
    source = test_data / "cebab/CEBaB-v1.1.zip"
    planted, diner = (cebab.load_task(name, source) for name in ("planted", "diner"))
    hidden = (planted.train["label"] - cebab.load_split("train_inclusive", source)["label"]).dropna().round(6)
    assert set(hidden) == {-1, 1}
    assert hidden.groupby(planted.train["service"]).mean().tolist() == pytest.approx([0.8, -0.8], abs=0.06)
    assert (len(diner.train), len(diner.dev), len(planted.test)) == (1755, 1673, 1297)
    for task in (planted, diner):
        assert not set(task.train["original_id"]) & {*task.dev["original_id"], *task.test["original_id"]}


def test_the_hubs_layout_gives_the_same_table(small_zip, monkeypatch):
    as_text = [{key: str(value) for key, value in record.items()} for record in records("dev")]
    monkeypatch.setattr(
        datasets, "load_dataset", lambda _, split: {"validation": datasets.Dataset.from_list(as_text)}[split]
    )
    pd.testing.assert_frame_equal(cebab.load_split("dev"), cebab.load_split("dev", small_zip))


def test_a_file_that_is_no_zip(tmp_path):
    (tmp_path / "page.zip").write_text("<html>")
    with pytest.raises(InputError, match="not a whole zip"):
        cebab.load_split("dev", tmp_path / "page.zip")


@pytest.mark.slow
def test_the_benchmark_runs_and_resumes_without_the_model(small_zip, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(protocol, "PROMPT_DRAWS", 1)
    monkeypatch.setattr("benchmarks.cebab.calibration.DRAWS_FACTOR", 3)
    monkeypatch.setattr(protocol, "PROMPT_QUERIES", 6)
    monkeypatch.setattr("benchmarks.cebab.readers.PROMPT_QUERIES", 6)
    monkeypatch.setattr("ddbias_llm.correction.prompt.MAX_EXAMPLES_TO_TRY", 0)
    monkeypatch.setattr(protocol, "embed", lambda _, texts, __: dict(zip(texts, np.eye(len(texts)), strict=True)))

    def page(name):
        models = str(model_folder), str(model_folder), ""
        benchmark_cebab.main(small_zip, tmp_path / "runs", tmp_path / name, *models, reader=[], draws=1, prompts=True)
        assert (tmp_path / name / "cebab.png").read_bytes().startswith(b"\x89PNG")
        return "".join((tmp_path / name / file).read_text() for file in ("cebab.md", "prompts.md"))

    first = page("first")
    assert "nan" not in first
    assert first.count("| DDbias solve |") == 6
    monkeypatch.setattr(
        "ddbias_llm.scorers.local.model.LocalModel.run", lambda *_, **__: pytest.fail("the model ran again")
    )
    assert page("second") == first
