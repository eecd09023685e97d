import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ddbias_llm import DDbiasPipeline
from ddbias_llm.correction.solver import Solver
from ddbias_llm.correction.two_passes import Blend, Screened
from ddbias_llm.errors import InputError
from ddbias_llm.runtime import saving
from tests import judged, tiny
from tests.allowed_warnings import allowing
from tests.correction.test_evaluation import embed, fitted
from tests.format_1 import count_letters

pytestmark = allowing("low mass", "copies", "stand-in")

CLEAN, LABELS, NEW = tiny.TEXTS[:16], tiny.LABELS[:16], tiny.TEXTS[40:44]
REQUEST = "Rate this text from 1 to 5."


@pytest.fixture
def saved(model_folder, tmp_path):
    pipe = DDbiasPipeline(model_folder, instruction=REQUEST, scale=(1, 5)).fit(CLEAN, LABELS)
    pipe.save(tmp_path / "fit")
    return pipe, tmp_path / "fit"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"second_pass": "prompt", "neighbours": 3},
        {"first_pass": "context", "second_pass": "prompt", "neighbours": "all"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.* holds the clean texts")
def test_a_loaded_pipeline_is_the_saved_one_without_fitting(make_pipe, tmp_path, monkeypatch, options):
    pipe = make_pipe(label_range=(0, 10), **options).fit(
        CLEAN, LABELS, proxy=[0, 1] * 8, proxy_reference=0, groups=[*range(8)] * 2
    )
    pipe.set_params(template="changed after fitting {text}").save(tmp_path)
    for corrector in (Blend, Screened, Solver):
        monkeypatch.setattr(corrector, "fit", lambda *_, **__: pytest.fail("it was fitted again"))
    with pytest.raises(InputError, match="supply it as model="):
        DDbiasPipeline.load(tmp_path)
    loaded = DDbiasPipeline.load(tmp_path, model=pipe.model, tokenizer=pipe.tokenizer)
    pd.testing.assert_frame_equal(loaded.predict_details(NEW, 0.8), pipe.predict_details(NEW, 0.8))
    assert loaded.evaluate().to_dict() == pipe.evaluate().to_dict()


@allowing("suspect label")
@pytest.mark.parametrize("second_pass", ["auto", "prompt"])
def test_the_record_of_a_fit_holds_no_model_and_predicts_once_it_has_one(make_pipe, second_pass):
    pipe = make_pipe(second_pass=second_pass).fit(CLEAN, LABELS)
    pickled = pickle.dumps(pipe.fitted_)
    assert b"torch" not in pickled and b"transformers" not in pickled
    for record in (pickle.loads(pickled), saving.from_bytes(saving.to_bytes(pipe.fitted_), "the bytes")):
        again = DDbiasPipeline.from_fitted(record, model=pipe.model, tokenizer=pipe.tokenizer)
        pd.testing.assert_frame_equal(again.predict_details(NEW, 0.8), pipe.predict_details(NEW, 0.8), check_exact=True)


def test_bytes_that_were_cut_short_are_refused(saved):
    data = saving.to_bytes(saved[0].fitted_)
    for length in (0, 100, len(data) - 1):
        with pytest.raises(InputError, match="The fit in the journal is damaged"):
            saving.from_bytes(data[:length], "the journal")


def test_a_new_process_gives_the_same_predictions(saved):
    pipe, folder = saved
    code = (
        "import sys; from ddbias_llm import *; print(DDbiasPipeline.load(sys.argv[1]).predict(sys.argv[2:]).tolist())"
    )
    out = subprocess.run([sys.executable, "-c", code, folder, *NEW], check=True, capture_output=True, text=True).stdout
    np.testing.assert_allclose(json.loads(out), pipe.predict(NEW), atol=1e-6)


def test_scores_and_an_embedder_without_a_name(tmp_path):
    with pytest.warns(UserWarning, match="fails on texts that are not yours"):
        (pipe := fitted(20, 1)).save(tmp_path)
    assert DDbiasPipeline.load(tmp_path, embedder=embed).predict(["0 1 0"], scores=[3]) == pipe.predict(
        ["0 1 0"], scores=[3]
    )
    DDbiasPipeline(None, scale=(1, 5), embedder=count_letters).fit(CLEAN, LABELS, scores=LABELS).save(tmp_path)
    with pytest.raises(InputError, match="another model"):
        DDbiasPipeline.load(tmp_path, embedder=lambda texts: count_letters(texts) + 1)


def test_a_fit_finds_a_model_that_was_moved_with_it(tmp_path):
    model = tiny.save(tmp_path / "project" / "model")
    pipe = DDbiasPipeline(model, instruction=REQUEST, scale=(1, 5), second_pass="solve").fit(CLEAN, LABELS)
    pipe.save(tmp_path / "project" / "fit")
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    np.testing.assert_allclose(DDbiasPipeline.load(moved / "fit").predict(NEW), pipe.predict(NEW), atol=1e-6)


def test_a_hub_model_is_pinned_to_its_commit(tmp_path):
    DDbiasPipeline("openai-community/gpt2", scale=(1, 5), second_pass="solve").fit(CLEAN[:2], [1, 5]).save(tmp_path)
    parameters = json.loads((tmp_path / "pipeline.json").read_text())["parameters"]
    assert (parameters["model"], len(parameters["revision"])) == ("openai-community/gpt2", 40)


def test_another_model_is_refused_and_another_precision_is_not(saved, tmp_path):
    with pytest.raises(InputError, match="fitted with another model"):
        DDbiasPipeline.load(saved[1], model=tiny.save(tmp_path / "other", seed=1))
    np.testing.assert_allclose(
        DDbiasPipeline.load(saved[1], dtype="bfloat16").predict(NEW), saved[0].predict(NEW), atol=0.2
    )


def test_newer_and_damaged_folders_say_so(saved):
    _, folder = saved
    manifest = json.loads((folder / "pipeline.json").read_text())
    assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors"}
    (folder / manifest["arrays"]).write_bytes((folder / manifest["arrays"]).read_bytes()[:-1])
    for change, cause in [({}, "damaged"), ({"format": 6}, "newer format 6")]:
        (folder / "pipeline.json").write_text(json.dumps(manifest | change))
        with pytest.raises(InputError, match=cause):
            DDbiasPipeline.load(folder)


def test_a_save_that_fails_leaves_the_earlier_one(saved, monkeypatch, model_folder):
    pipe, folder = saved
    before, write = pipe.predict(NEW), Path.write_bytes

    def full_disk(path, data):
        write(path, data[:10] if path.name.endswith(".json") else data)
        if path.name.endswith(".json"):
            raise OSError("no space left")

    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(OSError, match="no space"):
        pipe.fit(CLEAN, LABELS[::-1]).save(folder)
    np.testing.assert_array_equal(DDbiasPipeline.load(folder).predict(NEW), before)
    monkeypatch.undo()
    pipe.save(folder)
    assert len(list(folder.iterdir())) == 2
    with pytest.raises(InputError, match="holds other files"):
        pipe.save(model_folder)


def with_gaps(rows):
    gap = rows.index % 6 == 0
    return rows.assign(**{name: rows[name].mask(gap) for name in ("judge", "third", "question", "system", "price")})


@pytest.mark.parametrize(
    ("count", "change"),
    [
        (30, with_gaps),
        (30, lambda rows: rows.assign(label=np.where(rows["label"] > 3, 5, 1))),
        (30, lambda rows: rows.assign(label=rows["label"].round(), system=rows.index % 3)),
        (30, lambda rows: rows.iloc[np.arange(len(rows)).clip(min=7)]),
        (210, lambda rows: rows),
    ],
    ids=["gaps", "two-valued", "censored, with codes", "copies", "many"],
)
def test_a_fit_with_every_column_is_the_same_when_loaded_under_other_defaults(tmp_path, retune, count, change):
    clean, new = change(judged.table(count)), change(judged.table(20, seed=1))
    new = pd.concat([new, clean[:2]], ignore_index=True)

    def fit():
        return judged.pipeline().fit(clean["text"], clean["label"], **judged.every_column(clean))

    def details(pipe):
        return pipe.predict_details(new["text"], **judged.every_column(new), explain=True, flag_far=True)

    def mean(pipe):
        return pipe.estimate_mean(clean["text"], **judged.every_column(clean))

    (pipe := fit()).save(tmp_path / "fit")
    expected, estimate = details(pipe), mean(pipe)
    retune()
    DDbiasPipeline.load(tmp_path / "fit").save(tmp_path / "again")
    for folder in ("fit", "again"):
        loaded = DDbiasPipeline.load(tmp_path / folder)
        pd.testing.assert_frame_equal(details(loaded), expected, atol=1e-12, rtol=0)
        assert (loaded.weights_, mean(loaded)) == (pipe.weights_, pytest.approx(estimate))
    assert np.abs(details(fit())["prediction"] - expected["prediction"]).max() > 1e-3
