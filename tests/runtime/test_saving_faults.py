import json
import shutil
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
from transformers import AutoModelForCausalLM

from ddbias_llm import DDbiasPipeline, InputError
from ddbias_llm.runtime import saving
from tests import format_1, judged, tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("low mass", "no scale", "unreadable text", "unread")

ROWS = judged.table(20)


def fit(shift=0):
    return judged.pipeline().fit(ROWS["text"], (ROWS["label"] + shift).clip(1, 5), **judged.every_column(ROWS))


def predict(pipe):
    return pipe.predict(ROWS["text"], **judged.every_column(ROWS)).tolist()


def test_saves_at_once_leave_one_whole_fit(tmp_path):
    pipes = [fit(), fit(1)]
    with ThreadPoolExecutor(2) as pool:
        for folder in (tmp_path / str(number) for number in range(20)):
            list(pool.map(DDbiasPipeline.save, pipes, [folder] * 2))
            assert predict(DDbiasPipeline.load(folder)) in map(predict, pipes) and len(list(folder.iterdir())) == 2


def test_a_save_that_finds_another_under_way_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "LOCK_SECONDS", 0.01)
    with saving.SoftFileLock(tmp_path / saving.LOCK), pytest.raises(InputError, match="Another process is saving"):
        fit().save(tmp_path)


def test_a_private_fit_stays_private_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    fit().save("~/fit")
    for path in (tmp_path / "fit").iterdir():
        path.chmod(0o600)
    fit(1).save("~/fit")
    assert [path.stat().st_mode & 0o777 for path in (tmp_path / "fit").iterdir()] == [0o600] * 2
    assert predict(DDbiasPipeline.load("~/fit")) == predict(fit(1)) and not Path("~").exists()


def test_another_tool_s_manifest_is_left_alone(tmp_path):
    (tmp_path / "pipeline.json").write_text('{"steps": ["mine"]}')
    with pytest.raises(InputError, match="holds other files"):
        fit().save(tmp_path)


def damaged(value, depth=2):
    """Each way to lose, add or replace one entry."""
    if isinstance(value, dict) and depth:
        yield value | {"unknown": 1}
        for key in value:
            yield {other: own for other, own in value.items() if other != key}
            yield from (value | {key: one} for one in (None, 7, [], *damaged(value[key], depth - 1)))


def test_a_damaged_manifest_is_an_input_error_or_does_no_harm(tmp_path):
    fit().save(tmp_path)
    manifest, faults, refused = json.loads((tmp_path / "pipeline.json").read_text()), [], 0
    for changed in damaged(manifest):
        (tmp_path / "pipeline.json").write_text(json.dumps(changed))
        try:
            predict(DDbiasPipeline.load(tmp_path))
        except InputError:
            refused += 1
        except Exception as error:
            faults.append(repr(error))
    assert not faults and refused > 100


def test_a_model_that_was_merged_in_memory_is_asked_for(model_folder, tmp_path):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), config).merge_and_unload()
    DDbiasPipeline(model, scale=(1, 5)).fit(tiny.TEXTS[:12], tiny.LABELS[:12]).save(tmp_path)
    with pytest.raises(InputError, match="supply it as model="):
        DDbiasPipeline.load(tmp_path)
    assert DDbiasPipeline.load(tmp_path, model=model).window_


def test_a_hub_embedder_is_pinned_to_its_commit(tmp_path):
    pipe = DDbiasPipeline(None, scale=(1, 5), embedder="sentence-transformers/all-MiniLM-L6-v2")
    with pytest.warns(UserWarning, match="cannot read 2 of 12 texts"):
        pipe.fit([*tiny.TEXTS[:10], "อาหารอร่อยมาก", "😍😍"], tiny.LABELS[:12], scores=[3] * 12).save(tmp_path)
    loaded = DDbiasPipeline.load(tmp_path)
    with pytest.warns(UserWarning, match="1 of 1 texts were too long for the embedder's 256 tokens"):
        loaded.predict(["We sat down at the table. " * 90], scores=[3])
    manifest = tmp_path / "pipeline.json"
    assert len(loaded.embedder_revision) == 40
    manifest.write_text(manifest.read_text().replace(loaded.embedder_revision, "0" * 40))
    with pytest.raises(InputError):
        DDbiasPipeline.load(tmp_path)


def with_one_change(value):
    """Each field in turn, and of a list the first item, becomes something else."""
    yield from ("other", -7, None, [])
    if isinstance(value, dict):
        for key, own in value.items():
            yield from (value | {key: changed} for changed in with_one_change(own))
    elif isinstance(value, list) and value:
        yield from ([changed, *value[1:]] for changed in with_one_change(value[0]))


@pytest.mark.filterwarnings("ignore:invalid value encountered in subtract")
def test_an_edited_manifest_works_or_is_refused(tmp_path):
    fit().save(tmp_path)
    manifest, faults = json.loads((path := tmp_path / saving.MANIFEST).read_text()), set()
    for changed in with_one_change(manifest):
        if isinstance(changed, dict) and changed["parameters"] != manifest["parameters"]:
            continue  # they are checked as the constructor's arguments
        path.write_text(json.dumps(changed))
        try:
            predict(DDbiasPipeline.load(tmp_path))
        except InputError:
            pass
        except Exception as error:
            faults.add(f"{error!r} in {traceback.extract_tb(error.__traceback__)[-1]}")
    assert not faults


@pytest.mark.parametrize("name", ["format-1/confounded", "answers/swap-scores"])
def test_an_edited_manifest_in_an_earlier_format_opens_or_is_refused(name, tmp_path):
    folder = shutil.copytree(format_1.FOLDER.parent / name, tmp_path / "fit")
    manifest, refused = json.loads((folder / saving.MANIFEST).read_text()), 0
    for changed in with_one_change(manifest):
        (folder / saving.MANIFEST).write_text(json.dumps(changed))
        try:
            saving.load(folder)
        except InputError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("schema", {"judges": 7}, "schema.judges: "),
        ("parameters", {"model": 7}, "parameters.model"),
        ("reading", {"featurizers": ["Unheard"]}, "Unheard"),
        ("examples", {"rows": [["one text"]]}, "the examples do not match the arrays"),
    ],
)
def test_the_message_names_what_is_damaged(part, change, cause, tmp_path):
    fit().save(tmp_path)
    manifest = json.loads((tmp_path / saving.MANIFEST).read_text())
    (tmp_path / saving.MANIFEST).write_text(json.dumps(manifest | {part: manifest[part] | change}))
    with pytest.raises(InputError, match=f"is damaged .*{cause}"):
        DDbiasPipeline.load(tmp_path)
