"""The precision that a model takes on a CPU. The CPU's instructions are simulated, so these run on any machine."""

import copy
import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from torch.nn.functional import linear, silu
from transformers import AutoModelForCausalLM

from ddbias_llm import DDbiasPipeline
from ddbias_llm.errors import InputError
from ddbias_llm.scorers.local import loading, products
from ddbias_llm.scorers.local.cpu import ARCHITECTURES, _joined, tunable
from ddbias_llm.scorers.local.loading import load_model
from ddbias_llm.scorers.local.products import OVERRIDE, Bfloat16Gate, Bfloat16Linear, cpu_has_bfloat16
from tests import tiny
from tests.allowed_warnings import allowing
from tests.scorers.local.test_forward import features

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


def states(local):
    return features(local, [], NEW, (1, 5))


def drift(exact, other):
    return np.linalg.norm(other - exact) / np.linalg.norm(exact)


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


@on_x86
def test_the_default_follows_the_cpu_and_loads_the_model_once(cpu, folder, monkeypatch):
    loads, load = [], loading._load_weights
    monkeypatch.setattr(loading, "_load_weights", lambda *given: loads.append(given) or load(*given))
    assert precision(folder) == "mixed" and len(loads) == 1
    cpu(False)
    assert precision(folder) == "float32"


def test_a_choice_a_loaded_model_and_training_keep_float32(cpu, folder):
    assert precision(folder, dtype="float32") == precision(folder, trainable=True) == "float32"
    assert precision(AutoModelForCausalLM.from_pretrained(folder)) == "float32"


@pytest.mark.parametrize("architecture", ["gpt_neox", "phi", "bloom"])
def test_a_sensitive_or_untested_architecture_keeps_float32(cpu, tmp_path, architecture):
    assert precision(tiny.save(tmp_path, architecture)) == "float32"


@on_x86
def test_a_loaded_model_is_mixed_only_on_request_and_left_as_it_is(cpu):
    model = tiny.model()
    before = copy.deepcopy(model.state_dict())
    assert precision(model, tokenizer=tiny.tokenizer(), dtype="mixed") == "mixed"
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    with pytest.raises(InputError, match="dtype='mixed' needs"):
        precision(tiny.model("bloom"), tokenizer=tiny.tokenizer(), dtype="mixed")


@on_x86
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_mixed_products_stay_near_float32(cpu, architecture):
    model = tiny.model(architecture, initializer_range=0.05)
    exact, mixed = (load_model(model, tokenizer=tiny.tokenizer(), dtype=dtype) for dtype in (None, "mixed"))
    assert 1e-5 < drift(states(exact), states(mixed)) < mixed.rounding / 2  # so a fit moves between the two
    maps = [(name, type(module)) for name, module in mixed.model.base_model.named_modules()]
    [left_exact] = [name for name, kind in maps if kind is products.PackedLinear and not name.endswith(".product")]
    assert re.search(r"\.0\.mlp\.whole\.(down_proj|c_proj|fc2|dense_4h_to_h)$", left_exact)


@on_x86
def test_large_logits_are_not_rounded(cpu, tmp_path):
    """As in GPT-2, all logits share an offset, next to which bfloat16 would lose their differences."""
    model = tiny.model("phi", initializer_range=0.05)
    model.lm_head.bias.data = torch.randn(len(model.lm_head.bias)) - 1000
    exact, mixed = (
        DDbiasPipeline(model, tokenizer=tiny.tokenizer(), dtype=dtype, **OPTIONS).predict(NEW)
        for dtype in (None, "mixed")
    )
    np.testing.assert_allclose(mixed, exact, atol=0.005)


@on_x86
def test_the_emulation_agrees_with_a_product_in_bfloat16(cpu, monkeypatch):
    """On a CPU for which oneDNN has no such product, PyTorch's own stands in for it."""
    torch.manual_seed(0)
    weight, bias, inputs = torch.randn(64, 96), 1000 * torch.randn(64), torch.randn(1, 40, 96)
    cpu(False)
    emulated = Bfloat16Linear(weight, bias)
    cpu(True)
    if not products.can_pack(torch.bfloat16):
        monkeypatch.setattr(products, "can_pack", lambda dtype: True)
        monkeypatch.setattr(products, "exact_linear", lambda weight, _: lambda rows: linear(rows, weight))
    real = Bfloat16Linear(weight, bias)
    assert (real._dtype, emulated._dtype) == (torch.bfloat16, torch.float32)
    assert (real(inputs) == emulated(inputs)).float().mean() > 0.99
    torch.testing.assert_close(real(inputs), linear(inputs, weight, bias), atol=0.3, rtol=0)


@on_x86
@pytest.mark.parametrize("has_instructions", [True, False])
def test_a_gate_is_rounded_once_for_each_product(cpu, has_instructions):
    cpu(has_instructions)
    torch.manual_seed(0)
    (gate, up), rows = (torch.randn(2, 64, 96) / 8).bfloat16().float(), torch.randn(48, 96).bfloat16().float()
    expected = (silu(linear(rows, gate)).bfloat16() * linear(rows, up)).bfloat16()
    fused = Bfloat16Gate(gate, up)
    for module in (fused, pickle.loads(pickle.dumps(fused))):
        assert (module(rows) == expected).float().mean() > 0.99


@on_x86
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize(
    ("options", "fused"), [({}, True), ({"hidden_act": "relu"}, False), ({"mlp_bias": True}, False)]
)
def test_only_a_gate_of_the_usual_kind_is_fused(cpu, options, fused, adapted):
    model = tiny.model(initializer_range=0.05, **options)
    if adapted:
        model = get_peft_model(model, LoraConfig(lora_alpha=1, target_modules="all-linear", init_lora_weights=False))
    exact, mixed = (load_model(model, tokenizer=tiny.tokenizer(), dtype=dtype) for dtype in (None, "mixed"))
    assert (Bfloat16Gate in map(type, mixed.model.modules())) is fused
    assert drift(states(exact), states(mixed)) < mixed.rounding / 2


@on_x86
def test_joined_maps_compute_one_product_for_each_input():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(8, width, bias=width != 4) for width in (8, 4, 2)]
    parts, calls = _joined(layers, products.exact_linear), []
    parts[0].joined.linear.register_forward_hook(lambda *_: calls.append(1))
    first, second = torch.randn(2, 1, 5, 8)
    for index, inputs in [(0, first), (1, first), (2, first), (0, first), (1, second)]:
        torch.testing.assert_close(parts[index](inputs), layers[index](inputs))
    assert len(calls) == 3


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

    for dtype in ("mixed", "bfloat16"):
        loads = [load_model(tmp_path / "adapter", tokenizer=tiny.tokenizer(), device="cpu", dtype=dtype) for _ in "12"]
        assert (loads[0].precision, loads[0].tuned) == (dtype, True)
        models = [local.model.model for local in loads]
        weights = [one.layers[0].mlp.whole.up_proj(torch.eye(32, dtype=one.dtype)).float() for one in models]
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
def test_each_kind_of_adapter_has_its_effect_in_bfloat16(cpu, folder, tmp_path, config, merged):
    torch.manual_seed(0)
    get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config).save_pretrained(tmp_path)
    rounded = load_model(tmp_path, device="cpu", dtype="bfloat16")
    assert rounded.tuned is merged
    exact, base = (states(load_model(source, device="cpu", dtype="float32")) for source in (tmp_path, folder))
    for local in (rounded, load_model(tmp_path, device="cpu")):
        assert 0 < drift(exact, states(local)) < drift(exact, base) / 10


def test_a_fit_in_bfloat16_keeps_it_and_loads_on_any_cpu(cpu, folder, tmp_path):
    pipe = DDbiasPipeline(folder, dtype="bfloat16", **OPTIONS).fit(*CLEAN)
    pipe.save(tmp_path / "fit")
    cpu(False)
    moved = DDbiasPipeline.load(tmp_path / "fit", device="cpu")
    assert (pipe.dtype_, moved.dtype_) == ("bfloat16", "float32")
    np.testing.assert_allclose(moved.predict(NEW), pipe.predict(NEW), atol=0.05)
    moved.save(tmp_path / "again")
    assert DDbiasPipeline.load(tmp_path / "again", device="cpu").dtype_ == "float32"
    cpu(True)
    back = DDbiasPipeline.load(tmp_path / "again", device="cpu")
    np.testing.assert_allclose(back.predict(NEW), pipe.predict(NEW), atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", *(pytest.param(name, marks=on_x86) for name in ("mixed", "int8"))])
def test_other_fits_keep_their_precision_and_earlier_ones_float32(cpu, folder, tmp_path, dtype):
    DDbiasPipeline(folder, dtype=dtype, **OPTIONS).fit(*CLEAN).save(tmp_path)
    assert DDbiasPipeline.load(tmp_path, device="cpu").dtype_ == dtype
    assert DDbiasPipeline.load(tmp_path, device="cpu", dtype="bfloat16").dtype_ == "bfloat16"
    forget_precision(tmp_path / "pipeline.json")
    assert DDbiasPipeline.load(tmp_path, device="cpu").dtype_ == "float32"


@pytest.mark.parametrize(
    ("begun", "recorded"),
    [pytest.param("mixed", True, marks=on_x86), ("bfloat16", True), ("float32", True), ("float32", False)],
)
def test_a_run_is_finished_in_the_precision_that_began_it(
    cpu, folder, tmp_path, ddbias, killed, monkeypatch, begun, recorded
):
    monkeypatch.setattr("ddbias_llm.runtime.jobs.PART_ROWS", 2)
    tiny.DEMO[:8].to_csv(clean := tmp_path / "clean.csv", index=False)
    pd.DataFrame({"text": NEW}).to_csv(new := tmp_path / "new.csv", index=False)
    model = "--model", folder, "--device", "cpu", "--scale", 1, 5, "--second-pass", "solve"
    command = "predict", *model, "--clean", clean, "--input", new, "--output", tmp_path / "out.csv", "--resume"
    cpu(begun != "float32")
    killed(*command, *(["--dtype", begun] if begun == "bfloat16" else []), parts=1)
    if recorded:
        assert f"--dtype float16 here, {begun} there" in ddbias(*command, "--dtype", "float16")[2]
    else:
        forget_precision(tmp_path / "out.csv.partial")
    cpu(begun == "float32")
    status, _, said = ddbias(*command)
    assert status == 0 and "Resuming after 2 of 4 rows" in said
