"""The precision that a model takes on a CPU. The CPU's instructions are simulated, so these run on any machine."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from ddbias_llm import DDbiasPipeline
from ddbias_llm.errors import InputError
from ddbias_llm.scorers.local.cpu import tunable
from ddbias_llm.scorers.local.loading import load_model
from ddbias_llm.scorers.local.precision import OVERRIDE, cpu_has_bfloat16, take_trial
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("low mass", "no examples", "far text")
on_x86 = pytest.mark.skipif(not tunable(tiny.model()), reason="needs oneDNN on x86")

CLEAN, NEW = (tiny.TEXTS[:8], tiny.LABELS[:8]), tiny.TEXTS[20:24]
OPTIONS = {"template": tiny.TEMPLATE, "scale": (1, 5), "second_pass": "solve", "device": "cpu"}


@pytest.fixture
def cpu(monkeypatch):
    """The CPU has bfloat16 instructions, until this is called to take them away or to give them back."""

    def simulate(has_bfloat16):
        monkeypatch.setenv(OVERRIDE, str(int(has_bfloat16)))

    simulate(True)
    return simulate


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its weights are small enough for bfloat16 to read as float32 does."""
    return tiny.save(tmp_path_factory.mktemp("accurate"), initializer_range=0.05)


def precision(source, **options):
    return load_model(source, device="cpu", **options).precision


def forget_precision(path):
    """Make a manifest or a journal record no precision."""
    text = path.read_text()
    header, end = json.JSONDecoder().raw_decode(text)
    header["precision"] = None
    path.write_text(json.dumps(header) + text[end:])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(("flag", "expected"), [("amx_bf16", True), ("avx512_bf16", True), ("avx512_vnni", False)])
def test_pytorch_is_asked_about_the_cpu(monkeypatch, flag, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, flag: True}, raising=False)
    assert not cpu_has_bfloat16()  # The tests' own setting comes first.
    monkeypatch.delenv(OVERRIDE)
    assert cpu_has_bfloat16() is expected
    monkeypatch.setenv(OVERRIDE, "maybe")
    with pytest.raises(InputError, match=OVERRIDE):
        cpu_has_bfloat16()


def test_the_default_follows_the_cpu(cpu, folder):
    assert precision(folder) == "bfloat16"
    cpu(False)
    assert precision(folder) == "float32"


def test_a_choice_a_loaded_model_and_training_keep_float32(cpu, folder):
    assert precision(folder, dtype="float32") == precision(folder, trainable=True) == "float32"
    assert precision(AutoModelForCausalLM.from_pretrained(folder)) == "float32"


def test_a_model_whose_logits_are_too_large_for_bfloat16_keeps_float32(cpu, tmp_path):
    """As in GPT-2, all logits share an offset. That leaves the probabilities and the states as they were."""
    model = tiny.model("phi", initializer_range=0.05)
    for offset, expected in [(0, "bfloat16"), (-1000, "float32")]:
        model.lm_head.bias.data = torch.randn(len(model.lm_head.bias)) + offset
        model.save_pretrained(tmp_path)
        assert precision(tmp_path, tokenizer=tiny.tokenizer()) == expected


def test_a_model_whose_states_drift_keeps_float32(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr("ddbias_llm.scorers.local.precision.MAX_ANSWER_DRIFT", 1)
    assert precision(tiny.save(tmp_path, initializer_range=1.0)) == "float32"


@on_x86
def test_an_adapter_keeps_updates_that_are_smaller_than_a_step_of_bfloat16(cpu, tmp_path):
    base = tiny.model(initializer_range=0.05).bfloat16()
    base.model.layers[0].mlp.up_proj.weight.data.fill_(2**-5)
    base.save_pretrained(tmp_path / "base")
    update = 2**-12 / 4  # At that weight, this is a quarter of a step.
    config = LoraConfig(r=1, lora_alpha=1, target_modules=["up_proj"], layers_to_transform=0)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), config)
    layer = adapted.get_base_model().model.layers[0].mlp.up_proj
    layer.lora_A["default"].weight.data.fill_(1)
    layer.lora_B["default"].weight.data.fill_(update)
    adapted.save_pretrained(tmp_path / "adapter")

    weights = []
    for dtype in (None, "bfloat16"):
        local = load_model(tmp_path / "adapter", tokenizer=tiny.tokenizer(), device="cpu", dtype=dtype)
        assert (local.precision, local.tuned) == ("bfloat16", True)
        weights.append(local.model.model.layers[0].mlp.whole.up_proj(torch.eye(32).bfloat16()).float())
    assert weights[0].mean().item() - 2**-5 == pytest.approx(update, rel=0.15)
    assert torch.equal(*weights)


@on_x86
@pytest.mark.parametrize(
    ("config", "merged"),
    [
        (LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, use_dora=True), True),
        (LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False, modules_to_save=["lm_head"]), True),
        (IA3Config(init_ia3_weights=False), True),
        (LoraConfig(r=2, target_modules=["v_proj", "embed_tokens"], init_lora_weights=False), False),
    ],
    ids=["dora", "own head", "ia3", "embeddings"],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_each_kind_of_adapter_has_its_effect_in_bfloat16(folder, tmp_path, config, merged):
    torch.manual_seed(0)
    get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config).save_pretrained(tmp_path)
    rounded = load_model(tmp_path, device="cpu", dtype="bfloat16")
    assert rounded.tuned is merged
    exact, base = (take_trial(load_model(source, device="cpu")) for source in (tmp_path, folder))
    assert exact.state_drift(take_trial(rounded)) < exact.state_drift(base) / 10


def test_a_fit_in_bfloat16_keeps_it_without_a_trial_and_loads_on_any_cpu(cpu, folder, tmp_path, monkeypatch):
    pipe = DDbiasPipeline(folder, **OPTIONS).fit(*CLEAN)
    pipe.save(tmp_path / "fit")
    monkeypatch.delattr("ddbias_llm.scorers.local.precision.take_trial")
    cpu(False)
    moved = DDbiasPipeline.load(tmp_path / "fit", device="cpu")
    assert (pipe.dtype_, moved.dtype_) == ("bfloat16", "float32")
    np.testing.assert_allclose(moved.predict(NEW), pipe.predict(NEW), atol=0.05)
    moved.save(tmp_path / "again")
    assert DDbiasPipeline.load(tmp_path / "again", device="cpu").dtype_ == "float32"
    cpu(True)
    back = DDbiasPipeline.load(tmp_path / "again", device="cpu")
    np.testing.assert_allclose(back.predict(NEW), pipe.predict(NEW), atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("int8", marks=on_x86)])
def test_other_fits_keep_their_precision_and_earlier_ones_float32(cpu, folder, tmp_path, dtype):
    DDbiasPipeline(folder, dtype=dtype, **OPTIONS).fit(*CLEAN).save(tmp_path)
    assert DDbiasPipeline.load(tmp_path, device="cpu").dtype_ == dtype
    assert DDbiasPipeline.load(tmp_path, device="cpu", dtype="bfloat16").dtype_ == "bfloat16"
    forget_precision(tmp_path / "pipeline.json")
    assert DDbiasPipeline.load(tmp_path, device="cpu").dtype_ == "float32"


@pytest.mark.parametrize(("begun", "recorded"), [("bfloat16", True), ("float32", True), ("float32", False)])
def test_a_run_is_finished_in_the_precision_that_began_it(
    cpu, folder, tmp_path, ddbias, killed, monkeypatch, begun, recorded
):
    monkeypatch.setattr("ddbias_llm.runtime.jobs.PART_ROWS", 2)
    tiny.DEMO[:8].to_csv(clean := tmp_path / "clean.csv", index=False)
    pd.DataFrame({"text": NEW}).to_csv(new := tmp_path / "new.csv", index=False)
    model = "--model", folder, "--device", "cpu", "--scale", 1, 5, "--second-pass", "solve"
    command = "predict", *model, "--clean", clean, "--input", new, "--output", tmp_path / "out.csv", "--resume"
    cpu(begun == "bfloat16")
    killed(*command, parts=1)
    if recorded:
        assert f"--dtype float16 here, {begun} there" in ddbias(*command, "--dtype", "float16")[2]
    else:
        forget_precision(tmp_path / "out.csv.partial")
    cpu(begun != "bfloat16")
    status, _, said = ddbias(*command)
    assert status == 0 and "Resuming after 2 of 4 rows" in said
