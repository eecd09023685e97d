"""Where and in what precision a model runs."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from ddbias_llm import DDbiasPipeline
from ddbias_llm.errors import InputError
from ddbias_llm.scorers.local import cpu, products
from ddbias_llm.scorers.local.cpu import side_by_side
from ddbias_llm.scorers.local.loading import load_model
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("low mass", "no examples", "far text")

TEXTS = [*tiny.TEXTS[:20], " ".join(tiny.TEXTS[:12])]  # the last is longer than a block of rows
on_x86 = pytest.mark.skipif(not cpu.tunable(tiny.model()), reason="needs oneDNN on x86")


def first_pass(make_pipe, model=None, **options):
    return make_pipe(model, **options).predict(TEXTS)


@on_x86
@pytest.mark.parametrize("architecture", cpu.ARCHITECTURES)
def test_faster_products_keep_the_numbers(make_pipe, tmp_path, architecture):
    exact, folder = first_pass(make_pipe, tiny.untuned(architecture)), tiny.save(tmp_path, architecture)
    assert products.PackedLinear in map(type, load_model(folder, device="cpu").model.modules())
    np.testing.assert_allclose(first_pass(make_pipe, folder, device="cpu"), exact, atol=1e-4)
    assert 1e-4 < np.abs(first_pass(make_pipe, folder, dtype="int8") - exact).mean() < 0.15 * exact.std()


@on_x86
@pytest.mark.parametrize("dtype", ["float32", "mixed", "int8"])
def test_a_tuned_pipeline_is_copied_and_saved(make_pipe, model_folder, tmp_path, dtype):
    pipe = make_pipe(model_folder, dtype=dtype, device="cpu", second_pass="solve").fit(
        tiny.TEXTS[30:50], tiny.LABELS[30:50]
    )
    pipe.save(tmp_path)
    for other in (
        copy.deepcopy(pipe),
        DDbiasPipeline.load(tmp_path, tokenizer=tiny.tokenizer(), dtype=dtype),
    ):
        np.testing.assert_allclose(other.predict(TEXTS), pipe.predict(TEXTS), atol=0.02)


@on_x86
def test_int8_rounds_each_token_by_itself_and_survives_a_huge_channel():
    torch.manual_seed(0)
    weight, inputs = torch.randn(64, 96), torch.randn(1, 10, 96)
    inputs[..., 5] *= 50
    inputs[0, 0] *= 1000
    layer = products.Int8Linear(weight, None)
    torch.testing.assert_close(layer(inputs)[:, 1:], layer(inputs[:, 1:]))
    assert ((layer(inputs) - inputs @ weight.T).norm(dim=-1) / (inputs @ weight.T).norm(dim=-1)).max() < 0.02


@on_x86
def test_bfloat16_is_tuned_too(make_pipe, model_folder):
    assert load_model(model_folder, device="cpu", dtype="bfloat16").tuned
    tuned = first_pass(make_pipe, model_folder, device="cpu", dtype="bfloat16")
    np.testing.assert_allclose(tuned, first_pass(make_pipe, tiny.untuned().bfloat16()), atol=0.03)


@pytest.fixture
def forget_the_cpu():
    def forget():
        products.can_pack.cache_clear()
        products.exact_levels.cache_clear()

    yield forget
    forget()


@on_x86
def test_public_operators_stand_in_for_missing_private_ones(make_pipe, tmp_path, monkeypatch, forget_the_cpu):
    folder = tiny.save(tmp_path, "gpt2")
    exact, rounded = first_pass(make_pipe, folder, device="cpu"), make_pipe(folder, dtype="int8")
    before = rounded.predict(TEXTS)
    for namespace in ("mkldnn", "onednn"):
        monkeypatch.setattr(torch.ops, namespace, object())
    forget_the_cpu()
    assert products.PackedLinear not in map(type, load_model(folder, device="cpu").model.modules())
    np.testing.assert_allclose(first_pass(make_pipe, folder, device="cpu"), exact, atol=1e-4)
    with pytest.warns(UserWarning, match="saves memory and no time"):
        assert 1e-4 < np.abs(first_pass(make_pipe, folder, dtype="int8") - exact).mean() < 0.15 * exact.std()
    with pytest.warns(UserWarning, match="saves memory and no time"):
        np.testing.assert_allclose(pickle.loads(pickle.dumps(rounded)).predict(TEXTS), before, atol=0.02)


@on_x86
def test_weights_get_all_8_bits_where_the_cpu_adds_them_exactly(monkeypatch, forget_the_cpu):
    weight, inputs = torch.full((64, 64), 127, dtype=torch.int8), torch.full((32, 64), 255, dtype=torch.uint8)
    assert products._product(weight, torch.ones(64))(inputs).unique().tolist() == [64 * 127 * 127]
    monkeypatch.setattr(products, "_in_integers", products._in_floats)  # as exact as VNNI
    forget_the_cpu()
    assert products.Int8Linear(torch.randn(8, 32), None)._levels.abs().max() == 127


def test_int8_is_refused_where_it_is_untested(tmp_path):
    with pytest.raises(InputError, match="one of llama"):
        load_model(tiny.save(tmp_path, "mamba"), dtype="int8")


def test_a_device_map_that_keeps_layers_on_disk(make_pipe, model_folder):
    away = dict.fromkeys(["model.embed_tokens", "model.layers.1"], "disk")
    here = dict.fromkeys(["model.layers.0", "model.layers.2", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    assert load_model(model_folder, device_map=away | here).model.device.type == "meta"
    pipes = make_pipe(model_folder, device_map=away | here), make_pipe()
    mapped, whole = (pipe.set_params(first_pass="context").fit(tiny.TEXTS[30:36], tiny.LABELS[30:36]) for pipe in pipes)
    np.testing.assert_allclose(mapped.predict(TEXTS), whole.predict(TEXTS), atol=1e-4)


def test_the_automatic_device_map(make_pipe, model_folder):
    mapped = first_pass(make_pipe, model_folder, device_map="auto", dtype="float32")
    np.testing.assert_allclose(mapped, first_pass(make_pipe), atol=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_map_over_two_gpus(make_pipe, model_folder):
    spread = {"model.embed_tokens": 0, "model.layers.0": 0, "model.rotary_emb": 0, "model.layers.1": 1}
    spread |= dict.fromkeys(["model.layers.2", "model.norm", "lm_head"], 1)
    mapped = first_pass(make_pipe, model_folder, device_map=spread, dtype="float32")
    np.testing.assert_allclose(mapped, first_pass(make_pipe), atol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")
def test_cuda_defaults_to_bfloat16_and_fused_attention(make_pipe, model_folder):
    model = load_model(model_folder).model
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "sdpa")
    np.testing.assert_allclose(first_pass(make_pipe, model_folder), first_pass(make_pipe), atol=0.05)


def with_memory_for(tokens, architecture):
    model, sizes = tiny.model(architecture), []

    def check(_, given):
        sizes.append(given[0].numel())
        if sizes[-1] > tokens:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(check)
    return model, sizes


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_batches_are_halved_for_good_when_memory_runs_out(make_pipe, architecture):
    model, sizes = with_memory_for(100, architecture)
    pipe = make_pipe(model)
    np.testing.assert_allclose(
        pipe.predict(TEXTS[:-1]), first_pass(make_pipe, tiny.model(architecture))[:-1], atol=1e-4
    )
    pipe.predict(TEXTS[:-1])
    assert sum(size > 100 for size in sizes) == 2
    with pytest.raises(InputError, match="out of memory on a single text"):
        pipe.predict(TEXTS[-1:])


@on_x86
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("passes", [("context", "solve"), ("alone", "prompt")], ids=["one prefix", "many"])
def test_passes_side_by_side_keep_the_numbers(make_pipe, tmp_path, architecture, passes, two_threads):
    pipes = (
        make_pipe(model, first_pass=passes[0], second_pass=passes[1], batch_size=2, **options)
        for model, options in ((tiny.save(tmp_path, architecture), {"device": "cpu"}), (tiny.untuned(architecture), {}))
    )
    tuned, exact = (pipe.fit(tiny.TEXTS[30:46], tiny.LABELS[30:46]).predict(TEXTS) for pipe in pipes)
    np.testing.assert_allclose(tuned, exact, atol=1e-3)


def test_lanes_share_the_threads_and_give_them_back(two_threads):
    together = threading.Barrier(2, timeout=10)

    def look(item):
        if item < 8:
            together.wait()
        return item, torch.get_num_threads(), torch.is_grad_enabled()

    assert list(side_by_side(look, range(9))) == [*((item, 1, False) for item in range(8)), (8, 2, True)]
    with ThreadPoolExecutor(1) as new:
        assert torch.get_num_threads() == new.submit(torch.get_num_threads).result() == 2


def test_lanes_stop_soon_after_a_failure(two_threads):
    begun = []

    def fail(item):
        begun.append(item)
        raise InputError("broken")

    with pytest.raises(InputError, match="broken"):
        list(side_by_side(fail, range(100)))
    assert len(begun) <= 3
