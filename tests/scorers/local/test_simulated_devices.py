"""What several GPUs, or too little memory, would do. The devices are simulated, so these run on any machine."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from transformers.modeling_outputs import BaseModelOutputWithPast

from ddbias_llm.errors import InputError
from ddbias_llm.scorers.local import forward, loading
from ddbias_llm.scorers.local.loading import load_model
from ddbias_llm.scorers.local.model import LocalModel
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("low mass", "no examples")

NO_MEMORY = pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
    ids=["cuda", "mps", "cpu"],
)


def test_the_last_layers_may_be_on_another_device_than_the_inputs():
    """The meta device stands for the first GPU, to which a device map's outermost hook moves every argument."""
    model, keep = tiny.model(), torch.tensor([1, 3])
    states = torch.randn(1, 4, model.config.hidden_size)
    model.model.forward = lambda **_: BaseModelOutputWithPast(last_hidden_state=states)
    add_hook_to_module(model, AlignDevicesHook(execution_device="meta"))
    logits, _ = forward._call(model, torch.ones(1, 4, dtype=torch.long, device="meta"), keep, features=False)
    torch.testing.assert_close(logits, model.lm_head(states[:, keep]))


def failing(model, error, when):
    def check(_, given):
        if when(given[0].numel()):
            raise error

    model.get_input_embeddings().register_forward_pre_hook(check)
    return model


@NO_MEMORY
@pytest.mark.parametrize("failed_pass", [0, 1, 2], ids=["plain", "prefix", "packed"])
def test_memory_that_runs_out_once_does_not_rule_out_the_packed_path(error, failed_pass):
    passes = iter(range(100))
    local = LocalModel(failing(tiny.model(), error, lambda _: next(passes) == failed_pass), tiny.tokenizer())
    assert local.packed_reach == 0
    assert local.packed_reach == local.window


@NO_MEMORY
def test_batches_are_halved_on_every_kind_of_device(make_pipe, error):
    cramped = make_pipe(failing(tiny.model(), error, lambda tokens: tokens > 100))
    np.testing.assert_allclose(cramped.predict(tiny.TEXTS[:8]), make_pipe().predict(tiny.TEXTS[:8]), atol=1e-4)


def test_no_memory_at_all_is_a_message(make_pipe):
    with pytest.raises(InputError, match="out of memory on a single text"):
        make_pipe(failing(tiny.model(), torch.OutOfMemoryError(), bool)).predict(tiny.TEXTS[:1])


def test_another_fault_is_not_taken_for_a_lack_of_memory(make_pipe):
    with pytest.raises(RuntimeError, match="a broken kernel"):
        make_pipe(failing(tiny.model(), RuntimeError("a broken kernel"), lambda n: n > 100)).predict(tiny.TEXTS[:8])


@pytest.fixture
def two_gpus(monkeypatch):
    """The first, which is the current one, is too old for bfloat16."""
    current = [0]

    @contextmanager
    def using(gpu):
        current.append(gpu.index or 0)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device", using)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: current[-1] == 1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"device": "cuda:1"}, torch.bfloat16),
        ({"device": "cuda"}, torch.float32),
        ({"device_map": {"model": 1, "lm_head": "disk"}}, torch.bfloat16),
        ({"device_map": {"model": "cuda:1", "lm_head": 0}}, torch.float32),
        ({"device_map": "auto"}, torch.float32),
        ({"device_map": "cpu"}, torch.float32),
    ],
)
def test_the_precision_suits_the_gpus_that_are_used(two_gpus, model_folder, monkeypatch, options, expected):
    def stop(name, revision, placement):
        raise InputError(f"loading in {placement['dtype']}")

    monkeypatch.setattr(loading, "_load_weights", stop)
    with pytest.raises(InputError, match=f"loading in {expected}"):
        load_model(model_folder, **options)


def test_a_loaded_model_that_stays_on_another_gpu_says_so(two_gpus, monkeypatch):
    model = tiny.model()
    monkeypatch.setattr(type(model), "device", torch.device("cuda:0"))
    monkeypatch.setattr(loading, "BorrowedModel", lambda source, tokenizer, _: LocalModel(source, tokenizer))
    for same in ("cuda", "cuda:0"):
        assert not load_model(model, tokenizer=tiny.tokenizer(), device=same).remarks
    local = load_model(model, tokenizer=tiny.tokenizer(), device="cuda:1")
    assert local.model is model and "stays on cuda:0" in local.remarks[0]
