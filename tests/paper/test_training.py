import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from accelerate.state import AcceleratorState
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file

from ddbias_llm import DDbiasPipeline
from ddbias_llm.errors import InputError
from ddbias_llm.paper import finetune as training
from ddbias_llm.paper.finetune import training_set
from ddbias_llm.paper.options import TrainingOptions
from ddbias_llm.scorers.local.loading import FINGERPRINT
from ddbias_llm.scorers.local.tokens import RequestEncoder
from ddbias_llm.scorers.prompts import RECORD, PromptSettings
from recipes import finetune_llama
from tests import tiny
from tests.allowed_warnings import allowing

pytestmark = allowing("no examples", "held-out rows")

SETTINGS = PromptSettings(tiny.TEMPLATE, scale=(1, 5))
ROWS = training_set(tiny.DEMO[["text"]][:32], tiny.DEMO["label"][:32])


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def train(model, output, rows=ROWS, settings=SETTINGS, **options):
    training.finetune(str(model), rows, settings, output, TrainingOptions(**options))
    return weights(output)


def weights(folder):
    return torch.cat(
        [weight.flatten() for _, weight in sorted(load_file(folder / "adapter_model.safetensors").items())]
    )


@pytest.mark.parametrize(
    ("architecture", "settings", "labels"),
    [
        ("llama", PromptSettings(tiny.TEMPLATE, scale=(0, 100)), [12, 85.5]),
        ("gpt2", PromptSettings(scale=(1, 5), label_range=(0, 100)), [12, 85.5]),
        ("bloom", PromptSettings(instruction="Rate.", scale=(1, 5), step=0.5), [1.5, 4.5]),
    ],
)
def test_the_folder_alone_gives_the_trained_reading(tmp_path, architecture, settings, labels):
    texts = pd.DataFrame({"text": ["Awful.", "The best."] * 2})
    base = tiny.save(tmp_path / "base", architecture, hidden_size=128)  # a frozen head must allow sure answers
    rows = training_set(texts, pd.Series(labels * 2))
    train(base, tmp_path / "out", rows, settings, epochs=120, batch_size=4, learning_rate=0.005)
    np.testing.assert_allclose(DDbiasPipeline(tmp_path / "out").predict(texts[:2]), labels, atol=0.1 * np.ptp(labels))


def test_a_state_space_model_trains(tmp_path):
    train(tiny.save(tmp_path / "base", "mamba"), tmp_path / "out", ROWS.select(range(4)), epochs=2, batch_size=4)
    assert all(weight.any() for weight in load_file(tmp_path / "out/adapter_model.safetensors").values())


@pytest.mark.parametrize(
    ("architecture", "own"),
    [
        ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 32}),
        (
            "falcon_h1",
            {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_ssm": 64, "mamba_d_state": 4, "mamba_chunk_size": 8},
        ),
    ],
)
def test_routers_and_mixers_get_no_adapter(tmp_path, monkeypatch, architecture, own):
    monkeypatch.setitem(tiny.ARCHITECTURES, architecture, tiny.ARCHITECTURES["llama"] | own)
    base = tiny.save(tmp_path / "base", architecture)
    train(base, tmp_path / "out", ROWS.select(range(2)), epochs=2, batch_size=2)
    assert all(weight.any() for weight in load_file(tmp_path / "out/adapter_model.safetensors").values())
    assert len({path.stat().st_mode for path in (tmp_path / "out").glob("adapter_*")}) == 1


@allowing("low mass")
@pytest.mark.parametrize("began_in_format_1", [False, True])
def test_a_chat_is_read_with_the_tokens_that_it_was_trained_on(tmp_path, monkeypatch, began_in_format_1):
    base, out = tiny.save(tmp_path / "base"), tmp_path / "out"
    tiny.tokenizer(bos=True, chat=tiny.CHAT.removeprefix("{{ bos_token }}")).save_pretrained(base)
    arguments = base, out, ROWS.select(range(2)), PromptSettings(instruction="Rate.", scale=(1, 5))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("peft.PeftModel.save_pretrained", lambda *_: 1 / 0)
        train(*arguments, epochs=2, batch_size=2, save_every=1)
    if began_in_format_1:
        (out / FINGERPRINT).write_text((out / FINGERPRINT).read_text().split()[0])
    encoders, start = [], RequestEncoder.__init__
    monkeypatch.setattr(RequestEncoder, "__init__", lambda self, *given: encoders.append(self) or start(self, *given))
    train(*arguments, epochs=2, batch_size=2, save_every=1)
    DDbiasPipeline(out).predict(["Fine."])
    openings = [one.fitted([], ("Fine.",))[0][0] for one in encoders if one.wording.cue]
    assert [token == tiny.tokenizer().bos_token_id for token in openings] == [began_in_format_1] * 2


def test_accumulation_checkpointing_and_mixed_precision(model_folder, tmp_path):
    plain = train(model_folder, tmp_path / "plain")
    saving = train(
        model_folder, tmp_path / "saving", batch_size=4, gradient_accumulation=2, gradient_checkpointing=True
    )
    torch.testing.assert_close(saving, plain, atol=2e-4, rtol=0)
    AcceleratorState._reset_state(reset_partial_state=True)
    assert 0 < (train(model_folder, tmp_path / "mixed", mixed_precision="bf16") - plain).abs().mean() < 2e-4


def test_a_stopped_run_resumes_to_the_same_weights(tmp_path, monkeypatch):
    base = tiny.save(tmp_path / "base", "gpt2")  # has dropout
    options = {"epochs": 2, "save_every": 3}
    whole = train(base, tmp_path / "whole", **options)
    steps, accumulate = [], training._Run._accumulate

    def failing_once(*arguments):
        steps.append(1)
        if len(steps) == 5:
            raise KeyboardInterrupt
        return accumulate(*arguments)

    monkeypatch.setattr(training._Run, "_accumulate", failing_once)
    with pytest.raises(KeyboardInterrupt):
        train(base, tmp_path / "resumed", **options)
    with pytest.raises(InputError, match="other data or settings"):
        train(base, tmp_path / "resumed", ROWS.select(range(31)), **options)
    for _ in range(2):  # and a finished run is not repeated
        torch.testing.assert_close(train(base, tmp_path / "resumed", **options), whole, atol=1e-6, rtol=0)
        assert len(steps) == 5 + (8 - 3)


@pytest.mark.slow
def test_two_processes_give_one_processs_weights(model_folder, tmp_path):
    tiny.DEMO[:32].to_csv(tmp_path / "train.csv")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}".split()
    recipe = [finetune_llama.__file__, "--model", model_folder, "--train", "train.csv", "--output", "two"]
    options = ["--template", tiny.TEMPLATE, "--scale", "1", "5", "--batch-size", "4"]
    command = [Path(sys.executable).with_name("accelerate"), "launch", *launch, *recipe, *options]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=240)
    torch.testing.assert_close(weights(tmp_path / "two"), train(model_folder, tmp_path / "one"), atol=2e-4, rtol=0)


def test_clean_and_test_rows_are_kept_out(tmp_path):
    table = tiny.DEMO[:8].assign(place=["a", "b", "c", "a", "", "", "d", "e"])
    table.to_csv(tmp_path / "all.csv")
    table[:1].to_csv(tmp_path / "clean.csv")
    table[4:5].assign(text=table["text"].str.upper()).to_csv(tmp_path / "test.csv")
    held_out = [tmp_path / "clean.csv", tmp_path / "test.csv"]
    rows = finetune_llama.own_table(
        tmp_path / "all.csv", held_out, "label", "place", finetune_llama.TextOptions(), SETTINGS
    )
    assert [text for (text,) in rows["row"]] == list(table["text"][[1, 2, 5, 6, 7]])


def test_a_refused_model_says_how_to_get_access(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError("gated") from GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr("ddbias_llm.scorers.local.loading.AutoModelForCausalLM.from_pretrained", refuse)
    with pytest.raises(InputError, match=r"Accept its licence .* `hf auth login`"):
        train(tmp_path, tmp_path / "out")


def test_other_files_are_never_overwritten(model_folder):
    with pytest.raises(InputError, match="holds other files"):
        train(model_folder, model_folder)


def test_format_1_of_the_record_opens_and_arguments_override_it(tmp_path):
    record = {"format": 1, "template": "{a}: ", "instruction": None, "scale": [0, 9], "step": 0.5, "label_range": None}
    (tmp_path / RECORD).write_text(json.dumps(record))
    recorded = PromptSettings.recorded(tmp_path)
    assert PromptSettings().over(recorded) == PromptSettings("{a}: ", None, [0, 9], 0.5)
    given = PromptSettings(instruction="Rate.", scale=(1, 5))
    assert given.over(recorded) == given
    (tmp_path / RECORD).write_text(json.dumps(record | {"format": 5}))
    with pytest.raises(InputError, match="newer"):
        PromptSettings.recorded(tmp_path)
