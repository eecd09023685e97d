"""Each kind of adapter, named or already loaded, gives the numbers of PEFT's own forward pass, or is refused."""

import copy
import pickle

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from ddbias_llm.data.answers import Scale
from ddbias_llm.errors import InputError
from ddbias_llm.scorers.local.adapters import NEED_TASK_IDS, TOKENWISE
from ddbias_llm.scorers.local.cpu import tunable
from ddbias_llm.scorers.local.loading import load_model
from ddbias_llm.scorers.local.pruning import MAX_PRUNING_ERROR
from ddbias_llm.scorers.local.tokens import RequestEncoder
from ddbias_llm.scorers.prompts import Wording
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = [allowing("low mass", "no examples", "far text"), pytest.mark.filterwarnings("ignore:::peft")]
on_x86 = pytest.mark.skipif(not tunable(tiny.model()), reason="needs an x86 CPU")

TOKENIZER = tiny.tokenizer()
TEXTS = ["Lovely soup and kind staff.", "Cold fries.", "Cold fries, and the wait was long."]
EXAMPLES = [(("Fine.",), "3"), (("The best.",), "5")]  # They make a prefix that is long enough to be cached.
INNER = ["q_proj", "v_proj", "down_proj"]
TIED = {"tie_word_embeddings": True}
REPLICATED = {"layer_replication": [[0, 2], [1, 3]]}
INVOCATION = TOKENIZER.encode("\nStars:")


def lora(*targets, **options):
    return "LORA", {"r": 2, "target_modules": list(targets) or INNER} | options


def ia3(*targets):
    return "IA3", {"target_modules": list(targets), "feedforward_modules": [targets[-1]]}


# Each case has a kind of adapter and its options, and then any settings of the base model.
MERGED = {
    "lora": [lora(target_modules="all-linear")],
    "rslora": [lora(use_rslora=True, rank_pattern={"v_proj": 4}, lora_dropout=0.5)],
    "dora": [lora(use_dora=True), {"attention_bias": True}],
    "dora on gpt2": [lora("c_attn", "c_fc", use_dora=True), {"architecture": "gpt2"}],
    "pissa": [lora(init_lora_weights="pissa")],
    "trained biases": [lora("q_proj", "v_proj", bias="all", lora_bias=True), {"architecture": "qwen2"}],
    "head": [lora("v_proj", "lm_head")],
    "tied head": [lora("v_proj", "lm_head"), TIED],
    "tied embeddings": [lora("v_proj", "embed_tokens"), TIED],
    "scaled embeddings": [lora("v_proj", "embed_tokens"), {"architecture": "gemma3_text"}],
    "both ends kept tied": [lora("v_proj", "embed_tokens", ensure_weight_tying=True), TIED],
    "whole tied head": [lora(modules_to_save=["lm_head"]), TIED],
    "whole tied embeddings": [lora(modules_to_save=["embed_tokens"]), TIED],
    "whole inner modules": [lora("v_proj", modules_to_save=["mlp", "input_layernorm"])],
    "trainable tokens": [lora(trainable_token_indices=INVOCATION), TIED],
    "replicated layers": [lora(**REPLICATED)],
    "replicated layers with dora": [lora(use_dora=True, **REPLICATED), {"architecture": "mistral"}],
    "ia3": [ia3("k_proj", "v_proj", "down_proj"), {"attention_bias": True}],
    "ia3 on gpt2": [ia3("c_attn", "c_fc"), {"architecture": "gpt2"}],
    "ia3 on a tied head": [ia3("lm_head", "down_proj"), TIED],
}
UNMERGED = {
    "a bias where there was none": [lora(lora_bias=True)],
    "on parameters": [lora(target_modules=[], target_parameters=["v_proj.weight"])],
    "a layer that is never called": [lora("in_proj", "dt_proj"), {"architecture": "mamba"}],
    "mica": [lora(init_lora_weights="mica")],
    "activated": [lora(alora_invocation_tokens=INVOCATION)],
    "activated by the answer": [lora(alora_invocation_tokens=TOKENIZER.encode(" "))],
    "prompt on gpt2": [("PROMPT_TUNING", {"num_virtual_tokens": 3}), {"architecture": "gpt2"}],
}
OPTIONS = {
    "ADALORA": {"total_step": 10},
    "ADAMSS": {"r": 4, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 3, "adapter_layers": 2, "target_modules": None},
    "C3A": {"block_size": 4},
    "CPT": {"cpt_token_ids": [5, 6, 7], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 2, 3]},
    "FOURIERFT": {"n_frequency": 50},
    "GRALORA": {"r": 4},
    "LN_TUNING": {"target_modules": None},
    "MISS": {"r": 4},
    "OFT": {"oft_block_size": 4},
    "P_TUNING": {"encoder_hidden_size": 8},
    "PSOFT": {"r": 4},
    "RANDLORA": {"r": 4},
    "ROAD": {"group_size": 4},
    "SHADOW": {"target_modules": None},
    "SHIRA": {"r": 2},
    "TRAINABLE_TOKENS": {"token_indices": INVOCATION, "target_modules": None},
    "VBLORA": {"vector_length": 8, "num_vectors": 8},
    "WAVEFT": {"n_frequency": 50},
    "IA3": {"feedforward_modules": ["down_proj"]},
}
PROMPTS = ("PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING", "CPT", "CARTRIDGE", "MULTITASK_PROMPT_TUNING")


def plain(kind):
    return [
        (kind, ({"num_virtual_tokens": 3} if kind in PROMPTS else {"target_modules": INNER}) | OPTIONS.get(kind, {}))
    ]


WHOLE_SEQUENCE = {*PROMPTS, "ADAPTION_PROMPT", "LILY", "PVERA", "SHADOW"} - {*NEED_TASK_IDS}
CASES = MERGED | UNMERGED | {kind: plain(kind) for kind in sorted(TOKENWISE | WHOLE_SEQUENCE)}


def trained(folder, adapter, settings=None, task_type="CAUSAL_LM"):
    """Return an adapted model, which is also saved as `folder / "adapter"`. Noise stands in for training."""
    base = AutoModelForCausalLM.from_pretrained(tiny.save(folder / "base", **settings or {}))
    kind, options = copy.deepcopy(adapter)
    model = peft.get_peft_model(base, peft.get_peft_config({"peft_type": kind, "task_type": task_type} | options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.eval().save_pretrained(folder / "adapter")
    return model


def prompts(high):
    scale = Scale.of((1, high))
    encoder = RequestEncoder(TOKENIZER, Wording.of(tiny.TEMPLATE, None, scale), scale, 2048)
    return encoder.requests(EXAMPLES, [(text,) for text in TEXTS]), encoder.trie


@torch.no_grad()
def expected(model, high=5):
    """Take each next token's probabilities from a forward pass of its own."""
    requests, trie = prompts(high)
    rows = [[one.prefix + one.body + branch for branch in trie.branches] for one in requests]
    logits = [torch.stack([model(input_ids=torch.tensor([row])).logits[0, -1] for row in own]) for own in rows]
    return trie.read(trie.select(torch.stack(logits))).values.numpy()


def found(local, high=5):
    (requests, trie), values = prompts(high), np.full(len(TEXTS), np.nan)
    local.refresh()
    with local.inference():
        for scored in local.run(requests, trie, features=True):
            values[scored.indices] = trie.read(scored.log_probabilities).values
            assert scored.features.isfinite().all()
    return values


def both_ways(model, folder, **options):
    return [load_model(source, tokenizer=TOKENIZER, device="cpu", **options) for source in (folder / "adapter", model)]


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_gives_pefts_numbers(tmp_path, case):
    model = trained(tmp_path, *CASES[case])
    right, weights = expected(model), copy.deepcopy(model.state_dict())
    assert np.abs(right - found(load_model(tmp_path / "base"))).max() > 1e-3
    for local in both_ways(model, tmp_path):
        np.testing.assert_allclose(found(local), right, atol=1e-4)
        if case in MERGED and tunable(tiny.model()):
            assert local.tuned
        if case in MERGED or case in TOKENWISE:
            assert local.packed_reach
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


@on_x86
@pytest.mark.parametrize(
    "case", ["tied head", "whole tied head", "tied embeddings", "trainable tokens", "replicated layers"]
)
def test_pruning_and_low_precisions_keep_to_pefts_numbers(tmp_path, case):
    model = trained(tmp_path, *CASES[case])
    right = expected(model, high=30)
    for local in both_ways(model, tmp_path):
        np.testing.assert_allclose(found(local, high=30), right, atol=29 * MAX_PRUNING_ERROR)
    effect = np.abs(expected(model) - found(load_model(tmp_path / "base"))).mean()
    rounded = [*both_ways(model, tmp_path, dtype="int8"), load_model(tmp_path / "adapter", dtype="bfloat16")]
    for local in rounded:
        assert np.abs(found(local) - expected(model)).mean() < effect / 4


@pytest.mark.parametrize("case", ["activated", "PROMPT_TUNING", "PREFIX_TUNING"])
def test_an_adapter_that_needs_its_wrapper_fits_writes_and_pickles(make_pipe, tmp_path, monkeypatch, case):
    model, replies = trained(tmp_path, *CASES[case]), []
    tokens = torch.tensor([TOKENIZER.encode(tiny.TEMPLATE.format(text=TEXTS[0]).rstrip())])
    written = model.generate(input_ids=tokens, max_new_tokens=4, do_sample=False)[0, tokens.shape[1] :]
    generate = peft.PeftModelForCausalLM.generate

    def record(*given, **named):
        replies.append(generate(*given, **named))
        return replies[-1]

    monkeypatch.setattr(peft.PeftModelForCausalLM, "generate", record)
    for source in (tmp_path / "adapter", model):
        pipe = make_pipe(source, second_pass="solve").fit(tiny.TEXTS[:8], tiny.LABELS[:8])
        np.testing.assert_allclose(pickle.loads(pickle.dumps(pipe)).predict(TEXTS), pipe.predict(TEXTS), atol=1e-5)
        with pytest.warns(UserWarning):  # A random model writes no answer.
            make_pipe(source, reply="text", max_reply_tokens=4).predict(TEXTS[:1])
        assert replies.pop()[0, -4:].tolist() == written.tolist()


def test_a_sequence_read_singly_has_the_states_of_the_other_paths(tmp_path):
    model = trained(tmp_path, lora(alora_invocation_tokens=[2]))  # No prompt has this token.
    requests, trie = prompts(5)
    states = []
    for local in (load_model(model, tokenizer=TOKENIZER), load_model(tmp_path / "base")):
        with local.inference():
            runs = local.run(requests, trie, features=True)
            states.append({n: row for one in runs for n, row in zip(one.indices, one.features, strict=True)})
    torch.testing.assert_close(*states, atol=1e-4, rtol=0)


def test_a_learned_prompt_takes_room_in_the_window(tmp_path):
    assert load_model(trained(tmp_path, *CASES["prompt on gpt2"])).window == 2048 - 3


@pytest.mark.parametrize("first", ["lora", "dora", "activated", "PROMPT_TUNING"])
def test_a_loaded_model_is_followed_from_one_adapter_to_another(tmp_path, first):
    model = trained(tmp_path, CASES[first][0])
    local = load_model(model)
    trained(tmp_path / "second", CASES["activated" if first == "lora" else first][0], {"seed": 1})
    model.load_adapter(tmp_path / "second" / "adapter", "second")
    for name in ("second", "default"):
        model.set_adapter(name)
        np.testing.assert_allclose(found(local), expected(model.eval()), atol=1e-4)
    with model.disable_adapter():
        np.testing.assert_allclose(found(local), expected(tiny.model()), atol=1e-4)


@pytest.mark.parametrize("case", ["lora", "dora"])
def test_two_adapters_at_once(tmp_path, case):
    model = trained(tmp_path, CASES[case][0])
    model.load_adapter(tmp_path / "adapter", "second")
    model.base_model.set_adapter(["default", "second"])
    np.testing.assert_allclose(found(load_model(model)), expected(model.eval()), atol=1e-4)


def test_a_merged_adapter_that_is_switched_off_leaves_the_callers_weights_whole(tmp_path):
    model = trained(tmp_path, lora())
    right = expected(model)
    model.merge_adapter()
    with model.disable_adapter():
        np.testing.assert_allclose(found(load_model(model)), expected(tiny.model()), atol=1e-4)
    np.testing.assert_allclose(expected(model), right, atol=1e-4)


def test_a_mixture_of_loras_runs_loaded_and_is_refused_by_name(tmp_path):
    for name in "01":
        trained(tmp_path / name, lora(), {"seed": int(name)})
    experts = {name: str(tmp_path / name / "adapter") for name in "01"}
    model = trained(tmp_path, ("XLORA", {"hidden_size": 32, "adapters": experts}), {"use_cache": False})
    np.testing.assert_allclose(found(load_model(model)), expected(model), atol=1e-4)
    with pytest.raises(InputError, match="X-LoRA"):
        load_model(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("adapter", "task_type", "options", "cause"),
    [
        *((*plain(kind), "CAUSAL_LM", {}, "needs a task's number") for kind in NEED_TASK_IDS),
        (*CASES["activated"], None, {}, "would have no effect"),
        (*CASES["activated"], "CAUSAL_LM", {"dtype": "int8"}, "one that can be merged"),
        (*CASES["LOHA"], "CAUSAL_LM", {"dtype": "int8"}, "one that can be merged"),
    ],
)
def test_what_cannot_be_right_is_refused(tmp_path, adapter, task_type, options, cause):
    for source in (trained(tmp_path, adapter, task_type=task_type), tmp_path / "adapter"):
        with pytest.raises(InputError, match=cause):
            load_model(source, **options)


def test_replicated_layers_need_their_types(tmp_path):
    model = trained(tmp_path, lora(**REPLICATED), {"architecture": "qwen2"})
    for source in (model, tmp_path / "adapter"):
        with pytest.raises(InputError, match="layer_types"):
            load_model(source)
    model.config.layer_types.append("full_attention")
    np.testing.assert_allclose(found(load_model(model)), expected(model), atol=1e-4)


def test_an_activated_lora_without_its_wrapper_is_refused(tmp_path):
    with pytest.raises(InputError, match="Pass the whole PeftModel"):
        load_model(trained(tmp_path, *CASES["activated"]).get_base_model())
