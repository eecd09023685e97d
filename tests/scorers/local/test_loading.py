import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from ddbias_llm.errors import InputError
from ddbias_llm.scorers.local.loading import load_model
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
        (tmp_path / "absent", {}, "no such folder"),
        (7, {}, "must be a Hub name"),
        (model_folder, {"device": "gpu"}, "not a device"),
        (model_folder, {"device": "cuda:99"}, "not available"),
    ]:
        with pytest.raises(InputError, match=cause):
            load_model(source, **options)


def with_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.mark.parametrize("tied", [True, False])
def test_a_reward_model_is_not_read_without_its_head(model_folder, tmp_path, tied):
    reward = AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1, tie_word_embeddings=tied)
    reward.save_pretrained(tmp_path / "reward")
    reward.save_pretrained(tmp_path / "undeclared")
    sources = [tmp_path / "reward", with_config(tmp_path / "undeclared", architectures=None), reward]
    sources.append(AutoModelForCausalLM.from_pretrained(tmp_path / "reward"))
    for task in ("SEQ_CLS", None):
        base = AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1)
        adapted = get_peft_model(base, LoraConfig(task_type=task))
        adapted.save_pretrained(tmp_path / str(task))
        sources += [adapted, tmp_path / str(task)]
    for source in sources:
        with pytest.raises(InputError, match=r"is a reward model or a classifier.*scores="):
            load_model(source, tokenizer=tiny.tokenizer())


def test_a_quantised_model_names_the_library_that_it_lacks(tmp_path):
    folder = with_config(tiny.save(tmp_path), quantization_config={"quant_method": "aqlm"})
    with pytest.raises(InputError, match=r"Cannot load.*aqlm"):
        load_model(folder)


SMALL = tiny.ARCHITECTURES["llama"] | {"vocab_size": 700, "pad_token_id": 1}


def test_a_model_that_also_reads_images_loads_by_name(make_pipe, tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("mistral3", text_config=SMALL | {"model_type": "mistral"}, vision_config=vision)
    (model := AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path)
    named, loaded = (make_pipe(source).predict(tiny.TEXTS[:2]) for source in (tmp_path, model))
    np.testing.assert_allclose(named, loaded, atol=1e-5)


def test_states_with_several_streams_are_read(make_pipe):
    own = {"vocab_size_per_layer_input": 700, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 0}
    config = AutoConfig.for_model("gemma3n_text", **SMALL, **own, activation_sparsity_pattern=[0.0] * 3)
    pipe = make_pipe(AutoModelForCausalLM.from_config(config), second_pass="solve").fit(tiny.TEXTS[:8], tiny.LABELS[:8])
    np.testing.assert_allclose(pipe.predict(tiny.TEXTS[:5])[4:], pipe.predict(tiny.TEXTS[4:5]), atol=1e-4)
