"""Chat templates, tokenizers, adapters and texts that are out of the ordinary."""

import numpy as np
import pytest
from peft import IA3Config, LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from ddbias_llm.data.answers import Scale
from ddbias_llm.errors import InputError
from ddbias_llm.scorers.local.cpu import tunable
from ddbias_llm.scorers.local.loading import load_model
from ddbias_llm.scorers.local.products import PackedLinear
from ddbias_llm.scorers.local.tokens import RequestEncoder
from ddbias_llm.scorers.prompts import Wording
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("low mass", "no examples")

SCALE, TEXTS = Scale.of((1, 5)), tiny.TEXTS[:3]


def is_tuned(folder):
    return any(isinstance(module, PackedLinear) for module in load_model(folder, device="cpu").model.modules())


def word_level(words):
    vocabulary = {word: n for n, word in enumerate(["[UNK]", "</s>", "Review", "Stars", ":", "the", "was", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="[UNK]", eos_token="</s>")


@pytest.mark.parametrize("space", ["\n", " ", " \n", "\r\n", "\t"])
def test_long_runs_of_space_do_not_hang(space):
    prompts = RequestEncoder(tiny.tokenizer(), Wording.of(tiny.TEMPLATE, None, SCALE), SCALE, 2048)
    run = space * 400_000
    assert prompts.as_text((f"a{run}b",)) == (f"a{run}b".replace("\r\n", "\n"),)
    assert prompts.as_text((f"a{run}\nStars: 5",)) == ("a Stars: 5",)


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<think>\n", "</think>\n\n"),
        ("<seed:think>", "</seed:think>\n\n"),
        ("<thought>", "</thought>\n\n"),
        ("[THINK]", "[/THINK]\n\n"),
        ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
        ("<think>\nOkay", "</think>\n\n"),
        ("<think>\n\n</think>\n\n", ""),
        ("", ""),
    ],
)
def test_thinking_that_a_chat_template_opens_is_closed_before_the_cue(opening, closing):
    tokenizer = tiny.tokenizer(chat=tiny.CHAT.replace("assistant\n", f"assistant\n{opening}"))
    prompt = Wording.of(None, "Rate it.", SCALE).render(tokenizer, [], ("I <think> so.",))
    assert prompt.endswith(f"assistant\n{opening}{closing}Rating:")


@pytest.mark.parametrize("second_pass", ["solve", "auto"])
def test_a_tokenizer_with_only_the_scales_digits_fits(make_pipe, second_pass):
    pipe = make_pipe(tokenizer=word_level("12345"), second_pass=second_pass).fit(tiny.TEXTS[:8], tiny.LABELS[:8])
    assert np.isfinite(pipe.predict(TEXTS)).all()
    with pytest.raises(InputError, match="digits 0 to 6 of a residual prompt"):
        pipe.set_params(second_pass="prompt").fit(tiny.TEXTS[:8], tiny.LABELS[:8])


def test_a_tokenizer_without_digits_can_choose(make_pipe):
    pipe = make_pipe(tokenizer=word_level(["no", "yes"]), scale=None, choices=["no", "yes"])
    assert all(0 < value < 1 for value in pipe.predict(TEXTS))
    with pytest.raises(InputError, match="cannot write maybe"):
        pipe.set_params(choices=["no", "maybe"]).predict(TEXTS)


def test_an_ia3_adapter_is_merged_and_tuned(make_pipe, model_folder, tmp_path):
    config = IA3Config(
        target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False
    )
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), config)
    adapted.save_pretrained(tmp_path)
    np.testing.assert_allclose(make_pipe(tmp_path).predict(TEXTS), make_pipe(adapted).predict(TEXTS), atol=1e-4)
    assert is_tuned(tmp_path) == tunable(tiny.model())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"trainable_token_indices": [703]},
    ],
    ids=["saved whole", "trained whole", "adapted", "trainable tokens"],
)
@pytest.mark.parametrize(("rows", "safe"), [(700, True), (700, False), (768, True)], ids=["grown", "bin", "shrunk"])
def test_an_adapter_with_added_tokens_resizes_its_base(make_pipe, tmp_path, options, rows, safe):
    base = tiny.model()
    base.resize_token_embeddings(rows, mean_resizing=False)
    base.save_pretrained(model_folder := tmp_path / "base")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(model_folder), tiny.tokenizer()
    tokenizer.add_tokens([f"new{n}" for n in range(704 - len(tokenizer))])
    model.resize_token_embeddings(704, mean_resizing=False)
    config = LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False} | options)
    adapted = get_peft_model(model, config)
    adapted.save_pretrained(tmp_path, save_embedding_layers=True, safe_serialization=safe)
    tokenizer.save_pretrained(tmp_path)
    expected = make_pipe(adapted, tokenizer=tokenizer).predict(["So new3."])
    np.testing.assert_allclose(make_pipe(tmp_path, tokenizer=None).predict(["So new3."]), expected, atol=1e-4)


def test_an_adapter_with_whole_modules_must_still_match_its_base(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "base"))
    config = LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    get_peft_model(model, config).save_pretrained(tmp_path / "adapter")
    tiny.save(tmp_path / "base", num_hidden_layers=2)
    with pytest.raises(InputError, match="does not match its base model"):
        load_model(tmp_path / "adapter")


def test_a_tokenizer_that_is_larger_than_the_model(make_pipe):
    model = tiny.model()
    model.resize_token_embeddings(300)
    with pytest.raises(InputError, match="tokenizer does not fit the model"):
        make_pipe(model).predict(TEXTS)


def test_an_added_token_that_the_model_lacks_matters_only_once_it_is_used(make_pipe):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"new{n}x" for n in range(700)])
    assert np.isfinite(make_pipe(tokenizer=tokenizer).predict(TEXTS)).all()
    for options in ({}, {"reply": "text"}):
        with pytest.raises(InputError, match=r"tokenizer does not fit the model.*new699x"):
            make_pipe(tokenizer=tokenizer, **options).predict(["So new699x."])
