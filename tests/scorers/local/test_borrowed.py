"""A model that is passed in loaded runs tuned, and stays as it was."""

import copy

import numpy as np
import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model

from ddbias_llm.errors import InputError
from ddbias_llm.scorers.local.cpu import tunable
from ddbias_llm.scorers.local.loading import load_model
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = [
    allowing("low mass", "no examples"),
    pytest.mark.skipif(not tunable(tiny.model()), reason="needs an x86 CPU"),
]

TEXTS = tiny.TEXTS[:6]
LORA = {"r": 2, "init_lora_weights": False}
ADAPTERS = {
    "lora": LoraConfig(target_modules="all-linear", **LORA),
    "dora": LoraConfig(target_modules=["q_proj", "down_proj"], use_dora=True, **LORA),
    "embedding and head": LoraConfig(target_modules=["embed_tokens", "lm_head", "v_proj"], **LORA),
    "ia3": IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False),
}


def adapted(kind="lora"):
    return get_peft_model(tiny.model(), copy.deepcopy(ADAPTERS[kind])).eval()


def as_built(make_pipe, model):
    """What the model's own layers give."""
    hook = model.get_input_embeddings().register_forward_hook(lambda *_: None)
    assert not load_model(model, tokenizer=tiny.tokenizer()).tuned
    values = make_pipe(model).predict(TEXTS)
    hook.remove()
    return values


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_merged_into_a_copy(make_pipe, kind):
    model = adapted(kind)
    layers, weights = repr(model), copy.deepcopy(model.state_dict())
    assert load_model(model, tokenizer=tiny.tokenizer()).tuned
    values = make_pipe(model).predict(TEXTS)
    assert repr(model) == layers
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    np.testing.assert_allclose(values, as_built(make_pipe, model), atol=1e-4)
    assert np.abs(values - make_pipe().predict(TEXTS)).max() > 1e-3


def test_the_copy_follows_training_and_the_adapters_switch(make_pipe):
    pipe = make_pipe(model := adapted())
    before = pipe.predict(TEXTS)
    with model.disable_adapter():
        np.testing.assert_allclose(pipe.predict(TEXTS), make_pipe().predict(TEXTS), atol=1e-4)
    np.testing.assert_allclose(pipe.predict(TEXTS), before, atol=1e-6)
    tokens = torch.arange(20)[None]
    model(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert np.abs(pipe.predict(TEXTS) - before).max() > 1e-3
    np.testing.assert_allclose(pipe.predict(TEXTS), as_built(make_pipe, model), atol=1e-4)


def test_a_change_that_pytorch_does_not_count_is_noticed(make_pipe):
    pipe = make_pipe(model := tiny.model())
    pipe.predict(TEXTS)
    model.model.layers[0].mlp.up_proj.weight.data.mul_(2)
    np.testing.assert_allclose(pipe.predict(TEXTS), as_built(make_pipe, model), atol=1e-4)


def test_without_room_for_a_copy_the_model_runs_as_it_is(monkeypatch):
    monkeypatch.setattr("ddbias_llm.scorers.local.model.SPARE_MEMORY", 1e12)
    assert not load_model(tiny.model(), tokenizer=tiny.tokenizer()).tuned


def test_int8_applies_to_the_copy(make_pipe, model_folder):
    rounded = make_pipe(model := tiny.model(), dtype="int8").predict(TEXTS)
    np.testing.assert_allclose(rounded, make_pipe(model_folder, dtype="int8").predict(TEXTS), atol=1e-6)
    with pytest.raises(InputError, match="has hooks"):
        make_pipe(tiny.with_hook(model), dtype="int8").predict(TEXTS)
