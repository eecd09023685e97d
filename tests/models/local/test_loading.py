import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from ddbias_llm.errors import InputError
from ddbias_llm.models.local.loading import load_model
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("low mass", "no examples")


@pytest.fixture
def adapter(model_folder, tmp_path):
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), config)
    adapted.save_pretrained(tmp_path / "adapter")
    return adapted, tmp_path / "adapter"


def test_folder_adapter_and_loaded_models_agree(make_pipe, model_folder, adapter):
    adapted, folder = adapter
    sources = (tiny.model(), model_folder, adapted, folder)
    loaded, saved, wrapped, merged = (
        make_pipe(source, **{} if source is sources[0] else {"tokenizer": None}).predict(tiny.TEXTS[:5])
        for source in sources
    )
    np.testing.assert_allclose(loaded, saved, atol=1e-5)
    np.testing.assert_allclose(wrapped, merged, atol=1e-4)
    assert np.abs(merged - saved).max() > 1e-3


@pytest.mark.parametrize("change", [{"hidden_size": 48}, {"num_hidden_layers": 2}, {"num_hidden_layers": 4}])
def test_an_adapter_for_another_base_is_an_error(adapter, tmp_path, change):
    path = adapter[1] / "adapter_config.json"
    other = str(tiny.save(tmp_path / "other", **change))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": other}))
    with pytest.raises(InputError, match="does not match its base model"):
        load_model(adapter[1])


def test_a_callers_model_and_tokenizer_are_left_as_they_were(make_pipe):
    model, tokenizer = tiny.model("gpt2").double().train(), tiny.tokenizer()
    model.transformer.h[0].eval()
    tokenizer.padding_side = "left"
    tokenizer.backend_tokenizer.enable_truncation(7)

    def state():
        modes = [module.training for module in model.modules()]
        return modes, model.dtype, model.config.to_dict(), tokenizer.backend_tokenizer.to_str(), tokenizer.pad_token

    before = state()
    pipe = make_pipe(model, tokenizer=tokenizer).fit(tiny.TEXTS[:15], tiny.LABELS[:15])
    np.testing.assert_array_equal(pipe.predict(tiny.TEXTS[20:25]), pipe.predict(tiny.TEXTS[20:25]))  # no dropout
    assert state() == before
    assert tokenizer.padding_side == "left"
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())


def test_half_precision_overflow_is_an_error(make_pipe):
    model = tiny.model().half()
    with torch.no_grad():
        model.model.layers[1].mlp.down_proj.weight.fill_(60_000)
    with pytest.raises(InputError, match=r"overflowed in float16.*float32"):
        make_pipe(model).predict(tiny.TEXTS[:3])


def test_bfloat16_stays_on_the_packed_path(model_folder):
    local = load_model(model_folder, dtype="bfloat16")
    assert local.model.dtype == torch.bfloat16
    assert local.packed_reach == local.window


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"dtype": "float16"}, "dtype= does not apply"), ({"revision": "v2"}, "revision="), ({}, "pass tokenizer=")],
)
def test_options_that_a_loaded_model_cannot_take(options, cause):
    with pytest.raises(InputError, match=cause):
        load_model(tiny.model(), **options)


def test_what_is_no_model(tmp_path, model_folder):
    for source, options, cause in [
        (tmp_path, {}, "Cannot load"),
        (tmp_path / "absent", {}, "Cannot load"),
        (7, {}, "must be a Hub name"),
        (model_folder, {"device": "gpu"}, "not a device"),
        (model_folder, {"device": "cuda:99"}, "not available"),
    ]:
        with pytest.raises(InputError, match=cause):
            load_model(source, **options)
